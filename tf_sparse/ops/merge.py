"""Merges the rows of a sparse gradient that have the same id."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import checks, library, search
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import along_rows, compute_dtype


class Merged(NamedTuple):
    """Distinct ids, with the sum of each one's rows and how many there were.

    Under XLA, where sizes are fixed, it is padded at the end with an id past the table's last row,
    a zero sum and a zero count. Bad ids become such padding.

    """

    ids: tf.Tensor
    sums: tf.Tensor
    counts: tf.Tensor

    def slices(self, duplicates: str) -> tf.IndexedSlices:
        values = self.sums
        if duplicates == "mean":
            values /= along_rows(tf.cast(tf.maximum(self.counts, 1), values.dtype), values)
        return tf.IndexedSlices(values, self.ids)


def merge(
    slices: tf.IndexedSlices,
    rows: int | tf.Tensor,
    table: str = "",
    occurrences: tf.Tensor | None = None,
) -> Merged:
    """Merges standardized slices into ascending ids, which must be below `rows` unless it is -1.

    `occurrences` says how many rows each of the given ones already stands for.
    """
    if occurrences is not None:
        counts = merge(tf.IndexedSlices(tf.cast(occurrences, tf.float32), slices.indices), rows)
        return merge(slices, rows, table)._replace(counts=tf.cast(counts.sums, tf.int64))
    with on_host():
        limit = tf.convert_to_tensor(rows, tf.int64)
    if picked := Picked.behind(slices, rows):
        return Merged(
            *library.kernels.tf_sparse_deduplicate_spread(
                picked.matrices, slices.indices, **picked.op_inputs(), rows=limit, table=table
            )
        )
    values = tf.cast(slices.values, compute_dtype(slices.dtype))
    if BackEnd.of(values.dtype) is BackEnd.KERNEL:
        return Merged(*library.kernels.tf_sparse_deduplicate(slices.indices, values, limit, table))
    return merge_portably(tf.IndexedSlices(values, slices.indices), rows, table)


def merge_portably(slices: tf.IndexedSlices, rows: int | tf.Tensor, table: str) -> Merged:
    """Does the work of `merge` in stock ops. XLA could not compile `tf.unique_with_counts`."""
    with tf.control_dependencies(checks.enforce(checks.check_slices(slices, rows, table))):
        ids = tf.cast(tf.reshape(slices.indices, [-1]), tf.int64)
        values = tf.identity(slices.values)
    if ids.shape == [0]:
        return Merged(slices.indices, values, ids)
    padding = tf.where(rows < 0, tf.constant(tf.int64.max, tf.int64), rows)
    good = checks.in_range(ids, rows)
    ids = tf.where(good, ids, padding)
    size = tf.size(ids)

    order = search.ascending(ids)
    ascending = tf.gather(ids, order)
    starts = tf.not_equal(ascending, tf.concat([[-1], ascending], 0)[:-1])
    segment_in_order = tf.cumsum(tf.cast(starts, tf.int32)) - 1
    segment = tf.scatter_nd(order[:, None], segment_in_order, [size])
    segment = tf.where(good, segment, -1)  # which segment sums drop
    distinct = size if compiling_with_xla() else tf.reduce_sum(tf.cast(starts, tf.int32))

    distinct_ids = tf.minimum(tf.math.unsorted_segment_min(ids, segment, distinct), padding)
    return Merged(
        distinct_ids if compiling_with_xla() else tf.cast(distinct_ids, slices.indices.dtype),
        tf.math.unsorted_segment_sum(values, segment, distinct),
        tf.math.unsorted_segment_sum(tf.ones_like(ids), segment, distinct),
    )


@tf.autograph.experimental.do_not_convert
def deduplicate(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sums the rows of `slices` that have the same id.

    Args:
        slices: A `tf.IndexedSlices` of floats. Its ids must not be negative, and must be below
            `dense_shape[0]` if it has a `dense_shape`.

    Returns:
        Slices of the same dtypes and `dense_shape`, with distinct ids in ascending order.

    Raises:
        TypeError: `slices` is not a `tf.IndexedSlices`.
        ValueError: The values are not floats, or there is not one integer id for each row.
        tf.errors.InvalidArgumentError: An id is out of range.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> slices = tf.IndexedSlices(tf.constant([1.0, 2.0, 4.0]), tf.constant([7, 3, 7]))
        >>> merged = tf_sparse.deduplicate(slices)
        >>> merged.indices.numpy().tolist(), merged.values.numpy().tolist()
        ([3, 7], [2.0, 5.0])
    """
    if not isinstance(slices, tf.IndexedSlices):
        raise TypeError(f"`slices` must be a tf.IndexedSlices. Received: {type(slices).__name__}")
    given_dtype = tf.convert_to_tensor(slices.indices).dtype
    slices = checks.standardize(slices, tf.TensorShape(None), "")
    rows = -1 if slices.dense_shape is None else tf.cast(slices.dense_shape[0], tf.int64)
    ids, sums, counts = merge(slices, rows)
    if compiling_with_xla():
        distinct = tf.math.count_nonzero(counts, dtype=tf.int32)
        ids, sums = ids[:distinct], sums[:distinct]
    sums, ids = tf.cast(sums, slices.dtype), tf.cast(ids, given_dtype)
    return tf.IndexedSlices(sums, ids, slices.dense_shape)
