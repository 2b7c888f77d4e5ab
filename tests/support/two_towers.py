"""One collection with every per-table and per-feature option, and its twin in stock Keras."""

import contextlib

import keras
import numpy as np

from tf_sparse import DistEmbedding, DistEmbeddingCollection, Feature, SparseFtrl, SparseSGD, Table

ROWS, WIDTH, BATCH, RATE = 11, 4, 6, 0.05
START = {
    name: np.random.default_rng(seed).normal(0, 0.5, (ROWS, WIDTH)).astype("float32")
    for seed, name in enumerate(["users", "items", "frozen", "words"])
}
SCALES = {"users": 3.0, "words": 0.5}
OPTIMIZERS = {"sgd": lambda: SparseSGD(RATE), "ftrl": lambda: SparseFtrl(0.5, beta=0.1)}


def _our_lookups(ids):
    tables = {
        "users": Table(ROWS, WIDTH, weights=START["users"], learning_rate_scale=SCALES["users"]),
        "items": Table(ROWS, WIDTH, weights=START["items"], combiner="sum", num_shards=2),
        "frozen": Table(ROWS, WIDTH, weights=START["frozen"], trainable=False),
    }
    features = {
        "user": "users",
        "history": Feature("items", combiner="mean"),
        "basket": Feature("items"),
        "candidates": Feature("items", combiner=None),
        "region": "frozen",
    }
    collection = DistEmbeddingCollection(tables, features, name="tables")
    found = collection({"user": ids[:, 0], "history": ids, "region": ids[:, 1]})
    found |= collection({"candidates": ids[:, 1:], "basket": ids[:, :2]})
    words = DistEmbedding(
        ROWS,
        WIDTH,
        weights=START["words"],
        num_shards=3,
        learning_rate_scale=SCALES["words"],
        name="words",
    )
    return found, words(ids[:, 2]), lambda hidden: words(hidden, reverse=True)


def _stock_lookups(ids):
    users, items, frozen = (
        keras.layers.Embedding(
            ROWS, WIDTH, weights=START[name], name=name, trainable=name != "frozen"
        )
        for name in ("users", "items", "frozen")
    )
    found = {
        "user": users(ids[:, 0]),
        "history": keras.ops.mean(items(ids), 1),
        "region": frozen(ids[:, 1]),
        "candidates": items(ids[:, 1:]),
        "basket": keras.ops.sum(items(ids[:, :2]), 1),
    }
    words = keras.layers.ReversibleEmbedding(ROWS, WIDTH, name="words")
    word = words(ids[:, 2])
    words.set_weights([START["words"]])
    return found, word, lambda hidden: words(hidden, reverse=True)


def _model(lookups):
    ids = keras.Input((3,), dtype="int64")
    found, word, logits_of = lookups(ids)
    query = found["user"] + found["history"] * found["region"] + word
    return keras.Model(ids, logits_of(query * (found["basket"] + found["candidates"][:, 1])))


def loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="sum")


def build(optimizer, strategy=None):
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = _model(_our_lookups)
        model.compile(OPTIMIZERS[optimizer](), loss())
    return model


def stock():
    """Under plain SGD, repeated ids add up rightly in stock Keras too."""
    model = _model(_stock_lookups)
    rates = {f"{name}/.*": keras.optimizers.SGD(RATE * scale) for name, scale in SCALES.items()}
    chosen = keras.optimizers.OptimizerMap(keras.optimizers.SGD(RATE), rates)
    model.compile(keras.optimizers.MultiOptimizer(chosen), loss())
    return model


def data():
    ids = np.random.default_rng(0).zipf(1.3, (3 * BATCH, 4)) % ROWS
    return ids[:, :3], ids[:, 3]


def fit(model):
    model.fit(*data(), BATCH, verbose=0, shuffle=False)
    return model


def tables(model):
    in_collection = map(model.get_layer("tables").get_table, ("users", "items", "frozen"))
    return [*in_collection, model.get_layer("words").get_table()]
