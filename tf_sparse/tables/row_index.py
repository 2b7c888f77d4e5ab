"""Turns stack ids into rows, in two steps: any process finds the shard, and its owner the row."""

from typing import Protocol

import tensorflow as tf

from tf_sparse.ops import library
from tf_sparse.tables.keyed import key_spread
from tf_sparse.tables.layout import Layout
from tf_sparse.tables.partition import last_at_most


class RowIndex(Protocol):
    """Ids are a vector: int64, or for dynamic tables as ops/keys.py describes."""

    def shard_of(self, ids: tf.Tensor, reader: int) -> tf.Tensor:
        """Returns each id's shard as int32. That of a replicated table's id is `reader`."""

    def rows_of(self, ids: tf.Tensor, shard: int) -> tf.Tensor:
        """Returns the rows of ids that this shard holds. It runs on the shard's own device."""


class FixedIndex:
    """For tables of a fixed size, where both steps are arithmetic on the layout."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def shard_of(self, ids: tf.Tensor, reader: int) -> tf.Tensor:
        if self._layout.shards == 1:
            return tf.zeros_like(ids, tf.int32)
        return self._layout.locate(ids, reader)[0]

    def rows_of(self, ids: tf.Tensor, shard: int) -> tf.Tensor:
        if self._layout.shards == 1:
            return ids
        runs = [run for run in self._layout.runs(shard) if run.rows]
        if len(runs) < 2:
            first, step = (runs[0].rows.start, runs[0].rows.step) if runs else (0, 1)
            return (ids - first) // step
        fields = [(run.rows.start, run.rows.step, run.start) for run in runs]
        run = last_at_most([first for first, _, _ in fields], ids)
        first, step, start = (
            tf.gather(tf.constant(field, tf.int64), run) for field in zip(*fields, strict=True)
        )
        return start + (ids - first) // step


class HashedIndex:
    """For dynamic tables. A row may change hands at any update, so keys stay keys here.

    Only an op that holds the shard's lock turns them into rows: see transport/gather.py for reading
    and optimizers/admission.py for writing.
    """

    def __init__(self, layout: Layout) -> None:
        self._owners = [key_spread.owners(section.partition) for section in layout.sections]

    def shard_of(self, ids: tf.Tensor, reader: int) -> tf.Tensor:
        firsts, counts = [own.start for own in self._owners], list(map(len, self._owners))
        return library.kernels.tf_sparse_key_owners(ids, firsts, counts)

    def rows_of(self, ids: tf.Tensor, shard: int) -> tf.Tensor:
        return ids
