"""The contenders that run on TensorFlow."""

import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import click_model
import keras
import tensorflow as tf
from clicks import COUNTS

import tf_sparse
from benchmarks.common.fixed_tables import tables_of
from benchmarks.common.workloads import BATCHES, LEARNING_RATE, Tables


def _rows(workload: Tables) -> dict[str, int]:
    return {f"table{index}": rows for index, rows in enumerate(workload.rows)}


def _batches(workload: Tables, padded: bool = False) -> list[dict[str, Any]]:
    def tensor(ids: Any, lengths: Any) -> Any:
        if workload.bag == 1:
            return tf.constant(ids)
        ragged = tf.RaggedTensor.from_row_lengths(ids, lengths)
        return (ragged + 1).to_tensor(shape=(None, 50)) if padded else ragged

    names = _rows(workload)
    return [
        {n: tensor(*bags) for n, bags in zip(names, batch, strict=True)}
        for batch in workload.bags()
    ]


def ours(task: str, workload: Tables) -> Callable[[int], None]:
    is_model = task.startswith("dlrm")
    layer = tables_of(_rows(workload), workload.width, "stack" if is_model else "dict")
    optimizer = tf_sparse.SparseAdagrad(LEARNING_RATE, row_wise=task == "row_wise")
    if is_model:
        return _fit(layer, optimizer, workload, stock=False)
    layer.build()
    if task != "lookup":
        optimizer.build(layer.weights)
    batches = _batches(workload)
    upstream = dict(zip(batches[0], map(tf.constant, workload.gradient()), strict=True))

    def train(features: Mapping[str, Any]) -> Any:
        with tf.GradientTape() as tape:
            pooled = layer(features)
        optimizer.apply(tape.gradient(pooled, layer.weights, upstream), layer.weights)
        return pooled

    shape = [workload.batch]
    spec = (
        tf.TensorSpec(shape, tf.int64)
        if workload.bag == 1
        else tf.RaggedTensorSpec([*shape, None], tf.int64)
    )
    step = tf.function(
        layer.__call__ if task == "lookup" else train, [dict.fromkeys(upstream, spec)]
    )
    return lambda batch: step(batches[batch])


def stock_keras(task: str, workload: Tables) -> Callable[[int], None]:
    """Returns a step with Keras's Embedding, which cannot pool ragged ids and gets padded bags."""

    def look_up(ids: Mapping[str, Any]) -> Any:
        pooled = []
        for name, rows in _rows(workload).items():
            found = keras.layers.Embedding(rows + 1, workload.width)(ids[name])
            if workload.bag > 1:
                real = keras.ops.cast(keras.ops.not_equal(ids[name], 0), "float32")
                found = keras.ops.einsum("bik,bi->bk", found, real)
            pooled.append(found)
        return keras.ops.stack(pooled, 1)

    return _fit(look_up, keras.optimizers.Adagrad(LEARNING_RATE), workload, stock=True)


def _fit(look_up: Any, optimizer: Any, workload: Tables, stock: bool) -> Callable[[int], None]:
    """Each call lets one `fit`, which runs in a thread of its own, do one more step."""
    shape, ragged = (() if workload.bag == 1 else (None,)), workload.bag > 1 and not stock
    ids = {n: keras.Input(shape, dtype="int64", ragged=ragged, name=n) for n in _rows(workload)}
    features = _batches(workload, padded=stock)
    if workload.bag == 1 and not stock:
        ids = {"ids": keras.Input((workload.count,), dtype="int64", name="ids")}
        features = [{"ids": tf.stack(list(batch.values()), 1)} for batch in features]
    model = click_model.build_model(ids, look_up(ids.get("ids", ids)))
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    counts, labels = workload.counts_and_labels(COUNTS)
    batches = [
        tf.data.Dataset.from_tensors(({"counts": counts[i], **batch}, labels[i]))
        for i, batch in enumerate(features)
    ]
    data = (
        tf.data.Dataset.choose_from_datasets(batches, tf.data.Dataset.range(BATCHES))
        .cache()
        .repeat()
    )
    begin: queue.Queue[None] = queue.Queue()
    done: queue.Queue[float] = queue.Queue()

    class Pace(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            done.put(float(logs["loss"]))
            begin.get()

    options = {"steps_per_epoch": 10**6, "shuffle": False, "verbose": 0, "callbacks": [Pace()]}
    threading.Thread(target=model.fit, args=[data], kwargs=options, daemon=True).start()
    done.get(timeout=600)

    def step(_batch: int) -> None:
        begin.put(None)
        done.get(timeout=600)

    return step
