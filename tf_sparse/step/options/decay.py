"""Weight decay for a stack of which only some tables decay."""

import tensorflow as tf

from tf_sparse.ops import rows
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Gradient
from tf_sparse.step.plan import Target


def split(target: Target, gradient: Gradient, mode: Mode) -> list[tuple[bool, Gradient]]:
    """Cuts a checked gradient in two. Returns each part after whether its rows decay."""
    assert target.shard is not None
    size, ids, values = target.shard.shape[0], rows.ids_of(gradient), rows.values_of(gradient)
    ids = tf.range(size, dtype=tf.int64) if ids is None else tf.cast(ids, tf.int64)
    tables = target.shard.storage.layout.section_of(target.shard.index, ids)
    decays = tf.gather(target.decays, tables)

    def part(wanted: tf.Tensor) -> tf.IndexedSlices:
        if mode.is_xla:  # where sizes are fixed, and an id past the end is dropped
            return tf.IndexedSlices(values, tf.where(wanted, ids, size))
        return tf.IndexedSlices(tf.boolean_mask(values, wanted), tf.boolean_mask(ids, wanted))

    return [(True, part(decays)), (False, part(~decays))]
