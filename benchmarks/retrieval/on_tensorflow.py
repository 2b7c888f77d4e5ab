"""Our searches and that of keras-rs. Each takes and returns NumPy arrays, as Faiss does."""

import tempfile
from collections.abc import Callable
from typing import Any

import keras
import keras_rs
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.common.workloads import Search

Step = Callable[[int], object]


def holding(kind: str, vectors: np.ndarray) -> Any:
    """Returns a "fixed" or a "dynamic" table of the vectors. The latter has random keys."""
    if kind == "fixed":
        return tf_sparse.DistEmbedding(*vectors.shape, weights=vectors)
    table = tf_sparse.DynamicEmbedding(*vectors.shape)
    table.set_rows(np.random.default_rng(2).integers(2**63, size=len(vectors)), vectors)
    return table


def _calling(function: Callable[[np.ndarray], Any], search: Search) -> Step:
    batches = search.query_batches()
    return lambda batch: [found.numpy() for found in function(batches[batch])]


def live(kind: str, search: Search) -> Step:
    table = holding(kind, search.vectors())
    return _calling(tf.function(lambda queries: table.top_k(queries, search.k)), search)


def served(table_dtype: str, search: Search) -> Step:
    table = holding("dynamic", search.vectors())
    keys = keras.Input((), dtype="int64")
    endpoint = tf.function(
        lambda q: table.top_k(q, search.k), [tf.TensorSpec([None, search.width])]
    )
    with tempfile.TemporaryDirectory() as folder:
        model = keras.Model(keys, table(keys))
        tf_sparse.export(model, folder, table_dtype=table_dtype, endpoints={"best": endpoint})
        loaded = tf.saved_model.load(folder)
    return _calling(lambda queries: loaded.best(queries), search)


def brute_force(compiler: str, search: Search) -> Step:
    layer = keras_rs.layers.BruteForceRetrieval(search.vectors(), k=search.k)
    return _calling(tf.function(layer, jit_compile=compiler == "xla"), search)
