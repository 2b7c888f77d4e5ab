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
    """Distinct stack ids whose rows are wanted."""

    stack: Stack
    ids: tf.Tensor
    conditions: Sequence[Check]  # which the transport enforces before it reads
    training: bool | tf.Tensor
    wire: Wire  # in which the rows come back
    mode: Mode


@dataclass(frozen=True, eq=False)
class Destination:
    """A plain variable that a step writes: a weight, one shard of it, or one mirrored copy."""

    variable: tf.Variable
    name: str  # the weight's, for messages
    shard: Shard | None
    copy: int  # among this process's copies of a mirrored variable
    device: str | None  # of its update; None leaves that to TensorFlow
    residual: tf.Variable | None  # of this replica's gradients, what compression has not sent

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
    """One replica's gradient, ready to be sent. It is no tuple, which a strategy would take apart.

    A lone replica has one for each variable. Several have one for each weight, and for a stack that
    is merged, by stack id.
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


class Update(NamedTuple, Generic[D]):
    """A gradient that has arrived at its variable. Its ids are local ids, and later rows."""

    target: D
    gradient: Gradient
    occurrences: tf.Tensor | None = None  # for rows that were merged before they were sent
    checked: bool = False  # whether its ids exist only once all its checks have passed
    demand: tf.Tensor | None = None  # of the whole step on its storage: see `Storage.demand`


class Delivery(NamedTuple, Generic[D]):
    """All that one step writes in this process."""

    updates: list[Update[D]]
    # What compression's residuals must hold, once the updates have passed their checks.
    residuals: Sequence[tuple[tf.Variable, tf.Tensor]] = ()
