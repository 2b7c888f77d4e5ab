"""One worker of the benchmark."""

from benchmarks.common import task  # isort: skip

import functools
import sys
from typing import Any

import click_model
import keras
import numpy as np
import tensorflow as tf
from clicks import COUNTS

import tf_sparse
from benchmarks.common.fixed_tables import tables_of
from benchmarks.common.workloads import BATCHES, LEARNING_RATE, Tables

INDEX, INTERFACE, WIDTH, BATCH = int(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:5])
task.keep_to_one_core(INDEX)
STRATEGY = tf_sparse.distribute.MultiWorkerMirroredStrategy()
WORKLOAD = Tables(26, 4_000_000, 1, WIDTH, BATCH)
ROWS = {f"table{index}": rows for index, rows in enumerate(WORKLOAD.rows)}
COMPRESSIONS = {
    "None": None,
    "Float16": tf_sparse.distribute.Float16(),
    "TopK": tf_sparse.distribute.TopK(0.01),
}


def optimizer_with(compression: str) -> keras.Optimizer:
    return tf_sparse.SparseAdagrad(
        LEARNING_RATE, row_wise=True, compression=COMPRESSIONS[compression]
    )


@functools.cache
def model_with(compression: str, wire_dtype: str | None) -> keras.Model:
    with STRATEGY.scope():
        ids = {name: keras.Input((), dtype="int64", name=name) for name in ROWS}
        model = click_model.build_model(ids, tables_of(ROWS, WIDTH, "stack", wire_dtype)(ids))
        model.compile(
            optimizer_with(compression), keras.losses.BinaryCrossentropy(from_logits=True)
        )
    return model


def worker_batches() -> tf.data.Dataset:
    ids = np.array([[ids for ids, _ in batch] for batch in WORKLOAD.bags()])
    counts, labels = WORKLOAD.counts_and_labels(COUNTS)
    columns = {"counts": counts, **{name: ids[:, i] for i, name in enumerate(ROWS)}}, labels
    share = keras.tree.map_structure(lambda column: column[:, INDEX::2], columns)
    return tf.data.Dataset.from_tensor_slices(share).cache().repeat()


def dense_bytes(compression: str) -> float:
    """Returns the bytes that a step sends for the gradients of the model's dense weights alone."""
    weights = [w for w in model_with("None", None).trainable_weights if "embeddings" not in w.name]
    with STRATEGY.scope():
        optimizer = optimizer_with(compression)

    def apply() -> None:
        optimizer.apply([tf.random.normal(w.shape, stddev=1e-6) for w in weights], weights)

    step = tf.function(lambda: STRATEGY.run(apply))
    step()
    before = task.bytes_sent(INTERFACE)
    for _ in range(50):
        step()
    return (task.bytes_sent(INTERFACE) - before) / 50


def main() -> None:
    batches = worker_batches()
    data = STRATEGY.distribute_datasets_from_function(lambda _: batches)
    for command, *arguments in task.requests():
        if command == "dense":
            task.answer(dense_bytes(*arguments))
            continue
        mark, marks = task.marker(INTERFACE)
        callbacks: list[Any] = [keras.callbacks.LambdaCallback(on_train_batch_end=mark)]
        model_with(*arguments).fit(
            data, steps_per_epoch=BATCHES + 1, verbose=0, callbacks=callbacks, shuffle=False
        )
        task.answer(np.diff(marks, axis=0).T.tolist())


if __name__ == "__main__":
    main()
