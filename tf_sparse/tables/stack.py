"""A stack of tables, and what a layer asks of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.wire import Wire
from tf_sparse.ops.checks import Check
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.tables.keyed.span import spans_of
from tf_sparse.tables.row_index import FixedIndex, HashedIndex, RowIndex
from tf_sparse.tables.shard import Shard, Weight
from tf_sparse.tables.storage import Storage


@dataclass(eq=False)
class Stack:
    """Tables that share variables, and so the ops that read and update them."""

    storage: Storage
    processes: Processes = field(default_factory=Processes)
    replica_count: int = 1
    wire: Wire = field(default_factory=Wire)
    regularizer: Callable[[tf.Tensor], tf.Tensor] | None = None  # of distinct rows
    lookup_device: str | None = None  # if lookups must not run on the caller's
    # Whether the regularizer has looked rows up again, which adds to their ids' occurrences.
    has_extra_occurrences: bool = False
    # Whether a gradient has come back through `reverse=True`, and has not been applied.
    is_tied: bool = False

    def __post_init__(self) -> None:
        self.index: RowIndex = (HashedIndex if self.storage.keys else FixedIndex)(
            self.storage.layout
        )
        self.number = self.processes.number_for_stack()
        self.shards = StackShard.create_all(self.storage)  # those of this process
        self.tables = spans_of(self.storage)
        for shard in self.shards:
            shard.stack = self

    @property
    def compute_dtype(self) -> tf.DType:
        return compute_dtype(self.storage.dtype)

    @property
    def has_stand_ins(self) -> bool:
        """Whether tensors stand in for the shards, as during Keras's `stateless_call`."""
        return any(shard.has_stand_in for shard in self.shards)

    def marks_rows(self, training: bool | tf.Tensor) -> bool:
        """Whether such a lookup may be differentiated though some keys read zeros.

        Each row that it fetches then has one more element, which is 0 for those keys.
        """
        if self.storage.keys is None or training is False:
            return False
        return training is not True or any(rules.min_count > 1 for rules in self.storage.keys.rules)

    def fetched_width(self, training: bool | tf.Tensor) -> int:
        return self.storage.row_shape[0] + self.marks_rows(training)

    def nearest_shard(self) -> "StackShard":
        """Returns the first shard on the calling replica's device, if that has any."""
        context = tf.distribute.get_replica_context()
        replica = tf.get_static_value(context.replica_id_in_sync_group) if context else 0
        return self.shards[int(replica or 0) % len(self.storage.devices.devices) % len(self.shards)]

    def shard_positions(self, ids: tf.Tensor, present: tf.Tensor | None = None) -> tf.Tensor:
        """For ids that this process holds, returns the position of each one's shard in `shards`.

        An id that is not `present` gets the position after the last.
        """
        shard = self.index.shard_of(ids, self.nearest_shard().index)
        if self.storage.devices.spans_processes:
            shard = tf.searchsorted([local.index for local in self.shards], shard)
        return shard if present is None else tf.where(present, shard, len(self.shards))

    def split_by_shard(self, ids: tf.Tensor, present: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Returns the positions of the ids that each of `shards` holds, and last of absent ones."""
        positions = self.shard_positions(ids, present)
        return tf.dynamic_partition(tf.range(tf.size(ids)), positions, len(self.shards) + 1)


class StackShard(Shard):
    """A shard of the tables themselves, and not of their optimizer state."""

    stack: Stack


def stack_of(weight: Weight) -> Stack | None:
    return weight.stack if isinstance(weight, StackShard) else None


class Bags(NamedTuple):
    """How the pooling ops sum a request's rows. TfSparsePackBags in cc/ops/ops.cc defines these."""

    numbers: tf.Tensor  # of each id's bag
    scales: tf.Tensor | None  # each id's multiplier
    shapes: tf.Tensor
    ranks: list[int]
    weighted: bool  # whether the scales can have a gradient
    has_one_id_each: bool  # and no scales


class Fetched(NamedTuple):
    """The rows that owners have sent for a request's ids."""

    rows: Picked
    trip: object = None  # what the transport wants to know again when it delivers their gradient
    has_row: tf.Tensor | None = None  # for each id, False if it read zeros for want of a row


class Request(NamedTuple):
    """All that one call of a layer looks up in one stack."""

    ids: tf.Tensor  # a vector of stack ids, in range where present if the conditions hold
    conditions: Sequence[Check]  # the transport enforces them before it reads
    present: tf.Tensor | None = None  # an absent id reads zeros and has no gradient; None: all are
    bags: Bags | None = None  # None asks for a row for each id
    training: bool | tf.Tensor = False  # whether the table is being trained
    fetched: Fetched | None = None  # by `Transport.fetch_ahead`


class Lookup(NamedTuple):
    stack: Stack
    request: Request
    back_end: BackEnd
