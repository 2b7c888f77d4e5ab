"""Keras's files, `tf.train.Checkpoint` and `get_weights`."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROWS, assert_same_weights, examples, fit, small_model

from tf_sparse import LossScaleOptimizer, SparseAdagrad, SparseAdam, SparseSGD

# An epoch has five steps, so the accumulating optimizer is saved with rows pending.
OPTIMIZERS = {
    "adam": lambda: SparseAdam(0.05, amsgrad=True, bias_correction="per_row"),
    "accumulating": lambda: SparseAdagrad(
        0.1, gradient_accumulation_steps=3, use_ema=True, ema_momentum=0.5
    ),
    "loss_scale": lambda: LossScaleOptimizer(SparseSGD(0.05, 0.9), dynamic_growth_steps=3),
}
MOD, RANGE = {"num_shards": 2}, {"num_shards": 2, "partition": "range"}


def through_keras_file(model, fresh, path):
    model.save(path / "model.keras")
    return keras.saving.load_model(path / "model.keras")


def through_weights(model, fresh, path):
    model.save_weights(path / "model.weights.h5")
    fit(fresh, 1, examples(56))  # builds the optimizer, and leaves state that loading must replace
    fresh.load_weights(path / "model.weights.h5")
    return fresh


def through_checkpoint(model, fresh, path):
    """The optimizer is not built yet, so its state is restored when it is."""
    tf.train.Checkpoint(fresh).read(
        tf.train.Checkpoint(model).write(path / "state")
    ).expect_partial()
    return fresh


def through_checkpoint_when_built(model, fresh, path):
    fit(fresh, 1, examples(56))
    tf.train.Checkpoint(fresh).read(
        tf.train.Checkpoint(model).write(path / "state")
    ).assert_nontrivial_match()
    return fresh


def through_async_checkpoint(model, fresh, path):
    checkpoint = tf.train.Checkpoint(model=model)
    saved = checkpoint.save(path / "state", tf.train.CheckpointOptions(enable_async=True))
    checkpoint.sync()
    tf.train.Checkpoint(model=fresh).restore(saved).expect_partial()
    return fresh


def assert_resumes(route, optimizer, saved_as, loaded_as, path):
    model = small_model(OPTIMIZERS[optimizer](), **saved_as)
    fit(model, 1)
    resumed = route(model, small_model(OPTIMIZERS[optimizer](), **loaded_as), path)
    fit(model), fit(resumed)
    assert_same_weights(resumed, model)
    assert int(resumed.optimizer.iterations) == int(model.optimizer.iterations)


@pytest.mark.sampled
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "route",
    [through_keras_file, through_weights, through_checkpoint, through_checkpoint_when_built],
)
def test_resumed_run_equals_uninterrupted_run(route, optimizer, tmp_path):
    """Shards of the two partitions have equal shapes."""
    assert_resumes(route, optimizer, MOD, RANGE, tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [({}, {}), ({}, {"num_shards": 5}), ({"partition": [3, 9]}, {})],
    ids=str,
)
@pytest.mark.parametrize("route", [through_weights, through_checkpoint])
def test_other_shard_count(route, saved_as, loaded_as, tmp_path):
    assert_resumes(route, "accumulating", saved_as, loaded_as, tmp_path)


def test_async_checkpoint(tmp_path):
    assert_resumes(through_async_checkpoint, "adam", MOD, RANGE, tmp_path)


@pytest.mark.parametrize("route", [through_weights, through_checkpoint])
def test_table_of_another_size_is_refused(route, tmp_path):
    model = small_model(SparseAdam(), **MOD)
    fit(model, 1)
    with pytest.raises(ValueError, match=rf"\({ROWS + 2}, 4\)"):
        route(model, small_model(SparseAdam(), ROWS + 2, **MOD), tmp_path)


def test_weights_load_without_the_optimizer_with_a_warning(tmp_path):
    model, fresh = small_model(SparseAdam(), **MOD), small_model(SparseAdam())
    fit(model, 1)
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        fresh.load_weights(tmp_path / "m.weights.h5")
    assert_same_weights(fresh, model)


def test_set_weights_takes_only_shards_of_the_same_rows():
    model = small_model(SparseAdam(0.1), **MOD)
    fit(model, 1)
    weights = pickle.loads(pickle.dumps([w * 1 for w in model.get_weights()]))
    same, other = small_model(**MOD), small_model(**RANGE)
    same.set_weights(weights)
    assert_same_weights(same, model)
    for target, given in ((other, weights), (same, [np.array(w) for w in weights])):
        with pytest.raises(ValueError, match="set_table"):
            target.set_weights(given)
    assert_same_weights(other, small_model())


def test_optimizer_set_weights():
    model, copy = (small_model(OPTIMIZERS["accumulating"](), **MOD) for _ in range(2))
    fit(model, 1), fit(copy, 3)
    copy.set_weights(model.get_weights())
    copy.optimizer.set_weights([v.numpy() for v in model.optimizer.variables])
    fit(model), fit(copy)
    assert_same_weights(copy, model)


def test_pickle_and_clone():
    model = small_model(SparseAdam(), embeddings_regularizer="l2", **MOD)
    fit(model, 1)
    assert_same_weights(pickle.loads(pickle.dumps(model)), model)
    assert_same_weights(keras.models.clone_model(model), small_model())
