"""The timed models in Keras, on our tables or on stock ones."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click_model
import keras
import numpy as np
import tensorflow as tf
from clicks import COUNTS

import tf_sparse
from benchmarks.common.workloads import BATCHES, LEARNING_RATE
from benchmarks.compiled.models import Transformer
from benchmarks.fit import on_tensorflow as fit
from benchmarks.gpu import devices
from benchmarks.gpu.part import Settings
from benchmarks.gpu.timing.models import Timed

# Each kind's layer, and its table in a collection. A dynamic table has room for every id.
KINDS: dict[str, tuple[Any, Any]] = {
    "fixed": (tf_sparse.DistEmbedding, tf_sparse.Table),
    "dynamic": (tf_sparse.DynamicEmbedding, tf_sparse.DynamicTable),
    "stock": (keras.layers.Embedding, None),
}


def _dlrm(model: Timed, table: Any, options: dict[str, Any]) -> tuple[keras.Model, Any]:
    """Single ids come as one matrix, and bags as an input for each table."""
    names, batches = [f"table{index}" for index in range(len(model.rows))], model.id_batches()
    is_matrix = max(model.ids) == 1
    arrays = (
        {"ids": np.concatenate(batches, 2)} if is_matrix else dict(zip(names, batches, strict=True))
    )
    ids = {name: keras.Input(a.shape[2:], dtype="int64", name=name) for name, a in arrays.items()}
    if table:
        made = [table(rows, model.width, combiner="sum", **options) for rows in model.rows]
        tables = dict(zip(names, made, strict=True))
        vectors = tf_sparse.DistEmbeddingCollection(tables, output="stack")(ids.get("ids", ids))
    else:
        bags = keras.ops.split(ids["ids"], len(names), 1) if is_matrix else ids.values()
        layers = [keras.layers.Embedding(rows, model.width) for rows in model.rows]
        found = [layer(bag) for layer, bag in zip(layers, bags, strict=True)]
        pooled = found if is_matrix else [keras.ops.sum(rows, 1, keepdims=True) for rows in found]
        vectors = keras.ops.concatenate(pooled, 1)
    return click_model.build_model(ids, vectors), {"counts": model.counts(COUNTS), **arrays}


def _build(model: Timed, tables: str, options: dict[str, Any]) -> tuple[keras.Model, Any]:
    """Returns the network, and its inputs by batch."""
    layer, table = KINDS[tables]
    if model.head == "dlrm":
        return _dlrm(model, table, options)
    embedding = partial(layer, **options)
    if model.head == "transformer":
        sizes = model.rows[0], model.width, model.ids[0], model.batch, model.blocks, model.heads
        return Transformer(*sizes).build(embedding), model.id_batches()[0]
    return fit.build(model, embedding=embedding), tuple(model.id_batches())


def start(
    settings: Settings, tables: str, jit_compile: bool | None = None, **options: Any
) -> Callable[[Timed], Callable[[int], float]]:
    devices.start(settings)
    jit = devices.default_jit(settings) if jit_compile is None else jit_compile

    def prepare(model: Timed) -> Callable[[int], float]:
        network, inputs = _build(model, tables, options)
        optimizer = keras.optimizers.Adagrad if tables == "stock" else tf_sparse.SparseAdagrad
        network.compile(optimizer(LEARNING_RATE), "mse", jit_compile=jit)
        data = fit.repeated((inputs, model.labels())).prefetch(4)
        run = partial(_run, network, data)
        run(BATCHES // 2)  # so that a dynamic table has met every batch
        return run

    return prepare


def _run(network: keras.Model, data: tf.data.Dataset, steps: int) -> float:
    """Returns the seconds of a step in the second epoch, which leaves out the start of `fit`.

    Keras fetches the loss before it ends an epoch, and so waits for the card.
    """
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    options = {"steps_per_epoch": steps, "verbose": 0, "shuffle": False, "callbacks": [clock]}
    losses = network.fit(data, epochs=2, **options).history["loss"]
    if not np.isfinite(losses).all():
        raise FloatingPointError(f"The losses are {losses}.")
    return (ends[1] - ends[0]) / steps
