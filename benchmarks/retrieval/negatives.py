"""A whole `fit` step under a sampled softmax, on a table that is full."""

import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.common.contender import REST_SECONDS
from benchmarks.common.workloads import Workload
from benchmarks.retrieval.on_tensorflow import holding

WIDTH, BATCH, NEGATIVES, EPOCH_SEEDS = 64, 1024, 256, 16


class NextItem(keras.Model):
    """An item's row, through one dense layer, must pick the item that came after it."""

    def __init__(self, items: Any, sampling: dict[str, Any]) -> None:
        super().__init__()
        self.items, self.dense, self._sampling = items, keras.layers.Dense(WIDTH), sampling

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.dense(self.items(ids))

    def compute_loss(self, x: Any, y: tf.Tensor, y_pred: tf.Tensor, *_: Any, **__: Any) -> Any:
        losses = tf_sparse.sampled_softmax_loss(self.items, y_pred, y, NEGATIVES, **self._sampling)
        return tf.reduce_mean(losses)


class Trainer:
    def __init__(self, kind: str, rows: int, power: float) -> None:
        vectors = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32) / 20
        items, workload = holding(kind, vectors), Workload(rows, WIDTH, 2 * BATCH, 1.05)
        ids = np.concatenate([workload.id_batches(seed) for seed in range(EPOCH_SEEDS)])
        sampling: dict[str, Any] = {"power": power}
        if kind == "dynamic":
            ids = items.keys()[ids]
        elif power:
            sampling["counts"] = tf.constant(1 + np.bincount(ids.ravel(), minlength=rows))
        options = tf.data.Options()
        options.autotune.enabled = False
        data = tf.data.Dataset.from_tensor_slices((ids[:, :BATCH], ids[:, BATCH:]))
        self._data, self._model = data.with_options(options), NextItem(items, sampling)
        self._model.compile(tf_sparse.SparseAdagrad(0.05))

    def milliseconds(self) -> float:
        """Returns the mean time of a step in one epoch."""
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        self._model.fit(self._data, shuffle=False, verbose=0)
        return 1000 * (time.perf_counter() - start) / len(self._data)
