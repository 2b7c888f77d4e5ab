"""A gradient on its way to the variable that it is for."""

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

    def merged(self, here: bool = False) -> Merged:
        """On the variable's device, or `here` on the caller's."""
        count, gradient = self.target.variable.shape[0], self.gradient
        with placed(None if here else self.target.device):
            if not self.is_sparse:
                gradient = tf.IndexedSlices(gradient, tf.range(count))
            return merge(gradient, count, self.target.name, self.occurrences)

    def distinct(self, duplicates: str) -> "Update":
        """With one row for each id."""
        with placed(self.target.device):
            return self.with_rows(self.merged().slices(duplicates)) if self.is_sparse else self

    def scaled(self, factor: float) -> "Update":
        with placed(self.target.device):
            values = rows.values_of(self.gradient) * factor
        return self._replace(gradient=rows.with_values(self.gradient, values))

    def with_rows(self, gradient: Gradient) -> "Update":
        return Update(self.target, gradient)

    def regularized(self, scale: float) -> "Update":
        """With the gradient of the table's regularizer, if any, added once to each touched row."""
        shard = self.target.shard
        if shard is None or (regularizer := shard.array.row_regularizer) is None:
            return self
        ids, sums, counts = self.merged()
        with placed(self.target.device):
            weights = tf.cast(rows.read(self.target.variable, ids), sums.dtype)
            with tf.GradientTape() as tape:
                tape.watch(weights)
                penalty = scale * tf.convert_to_tensor(regularizer(weights))
            sums += tape.gradient(penalty, weights, unconnected_gradients="zero")
        return Update(self.target, tf.IndexedSlices(sums, ids), counts)
