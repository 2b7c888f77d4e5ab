"""Times the steps of one `fit`, which goes on in a thread of its own whenever it is asked to."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.common.workloads import LEARNING_RATE
from benchmarks.fit.models import RUN, STEPS, Model


class _WithoutStep(keras.Model):
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        self.metrics[0].update_state(data[1][0, 0])
        return {"loss": self.metrics[0].result()}


def _separate(model: Model, embedding: Callable[..., Any]) -> tuple[Any, keras.KerasTensor]:
    inputs = [keras.Input((ids,), dtype="int64") for ids in model.ids]
    found = [
        embedding(rows, model.width)(ids) for rows, ids in zip(model.rows, inputs, strict=True)
    ]
    if model.head == "linear":
        return inputs, keras.layers.Flatten()(keras.layers.Concatenate()(found))
    return inputs, keras.ops.sum(found[0] * found[1], 2)


def _scored(model: Model) -> tuple[Any, keras.KerasTensor]:
    inputs = [keras.Input((ids,), dtype="int64") for ids in model.ids]
    first, second = (tf_sparse.DistEmbedding(rows, model.width) for rows in model.rows)
    return inputs, second(inputs[1], queries=keras.layers.Flatten()(first(inputs[0])))


def _joined(model: Model) -> tuple[Any, keras.KerasTensor]:
    ids = keras.Input((len(model.rows),), dtype="int64")
    tables = {f"field{i}": tf_sparse.Table(rows, model.width) for i, rows in enumerate(model.rows)}
    return ids, tf_sparse.DistEmbeddingCollection(tables, output="concat")(ids)


def build(
    model: Model,
    kind: type[keras.Model] = keras.Model,
    embedding: Callable[..., Any] = tf_sparse.DistEmbedding,
) -> keras.Model:
    """`embedding` makes the layers of the form "separate"."""
    if model.form == "separate":
        inputs, found = _separate(model, embedding)
    else:
        inputs, found = {"scored": _scored, "joined": _joined}[model.form](model)
    if model.head == "linear":
        return kind(inputs, keras.layers.Dense(1)(found))
    return kind(inputs, keras.ops.mean(found, 1, keepdims=True))


def repeated(batches: Any) -> tf.data.Dataset:
    """With autotuning, closing an iterator can block for seconds."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(batches).cache().repeat().with_options(options)


def dataset(model: Model) -> tf.data.Dataset:
    ids = model.id_batches()
    inputs = np.concatenate(ids, 2) if model.form == "joined" else tuple(ids)
    return repeated((inputs, model.labels()))


def ours(task: str, model: Model) -> Callable[[int], None]:
    """`task` is "fit", "grouped" for `steps_per_execution`, or "empty" for a step without work."""
    network = build(model, _WithoutStep if task == "empty" else keras.Model)
    optimizer = tf_sparse.SparseAdagrad(LEARNING_RATE)
    network.compile(optimizer, "mse", steps_per_execution=RUN if task == "grouped" else 1)
    asked: queue.SimpleQueue[None] = queue.SimpleQueue()
    done: queue.SimpleQueue[None] = queue.SimpleQueue()

    class Turns(keras.callbacks.Callback):
        """Runs an epoch when asked, overhead included. Like a plain `fit`, has no batch hooks."""

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            asked.get()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            done.put(None)

    options = {
        "epochs": 10**9,
        "steps_per_epoch": STEPS,
        "verbose": 0,
        "shuffle": False,
        "callbacks": [Turns()],
    }
    threading.Thread(target=network.fit, args=[dataset(model)], kwargs=options, daemon=True).start()

    def run(_: int) -> None:
        asked.put(None)
        done.get(timeout=600)

    return run
