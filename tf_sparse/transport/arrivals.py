"""Turns the gradient rows that several replicas have for a stack into an update for each shard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.ops import checks, library
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.merge import Merged
from tf_sparse.ops.picked import Picked
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.stack import Stack
from tf_sparse.transport.messages import Outgoing, Update


class StackGradients(NamedTuple):
    """The merged gradients that this process's replicas have for one stack."""

    stack: Stack
    parts: Sequence[Outgoing[Any]]  # one from each replica
    is_counted: bool  # whether the owners need to know how often each id occurred

    @property
    def conditions(self) -> list[checks.Check]:
        return [condition for part in self.parts for condition in part.conditions]


class Arrived(NamedTuple):
    """Merged gradient rows from several replicas, so an id may occur once for each of them."""

    ids: tf.Tensor
    rows: Picked
    counts: tf.Tensor  # how many occurrences each row sums

    @classmethod
    def join(cls, parts: Sequence[Outgoing[Any]]) -> "Arrived":
        """Puts the replicas' rows one after another, without copying them."""
        with on_host():
            ids = tf.concat([part.gradient.indices for part in parts], 0)
            picks = tf.range(tf.size(ids))
        counts = tf.concat([part.occurrences for part in parts], 0)
        return cls(ids, Picked([part.gradient.values for part in parts], picks), counts)

    def take(self, positions: tf.Tensor) -> "Arrived":
        with on_host():
            ids = tf.gather(self.ids, positions)
        return Arrived(ids, self.rows.take(positions), tf.gather(self.counts, positions))


def replicated_rows(table: StackGradients) -> list[tf.Tensor]:
    """Returns each replica's gradient of the replicated tables as a matrix, with the counts last.

    Its rows are the first of any shard. The replicas add these up as they do dense gradients.
    """
    storage, matrices = table.stack.storage, []
    for part in table.parts:
        ids, sums = part.gradient.indices, part.gradient.values
        with on_host():
            positions = tf.where(storage.layout.is_copied(ids))[:, 0]
            rows = storage.local_ids(tf.gather(ids, positions), 0)
        with placed(sums.device):
            counts = tf.cast(tf.gather(part.occurrences, positions), sums.dtype)
            fields = tf.concat([tf.gather(sums, positions), counts[:, None]], 1)
            matrices.append(tf.math.unsorted_segment_sum(fields, rows, storage.layout.copied_rows))
    return matrices


def updates_of(
    table: StackGradients, arrived: Arrived, replicated: tf.Tensor | None
) -> list[Update[Any]]:
    """Deals out what has arrived for a stack. `replicated` is the sum of all `replicated_rows`."""
    stack, touched, by_shard = table.stack, None, [arrived]
    if replicated is not None:
        rows = tf.where(replicated[:, -1] > 0)[:, 0]
        totals = tf.gather(replicated, rows)
        touched = Merged(rows, totals[:, :-1], tf.cast(totals[:, -1], tf.int64))
    if len(stack.shards) > 1 or touched:
        with on_host():
            kept = ~stack.storage.layout.is_copied(arrived.ids) if touched else None
            positions = stack.split_by_shard(arrived.ids, kept)
        by_shard = list(map(arrived.take, positions[:-1]))
    updates, targets = [], table.parts[0].destinations
    for shard, target, part in zip(stack.shards, targets, by_shard, strict=True):
        slices, counts = _slices_for(stack, shard, part, touched)
        updates.append(Update(target, slices, counts if table.is_counted else None, checked=True))
    return updates


def _slices_for(
    stack: Stack, shard: Shard, arrived: Arrived, replicated: Merged | None
) -> tuple[tf.IndexedSlices, tf.Tensor]:
    """Decodes a shard's rows, and puts the replicated ones first. Returns them and their counts."""
    storage, rows, counts = stack.storage, arrived.rows, arrived.counts
    if len(stack.shards) > 1 and library.is_on_gpu(shard.variable):  # CPUs share their memory
        rows = rows.trimmed()
    with placed(shard.device):
        ids = storage.local_ids(arrived.ids, shard.index)
        decoded = [stack.gradient_wire.decode(m, stack.compute_dtype) for m in rows.matrices]
    rows = rows._replace(matrices=decoded)
    if replicated is not None and shard.index < storage.devices.holder_count:
        ids, counts = tf.concat([replicated.ids, ids], 0), tf.concat([replicated.counts, counts], 0)
        first = tf.size(replicated.ids)
        picks = tf.concat([tf.range(first), first + rows.picks], 0)
        rows = Picked([replicated.sums, *rows.matrices], picks)
    with placed(shard.device):
        return rows.slices(ids, storage.gradient_shape(shard.index)), counts
