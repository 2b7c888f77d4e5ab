"""Gives a table the gradient of a lookup that TensorFlow cannot differentiate by itself."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.keras_private import compiling_with_xla
from tf_sparse.ops.picked import Picked


def with_gradient(
    table: ShardedArray,
    rows: tf.Tensor,
    outputs: list[tf.Tensor],
    bags: tf.Tensor | None = None,
    scales: tf.Tensor | None = None,
    of_scales: Callable[[list[tf.Tensor]], tf.Tensor] | None = None,
    present: tf.Tensor | None = None,
) -> list[tf.Tensor]:
    """Returns the `outputs`, which are the `rows` themselves or with `bags` their scaled sums.

    `of_scales` gives the scales their gradient, from the outputs'.

    Among several replicas the gradient does not travel back here. It is handed to the optimizer as
    it is, on one of this process's shards but with the whole table's row numbers, and travels once
    for all lookups.
    """
    whole = table.replicas.count > 1 or (table.is_whole and present is None)
    receivers = [table.nearest_shard()] if whole else table.shards
    for shard in receivers:
        tf.gather(shard.variable, tf.zeros([0], tf.int64))  # makes a tape watch it

    def slices(upstream: list[tf.Tensor]) -> list[tf.IndexedSlices]:
        ids = tf.identity(rows)  # this may be another graph than the lookup's
        if whole and bags is None:
            return [tf.IndexedSlices(upstream[0], ids, tf.constant(table.shape, tf.int64))]
        picked = Picked(upstream, tf.range(tf.size(rows)) if bags is None else bags, scales)
        if whole:
            return [picked.slices(ids, table.shape)]
        return list(_for_each_shard(table, picked, *table.locate(rows, present)))

    def gradient(*upstream: Any) -> list[Any]:
        tensors = [tf.convert_to_tensor(own) for own in upstream]
        return [*slices(tensors), *([of_scales(tensors)] if of_scales else [])]

    # The outputs are no arguments, or each would add ops to the graph.
    sources = [*(shard.variable.handle for shard in receivers), *([scales] if of_scales else [])]
    return list(tf.custom_gradient(lambda *_: (outputs, gradient))(*sources))


def _for_each_shard(
    table: ShardedArray, picked: Picked, place: tf.Tensor, local: tf.Tensor
) -> Iterator[tf.IndexedSlices]:
    if compiling_with_xla():  # where a row past the end takes no update
        for index, shard in enumerate(table.shards):
            yield picked.slices(
                tf.where(tf.equal(place, index), local, shard.shape[0]), shard.shape
            )
        return
    positions = tf.dynamic_partition(tf.range(tf.size(place)), place, len(table.shards) + 1)
    for shard, own in zip(table.shards, positions, strict=False):
        yield picked.take(own).slices(tf.gather(local, own), shard.shape)
