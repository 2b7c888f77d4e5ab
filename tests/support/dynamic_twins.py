"""Dynamic tables, and a twin with fixed ones over a vocabulary. They must train alike."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf
import thrift

import tf_sparse
from tf_sparse import LossScaleOptimizer, SparseAdagrad, SparseAdam, SparseSGD

ENDS = [0, -1, 2**63 - 1, -(2**63)]
# Read as float64, some of these are denormal, infinite or a signalling NaN.
KEYS = np.array([*ENDS, 1, 2, 0x7FF << 52, (0x7FF << 52) + 1, *(np.arange(1, 13) << 32)])
BATCH = 12

OPTIMIZERS = {
    "adam": lambda: SparseAdam(0.02, bias_correction="per_row", use_ema=True, ema_momentum=0.5),
    "adagrad": lambda: SparseAdagrad(
        0.05, row_wise=True, duplicates="mean", clipnorm=0.8, gradient_accumulation_steps=3
    ),
    "sgd": lambda: LossScaleOptimizer(SparseSGD(0.01, 0.5, weight_decay=0.1, global_clipnorm=9.0)),
}
# The layer of each dynamic table, and its name there.
TABLES = [("plain",), ("bags",), ("many", "a"), ("many", "b")]


def call(model, table, method, *arguments):
    return getattr(model.get_layer(table[0]), method)(*table[1:], *arguments)


def build(optimizer, strategy=None, dynamic=True, capacity=200, loss=None, **options):
    """A reused layer, a pooled one, and a collection with a shared table and a fixed one."""

    def table(kinds, seed, **keywords):
        start = keras.initializers.RandomNormal(0, 0.3, seed)
        if dynamic:
            return kinds[0](capacity, 4, start, **keywords, **options)
        return kinds[1](len(KEYS), 4, start, **keywords)

    layers = tf_sparse.DynamicEmbedding, tf_sparse.DistEmbedding
    tables = tf_sparse.DynamicTable, tf_sparse.Table
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids = keras.Input((4,), dtype="int64")
        plain = table(layers, 1, name="plain", embeddings_regularizer="l2")
        bags = table(layers, 2, name="bags", combiner="mean")
        many = tf_sparse.DistEmbeddingCollection(
            {
                "a": table(tables, 3, combiner="sqrtn"),
                "b": table(tables, 4),
                "fixed": tf_sparse.Table(3, 4, keras.initializers.RandomNormal(seed=5)),
            },
            {"a": "a", "also a": "a", "b": "b", "fixed": "fixed"},
            name="many",
        )
        found = many({"a": ids[:, :3], "also a": ids[:, 1], "b": ids[:, 2], "fixed": ids[:, 3]})
        hidden = plain(ids[:, 0]) * keras.ops.sum(plain(ids[:, 1:3]), 1) + bags(ids[:, :3])
        hidden += found["a"] * found["also a"] + found["b"] + found["fixed"]
        start = keras.initializers.GlorotUniform(6)
        model = keras.Model(
            ids, keras.layers.Dense(1, kernel_initializer=start, name="head")(hidden)
        )
        # Under a mean, Keras would weigh a replica's short batch like a full one.
        model.compile(optimizer(), loss or keras.losses.MeanSquaredError(reduction="sum"))
    return model


def twin(optimizer, **options):
    """It starts from the rows that the dynamic tables would give their keys."""
    model = build(optimizer, dynamic=False, **options)
    for seed, table in enumerate(TABLES, 1):
        layer = tf_sparse.DynamicEmbedding(1, 4, keras.initializers.RandomNormal(0, 0.3, seed))
        call(model, table, "set_table", layer(KEYS, training=True))
    return model


def data(dynamic=True):
    """The last batch has one example, so all replicas but one get none."""
    random = np.random.default_rng(0)
    ids = random.zipf(1.2, (3 * BATCH + 1, 4)) % [*[len(KEYS)] * 3, 3]
    ids[: len(KEYS), :3] = np.arange(len(KEYS))[:, None]
    if dynamic:
        ids[:, :3] = KEYS[ids[:, :3]]
    return ids, random.normal(size=(len(ids), 1)).astype("float32")


@thrift.one_trace()
def fit(model, epochs=3, dynamic=True):
    model.fit(*data(dynamic), BATCH, epochs, verbose=0, shuffle=False)
    return model


def outcome(model, dynamic=True):
    ids = KEYS if dynamic else np.arange(len(KEYS))
    rows = [call(model, table, "get_rows", ids) for table in TABLES]
    return [
        *rows,
        model.get_layer("many").get_table("fixed"),
        *model.get_layer("head").get_weights(),
    ]


@functools.cache
def trained_twin(name):
    model = twin(OPTIMIZERS[name])
    model.run_eagerly = True  # so few steps take less time than tracing them
    return outcome(fit(model, dynamic=False), dynamic=False)


def contents(model):
    """All that a user can see of the dynamic tables."""
    keys = [call(model, table, "keys") for table in TABLES]
    rows = [call(model, table, "get_rows", held) for table, held in zip(TABLES, keys, strict=True)]
    return keys, rows, [call(model, table, "stats") for table in TABLES]


def churning(strategy=None, **options):
    """Its tables admit and expire keys on `stream`. The files in fixtures/formats depend on it."""
    options = {"capacity": 60, "min_count": 2, "ttl": 9, **options}
    return build(lambda: SparseAdam(0.02, bias_correction="per_row"), strategy, **options)


def stream(day, steps=12):
    random = np.random.default_rng(day)
    drift = (np.arange(steps * BATCH) // 3 + 40 * day)[:, None]
    ids = (drift + random.zipf(1.5, (steps * BATCH, 4)) % 9) * -(3**30)
    ids[:, 3] %= 3
    return ids, random.normal(size=(len(ids), 1)).astype("float32")


def train_on(model, day):
    model.fit(*stream(day), BATCH, verbose=0, shuffle=False)
    return model


def a_day_later(model):
    """It depends on the keys' rows, state, counts, dates and owners, and on the initial rows."""
    keys, rows, stats = contents(train_on(model, 1))
    return [array.tolist() for array in keys + rows], stats


def step(layer, optimizer, keys, training=True):
    """One update, in which each occurrence has a gradient of ones."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.cast(layer(keys, training=training), tf.float32))
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
