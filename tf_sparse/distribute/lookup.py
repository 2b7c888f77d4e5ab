"""Gathers rows from the shards that hold them, in stock ops, so that an export needs no plugin."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.distribute.exchange import Route
from tf_sparse.distribute.sharded_array import ShardedArray, pieces
from tf_sparse.keras_private import compiling_with_xla, exporting
from tf_sparse.ops import checks


def lookup(
    table: ShardedArray,
    rows: tf.Tensor,
    present: tf.Tensor | None,
    conditions: Sequence[checks.Check],
) -> tf.Tensor:
    """Returns the given rows of the table, with zeros and no gradient where not `present`.

    `rows` is an int64 vector, in range wherever it is present if the `conditions` hold.
    `present=None` means everywhere.
    """
    if table.replicas.count > 1:
        if not exporting():
            return _lookup_for_replica(table, rows, present, conditions)
        table.shards[0].check_exportable()
    return _gather(table, rows, present, conditions)


def _lookup_for_replica(
    table: ShardedArray,
    rows: tf.Tensor,
    present: tf.Tensor | None,
    conditions: Sequence[checks.Check],
) -> tf.Tensor:
    """Fetches each distinct row once.

    The gradient does not travel back here. It is handed to the optimizer as it is, on one of this
    process's shards but with the whole table's row numbers, and travels once for all lookups.
    """
    places = None if present is None else tf.where(present)
    wanted = rows if places is None else tf.gather_nd(rows, places)
    distinct, copies = tf.unique(wanted)
    found = tf.gather(tf.stop_gradient(_fetch(table, distinct, conditions)), copies)

    context = tf.distribute.get_replica_context()
    replica = tf.get_static_value(context.replica_id_in_sync_group) if context else 0
    anchor = table.shards[
        int(replica or 0) % len(table.replicas.devices) % len(table.shards)
    ].variable
    tf.gather(anchor, tf.zeros([0], tf.int64))  # makes a tape watch it

    @tf.custom_gradient
    def with_gradient(_handle: tf.Tensor, values: tf.Tensor) -> Any:
        def gradient(upstream: Any) -> Any:
            shape = tf.constant(table.shape, tf.int64)
            return tf.IndexedSlices(tf.convert_to_tensor(upstream), wanted, shape), None

        return tf.identity(values), gradient

    found = with_gradient(anchor.handle, found)
    if places is None:
        return found
    return tf.scatter_nd(places, found, [tf.size(rows, tf.int64), *table.row_shape])


def _fetch(table: ShardedArray, rows: tf.Tensor, conditions: Sequence[checks.Check]) -> tf.Tensor:
    replicas = table.replicas
    if not replicas.workers:
        return _gather(table, rows, None, conditions)
    route = Route(replicas.workers, replicas.worker_of(table.partition.locate(rows)[0]), conditions)
    return route.reply(_gather(table, route.send(rows[:, None])[:, 0], None, []))


def read_whole(table: ShardedArray, wanted: bool = True) -> np.ndarray:
    """The table in row order. Every worker calls this; one that does not want it gets no rows."""
    if not table.replicas.workers:
        return table.read()
    whole = np.empty(
        (table.shape[0] if wanted else 0, *table.row_shape), table.dtype.as_numpy_dtype
    )
    for start, stop in pieces(table.shape[0], table.row_shape):
        whole[start:stop] = _fetch(
            table, tf.range(start, stop if wanted else start, dtype=tf.int64), []
        )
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
    shard, local = table.locate(rows)
    if len(variables) == 1 and present is None:
        return tf.gather(variables[0], local)
    if present is not None:
        shard = tf.where(present, shard, len(variables))
    if compiling_with_xla():
        return _lookup_with_fixed_shapes(variables, shard, local)

    wanted = tf.dynamic_partition(local, shard, len(variables) + 1)
    places = tf.dynamic_partition(tf.range(tf.size(rows)), shard, len(variables) + 1)
    found = [tf.gather(variable, ids) for variable, ids in zip(variables, wanted, strict=False)]
    found.append(tf.zeros([tf.size(wanted[-1]), *table.row_shape], table.dtype))
    return tf.ensure_shape(tf.dynamic_stitch(places, found), [None, *table.row_shape])


def _lookup_with_fixed_shapes(
    variables: list[tf.Variable], shard: tf.Tensor, local: tf.Tensor
) -> tf.Tensor:
    """Asks every shard for every id. A row past the end takes no update under XLA."""
    result = tf.zeros([], variables[0].dtype)
    for index, variable in enumerate(variables):
        if variable.shape[0] > 0:
            mine = tf.equal(shard, index)
            found = tf.gather(variable, tf.where(mine, local, variable.shape[0]))
            result = tf.where(mine[:, None], found, result)
    return result
