"""Saving, loading and exporting on the stand-in GPUs. gpu/test_stand_in.py runs this."""

import exported
import gpu_models as models
import keras
import numpy as np
import pytest
import stand_in
import tensorflow as tf
from gpu_models import (
    FIXED_KINDS,
    KINDS,
    OPTIONS,
    ROWS,
    by_checkpoint,
    by_keras_file,
    by_weights_file,
)
from sampling import EVERY_CASE
from twins import assert_alike

import tf_sparse

pytestmark = pytest.mark.usefixtures("no_faults")
MIB = 2**20
UNLIKE_IN_STORAGE = ["plain", "sharded", "half", "host", "collection"]


def by_arrays(model, fresh, folder):
    (copy := fresh()).set_weights(model.get_weights())
    copy.optimizer.set_weights([variable.numpy() for variable in model.optimizer.variables])
    return copy


def by_tensorflow(model, fresh, folder):
    path = tf.train.Checkpoint(model).write(folder / "tensorflow")
    tf.train.Checkpoint(copy := fresh()).read(path).assert_existing_objects_matched()
    return copy


def built(kinds):
    model = models.build(kinds, OPTIONS["adam"]())
    model.optimizer.build(model.trainable_weights)
    return model


def everything(model):
    state = [v for v in model.optimizer.variables if not v.name.startswith("dynamic")]
    return [*models.contents(model), *(variable.numpy() for variable in state)]


@pytest.mark.parametrize(
    ("kinds", "ways"),
    [
        (KINDS, [by_checkpoint, by_keras_file, by_weights_file]),
        (FIXED_KINDS if EVERY_CASE else UNLIKE_IN_STORAGE, [by_arrays, by_tensorflow]),
    ],
    ids=["all", "fixed"],
)
@pytest.mark.sampled
def test_saving_and_loading(kinds, ways, form, tmp_path):
    model = built(kinds)
    models.fit(model)
    for way in ways:
        assert_alike(everything(way(model, lambda: built(kinds), tmp_path)), everything(model), 0)
    with tf.device("CPU:0"):
        twin = by_checkpoint(model, lambda: built(kinds), tmp_path)
        expected = twin(ids := models.data()[0])
    assert_alike(everything(twin), everything(model), 0)
    if kinds is KINDS:
        tf_sparse.export(model, tmp_path / "export")
        loaded = tf.saved_model.load(tmp_path / "export")
        assert_alike([loaded.serve(ids)], [expected])


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.sampled
def test_a_host_table_stays_off_the_gpu(shards, form, tmp_path):
    def fresh():
        start = keras.initializers.Orthogonal()  # which is called on the whole table
        table = tf_sparse.DistEmbedding(ROWS, 64, start, num_shards=shards, placement="host")
        model = keras.Sequential([keras.Input((3,), dtype="int64"), table, keras.layers.Flatten()])
        model.add(keras.layers.Dense(1))
        model.compile(tf_sparse.SparseAdam(use_ema=True), "mse")
        model.optimizer.build(model.trainable_weights)
        return model

    with stand_in.memory_limit(MIB), stand_in.counting() as counters:  # a shard has 3.7 or more
        model = fresh()
        table, ids = model.layers[0], models.data()[0]
        models.fit(
            model, callbacks=[keras.callbacks.EarlyStopping("loss", restore_best_weights=True)]
        )
        table.set_table(table.get_table())
        table.set_rows(ids, table.get_rows(ids))
        table.reset_rows(ids)
        assert repr(table.weights[0]) and np.asarray(table.weights[0]).any()
        for way in (by_checkpoint, by_keras_file, by_weights_file, by_arrays, by_tensorflow):
            assert_alike(way(model, fresh, tmp_path).get_weights(), model.get_weights(), 0)
        tf_sparse.export(model, tmp_path / "small", table_dtype="int8", updatable=True)
        tf_sparse.export_changes(model, tmp_path / "1.npz")
        tf_sparse.export(model, tmp_path / "export")
        with tf.device("CPU:0"):
            loaded = tf.saved_model.load(tmp_path / "export")
        assert_alike([loaded.serve(ids)], [model(ids)])
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tf_sparse.DistEmbedding(ROWS, 64).build()
    assert counters["largest allocation"] < MIB / 4


@pytest.mark.only_in_ci  # keys_on_stand_in.py ships from one GPU
def test_changes_ship_from_the_gpus(tmp_path):
    exported.ship_for_two_days(exported.changing(stand_in.mirrored()), tmp_path)
    exported.assert_shipped(tmp_path)
