"""A gradient on its way to the variable that it is for."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_sparse.distribute.replicas import placed
from tf_sparse.ops import rows
from tf_sparse.ops.checks import Gradient
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.optimizers.state import Target


class Update(NamedTuple):
    target: Target
    gradient: Gradient
    occurrences: tf.Tensor | None = None  # for rows that replicas merged before sending

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.gradient, tf.IndexedSlices)

    def merged(self) -> Merged:
        with placed(self.target.device):
            return merge(
                self.gradient, self.target.variable.shape[0], self.target.name, self.occurrences
            )

    def with_rows(self, gradient: Gradient) -> "Update":
        return Update(self.target, gradient)

    def regularized(self, regularizer: Callable[[tf.Tensor], tf.Tensor], scale: float) -> "Update":
        """With the regularizer's gradient added once to each touched row."""
        ids, sums, counts = self.merged()
        with placed(self.target.device):
            weights = tf.cast(rows.read(self.target.variable, ids), sums.dtype)
            with tf.GradientTape() as tape:
                tape.watch(weights)
                penalty = scale * tf.convert_to_tensor(regularizer(weights))
            sums += tape.gradient(penalty, weights, unconnected_gradients="zero")
        return Update(self.target, tf.IndexedSlices(sums, ids), counts)
