"""One task of the benchmark's cluster. The chief trains a turn for each line that it reads."""

from benchmarks.common import task  # isort: skip

import os
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.common.workloads import BATCHES, Workload

os.environ["GRPC_FAIL_FAST"] = "use_caller"
KIND, ROWS, HIDDEN, BATCH, STEPS = sys.argv[1], *map(int, sys.argv[2:6])

if KIND == "tf-keras":
    import tf_keras as keras
else:
    import keras

    import tf_sparse

IDS, WIDTH = 32 * BATCH, 64
RUN = 10  # steps_per_execution, as TensorFlow's guide advises for parameter servers


def build(embedding: Any) -> Any:
    ids = keras.Input((IDS // BATCH,), dtype="int64")
    hidden = keras.layers.Flatten()(embedding(ROWS, WIDTH)(ids))
    if HIDDEN:
        hidden = keras.layers.Dense(HIDDEN, "relu")(hidden)
    return keras.Model(ids, keras.layers.Dense(1)(hidden))


def lead(resolver: Any) -> None:
    ids = np.reshape(Workload(ROWS, WIDTH, IDS, 1.05).id_batches(seed=0), (BATCHES, BATCH, -1))
    labels = np.random.default_rng(0).normal(size=(BATCHES, BATCH, 1)).astype("float32")

    def batches(_: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices((ids, labels)).shuffle(BATCHES).repeat()

    class Turns(keras.callbacks.Callback):
        """A turn is an epoch, so that nothing is traced twice."""

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            next(task.requests())
            self.start = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            task.answer(time.perf_counter() - self.start)

    options: dict[str, Any] = {
        "epochs": 1000,
        "steps_per_epoch": STEPS,
        "callbacks": [Turns()],
        "verbose": 0,
    }
    if KIND == "tf-keras":
        servers = resolver.cluster_spec().num_tasks("ps")
        partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=servers)
        with tf.distribute.ParameterServerStrategy(resolver, partitioner).scope():
            model = build(keras.layers.Embedding)
            model.compile(keras.optimizers.legacy.Adagrad(0.01), "mse", steps_per_execution=RUN)
        model.fit(keras.utils.experimental.DatasetCreator(batches), **options)
    else:
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        with strategy.scope():
            model = build(tf_sparse.DistEmbedding)
            model.compile(tf_sparse.SparseAdagrad(0.01), "mse", steps_per_execution=RUN)
        waits = 2 if KIND == "synchronous" else 1
        limit = 10**9 if KIND == "in turn" else None  # any limit makes pushes take turns
        tf_sparse.distribute.ParameterServerTrainer(model, strategy, waits, limit).fit(
            batches, **options
        )


def main() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "chief":
        lead(resolver)
    else:
        tf.distribute.Server(
            resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc"
        ).join()


if __name__ == "__main__":
    main()
