"""Sends rows to the workers that own them, and answers back."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.workers import Workers, padded_size
from tf_sparse.ops import checks
from tf_sparse.ops.picked import Picked


class Route:
    """Where each of this worker's items goes, agreed with the other workers.

    The collective takes a grid of equal blocks, one for each worker, so each is padded to the
    longest that any worker sends to another. Items for this worker itself do not count: those that
    its own block has no room for are the overflow, and stay behind. Rows are copied once, into the
    grid. What arrives is left in its padding, and `Picked` says where it lies.
    """

    def __init__(
        self, workers: Workers, destinations: tf.Tensor, conditions: Sequence[checks.Check]
    ) -> None:
        """If one of any worker's `conditions` fails, every worker raises its message."""
        self._workers = workers
        size = tf.size(destinations)
        places = tf.dynamic_partition(tf.range(size), destinations, workers.count)
        own, places[workers.index] = places[workers.index], tf.zeros([0], tf.int32)
        sent = tf.stack([tf.size(positions) for positions in places])
        received, self._block = self._agree(sent, conditions)

        places[workers.index], self._overflow = own[: self._block], own[self._block :]
        kept = tf.one_hot(workers.index, workers.count, tf.size(places[workers.index]), 0)
        order = tf.concat([*places, self._overflow], 0)
        self._slots = workers.count * self._block
        overflow_slots = self._slots + tf.range(tf.size(self._overflow))
        slots = tf.concat([self._filled(sent + kept), overflow_slots], 0)
        self._slot_of_item = tf.gather(slots, tf.math.invert_permutation(order))
        # Padding is the item after the last.
        ranks, counts = tf.range(self._block), (sent + kept)[:, None]
        in_order = tf.where(ranks < counts, tf.cumsum(counts, exclusive=True) + ranks, size)
        self._item_of_slot = tf.gather(tf.concat([order, [size]], 0), tf.reshape(in_order, [-1]))
        self._arrived = tf.concat([self._filled(received + kept), overflow_slots], 0)

    def _agree(
        self, sent: tf.Tensor, conditions: Sequence[checks.Check]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """How many items each worker sends to this one, and the length of a block."""
        workers = self._workers
        failed = tf.cast(~checks.all_hold(conditions), tf.int32)
        common = tf.tile([[tf.reduce_max(sent), failed]], [workers.count, 1])
        header = tf.cast(tf.concat([sent[:, None], common], 1), tf.int64)
        header = tf.cast(workers.all_to_all(header[:, None])[:, 0], tf.int32)
        culprit = tf.argmax(header[:, 2])

        def complaint() -> list[Any]:
            text = workers.all_texts(checks.first_complaint(conditions))[culprit]
            return [text, " (On worker ", culprit, ".)"]

        with tf.control_dependencies(
            checks.enforce([checks.Check(header[culprit, 2] < 1, complaint)])
        ):
            return header[:, 0], padded_size(tf.reduce_max(header[:, 1]))

    def send(self, items: tf.Tensor) -> Picked:
        """From a row for each item to all the rows that this worker is sent."""
        padding = tf.zeros([1, items.shape[1]], items.dtype)
        grid = Picked([items, padding], self._item_of_slot).values()
        return Picked([self._swap(grid), tf.gather(items, self._overflow)], self._arrived)

    def ask(self, ids: tf.Tensor, answer: Callable[[tf.Tensor], tf.Tensor]) -> Picked:
        """A row for each id, from its owner's `answer`. That is also asked for -1, the padding."""
        grid = tf.gather(tf.concat([ids, [-1]], 0), self._item_of_slot)
        answers = self._swap(answer(self._swap(grid[:, None])[:, 0]))
        return Picked([answers, answer(tf.gather(ids, self._overflow))], self._slot_of_item)

    def _swap(self, grid: tf.Tensor) -> tf.Tensor:
        width = grid.shape[1]
        blocks = tf.reshape(grid, [self._workers.count, self._block, width])
        return tf.reshape(self._workers.all_to_all(blocks), [self._slots, width])

    def _filled(self, counts: tf.Tensor) -> tf.Tensor:
        """The slots of the grid that are not padding."""
        starts = tf.range(self._workers.count) * self._block
        return tf.raw_ops.RaggedRange(
            starts=starts, limits=starts + counts, deltas=1
        ).rt_dense_values
