"""Searches a served array, and asks what it holds, in stock ops."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.ops import checks, search
from tf_sparse.ops.search import Best, Search
from tf_sparse.serving.sources import Source
from tf_sparse.tables.served import ServedArray


class ServedSearcher:
    """Does for an endpoint what a `Searcher` does for a live table. It sees every change file."""

    def __init__(self, array: ServedArray, source: Source) -> None:
        self._array, self._span = array, source.span
        self._first_id = int(source.tables.options[source.table].mask_zero)

    def nearest(self, queries: Search, k: tf.Tensor, conditions: Sequence[checks.Check]) -> Best:
        with tf.control_dependencies(checks.enforce(conditions)):
            sources = self._array.blocks(self._span, self._first_id)
            return search.nearest(sources, queries, tf.identity(k), in_float64=False)

    def contains(self, ids: tf.Tensor, conditions: Sequence[checks.Check]) -> tf.Tensor:
        return self._array.contains(checks.once_held(conditions, ids))

    def list_ids(self) -> tf.Tensor:
        return self._array.list_ids()

    def strings(self, ids: tf.Tensor, conditions: Sequence[checks.Check]) -> tf.Tensor:
        return self._array.strings(checks.once_held(conditions, ids))

    def strings_of_hits(self, ids: tf.Tensor) -> tf.Tensor:
        return self.strings(ids, [])
