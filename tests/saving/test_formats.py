"""What an earlier version stored still opens, whole. See fixtures/record_formats.py."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import fit, model_for_formats, whole_weights

import tf_sparse

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
every_version = pytest.mark.parametrize("folder", [FORMATS / "1"], ids=lambda path: path.name)

LOADERS = {
    "model.weights.h5": keras.Model.load_weights,
    "tf_checkpoint": lambda model, path: tf.train.Checkpoint(model).read(path).expect_partial(),
    "checkpoint": tf_sparse.load_checkpoint,
}


@every_version
@pytest.mark.parametrize("name", ["model.keras", *LOADERS])
def test_training_resumes(folder, name):
    if name in LOADERS:
        model = model_for_formats()
        model.optimizer.build(model.trainable_weights)
        LOADERS[name](model, folder / name)
    else:
        model = keras.saving.load_model(folder / name)
    fit(model, 1)
    expected = np.load(folder / "after_another_epoch.npz").values()
    for actual, stored in zip(whole_weights(model), expected, strict=True):
        np.testing.assert_allclose(actual, stored, atol=1e-6)


@every_version
def test_graph_with_our_ops_runs(folder):
    assert b"TfSparseApplyRows" in (folder / "graph/saved_model.pb").read_bytes()
    module = tf.saved_model.load(str(folder / "graph"))
    module.step()
    # Adam moves by its rate, Adagrad by 0.5 * 3 / sqrt(7 + 9), and SGD by 0.5 * 1.
    expected = [[0, -0.5, 0], [0, -0.375, 0], [-0.5] * 3]
    np.testing.assert_allclose([w.numpy().ravel() for w in module.weights], expected, atol=1e-5)
