"""Sends items, such as ids or gradient rows, to the workers that own them, and answers back."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse.cluster.collectives import Collectives, padded_size
from tf_sparse.ops import checks, keys
from tf_sparse.ops.picked import Picked

_OUT_OF_STEP = (
    "The workers are not at the same lookup or update. Every worker must make the same ones in the "
    "same order, from one thread at a time. A loop or a branch around a lookup must therefore go "
    "the same way on all of them."
)


class Route:
    """Where each of this worker's items goes, agreed with the other workers.

    The collective takes a grid of equal blocks, one for each worker, so each is padded to the
    longest that any worker sends to another. Items for this worker itself do not count: those that
    its own block has no room for are the overflow, and stay behind. Rows are copied once, into the
    grid. What arrives is left in its padding, and `Picked` says where it lies.

    If worker 0 has the items a, b, c, d for the workers 0, 1, 0, 0, and blocks have two slots:

        slot   0  1 | 2  3   | 4
        item   a  c | b  pad | d, the overflow
    """

    def __init__(
        self,
        collectives: Collectives,
        worker: int,
        destinations: tf.Tensor,
        conditions: Sequence[checks.Check],
        subject: int,
    ) -> None:
        """Every worker raises if any one's `conditions` fail, or if their `subject`s differ."""
        self._collectives = collectives
        count, size = collectives.count, tf.size(destinations)
        positions = tf.dynamic_partition(tf.range(size), destinations, count)
        own, positions[worker] = positions[worker], tf.zeros([0], tf.int32)
        sent = tf.stack([tf.size(part) for part in positions])
        received, self._block = self._agree(sent, conditions, subject)

        positions[worker], self._overflow = own[: self._block], own[self._block :]
        kept = tf.one_hot(worker, count, tf.size(positions[worker]), 0)
        order = tf.concat([*positions, self._overflow], 0)
        self._slots = count * self._block
        overflow_slots = self._slots + tf.range(tf.size(self._overflow))
        slots = tf.concat([self._filled(sent + kept), overflow_slots], 0)
        self._slot_of_item = tf.gather(slots, tf.math.invert_permutation(order))
        # Padding is the item after the last.
        ranks, counts = tf.range(self._block), (sent + kept)[:, None]
        in_order = tf.where(ranks < counts, tf.cumsum(counts, exclusive=True) + ranks, size)
        self._item_of_slot = tf.gather(tf.concat([order, [size]], 0), tf.reshape(in_order, [-1]))
        self._arrived_counts = received + kept
        self._arrived = tf.concat([self._filled(self._arrived_counts), overflow_slots], 0)

    def _agree(
        self, sent: tf.Tensor, conditions: Sequence[checks.Check], subject: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns how many items each worker sends to this one, and the length of a block."""
        collectives = self._collectives
        failed = tf.cast(~checks.all_hold(conditions), tf.int32)
        common = tf.tile([[tf.reduce_max(sent), failed, subject]], [collectives.count, 1])
        header = tf.cast(tf.concat([sent[:, None], common], 1), tf.int64)
        header = tf.cast(collectives.all_to_all(header[:, None])[:, 0], tf.int32)
        received, longest, failures, subjects = tf.unstack(header, axis=1)

        def complaint() -> list[checks.Part]:
            culprit = tf.argmax(failures)
            text = collectives.all_texts(checks.first_complaint(conditions))[culprit]
            return [text, " (On worker ", culprit, ".)"]

        agreed = [
            checks.Check(tf.reduce_max(failures) < 1, complaint),
            checks.Check(tf.reduce_all(tf.equal(subjects, subject)), lambda: [_OUT_OF_STEP]),
        ]
        with tf.control_dependencies(checks.enforce(agreed)):
            return tf.identity(received), padded_size(tf.reduce_max(longest))

    def send(self, items: tf.Tensor) -> Picked:
        """Takes a row for each item, and returns all the rows that this worker is sent."""
        padding = tf.zeros([1, items.shape[1]], items.dtype)
        grid = Picked([items, padding], self._item_of_slot).values()
        return Picked([self._swap(grid), tf.gather(items, self._overflow)], self._arrived)

    def ask(self, ids: tf.Tensor, answer: Callable[[tf.Tensor], tf.Tensor], filler: int) -> Picked:
        """Returns a row for each id, from its owner's `answer`, which gets `filler` for padding."""
        grid = tf.gather(tf.pad(keys.words(ids), [[0, 1], [0, 0]]), self._item_of_slot)
        real = tf.reshape(tf.range(self._block) < self._arrived_counts[:, None], [-1, 1])
        asked = tf.where(real, self._swap(grid), tf.constant(filler, tf.int64))
        answers = self._swap(answer(keys.from_words(asked)))
        return Picked([answers, answer(tf.gather(ids, self._overflow))], self._slot_of_item)

    def _swap(self, grid: tf.Tensor) -> tf.Tensor:
        width = grid.shape[1]
        blocks = tf.reshape(grid, [self._collectives.count, self._block, width])
        return tf.reshape(self._collectives.all_to_all(blocks), [self._slots, width])

    def _filled(self, counts: tf.Tensor) -> tf.Tensor:
        """Returns the slots of the grid that are not padding."""
        starts = tf.range(self._collectives.count) * self._block
        return tf.raw_ops.RaggedRange(
            starts=starts, limits=starts + counts, deltas=1
        ).rt_dense_values
