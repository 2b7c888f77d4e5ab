"""Gradients as an optimizer hands them to a transport, and as they arrive at their variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import tensorflow as tf

from tf_sparse.cluster.compression import Compression
from tf_sparse.cluster.devices import placed
from tf_sparse.ops import checks, library, rows
from tf_sparse.ops.keys import ANY_KEY
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Gradient
from tf_sparse.tables.shard import Shard, Weight
from tf_sparse.tables.stack import stack_of


@dataclass(frozen=True, eq=False)
class Destination:
    """A plain variable that a step writes: a weight, one shard of it, or one mirrored copy."""

    variable: tf.Variable
    name: str  # the weight's, for messages
    shard: Shard | None
    copy: int  # among this process's copies of a mirrored variable
    device: str | None  # of its update; None leaves that to TensorFlow
    remainder: tf.Variable | None  # of this replica's gradients, what compression has not sent

    def standardize(self, gradient: Gradient) -> Gradient:
        """Refuses a gradient that cannot fit, and casts any other to the dtype of the update."""
        tensors = checks.standardize(gradient, self.variable.shape, self.name)
        dtype = rows.compute_dtype(self.variable.dtype)
        return rows.with_values(tensors, tf.cast(rows.values_of(tensors), dtype))


D = TypeVar("D", bound=Destination)


class WeightGradient(NamedTuple, Generic[D]):
    """What one replica's tape gave for one weight. A stack with all its shards is one weight."""

    weight: Weight  # for a stack, its first shard
    gradients: Sequence[Gradient | None]  # one, or one for each shard, of which some may be None
    destinations: Sequence[D]  # all of this process's


class DeliveryOptions(NamedTuple):
    """What a transport needs to know of the optimizer."""

    counts_occurrences: bool
    compression: Compression | None
    loss_scale: float


class Update(NamedTuple, Generic[D]):
    """A gradient that has arrived. Its ids are rows of the destination's own variable."""

    target: D
    gradient: Gradient
    occurrences: tf.Tensor | None = None  # for rows that were merged before they were sent
    checked: bool = False  # whether its ids exist only once all its checks have passed
    by_key: bool = False  # whether its ids are instead keys, which that variable owns
    # By key: for each table of the stack, whether the whole update has a key for it, in any shard.
    trained: tf.Tensor | None = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.gradient, tf.IndexedSlices)

    @property
    def _shape(self) -> tf.TensorShape:
        shape = self.target.variable.shape
        return tf.TensorShape([ANY_KEY, *shape[1:]]) if self.by_key else shape

    def parts(self) -> list[tf.Tensor]:
        """Returns the tensors of sparse slices, but no copy of rows that our ops would not make."""
        picked = Picked.behind(self.gradient, self._shape[0])
        return [self.gradient.indices, *(picked.matrices if picked else [self.gradient.values])]

    def conditions(self) -> list[checks.Check]:
        return checks.check_gradient(self.gradient, self._shape, self.target.name)

    def merged(self, here: bool = False) -> Merged:
        """Merges repeated ids on the variable's device, or `here` on the caller's."""
        count, gradient = self._shape[0], self.gradient
        with placed(None if here else self.target.device):
            if not self.is_sparse:
                gradient = tf.IndexedSlices(gradient, tf.range(count))
            return merge(gradient, count, self.target.name, self.occurrences)

    def distinct(self, duplicates: str) -> "Update[D]":
        """Returns the same update with one row for each id."""
        if not self.is_sparse:
            return self
        with placed(self.target.device):
            return Update(self.target, self.merged().slices(duplicates))

    def scaled(self, factor: float) -> "Update[D]":
        with placed(self.target.device):
            values = rows.values_of(self.gradient) * factor
        return self._replace(gradient=rows.with_values(self.gradient, values))

    def regularized(self, loss_scale: float) -> "Update[D]":
        """Adds the gradient of the stack's regularizer, if it has one, once to each touched row."""
        stack = stack_of(self.target.shard)
        if stack is None or stack.regularizer is None:
            return self
        ids, sums, counts = self.merged()
        with placed(self.target.device):
            variable = self.target.variable
            if self.by_key:
                found = library.kernels.tf_sparse_read_keys(
                    variable.handle, ids, True, variable.dtype
                )
            else:
                found = rows.read(variable, ids)
            weights = tf.cast(tf.ensure_shape(found, [None, *variable.shape[1:]]), sums.dtype)
            with tf.GradientTape() as tape:
                tape.watch(weights)
                penalty = loss_scale * tf.convert_to_tensor(stack.regularizer(weights))
            sums += tape.gradient(penalty, weights, unconnected_gradients="zero")
        return self._replace(gradient=tf.IndexedSlices(sums, ids), occurrences=counts)


class Delivery(NamedTuple, Generic[D]):
    """All that one step writes in this process."""

    updates: list[Update[D]]
    # What compression's remainders must hold, once the updates have passed their checks.
    remainders: Sequence[tuple[tf.Variable, tf.Tensor]] = ()
