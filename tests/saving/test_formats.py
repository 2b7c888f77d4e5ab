"""What an earlier version stored still opens, whole. See fixtures/record_formats.py."""

import json
import shutil
from pathlib import Path

import dynamic_twins
import exported
import keras
import loops
import numpy as np
import pytest
import searched
import tensorflow as tf
from helpers import (
    collection_contents,
    collection_for_formats,
    compressing_model_for_formats,
    fit,
    hashing_model_for_formats,
    kernel_residuals,
    mirrored,
    model_for_formats,
    whole_weights,
)

import tf_sparse
from tf_sparse.saving.contents import contents_of

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
every_version = pytest.mark.parametrize("folder", [FORMATS / "1"], ids=lambda path: path.name)

LOADERS = {
    "model.weights.h5": keras.Model.load_weights,
    "tf_checkpoint": lambda model, path: tf.train.Checkpoint(model).read(path).expect_partial(),
    "checkpoint": tf_sparse.load_checkpoint,
}


every_file = pytest.mark.parametrize("name", ["model.keras", *LOADERS])


def load(folder, name, make):
    if name not in LOADERS:
        return keras.saving.load_model(folder / name)
    model = make()
    model.optimizer.build(model.trainable_weights)
    LOADERS[name](model, folder / name)
    return model


@every_version
@every_file
def test_collection_opens(folder, name):
    model = load(folder / "collection", name, collection_for_formats)
    expected = np.load(folder / "collection/contents.npz").values()
    for actual, stored in zip(collection_contents(model), expected, strict=True):
        np.testing.assert_array_equal(actual, stored)


@every_version
def test_graph_with_our_pooling_ops_runs(folder):
    stored = (folder / "collection/graph/saved_model.pb").read_bytes()
    assert all(op in stored for op in (b"PackBags", b"PoolVariable", b"ApplySpread", b"Unique"))
    module = tf.saved_model.load(str(folder / "collection/graph"))
    # Each table starts at 1, and each of a bag's two rows then moves by half of the rate of 0.5.
    np.testing.assert_array_equal([module.step(), module.step()], [[1, 1], [0.75, 0.75]])


@every_version
@every_file
def test_training_resumes(folder, name):
    model = load(folder, name, model_for_formats)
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


@every_version
def test_compression_opens(folder):
    stored = np.load(folder / "compression/remainders.npy")
    model = compressing_model_for_formats(mirrored(2))
    tf_sparse.load_checkpoint(model, folder / "compression/checkpoint")
    np.testing.assert_array_equal([part.numpy() for part in kernel_residuals(model)], stored)
    assert np.any(stored[0] != stored[1])

    model = keras.saving.load_model(folder / "compression/model.keras")
    np.testing.assert_array_equal(kernel_residuals(model)[0].numpy(), stored.sum(0))
    assert model.optimizer.compression == tf_sparse.distribute.TopK(0.25)
    assert model.get_layer("table").wire_dtype == "bfloat16"


def test_checkpoints_of_version_2_open():
    folder = FORMATS / "2"
    test_training_resumes(folder, "checkpoint")
    test_collection_opens(folder, "checkpoint")
    model = hashing_model_for_formats()
    assert tf_sparse.load_checkpoint(model, folder / "run/checkpoint-000001").skipped == []
    assert tf_sparse.callbacks.ModelCheckpoint(folder / "run", "loss").best.endswith("000001")
    with pytest.raises(ValueError, match="'words' has a vocabulary that does not begin"):
        tf_sparse.load_checkpoint(hashing_model_for_formats("ba"), folder / "run/checkpoint-000001")


def test_a_checkpoint_of_version_3_fills_a_loops_optimizers():
    model, optimizers = loops.build(), loops.optimizers_for_formats()
    given = [optimizer for optimizer, _ in optimizers]
    report = tf_sparse.load_checkpoint(model, FORMATS / "3/loop/checkpoint", optimizer=given)
    assert report.skipped == report.unused == []
    loops.step(model, optimizers)
    expected = np.load(FORMATS / "3/loop/after_another_step.npy")
    np.testing.assert_allclose(model(loops.IDS), expected, atol=1e-6)


def test_strings_and_a_learned_row_open_and_go_on_being_shipped(tmp_path):
    folder, larger = FORMATS / "3/strings", "größer".encode()
    model, layer, _ = searched.words_for_formats()
    tf_sparse.load_checkpoint(model, folder / "checkpoint")
    for table in layer, keras.saving.load_model(folder / "model.keras").get_layer("words"):
        assert table.top_k([1.0, 0], 3)[0].numpy().tolist() == [larger, b"a", b""]
        assert table.get_rows(["gone", "a"]).tolist() == [[-1, -2], [1, 0]]
    layer.set_rows(["new"], [[3, 0]])
    tf_sparse.export_changes(model, tmp_path / "2.npz")
    server = tf.saved_model.load(folder / "export")
    for changes in folder / "1.npz", tmp_path / "2.npz":
        server.signatures["update"](**np.load(changes))
    assert server.best([[1.0, 0]]).numpy().tolist() == [[b"new", larger, b"a", b""]]


def test_a_merged_file_merges_again_for_its_export(tmp_path):
    folder = FORMATS / "3/merged"
    tf_sparse.merge_changes([folder / "1-2.npz", folder / "3.npz"], tmp_path / "1-3.npz")
    server = tf.saved_model.load(folder / "export")
    assert exported.update(server, tmp_path / "1-3.npz") == (True, 3)
    assert server.serve(np.int64([1, 2, 3])).numpy().tolist() == [[0], [2], [3]]


def stored_by_key(checkpoint):
    """Yields the keys and rows of each dynamic table and its state, read without our loader."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    for array in (each for each in manifest["model"] + manifest["optimizer"] if each["keyed"]):
        indexes = (checkpoint / manifest["generation"]).glob(f"{array['key']}-[0-9]*.index")
        bundles = [tf.train.load_checkpoint(str(path.with_suffix(""))) for path in indexes]
        keys, rows = (
            np.concatenate([bundle.get_tensor(name) for bundle in bundles])
            for name in ("records", array["key"])
        )
        yield array["key"], keys[:, 0], rows


@pytest.mark.parametrize("name", ["model.keras", "checkpoint"])
def test_dynamic_tables_resume(name):
    """The rows of a day later were recorded when admitting a key also gave it a step."""
    folder = FORMATS / "2/dynamic"
    model = load(folder, name, lambda: dynamic_twins.churning(num_shards=2))
    holders = contents_of(model, [(model.optimizer, None)]).holders
    stored = list(stored_by_key(folder / "checkpoint"))
    assert len(stored) == 4 * len(dynamic_twins.TABLES)
    for key, keys, rows in stored:
        loaded = np.full(rows.shape, np.nan)
        for variable, places, held in holders[key].local_rows(keys):
            loaded[held] = tf.gather(variable, places)
        np.testing.assert_array_equal(loaded, rows)
    arrays, stats = dynamic_twins.a_day_later(model)
    expected, expected_stats = json.loads((folder / "a_day_later.json").read_text())
    tables = len(stats)
    assert (arrays[:tables], stats) == (expected[:tables], expected_stats)


def test_changes_go_on_for_an_export_that_is_being_served(tmp_path):
    exported.assert_shipped(shutil.copytree(FORMATS / "2/shipment", tmp_path / "shipment"))
