"""Sends rows to the workers that own them, and answers back."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.workers import Workers, padded_size
from tf_sparse.ops import checks


class Route:
    """Where each of this worker's items goes, agreed with the other workers.

    The collective takes only equal blocks, so each is padded to the longest that any worker sends
    to another. Items for this worker itself do not travel and do not count.
    """

    def __init__(
        self, workers: Workers, destinations: tf.Tensor, conditions: Sequence[checks.Check]
    ) -> None:
        """If one of any worker's `conditions` fails, every worker raises its message."""
        self._workers = workers
        places = tf.dynamic_partition(tf.range(tf.size(destinations)), destinations, workers.count)
        self._staying = places[workers.index]
        places[workers.index] = tf.zeros([0], tf.int32)
        self._leaving = tf.concat(places, 0)
        self._sent = tf.stack([tf.size(positions) for positions in places])

        failed = tf.cast(~checks.all_hold(conditions), tf.int32)
        common = tf.tile([[tf.reduce_max(self._sent), failed]], [workers.count, 1])
        header = tf.cast(tf.concat([self._sent[:, None], common], 1), tf.int64)
        header = tf.cast(workers.all_to_all(header[:, None])[:, 0], tf.int32)
        culprit = tf.argmax(header[:, 2])

        def complaint() -> list[Any]:
            text = workers.all_texts(checks.first_complaint(conditions))[culprit]
            return [text, " (On worker ", culprit, ".)"]

        with tf.control_dependencies(
            checks.enforce([checks.Check(header[culprit, 2] < 1, complaint)])
        ):
            self._received = header[:, 0]
            self._block = padded_size(tf.reduce_max(header[:, 1]))

    def send(self, items: tf.Tensor) -> tf.Tensor:
        """From a row for each item to all the rows that this worker is sent, its own last."""
        arrived = self._swap(items, self._leaving, self._sent, self._received)
        return tf.concat([arrived, tf.gather(items, self._staying)], 0)

    def reply(self, answers: tf.Tensor) -> tf.Tensor:
        """From a row for each that `send` returned to the answer for each item."""
        foreign = tf.reduce_sum(self._received)
        arrived = self._swap(answers, tf.range(foreign), self._received, self._sent)
        return tf.dynamic_stitch([self._leaving, self._staying], [arrived, answers[foreign:]])

    def _swap(
        self, rows: tf.Tensor, order: tf.Tensor, sent: tf.Tensor, received: tf.Tensor
    ) -> tf.Tensor:
        """Sends rows[order], the first sent[0] of them to worker 0 and so on."""
        count, width = self._workers.count, rows.shape[1]
        grid = tf.scatter_nd(self._filled(sent)[:, None], order, [count * self._block])
        blocks = tf.cond(
            tf.size(order) > 0,
            lambda: tf.gather(rows, grid),  # row 0 is the padding
            lambda: tf.zeros([count * self._block, width], rows.dtype),
        )
        blocks = self._workers.all_to_all(tf.reshape(blocks, [count, self._block, width]))
        return tf.gather(tf.reshape(blocks, [-1, width]), self._filled(received))

    def _filled(self, counts: tf.Tensor) -> tf.Tensor:
        """The places in the flattened blocks that are not padding."""
        starts = tf.range(self._workers.count) * self._block
        return tf.raw_ops.RaggedRange(
            starts=starts, limits=starts + counts, deltas=1
        ).rt_dense_values
