"""What a transport is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf

from tf_sparse.cluster.compression import Compression
from tf_sparse.cluster.wire import Wire
from tf_sparse.ops.checks import Check
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Gradient
from tf_sparse.tables.shard import Shard, Weight
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Storage


class Request(NamedTuple):
    """Asks for the rows of some distinct ids, as their stack of tables numbers them."""

    stack: Stack
    ids: tf.Tensor
    conditions: Sequence[Check]  # which the transport enforces before it reads
    training: bool | tf.Tensor
    wire: Wire  # the dtype that the rows travel in
    mode: Mode


@dataclass(frozen=True, eq=False)
class Destination:
    """A plain variable that a step writes: a weight, one shard of it, or one mirrored copy."""

    variable: tf.Variable
    name: str  # the weight's, for messages
    shard: Shard | None
    copy: int  # among this process's copies of a mirrored variable
    device: str | None  # where its update runs; None leaves that to TensorFlow
    residual: tf.Variable | None  # the gradient that compression has not yet sent

    @property
    def storage(self) -> Storage | None:
        return None if self.shard is None else self.shard.storage

    @property
    def gradient_shape(self) -> Sequence[int | None]:
        """The shape of the gradients that arrive here, as `Storage.gradient_shape` gives it."""
        if self.shard is None:
            return self.variable.shape
        return self.shard.storage.gradient_shape(self.shard.index)

    @property
    def id_dtype(self) -> tf.DType:
        return self.storage.id_dtype if self.storage else tf.int64

    def needs_occurrences(self, for_means: bool) -> bool:
        """Whether it must be told how often each merged id occurred."""
        return for_means or (self.storage is not None and self.storage.counts_occurrences)


D = TypeVar("D", bound=Destination)


@dataclass(frozen=True, eq=False)
class Outgoing(Generic[D]):
    """One replica's gradient, ready to be sent. It is not a tuple: a strategy would unpack that.

    A lone replica sends one for each variable. Each of several replicas sends one for each weight,
    and a stack's gradient is then summed by stack id.
    """

    weight: Weight
    destinations: Sequence[D]  # the variables of this process that it may end at
    gradient: Gradient
    occurrences: tf.Tensor | None = None  # how many rows each one sums, once they are merged
    conditions: Sequence[Check] = ()  # which the transport enforces on the way
    checked: bool = False  # as in `Update`


ByReplica: TypeAlias = Sequence[Outgoing[D]]  # one gradient, from each replica of this process


class SendOptions(NamedTuple):
    """What a transport needs to know of the optimizer."""

    for_means: bool  # whether it divides by how often each id occurred
    compression: Compression | None
    loss_scale: float
    judges: bool  # whether it must be told if the gradients are sound


class Update(NamedTuple, Generic[D]):
    """A gradient that has arrived at its variable. Its ids are local, until they become rows."""

    target: D
    gradient: Gradient
    occurrences: tf.Tensor | None = None  # for rows that were merged before they were sent
    checked: bool = False  # whether its ids have a control dependency on all its checks
    demand: tf.Tensor | None = None  # the room that the step needs: see `Storage.demand`


class Delivery(NamedTuple, Generic[D]):
    """All that one step writes in this process."""

    updates: list[Update[D]]
    # What compression's residuals must hold, once the updates have passed their checks.
    residuals: Sequence[tuple[tf.Variable, tf.Tensor]] = ()
    # If asked for: whether every replica's gradients are sound. It is the same in all processes.
    is_sound: tf.Tensor | None = None
