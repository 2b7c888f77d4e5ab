"""One worker of the benchmark."""

from benchmarks.common import task  # isort: skip

import functools
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.common import memory
from benchmarks.common.workloads import BATCHES, Workload

KIND, ROWS, INDEX, WORKERS = sys.argv[1], *map(int, sys.argv[2:5])
TOGETHER = WORKERS > 1 and KIND != "apart"
task.keep_to_one_core(INDEX)
FEATURES, WIDTH, BATCH, HIDDEN = 26, 64, 2048, 256


def build() -> tuple[Any, Any]:
    if KIND == "tf-keras":
        import tf_keras as keras

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        embedding, optimizer = keras.layers.Embedding, keras.optimizers.legacy.Adagrad
    else:
        import keras

        import tf_sparse

        strategy = (
            tf_sparse.distribute.MultiWorkerMirroredStrategy()
            if TOGETHER
            else tf.distribute.get_strategy()
        )
        embedding, optimizer = tf_sparse.DistEmbedding, tf_sparse.SparseAdagrad
        if KIND == "half":
            embedding = functools.partial(embedding, wire_dtype="bfloat16")
            optimizer = functools.partial(optimizer, compression=tf_sparse.distribute.Float16())
    tf.zeros(1)
    task.answer(memory.resident())
    with strategy.scope():
        ids = keras.Input((FEATURES,), dtype="int64")
        hidden = keras.layers.Flatten()(embedding(ROWS, WIDTH)(ids))
        model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dense(HIDDEN, "relu")(hidden)))
        model.compile(optimizer(0.01), "mse")
        if KIND != "tf-keras":
            model.optimizer.build(model.trainable_weights)
    task.answer(memory.peak())
    return strategy, (keras, model)


def bare_collectives(strategy: Any, rows: int, dense: int) -> Callable[[], list[float]]:
    """Returns what times a step's collectives by themselves, on tensors of a step's sizes."""
    from tf_sparse.cluster.collectives import padded_size
    from tf_sparse.cluster.workers import Workers

    workers, block = Workers.of(strategy), int(padded_size(rows))
    shapes = [*2 * [(1, 32, tf.int64)], (block, 1, tf.int64)]  # two headers, and a lookup's ids
    shapes += [(block, WIDTH, tf.float32), (block, WIDTH + 2, tf.float32)]  # the last with ids
    grids = [tf.ones([WORKERS, length, width], dtype) for length, width, dtype in shapes]
    gradient = tf.ones([dense])

    @tf.function(autograph=False)
    def step() -> list[tf.Tensor]:
        swapped = [workers.exchange(lambda c, grid=grid: c.all_to_all(grid)) for grid in grids]  # type: ignore[misc]
        return [*swapped, workers.add_up(gradient)]

    return lambda: timeit.repeat(step, number=1, repeat=BATCHES)


def main() -> None:
    strategy, (keras, model) = build()
    batches = Workload(ROWS, WIDTH, BATCH * FEATURES, 1.05).id_batches(seed=INDEX)
    labels = np.random.default_rng(INDEX).normal(size=(BATCHES, BATCH, 1)).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices(
        (np.reshape(batches, (BATCHES, BATCH, FEATURES)), labels)
    ).repeat()
    data = strategy.distribute_datasets_from_function(lambda _: dataset) if TOGETHER else dataset
    # Each distinct remote row comes in, and its gradient goes out.
    remote = np.mean([np.sum(np.unique(ids) % WORKERS != INDEX) for ids in batches])
    dense = sum(int(np.prod(w.shape)) for w in model.weights if "embeddings" not in w.name)
    floor = functools.cache(lambda: bare_collectives(strategy, int(remote), dense))

    for command, *arguments in task.requests():
        if command == "fit":
            mark, marks = task.marker("lo")
            callback = (
                keras.callbacks.LambdaCallback(on_batch_end=mark)
                if KIND == "tf-keras"
                else keras.callbacks.LambdaCallback(on_train_batch_end=mark)
            )
            model.fit(
                data, steps_per_epoch=BATCHES + 1, verbose=0, callbacks=[callback], shuffle=False
            )
            task.answer(np.diff(marks, axis=0).T.tolist())
        elif command == "needed":
            task.answer([2 * 4 * WIDTH * remote, 2 * 4 * dense * (WORKERS - 1) / WORKERS])
        elif command == "floor":
            task.answer(floor()())
        else:
            import tf_sparse

            memory.reset_peak()
            before, start = memory.resident(), time.perf_counter()
            getattr(tf_sparse, command)(model, *arguments)
            task.answer([memory.peak() - before, time.perf_counter() - start])


if __name__ == "__main__":
    main()
