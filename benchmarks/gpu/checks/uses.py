"""What else a program does on a GPU: files, exports, bad ids, and inputs that stay on the host."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import gpu_models as models
import keras
import numpy as np
import tensorflow as tf
from twins import assert_alike

import tf_sparse
from benchmarks.gpu import devices
from benchmarks.gpu.checks.models import MIXED, trained
from benchmarks.gpu.part import Checks, FailedError, Settings, cases

Jit = str | bool
SAVED = (*MIXED, "sharded_bags", "half")
WAYS = {
    "a checkpoint": models.by_checkpoint,
    "a Keras file": models.by_keras_file,
    "a weights file": models.by_weights_file,
}


def _folder() -> Path:
    return Path(tempfile.mkdtemp())  # The runner removes it.


@cache
def _model_to_save(jit: Jit) -> keras.Model:
    return trained(SAVED, "adam", jit_compile=jit)


def _resumes(jit: Jit, way: str) -> None:
    def fresh() -> keras.Model:
        copy = models.build(SAVED, models.OPTIONS["adam"]())
        copy.compile(copy.optimizer, "mse", jit_compile=jit)
        copy.optimizer.build(copy.trainable_weights)
        return copy

    model = _model_to_save(jit)
    copy = WAYS[way](model, fresh, _folder())
    models.fit(model)
    models.fit(copy)
    assert_alike(models.contents(copy), models.contents(model), 1e-6)


def _exports(jit: Jit, dtype: str) -> None:
    model, folder, ids = _model_to_save(jit), _folder(), models.data()[0]
    tf_sparse.export(model, folder / "export", table_dtype="int8" if dtype == "int8" else None)
    served = tf.saved_model.load(folder / "export")  # Its functions die with this object.
    assert_alike([served.serve(ids)], [model(ids)], 0.02 if dtype == "int8" else 1e-5)


def _ships_changes(jit: Jit) -> None:
    """The server is on the CPU, since on a GPU `update` cannot change a dynamic table."""
    model, folder, ids = _model_to_save(jit), _folder(), models.data()[0]
    tf_sparse.export(model, folder / "export", updatable=True)
    models.fit(model)
    tf_sparse.export_changes(model, folder / "1.npz")
    with tf.device("CPU:0"), np.load(folder / "1.npz") as entries:
        served = tf.saved_model.load(folder / "export")
        served.signatures["update"](**{name: tf.constant(entries[name]) for name in entries})
        answers = served.serve(ids)
    assert_alike([answers], [model(ids)])


def _refuses_a_bad_id(jit: Jit, kind: str) -> None:
    model = models.build([kind], models.OPTIONS["adam"]())
    model.compile(model.optimizer, "mse", jit_compile=jit)
    before, (ids, labels) = models.contents(model), models.data()
    ids[3, 1] = models.ROWS
    with np.testing.assert_raises_regex(tf.errors.InvalidArgumentError, str(models.ROWS)):
        model.train_on_batch(ids, labels)
    assert_alike(models.contents(model), before, 0)


def _predicts_uncompiled(jit: Jit) -> None:
    """Keras decides about XLA by itself for such a model, as for one tower of two."""
    whole, ids = _model_to_save(jit), models.data()[0]
    assert_alike([keras.Model(whole.input, whole.output).predict(ids, verbose=0)], [whole(ids)])


def _repeats_its_bits(batch: int, lookup: str) -> None:
    rows, width, bag, combiner = 50_000, 32, 16, "sum" if lookup == "pooled" else None
    random = np.random.default_rng(0)
    ids = random.zipf(1.1, (batch, bag)) % rows
    upstream = random.standard_normal((batch, 1 if combiner else bag, width), np.float32)
    layer, optimizer = (
        tf_sparse.DistEmbedding(rows, width, combiner=combiner),
        tf_sparse.SparseSGD(0.1),
    )
    layer.build()
    start, seen = layer.get_table(), set()

    @tf.function
    def step(ids: tf.Tensor, upstream: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            found = layer(ids)
        gradients = tape.gradient(found, layer.weights, tf.reshape(upstream, found.shape))
        optimizer.apply(gradients, layer.weights)

    for _ in range(20):
        layer.set_table(start)
        step(tf.constant(ids), tf.constant(upstream))
        seen.add(layer.get_table().tobytes())
    if len(seen) > 1:
        raise FailedError(f"20 runs gave {len(seen)} different tables.")
    expected = start.astype("float64")
    np.add.at(expected, ids, -0.1 * upstream)
    assert_alike([layer.get_table()], [expected], 2e-3)


def _trains_a_stock_embedding(jit: Jit) -> None:
    def table(device: str, jit_compile: Jit) -> Any:
        with tf.device(device):
            start = keras.initializers.Constant(np.linspace(-1, 1, 400).reshape(100, 4))
            layers = [keras.Input((3,), dtype="int64"), keras.layers.Embedding(100, 4, start)]
            model, optimizer = keras.Sequential(layers), tf_sparse.SparseAdam(0.05)
            model.compile(
                optimizer, lambda _, rows: keras.ops.sum(rows**2), jit_compile=jit_compile
            )
            ids, labels = models.data()
            model.fit(ids % 100, labels, models.BATCH, verbose=0, shuffle=False)
            return model.get_weights()

    assert_alike(table("GPU:0", jit), table("CPU:0", False))


def _learns_from(jit: Jit, source: str) -> None:
    features = tf.constant([["a", "a"], ["c", "a"]] * 8)
    ids = keras.Input((2,), dtype="string")
    layer: Callable[[Any], Any] = tf_sparse.DistEmbedding(50, 4, combiner="mean")
    if source == "ragged ids":
        features = tf.ragged.constant([[1, 2, 3], [], [4], [2, 2]] * 4, tf.int64)
        ids = keras.Input((None,), dtype="int64", ragged=True)
    elif source == "strings":
        layer = tf_sparse.DynamicEmbedding(100, 4, combiner="mean")
    found = layer(keras.layers.Hashing(50)(ids) if source == "hashed strings" else ids)
    model = keras.Model(ids, keras.layers.Dense(1)(found))
    model.compile(tf_sparse.SparseAdam(0.05), "mse", jit_compile=jit)
    data = tf.data.Dataset.from_tensor_slices((features, np.arange(16, dtype="float32") % 2))
    losses = model.fit(data.batch(4), epochs=8, verbose=0, shuffle=False).history["loss"]
    np.testing.assert_array_less(losses[-1], losses[0] / 2)


def checks(settings: Settings) -> Checks:
    devices.start_for_checks(settings)
    jit, batch = devices.default_jit(settings), 64 if settings.stand_in else 8192
    refusing = "plain", "sharded_bags", "host", "collection"
    sources = "ragged ids", "strings", "hashed strings"
    repeats = partial(_repeats_its_bits, batch)
    return {
        **cases(settings, "resuming from {}", partial(_resumes, jit), WAYS),
        **cases(settings, "an export, {}", partial(_exports, jit), ["float32", "int8"]),
        "a change file": partial(_ships_changes, jit),
        "predicting without `compile`": partial(_predicts_uncompiled, jit),
        **cases(settings, "a bad id, {}", partial(_refuses_a_bad_id, jit), refusing),
        **cases(settings, "the same bits in 20 runs, {}", repeats, ["unpooled", "pooled"]),
        **cases(settings, "learning from {}", partial(_learns_from, jit), sources),
        "our optimizer on a stock Embedding": partial(_trains_a_stock_embedding, jit),
    }
