"""Gathers rows from the shards that hold them. An export gets stock ops alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.distribute.backward import with_gradient
from tf_sparse.distribute.exchange import Route
from tf_sparse.distribute.replicas import placed
from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.distribute.window import Window, pieces
from tf_sparse.distribute.wire import Wire
from tf_sparse.keras_private import compiling_with_xla, exporting
from tf_sparse.ops import checks
from tf_sparse.ops.merge import unique
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rounding import is_half
from tf_sparse.ops.rows import compute_dtype


def lookup(
    table: ShardedArray,
    rows: tf.Tensor,
    present: tf.Tensor | None,
    conditions: Sequence[checks.Check],
) -> tf.Tensor:
    """Returns the given rows of the table, with zeros and no gradient where not `present`.

    `rows` is an int64 vector, in range wherever it is present if the `conditions` hold.
    `present=None` means everywhere. The result is in float32, unless the table is in float64.
    """
    dtype = compute_dtype(table.dtype)
    travel = table.replicas.rows_travel
    if (not travel and dtype == table.dtype) or exporting():
        if travel:
            table.shards[0].check_exportable()
        return tf.cast(_gather(table, rows, present, conditions), dtype)
    if not travel:
        # TensorFlow's own gradient would be rounded to the table's dtype.
        found = tf.cast(tf.stop_gradient(_gather(table, rows, present, conditions)), dtype)
        return with_gradient(table, rows, [found], present=present)[0]

    places = None if present is None else tf.where(present)
    wanted = rows if places is None else tf.gather_nd(rows, places)
    wanted = tf.maximum(wanted, 0)  # a bad id is reported later, by all workers at once
    (found,) = with_gradient(table, wanted, [fetch(table, wanted, conditions).values()])
    if places is None:
        return found
    return tf.scatter_nd(places, found, [tf.size(rows, tf.int64), *table.row_shape])


def fetch(table: ShardedArray, rows: tf.Tensor, conditions: Sequence[checks.Check]) -> Picked:
    """The rows, without a gradient. Each distinct one is fetched once. None may be negative."""
    distinct, copies = unique(rows)
    wire = table.wire if table.replicas.rows_travel and not is_half(table.dtype) else Wire()
    found = _fetch(table, distinct, conditions, wire).take(copies)
    dtype = compute_dtype(table.dtype)
    return found._replace(
        matrices=[wire.decode(tf.stop_gradient(m), dtype) for m in found.matrices]
    )


def _fetch(
    table: ShardedArray, rows: tf.Tensor, conditions: Sequence[checks.Check], wire: Wire
) -> Picked:
    workers = table.replicas.workers
    if not workers:
        with tf.control_dependencies(checks.enforce(conditions)):
            found, places = _from_each_shard(table, *table.locate(tf.identity(rows)))
        for index, shard in enumerate(table.shards):
            with placed(shard.variable.device):
                found[index] = wire.encode(found[index])
        return Picked(found, tf.math.invert_permutation(tf.concat(places[:-1], 0)))
    runs = [run.rows for shard in table.shards for run in table.layout.runs(shard.index)]
    any_own_row = next((own[0] for own in runs if own), None)

    def answer(asked: tf.Tensor) -> tf.Tensor:
        if any_own_row is None:
            return tf.zeros([tf.size(asked), *table.row_shape], table.dtype)
        return _gather(
            table, tf.where(asked < 0, tf.constant(any_own_row, tf.int64), asked), None, []
        )

    return Route(workers, table.owner_of(rows), conditions).ask(
        rows, lambda asked: wire.encode(answer(asked))
    )


def read_whole(table: Window, wanted: bool = True) -> np.ndarray:
    """The table in row order. Every worker calls this; one that does not want it gets no rows."""
    array, first = table.array, table.first
    if not array.replicas.workers:
        return table.read()
    whole = np.empty(
        (table.shape[0] if wanted else 0, *array.row_shape), array.dtype.as_numpy_dtype
    )
    for start, stop in pieces(table.shape[0], array.row_shape):
        rows = first + tf.range(start, stop if wanted else start, dtype=tf.int64)
        whole[start:stop] = _fetch(array, rows, [], Wire()).values()
    return whole


def _gather(
    table: ShardedArray,
    rows: tf.Tensor,
    present: tf.Tensor | None,
    conditions: Sequence[checks.Check],
) -> tf.Tensor:
    """For rows that this process holds."""
    with tf.control_dependencies(checks.enforce(conditions)):
        rows = tf.identity(rows)
    # Gathering from the `tf.Variable` reads only these rows; a Keras op would read them all.
    variables = [shard.value for shard in table.shards]
    shard, local = table.locate(rows, present)
    if len(variables) == 1 and present is None:
        return tf.gather(variables[0], local)
    if compiling_with_xla():
        return _lookup_with_fixed_shapes(variables, shard, local)

    found, places = _from_each_shard(table, shard, local)
    found.append(tf.zeros([tf.size(places[-1]), *table.row_shape], table.dtype))
    return tf.ensure_shape(tf.dynamic_stitch(places, found), [None, *table.row_shape])


def _from_each_shard(
    table: ShardedArray, shard: tf.Tensor, local: tf.Tensor
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Each shard's rows, and their positions. Those of the rows in no shard come last."""
    parts = len(table.shards) + 1
    wanted = tf.dynamic_partition(local, shard, parts)
    found = [tf.gather(own.value, ids) for own, ids in zip(table.shards, wanted, strict=False)]
    return found, tf.dynamic_partition(tf.range(tf.size(local)), shard, parts)


def _lookup_with_fixed_shapes(
    variables: list[Any], shard: tf.Tensor, local: tf.Tensor
) -> tf.Tensor:
    """Asks every shard for every id. A row past the end takes no update under XLA."""
    result = tf.zeros([], variables[0].dtype)
    for index, variable in enumerate(variables):
        if variable.shape[0] > 0:
            mine = tf.equal(shard, index)
            found = tf.gather(variable, tf.where(mine, local, variable.shape[0]))
            result = tf.where(mine[:, None], found, result)
    return result
