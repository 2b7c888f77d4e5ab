"""Weight decay for a stack of which only some tables decay."""

import tensorflow as tf

from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import rows
from tf_sparse.ops.rows import Gradient
from tf_sparse.step.plan import Target


def is_mixed(target: Target) -> bool:
    return len(set(target.decays)) > 1


def split(target: Target, gradient: Gradient) -> list[tuple[bool, Gradient]]:
    """Returns the parts of a checked gradient, each after whether its rows decay."""
    if target.shard is None or not is_mixed(target):
        return [(target.decays[0], gradient)]
    size, ids, values = target.shard.shape[0], rows.ids_of(gradient), rows.values_of(gradient)
    ids = tf.range(size, dtype=tf.int64) if ids is None else tf.cast(ids, tf.int64)
    decays = tf.gather(
        target.decays, target.shard.storage.layout.section_of(target.shard.index, ids)
    )

    def part(wanted: tf.Tensor) -> tf.IndexedSlices:
        if compiling_with_xla():  # where sizes are fixed, and an id past the end is dropped
            return tf.IndexedSlices(values, tf.where(wanted, ids, size))
        return tf.IndexedSlices(tf.boolean_mask(values, wanted), tf.boolean_mask(ids, wanted))

    return [(True, part(decays)), (False, part(~decays))]
