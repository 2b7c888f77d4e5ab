"""Runs with `skip_non_finite` that meet bad batches, and twins without it that never saw them."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from tf_sparse.cluster.compression import Residual
from tf_sparse.tables.shard import Shard

BATCH = 4


def build(optimizer, strategy=None):
    """Has a sharded table, a dynamic one whose keys wait, expire and are evicted, and a head.

    `optimizer` makes one. A table's gradient is scaled by that table's column of `factors`.
    """
    start = keras.initializers.RandomNormal(0, 0.5, 1)
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids, factors = keras.Input((2,), dtype="int64"), keras.Input((3,))
        fixed = tf_sparse.DistEmbedding(12, 2, start, combiner="mean", num_shards=2)
        keys = tf_sparse.DynamicEmbedding(24, 2, start, min_count=2, ttl=3, name="keys")
        head = keras.layers.Dense(1, kernel_initializer=start)
        # Each part's gradient can go bad alone, since no other passes through its factor.
        rows = keras.ops.sum(fixed(ids), 1), keras.ops.sum(keys(ids[:, 0]), 1)
        parts = keras.ops.stack([*rows, head(keras.ops.cast(ids, "float32"))[:, 0]], 1)
        model = keras.Model([ids, factors], keras.ops.sum(parts * factors, 1))
        model.compile(optimizer(), lambda labels, outputs: labels * outputs)
    return model


def batch(seed, bad=None):
    """`bad` is the number of a part and its factor, for the last example alone.

    That example's key is in every batch twice, and so has a row from the first update on.
    """
    random = np.random.default_rng(seed)
    ids, factors = random.integers(0, 12, (BATCH, 2)), random.normal(size=(BATCH, 3))
    ids[-2:, 0] = 5
    if bad:
        factors[-1, bad[0]] = bad[1]
    return (ids, factors.astype("float32")), random.normal(size=BATCH).astype("float32")


FAULTS = [(0, np.nan), (1, np.inf), (2, np.nan), (0, -1e30)]
GOOD = [batch(seed) for seed in range(5)]
MIXED = [GOOD[0], GOOD[1], *(batch(9 + i, fault) for i, fault in enumerate(FAULTS)), *GOOD[2:]]


def fit(model, batches):
    data = tf.data.Dataset.from_tensor_slices(
        tf.nest.map_structure(lambda *parts: np.stack(parts), *batches)
    )
    model.fit(data, verbose=0, shuffle=False)
    return model


def everything(model):
    """Returns this process's weights, state and keys."""
    keys = model.get_layer("keys")
    found = [keys.keys(), keys.stats()]
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for variable in (*model.weights, *inner.variables):
        if isinstance(variable, Residual):
            found += [part.numpy() for part in variable.parts().values()]
        elif isinstance(variable, Shard):
            found.append(variable.variable.numpy())
        else:
            found.append(variable.numpy())
    return found


def run_and_twin(optimizer, strategy=None, fit=fit):
    """Returns the count of skipped steps, and `everything` of both. `optimizer` takes keywords."""
    model = fit(build(lambda: optimizer(skip_non_finite=True), strategy), MIXED)
    twin = fit(build(optimizer, strategy), GOOD)
    return model.optimizer.skipped_steps, everything(model), everything(twin)


def assert_as_if_never_seen(skipped, found, of_twin):
    assert skipped == len(FAULTS)
    np.testing.assert_equal(found, of_twin)
