"""A regularizer on the rows that a batch reads. On the variable it would make gradients dense."""

from typing import Any

import keras
import tensorflow as tf

from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.layers.ids import Rows


class RowPenalty:
    """Counts each row once in a forward pass, however often the layer is called in it."""

    def __init__(self) -> None:
        self._loss: tf.Tensor | None = None
        self._seen: tf.Tensor | None = None

    def __reduce__(self) -> Any:
        return RowPenalty, ()

    def add(self, layer: keras.Layer, table: ShardedArray, rows: Rows, found: tf.Tensor) -> None:
        numbers = rows.numbers if rows.present is None else tf.where(rows.present, rows.numbers, -1)
        # Keras clears a layer's losses when a forward pass begins.
        same_pass = any(loss is self._loss for loss in layer.losses)
        earlier = self._seen if same_pass else tf.constant([-1], tf.int64)
        self._seen = tf.concat([earlier, numbers], 0)

        positions = tf.range(tf.size(self._seen))
        _, group = tf.unique(self._seen)
        first = tf.math.unsorted_segment_min(positions, group, tf.size(group))
        is_first = tf.equal(tf.gather(first, group), positions)[tf.size(earlier) :]
        assert table.row_regularizer is not None
        self._loss = table.row_regularizer(tf.boolean_mask(found, is_first))
        context = tf.distribute.get_replica_context()
        replicas = context.num_replicas_in_sync if context else 1
        if replicas > 1 or table.replicas.on_servers:
            # Only a row's owner can count it once, so the optimizer adds the gradient there. This
            # is for the logs, where Keras divides by the number of replicas.
            self._loss = tf.stop_gradient(self._loss) * replicas
        layer.add_loss(self._loss)
