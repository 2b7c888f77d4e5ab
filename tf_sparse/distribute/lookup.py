"""Gathers rows from the shards that hold them, in stock ops, so that an export needs no plugin."""

import tensorflow as tf

from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.keras_private import compiling_with_xla


def lookup(table: ShardedArray, rows: tf.Tensor, present: tf.Tensor | None) -> tf.Tensor:
    """Returns the given rows of the table, with zeros and no gradient where not `present`.

    `rows` is an int64 vector, in range wherever it is present. `present=None` means everywhere.
    """
    # Gathering from the `tf.Variable` reads only these rows; a Keras op would read them all.
    variables = [shard.value for shard in table.shards]
    if len(variables) == 1 and present is None:
        return tf.gather(variables[0], rows)
    shard, local = table.partition.locate(rows)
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
