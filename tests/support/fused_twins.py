"""A model with joined features and scores, and its twin that has a layer and a row for each id."""

import contextlib
import functools

import keras
import numpy as np
import thrift

from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicEmbedding,
    DynamicTable,
    SparseAdagrad,
    Table,
)

BATCH, ROWS, WIDTH = 12, 23, 3
FIELDS = {"user": {"sharding": "rows"}, "day": {"sharding": "replicated"}, "site": None}


def _start(seed):
    """The same row for every id. The two kinds of layer would draw different ones."""
    return keras.initializers.Constant(0.1 * seed)


def _fields(ids, fused):
    if fused:
        tables = {
            name: Table(ROWS, WIDTH, _start(n), **how)
            if how
            else DynamicTable(99, WIDTH, _start(n))
            for n, (name, how) in enumerate(FIELDS.items(), 1)
        }
        return DistEmbeddingCollection(tables, output="concat", name="fields")(ids)
    kinds = [DistEmbedding if how else DynamicEmbedding for how in FIELDS.values()]
    rows = [kind(99, WIDTH, _start(n + 1))(ids[:, n]) for n, kind in enumerate(kinds)]
    return keras.ops.concatenate(rows, 1)


def build(strategy=None, fused=True):
    """The table of items is both looked up and scored. The keys' rows wait for a second update."""
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids, shown = (keras.Input((n,), dtype="int64", name=f"ids{n}") for n in (len(FIELDS), 4))
        start = keras.initializers.RandomNormal(0, 0.3, 1)
        items = DistEmbedding(ROWS, WIDTH, start, mask_zero=True, name="items")
        keys = DynamicEmbedding(99, WIDTH, _start(4), min_count=2, name="keys")
        tower = keras.layers.Dense(WIDTH, kernel_initializer=keras.initializers.GlorotUniform(2))
        queries = keras.ops.add(tower(_fields(ids, fused)), items(ids[:, 0] + 1))
        if fused:
            scores = items(shown, queries=queries) + keys(shown, queries=queries)
        else:
            kept = keras.ops.cast(shown > 0, "float32")[..., None]
            scores = keras.ops.einsum("bkd,bd->bk", items(shown) * kept + keys(shown), queries)
        model = keras.Model({"ids3": ids, "ids4": shown}, scores)
        model.compile(SparseAdagrad(0.05), keras.losses.MeanSquaredError(reduction="sum"))
    return model


def data():
    """The last batch has one example."""
    random, count = np.random.default_rng(0), 3 * BATCH + 1
    ids = {f"ids{n}": random.zipf(1.2, (count, n)) % (ROWS - 1) for n in (len(FIELDS), 4)}
    return ids, random.normal(size=(count, 4)).astype("float32")


@thrift.one_trace()
def trained(model):
    model.fit(*data(), BATCH, 2, verbose=0, shuffle=False)
    return outcome(model)


def outcome(model):
    tables = [model.get_layer(name).get_rows(np.arange(ROWS)) for name in ("items", "keys")]
    return [*tables, model.predict(data()[0], BATCH, verbose=0)]


@functools.cache
def twin():
    model = build(fused=False)
    model.run_eagerly = True  # its few steps take less time than tracing would
    return trained(model)
