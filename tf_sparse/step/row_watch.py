"""Refuses a gradient of queries that would be taken at other rows than their scores were.

The scoring op keeps no copy of the rows, so the backward pass reads the variables again.
"""

from collections.abc import Callable

import tensorflow as tf

from tf_sparse.compat.tf import graphs
from tf_sparse.ops import checks, library

_CHANGED = (
    "its rows were written between a lookup with `queries` and that lookup's gradient. Take all "
    "the gradients before you apply any."
)
_RUN_FUNCTIONS = ("If", "Case", "While", "StatefulPartitionedCall")


class RowWatch:
    """Is made right after a graph's scoring op, and asked when the gradient is traced."""

    def __init__(self, scores: tf.Tensor) -> None:
        self._scores = scores
        self._writers = self._count_writers()

    def _count_writers(self) -> int:
        """Counts the graph's ops that write the variables, or that run a function which may."""
        handles = [given for given in self._scores.op.inputs if given.dtype == tf.resource]
        users = [op for handle in handles for op in handle.consumers()]
        return sum(not op.outputs or op.type in _RUN_FUNCTIONS for op in users)

    def checks(self, table: str, score_again: Callable[[], tf.Tensor]) -> list[tf.Tensor]:
        """Returns what raises if the scores have changed. An ordinary step needs nothing."""
        # Ops of another graph cannot be counted, and a loop reads through a second handle.
        is_in_sight = self._scores.graph is graphs.current_graph() and not graphs.in_control_flow()
        if is_in_sight and self._writers == self._count_writers():
            return []
        before, now = (tf.bitcast(scores, tf.int32) for scores in (self._scores, score_again()))
        if library.sees_gpu():  # which would leave it to the host to compare int32
            before, now = tf.cast(before, tf.int64), tf.cast(now, tf.int64)
        same = tf.reduce_all(tf.equal(before, now))
        return checks.enforce([checks.Check(same, lambda: [checks.prefix(table) + _CHANGED])])
