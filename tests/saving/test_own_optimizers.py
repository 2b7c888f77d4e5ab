"""Every way of saving, for tables that have their own optimizers."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_read_alike, mirrored
from own_twins import ROWS, WIDTH, assert_alike, build, fit, loop, outcome, tables, twin
from sampling import also_in_ci

import tf_sparse
from tf_sparse import SparseAdam, Table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KINDS = [keras.optimizers.Adam, *also_in_ci(SparseAdam)]


def compiled(kind=keras.optimizers.Adam, **options):
    return build(lambda: kind(0.1), given=tables(**options))


def train(model, steps, first=0):
    return loop(model, model.optimizer, steps, first)


def by_checkpoint(model, folder):
    tf_sparse.save_checkpoint(model, folder)
    other = compiled(type(model.optimizer), shards=3)
    report = tf_sparse.load_checkpoint(other, folder)
    assert not report.skipped and not report.unused
    assert_read_alike(folder, other)
    return other


def by_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def by_weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    other = compiled(type(model.optimizer), shards=3)
    other.optimizer.build(other.trainable_weights)
    other.load_weights(folder / "model.weights.h5")
    return other


def by_pickle(model, folder):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "reopen", [by_checkpoint, by_keras_file, *also_in_ci(by_weights_file, by_pickle)]
)
def test_a_resumed_run_equals_an_uninterrupted_one(reopen, kind, tmp_path):
    resumed = reopen(train(compiled(kind), 2), tmp_path)
    assert_alike(outcome(train(resumed, 1, 2)), twin())


def lone_model(optimizer, **options):
    table = Table(ROWS, 1, "zeros", optimizer=optimizer, **options)
    layer = tf_sparse.DistEmbeddingCollection(
        {"a/b": table}, dict.fromkeys("wxyz", "a/b"), output="concat"
    )
    return keras.Sequential([keras.Input((4,), dtype="int64"), layer])


def test_a_rule_without_state_keeps_its_schedules_place_through_two_files(tmp_path):
    def make():
        return lone_model(tf_sparse.SparseSGD(keras.optimizers.schedules.CosineDecay(1.0, 5)))

    first, second, third = loop(make(), keras.optimizers.SGD(), 2), make(), make()
    first.save_weights(tmp_path / "model.weights.h5")
    second.load_weights(tmp_path / "model.weights.h5")
    tf_sparse.save_checkpoint(second, tmp_path / "checkpoint")
    tf_sparse.load_checkpoint(third, tmp_path / "checkpoint")
    assert third.layers[0].optimizer_of("a/b").iterations == 2
    manifest = json.loads((tmp_path / "checkpoint/manifest.json").read_text())
    assert manifest["optimizers"][0]["attribute"] == "<layer>/_optimizer_of_a%2Fb"


def test_a_legacy_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="its own optimizer, whose state a legacy"):
        lone_model(SparseAdam()).save(tmp_path / "model.h5")


def test_tensorflows_checkpoint(tmp_path):
    model, other = loop(lone_model(SparseAdam(0.1)), SparseAdam(), 2), lone_model(SparseAdam(0.1))
    status = tf.train.Checkpoint(other).restore(tf.train.Checkpoint(model).save(tmp_path / "c"))
    found = [loop(each, SparseAdam(), 1, 2).get_weights() for each in (model, other)]
    status.assert_consumed()
    np.testing.assert_array_equal(*found)


def test_a_loops_optimizer_is_filled_beside_the_tables(tmp_path):
    tf_sparse.save_checkpoint(loop(build(None), SparseAdam(0.1), 2), tmp_path)
    other, optimizer = build(None), SparseAdam(0.1)
    tf_sparse.load_checkpoint(other, tmp_path, optimizer=optimizer)
    assert_alike(outcome(loop(other, optimizer, 1, 2)), twin())


def test_loading_only_the_weights_or_only_to_predict(tmp_path):
    tf_sparse.save_checkpoint(model := train(compiled(), 1), tmp_path)
    other, uncompiled = compiled(), build(None)
    tf_sparse.load_checkpoint(other, tmp_path, optimizer=False)
    tf_sparse.load_checkpoint(uncompiled, tmp_path)
    for loaded, steps in ((other, 0), (uncompiled, 1)):
        assert_alike(outcome(loaded), outcome(model), 0)
        assert loaded.get_layer("tables").optimizer_of("user").iterations == steps
    assert tf_sparse.read_checkpoint(tmp_path).step == 1


def test_state_is_not_dropped_in_silence_when_a_table_changes_its_optimizer(tmp_path):
    def make(optimizer):
        model = lone_model(optimizer)
        model.compile(SparseAdam(), "mse")
        return model

    tf_sparse.save_checkpoint(train(make(None), 1), tmp_path / "plain")
    tf_sparse.save_checkpoint(train(make(SparseAdam()), 1), tmp_path / "own")
    for folder in ("plain", "own"):
        with pytest.raises(ValueError, match="optimizer=False"):
            tf_sparse.load_checkpoint(make(tf_sparse.SparseAdagrad()), tmp_path / folder)


def test_the_config_gives_the_same_stacks_whatever_the_rates_have_become():
    rates = {"a": 0.5, "b": 0.25, "c": 0.25}
    given = {name: Table(3, 1, optimizer=SparseAdam(rate)) for name, rate in rates.items()}
    layer = tf_sparse.DistEmbeddingCollection({**given, "d": Table(3, 1)})
    layer.build()
    given["a"].optimizer.learning_rate = 0.25
    config = json.loads(json.dumps(layer.get_config()))
    assert "optimizer" not in dict(config["tables"])["d"]
    clone = type(layer).from_config(config)
    assert clone.optimizer_of("a") is not clone.optimizer_of("b") is clone.optimizer_of("c")
    assert pickle.loads(pickle.dumps(given["b"])).optimizer.learning_rate == 0.25


@pytest.mark.only_in_ci
def test_an_export_has_no_state_and_needs_no_config_of_a_schedule(tmp_path):
    class Steady(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1

    model, optimizer = lone_model(SparseAdam(Steady()), track_changes=True), SparseAdam()
    tf_sparse.export(loop(model, optimizer, 1), tmp_path / "export", updatable=True)
    tf_sparse.export_changes(loop(model, optimizer, 1, 1), tmp_path / "changes")
    shapes = [
        shape for _, shape in tf.train.list_variables(str(tmp_path / "export/variables/variables"))
    ]
    assert shapes.count([ROWS, 1]) == 1


@pytest.mark.only_in_ci
def test_a_backup_moves_to_another_strategy_and_the_monitor_counts_the_state(tmp_path):
    def backup():
        return tf_sparse.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)

    fit(build(lambda: keras.optimizers.Adam(0.1), mirrored(2)), 2, callbacks=[backup()])
    resumed = compiled()
    fit(resumed, 1, 2, epochs=2, callbacks=[backup(), tf_sparse.callbacks.TableMonitor()])
    assert_alike(outcome(resumed), twin())
    assert resumed.history.history["user/bytes"] == [3 * ROWS * WIDTH * 4]  # with Adam's two arrays
