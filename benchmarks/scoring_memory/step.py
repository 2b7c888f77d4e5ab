"""One measurement, which needs a process to itself."""

import keras
import numpy as np

import tf_sparse
from benchmarks.common import memory

ROWS, BATCH, MIB = 100_000, 2048, 2**20


def added_by_a_step(count: int, width: int, fused: bool) -> float:
    """Returns the MiB at the step's peak, above a process that has taken steps of a few ids."""
    users, items = (keras.Input(shape, dtype="int64") for shape in ((), (None,)))
    queries, table = (tf_sparse.DistEmbedding(ROWS, width) for _ in range(2))
    if fused:
        scores = table(items, queries=queries(users))
    else:
        scores = keras.ops.einsum("bkd,bd->bk", table(items), queries(users))
    model = keras.Model([users, items], keras.ops.mean(scores, 1))
    model.compile(tf_sparse.SparseAdagrad(), "mse")
    random = np.random.default_rng(0)
    for shape in ((2, 2), (3, 3), (BATCH, count)):  # the second traces the step for any shape
        inputs = [random.integers(ROWS, size=size) for size in (shape[0], shape)]
        memory.reset_peak()
        before = memory.resident()
        model.train_on_batch(inputs, np.zeros(shape[0], "float32"))
    return (memory.peak() - before) / MIB
