"""Gradient accumulation that visits only the rows touched since the last update."""

import tensorflow as tf

from tf_sparse.ops import rows
from tf_sparse.ops.merge import Merged
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Candidates, Gradient


class Accumulator:
    """The sum of one variable's gradients, and how often each row occurred in them.

    Those two are saved. The list of touched rows is only a shortcut: whenever it is incomplete,
    as after loading, the counts are scanned once instead. Unless `listed` there is no list, which
    a parameter server could not hold: a variable of unknown size aborts the workers that use it.
    """

    def __init__(
        self, sums: tf.Variable, counts: tf.Variable, listed: bool, in_use: Candidates | None = None
    ) -> None:
        self._sums = sums
        self._counts = counts
        self._in_use = in_use
        empty = tf.zeros([0], tf.int64)
        self._touched = tf.Variable(empty, trainable=False, shape=[None]) if listed else None
        self._incomplete = tf.Variable(True, trainable=False)

    def forget_touched_rows(self) -> tf.Operation | None:
        """Marks the list of touched rows as incomplete, so that `take` scans the counts."""
        return self._incomplete.assign(True, read_value=False)

    def count_rows_with_sums(self) -> None:
        """Counts each row once whose sum is not zero, for sums that came without counts."""
        has_sum = tf.reduce_any(self._sums != 0, list(range(1, self._sums.shape.rank)))
        rows.write(self._counts, None, has_sum)
        self.forget_touched_rows()

    def add(self, gradient: tf.Tensor | Merged, mode: Mode) -> tf.Operation | None:
        """Adds a dense gradient, or merged rows."""
        if not isinstance(gradient, Merged):
            return tf.group(
                self._sums.assign_add(gradient, read_value=False),
                rows.write(self._counts, None, tf.ones(self._counts.shape, tf.int64)),
                self.forget_touched_rows(),
            )
        if self._sums.shape[0] == 0:
            return tf.no_op()
        ids = tf.cast(gradient.ids, tf.int64)
        if mode.is_xla or self._touched is None:
            listed = self.forget_touched_rows()
        else:
            listed = rows.write(self._touched, None, tf.concat([self._touched, ids], 0))
        added = (
            rows.add(self._sums, ids, gradient.sums),
            rows.add(self._counts, ids, gradient.counts),
        )
        return tf.group(added, listed)

    def take(self, dense: bool, duplicates: str, mode: Mode) -> Gradient:
        """Returns what has been added and starts again."""
        if dense or mode.is_xla:
            sums, counts = self._sums.read_value(), self._counts.read_value()
            rows.write(self._sums, None, tf.zeros_like(sums))
            rows.write(self._counts, None, tf.zeros_like(counts))
            if dense:
                return sums
            size = self._sums.shape[0]
            ids = tf.where(counts > 0, tf.range(size, dtype=tf.int64), size)
            return Merged(ids, sums, counts).slices(duplicates)

        ids = self._scan() if self._touched is None else self._take_list(self._touched)
        merged = Merged(ids, rows.read(self._sums, ids), rows.read(self._counts, ids))
        rows.write(self._sums, ids, 0)
        rows.write(self._counts, ids, 0)
        return merged.slices(duplicates)

    def _scan(self) -> tf.Tensor:
        return rows.at_least(self._counts, 1, self._in_use)

    def _take_list(self, touched: tf.Variable) -> tf.Tensor:
        # Sorted like the scan, so that a norm adds up in the same order after resuming.
        ids = tf.cond(self._incomplete, self._scan, lambda: tf.sort(touched))
        is_first = tf.not_equal(ids, tf.concat([[-1], ids], 0)[:-1])
        # A row that was reset since has no count.
        ids = tf.boolean_mask(ids, is_first & (rows.read(self._counts, ids) > 0))
        rows.write(touched, None, tf.zeros([0], tf.int64))
        self._incomplete.assign(False)
        return ids
