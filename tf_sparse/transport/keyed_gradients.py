"""A dynamic table's gradient, which carries keys whichever shard it was given for."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.ops.host import on_host
from tf_sparse.ops.keys import ANY_KEY
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Gradient
from tf_sparse.tables.stack import Stack


def joined(
    stack: Stack, gradients: Sequence[Gradient | None]
) -> tuple[tf.IndexedSlices, list[checks.Check]]:
    """Returns the shards' gradients as one, and the conditions that it must still meet."""
    array = stack.storage
    assert array.keys is not None
    array.require_no_xla()
    shape, id_dtype = tf.TensorShape(array.gradient_shape()), array.keys.id_dtype
    parts, conditions = [], []
    for given in (gradient for gradient in gradients if gradient is not None):
        if not isinstance(given, tf.IndexedSlices):
            raise ValueError(
                f"'{array.path}' is a dynamic table, so its gradient must be the tf.IndexedSlices "
                "that its lookups give. A dense one does not say which keys it is for."
            )
        part = checks.standardize(given, shape, array.path)
        if part.indices.shape == [0]:
            continue
        if part.indices.dtype.is_complex != id_dtype.is_complex:
            raise ValueError(
                f"The ids of a gradient for '{array.path}' must be those that its lookups give, "
                f"which are {id_dtype.name}. Received: {part.indices.dtype.name}"
            )
        conditions += checks.check_gradient(part, shape, array.path)
        parts.append((tf.cast(part.values, tf.float32), tf.cast(part.indices, id_dtype)))
    parts = parts or [(tf.zeros([0, *array.row_shape]), tf.zeros([0], id_dtype))]
    values, ids = (
        parts[0] if len(parts) == 1 else (tf.concat(own, 0) for own in zip(*parts, strict=True))
    )
    return tf.IndexedSlices(values, ids), conditions


def by_shard(stack: Stack, gradients: Sequence[Gradient | None]) -> list[tf.IndexedSlices]:
    """Returns checked slices for every shard, even empty ones, so that all count the update."""
    slices, conditions = joined(stack, gradients)
    ids = slices.indices
    if conditions:
        slices = tf.IndexedSlices(slices.values, ids := checks.once_held(conditions, ids))
    if len(stack.shards) == 1:
        return [slices]
    picked = Picked.behind(slices, ANY_KEY) or Picked([slices.values], tf.range(tf.size(ids)))
    shape = stack.storage.gradient_shape()
    with on_host():
        return [
            picked.take(own).slices(tf.gather(ids, own), shape)
            for own in stack.split_by_shard(ids)[:-1]
        ]
