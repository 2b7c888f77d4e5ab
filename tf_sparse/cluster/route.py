"""Sends items, such as ids or gradient rows, to the workers that own them, and answers back."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.collectives import Collectives, padded_size
from tf_sparse.ops import checks
from tf_sparse.ops.picked import Picked

_OUT_OF_STEP = (
    "The workers are not at the same lookup or update. Every worker must make the same ones in the "
    "same order, from one thread at a time. A loop or a branch around a lookup must therefore go "
    "the same way on all of them."
)
# What `agree` sends has a fixed width, so that shapes match even if workers are out of step.
_HEADER_WIDTH = 32


class Route:
    """Where each of this worker's items goes, agreed with the other workers. `agree` makes it.

    The collective takes a grid of equal blocks, one for each worker, so each is padded to the
    longest that any worker sends to another. Items for this worker itself do not count: those that
    its block has no room for are the overflow, and stay behind. Rows are copied once, into the
    grid. What arrives is left in its padding, and `Picked` says where it lies.

    If worker 0 has the items a, b, c, d for the workers 0, 1, 0, 0, and blocks have two slots:

        slot   0  1 | 2  3   | 4
        item   a  c | b  pad | d, the overflow
    """

    def __init__(
        self, worker: int, positions: Sequence[tf.Tensor], received: tf.Tensor, block: tf.Tensor
    ) -> None:
        """Takes the positions of the items for each worker, and how many the others send."""
        self._count, self._block = len(positions), block
        staying, in_grid = positions[worker], list(positions)
        in_grid[worker], self.overflow = staying[:block], staying[block:]
        counts = tf.stack([tf.size(part) for part in in_grid])
        order = tf.concat([*in_grid, self.overflow], 0)
        size = tf.size(order)
        overflow_slots = self._count * block + tf.range(tf.size(self.overflow))
        slots = tf.concat([self._filled(counts), overflow_slots], 0)
        self._slot_of_item = tf.gather(slots, tf.math.invert_permutation(order))
        # The index `size` stands for the row of zeros that pads a block.
        ranks, column = tf.range(block), counts[:, None]
        in_order = tf.where(ranks < column, tf.cumsum(column, exclusive=True) + ranks, size)
        self._item_of_slot = tf.gather(tf.concat([order, [size]], 0), tf.reshape(in_order, [-1]))
        self._arrived_counts = received + tf.one_hot(worker, self._count, counts[worker], 0)
        self._arrived = tf.concat([self._filled(self._arrived_counts), overflow_slots], 0)

    def grid(self, items: tf.Tensor) -> tf.Tensor:
        """Takes a row for each item, and returns a row for each slot."""
        padding = tf.zeros([1, items.shape[1]], items.dtype)
        return Picked([items, padding], self._item_of_slot).values()

    def arrived(self, swapped: tf.Tensor, items: tf.Tensor) -> Picked:
        """Returns all the rows that this worker is sent, once the items' grid has been swapped."""
        return Picked([swapped, tf.gather(items, self.overflow)], self._arrived)

    def with_filler(self, swapped: tf.Tensor, filler: int) -> tf.Tensor:
        """Replaces the padding of a grid that has arrived."""
        real = tf.reshape(tf.range(self._block) < self._arrived_counts[:, None], [-1, 1])
        return tf.where(real, swapped, tf.constant(filler, swapped.dtype))

    def answers(self, swapped_back: tf.Tensor, for_overflow: tf.Tensor) -> Picked:
        """Returns a row for each item, from the grid in which its owner has answered."""
        return Picked([swapped_back, for_overflow], self._slot_of_item)

    def _filled(self, counts: tf.Tensor) -> tf.Tensor:
        starts = tf.range(self._count) * self._block
        ranges = tf.raw_ops.RaggedRange(starts=starts, limits=starts + counts, deltas=1)
        return ranges.rt_dense_values


def agree(
    collectives: Collectives,
    worker: int,
    destinations: Sequence[tf.Tensor],
    conditions: Sequence[checks.Check],
    subject: int,
    vote: tf.Tensor | None = None,
) -> tuple[list[Route], tf.Tensor | None]:
    """Returns a route for each vector in `destinations`, which has each item's worker.

    It takes one collective. All raise if any worker's `conditions` fail, or if they differ in
    `subject`, a number that stands for the lookup or the update at hand. If each gives a
    boolean `vote`, the second result is whether all of those are true.
    """
    count, size = collectives.count, len(destinations)
    positions = [tf.dynamic_partition(tf.range(tf.size(to)), to, count) for to in destinations]
    sent = tf.stack(
        [[0 if i == worker else tf.size(split[i]) for split in positions] for i in range(count)]
    )
    failed = tf.cast(~checks.all_hold(conditions), tf.int32)
    voted = 1 if vote is None else tf.cast(vote, tf.int32)
    unused = [0] * (-(2 * size + 3) % _HEADER_WIDTH)
    common = tf.concat([[failed, subject, voted, *unused], tf.reduce_max(sent, 0)], 0)
    header = tf.cast(tf.concat([tf.tile(common[None], [count, 1]), sent], 1), tf.int64)
    header = tf.cast(collectives.all_to_all(header[:, None])[:, 0], tf.int32)
    failures, subjects = header[:, 0], header[:, 1]

    def message() -> list[checks.Part]:
        culprit = tf.argmax(failures)
        # A graph builds this text when any check fails, but eager workers only when this one does.
        text = tf.cond(
            failures[culprit] > 0,
            lambda: collectives.all_texts(checks.first_message(conditions))[culprit],
            lambda: tf.constant(""),
        )
        return [text, " (On worker ", culprit, ".)"]

    agreed = [
        checks.Check(tf.reduce_max(failures) < 1, message),
        checks.Check(tf.reduce_all(tf.equal(subjects, subject)), lambda: [_OUT_OF_STEP]),
    ]
    with tf.control_dependencies(checks.enforce(agreed)):
        columns = tf.unstack(header[:, -2 * size :], axis=1)
        is_unanimous = None if vote is None else tf.reduce_min(header[:, 2]) > 0
    routes = [
        Route(worker, split, received, padded_size(tf.reduce_max(longest)))
        for split, longest, received in zip(positions, columns[:size], columns[size:], strict=True)
    ]
    return routes, is_unanimous


def swap(collectives: Collectives, grids: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Sends each block of the grids to its worker, in one collective. Returns what arrives."""
    count = collectives.count
    if len(grids) == 1:
        width = grids[0].shape[1]
        swapped = collectives.all_to_all(tf.reshape(grids[0], [count, -1, width]))
        return [tf.reshape(swapped, [-1, width])]
    # This dtype only carries two bytes at a time. They are copied, and never rounded.
    word = tf.float16
    parts = [tf.reshape(tf.bitcast(grid, word), [count, -1]) for grid in grids]
    lengths = [tf.shape(part)[1] for part in parts]
    padding = padded_size(total := tf.add_n(lengths)) - total
    joined = tf.concat([*parts, tf.zeros([count, padding], word)], 1)
    swapped = collectives.all_to_all(joined[:, :, None])[:, :, 0]
    results = []
    for grid, part in zip(grids, tf.split(swapped, [*lengths, padding], 1), strict=False):
        words = [ratio] if (ratio := grid.dtype.size // word.size) > 1 else []
        results.append(tf.bitcast(tf.reshape(part, [-1, grid.shape[1], *words]), grid.dtype))
    return results
