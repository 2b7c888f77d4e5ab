"""A model of many tables, which must train alike as a collection and as separate layers."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf
import thrift

from tf_sparse import DistEmbedding, DistEmbeddingCollection, SparseAdagrad, SparseAdam, Table

BATCH = 12
CASES = {
    "adam": lambda: SparseAdam(0.02, duplicates="mean", clipnorm=0.7),
    "adagrad": lambda: SparseAdagrad(0.05, row_wise=True),
}
# Rows, width, sharding and other options.
TABLES = {
    "users": (23, 4, "rows", {}),
    "items": (31, 4, "whole", {"combiner": "mean", "out_of_range": "zeros"}),
    "tags": (7, 4, "replicated", {"combiner": "sqrtn", "mask_zero": True}),
    "words": (9, 4, "whole", {"combiner": "sum", "placement": "host"}),
    "unused": (2, 4, "replicated", {}),
    "days": (5, 2, "replicated", {"combiner": "sum", "embeddings_regularizer": "l2"}),
}
FEATURES = {
    "user": "users",
    "item": "items",
    "seen": "items",
    "tags": "tags",
    "words": "words",
    "days": "days",
}
LENGTHS = {"user": (), "item": (), "seen": (4,), "tags": (3,), "words": (2,), "days": (2,)}


class Ragged(keras.Layer):
    """Keras's `fit` takes no ragged input across workers, so the model makes its own."""

    def call(self, ids):
        return tf.ragged.boolean_mask(ids, ids % 3 > 0)

    def compute_output_spec(self, ids):
        return keras.KerasTensor((None, None), "int64", ragged=True)


def _lookup(separately, replanned, wire_dtype):
    options = {
        name: ((rows, width, keras.initializers.RandomNormal(0, 0.3, rows)), keywords)
        for name, (rows, width, _, keywords) in TABLES.items()
    }
    if separately:
        layers = {
            n: DistEmbedding(*given, name=f"{n}_table", **keywords)
            for n, (given, keywords) in options.items()
        }
        return lambda ids, weights: {f: layers[FEATURES[f]](ids[f], weights.get(f)) for f in ids}
    shardings = [table[2] for table in TABLES.values()]
    if replanned:
        shardings = shardings[2:] + shardings[:2]
    tables = {
        name: Table(*given, sharding=sharding, **keywords)
        for (name, (given, keywords)), sharding in zip(options.items(), shardings, strict=True)
    }
    return DistEmbeddingCollection(
        dict(reversed(tables.items())) if replanned else tables,
        FEATURES,
        wire_dtype=wire_dtype,
        name="tables",
    )


def build(case, strategy=None, separately=False, replanned=False, wire_dtype=None):
    with strategy.scope() if strategy else contextlib.nullcontext():
        inputs = {
            name: keras.Input(shape, dtype="int64", name=name) for name, shape in LENGTHS.items()
        }
        learned = keras.layers.Dense(
            3, "sigmoid", kernel_initializer=keras.initializers.GlorotUniform(1), name="learned"
        )
        weights = {"tags": learned(keras.ops.cast(inputs["tags"], "float32"))}
        found = _lookup(separately, replanned, wire_dtype)(
            {**inputs, "seen": Ragged()(inputs["seen"])}, weights
        )
        head = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.GlorotUniform(3), name="head"
        )
        model = keras.Model(inputs, head(keras.ops.concatenate([found[f] for f in FEATURES], 1)))
        model.compile(CASES[case](), keras.losses.MeanSquaredError(reduction="sum"))
    return model


def data():
    """Some ids of "items" are out of range. The last batch has one example."""
    random, count = np.random.default_rng(0), 3 * BATCH + 1
    limits = {**{name: table[0] for name, table in TABLES.items()}, "items": 35}
    ids = {f: random.zipf(1.2, (count, *LENGTHS[f])) % limits[FEATURES[f]] for f in FEATURES}
    return ids, random.normal(size=(count, 1)).astype("float32")


@thrift.one_trace()
def fit(model, epochs, bad=False):
    ids, labels = data()
    if bad:
        ids["tags"][BATCH - 1, 0] = 99
    model.fit(ids, labels, BATCH, epochs, verbose=0, shuffle=False)


@thrift.one_trace()
def outcome(model):
    used = sorted(set(FEATURES.values()))
    if any(layer.name == "tables" for layer in model.layers):
        tables = [model.get_layer("tables").get_table(name) for name in used]
    else:
        tables = [model.get_layer(f"{name}_table").get_table() for name in used]
    dense = [w for name in ("learned", "head") for w in model.get_layer(name).get_weights()]
    return [*tables, *dense, model.predict(data()[0], BATCH, verbose=0)]


@functools.cache
def separate(case, epochs):
    model = build(case, separately=True)
    model.run_eagerly = True  # its few steps take less time than tracing would
    fit(model, epochs)
    return outcome(model)
