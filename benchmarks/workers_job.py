"""One worker of a job in workers.py. It takes requests and gives answers as lines of JSON."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # libraries print
KIND, ROWS, INDEX, WORKERS = sys.argv[1], *map(int, sys.argv[2:5])
TOGETHER = WORKERS > 1 and KIND != "apart"
CORES = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {CORES[INDEX % len(CORES)]})

import memory  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from workloads import BATCHES, Workload  # noqa: E402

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
    tf.zeros(1)
    answer(memory.resident())
    with strategy.scope():
        ids = keras.Input((FEATURES,), dtype="int64")
        hidden = keras.layers.Flatten()(embedding(ROWS, WIDTH)(ids))
        model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dense(HIDDEN, "relu")(hidden)))
        model.compile(optimizer(0.01), "mse")
        if KIND != "tf-keras":
            model.optimizer.build(model.trainable_weights)
    answer(memory.peak())
    return strategy, (keras, model)


def answer(value: Any) -> None:
    print(json.dumps(value), file=ANSWERS, flush=True)


def loopback_bytes() -> int:
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.split(":")[1].split()[0])


def main() -> None:
    strategy, (keras, model) = build()
    batches = Workload(ROWS, WIDTH, BATCH * FEATURES, 1.05).id_batches(seed=INDEX)
    labels = np.random.default_rng(INDEX).normal(size=(BATCHES, BATCH, 1)).astype("float32")
    own = tf.data.Dataset.from_tensor_slices(
        (np.reshape(batches, (BATCHES, BATCH, FEATURES)), labels)
    ).repeat()
    data = strategy.distribute_datasets_from_function(lambda _: own) if TOGETHER else own

    for line in sys.stdin:
        command, *arguments = json.loads(line)
        if command == "fit":
            marks: list[tuple[float, int]] = []

            def mark(batch: int, logs: Any, marks: list[tuple[float, int]] = marks) -> None:
                float(logs["loss"])  # the step is over
                marks.append((time.perf_counter(), loopback_bytes()))

            callback = (
                keras.callbacks.LambdaCallback(on_batch_end=mark)
                if KIND == "tf-keras"
                else keras.callbacks.LambdaCallback(on_train_batch_end=mark)
            )
            model.fit(
                data, steps_per_epoch=BATCHES + 1, verbose=0, callbacks=[callback], shuffle=False
            )
            answer(np.diff(marks, axis=0).T.tolist())
        elif command == "needed":
            # Each distinct remote row comes in, and its gradient goes out.
            remote = np.mean([np.sum(np.unique(ids) % WORKERS != INDEX) for ids in batches])
            dense = sum(int(np.prod(w.shape)) for w in model.weights if "embeddings" not in w.name)
            answer([2 * 4 * WIDTH * remote, 2 * 4 * dense * (WORKERS - 1) / WORKERS])
        else:
            import tf_sparse

            memory.reset_peak()
            before, start = memory.resident(), time.perf_counter()
            getattr(tf_sparse, command)(model, *arguments)
            answer([memory.peak() - before, time.perf_counter() - start])


if __name__ == "__main__":
    main()
