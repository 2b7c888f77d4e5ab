"""A run that reads, sets and resets rows between epochs. It must end alike under any strategy."""

import keras
import numpy as np
from helpers import ROWS, examples

import tf_sparse

KINDS = {
    "plain": {},
    "sharded": {"partition": [3, 3, 10]},
    "half": {"num_shards": 2, "table_dtype": "bfloat16"},
    "replicated": {"sharding": "replicated"},
}


def model_with(kind, optimizer=None):
    ids, initializer = keras.Input((3,), dtype="int64"), keras.initializers.RandomNormal(seed=1)
    if kind == "replicated":
        main = tf_sparse.Table(ROWS, 4, initializer, **KINDS[kind])
        tables = {"a": tf_sparse.Table(ROWS, 4, "ones", sharding="rows"), "main": main}
        found = tf_sparse.DistEmbeddingCollection(tables, name="table")({"a": ids, "main": ids})
        found = found["a"] * found["main"]
    else:
        found = tf_sparse.DistEmbedding(ROWS, 4, initializer, name="table", **KINDS[kind])(ids)
    model = keras.Model(ids, keras.ops.sum(found, (1, 2))[:, None])
    model.compile(optimizer or tf_sparse.SparseAdam(0.05, bias_correction="per_row"), "mse")
    return model


def call(model, method, *arguments):
    layer = model.get_layer("table")
    names = ["main"] if isinstance(layer, tf_sparse.DistEmbeddingCollection) else []
    return getattr(layer, method)(*names, *arguments)


def one_epoch(model):
    model.fit(*examples(24), 12, shuffle=False, verbose=0)


def exercise(model, train=one_epoch):
    train(model)
    found = [call(model, "get_rows", [[1, 23], [1, 4]])]
    call(model, "set_rows", [2, 11, 2], np.arange(12).reshape(3, 4) / 8)
    call(model, "reset_rows", [1, 3, 12, 1])
    found.append(call(model, "get_table"))
    train(model)
    return [*found, call(model, "get_table")]
