"""A model whose tables have their own optimizers, and its twin: separate layers in one process."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from tf_sparse import DynamicTable, Table

NAMES = ("user", "item", "shop", "word")
ROWS, WIDTH, BATCH = 12, 2, 6
KEYS = {"unknown": "learned", "embeddings_initializer": keras.initializers.Constant(0.25)}


def optimizers(**options):
    """Those of "item" and "shop" are equal."""
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return {
        "user": tf_sparse.SparseAdam(schedule, **options),
        "item": tf_sparse.SparseAdagrad(0.2, **options),
        "shop": tf_sparse.SparseAdagrad(0.2, **options),
        "word": tf_sparse.SparseSGD(0.3, momentum=0.9, **options),
    }


def start(name):
    return np.random.default_rng(NAMES.index(name)).normal(size=(ROWS, WIDTH)).astype("float32")


def tables(shards=None, **options):
    own = optimizers(**options)
    fixed = {
        name: Table(ROWS, WIDTH, weights=start(name), num_shards=shards, optimizer=own[name])
        for name in NAMES[:3]
    }
    return {
        **fixed,
        "word": DynamicTable(50, WIDTH, num_shards=shards, optimizer=own["word"], **KEYS),
    }


def with_head(ids, rows):
    initializer = keras.initializers.GlorotUniform(2)
    return keras.Model(
        ids, keras.layers.Dense(1, kernel_initializer=initializer, name="head")(rows)
    )


def build(make_optimizer, strategy=None, given=None, **compiling):
    """The tables and their optimizers are made outside the strategy's scope."""
    given = given or tables()
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids = keras.Input((len(given),), dtype="int64")
        layer = tf_sparse.DistEmbeddingCollection(given, output="concat", name="tables")
        model = with_head(ids, layer(ids))
        if make_optimizer:
            model.compile(make_optimizer(), "mse", **compiling)
    return model


def batches(steps=3, first=0):
    """Ids repeat within a batch, and the last rows never occur."""
    random = np.random.default_rng(0)
    ids, labels = random.integers(0, ROWS - 3, (8, BATCH, 4)), random.normal(size=(8, BATCH, 1))
    return ids[first : first + steps], labels[first : first + steps].astype("float32")


def fit(model, steps=3, first=0, **options):
    ids, labels = (np.concatenate(part) for part in batches(steps, first))
    model.fit(ids, labels, BATCH, shuffle=False, verbose=0, **options)
    return model


def loop(model, optimizer, steps=3, first=0):
    """Trains eagerly, as a user's own loop does."""
    for ids, labels in zip(*batches(steps, first), strict=True):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((model(ids) - labels) ** 2))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return model


def outcome(model):
    """Every table's rows, with the unknown one, and the head's weights."""
    layer, ids = model.get_layer("tables"), np.arange(ROWS)
    return [*(layer.get_rows(name, ids) for name in NAMES), *model.get_layer("head").get_weights()]


@functools.cache
def twin(steps=3, first=0, head=lambda: keras.optimizers.Adam(0.1), **options):
    """Returns the `outcome` of a layer for each table, under Keras's `MultiOptimizer`."""
    layers = [
        tf_sparse.DistEmbedding(ROWS, WIDTH, weights=start(name), name=name) for name in NAMES[:3]
    ]
    layers.append(tf_sparse.DynamicEmbedding(50, WIDTH, name="word", **KEYS))
    ids = keras.Input((4,), dtype="int64")
    model = with_head(ids, keras.ops.hstack([layer(ids[:, i]) for i, layer in enumerate(layers)]))
    patterns = {f"{name}/.*": optimizer for name, optimizer in optimizers(**options).items()}
    optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(head(), patterns))
    loop(model, optimizer, steps, first)
    optimizer.finalize_variable_values(model.trainable_weights)
    rows = (layer.get_rows(np.arange(ROWS)) for layer in layers)
    return [*rows, *model.get_layer("head").get_weights()]


def assert_alike(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
