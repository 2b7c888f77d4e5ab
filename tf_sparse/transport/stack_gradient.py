"""A stack's gradient on its way from one replica or several to the shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.compat.keras import idle_replicas
from tf_sparse.ops import checks, library, vouched
from tf_sparse.ops.host import on_host
from tf_sparse.ops.merge import Merged, merge, unique
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Gradient
from tf_sparse.tables.pieces import as_tensor
from tf_sparse.tables.stack import Stack, StackShard, stack_of
from tf_sparse.transport import keyed_gradients
from tf_sparse.transport.messages import D, Update, WeightGradient


@dataclass(frozen=True, eq=False)
class StackGradient:
    """One replica's merged gradient, by stack id. A strategy would take a tuple apart."""

    merged: Merged
    conditions: list[checks.Check]
    trip: object = None  # if it comes straight from one lookup: see `Fetched`

    @classmethod
    def of(cls, stack: Stack, gradients: Sequence[Gradient | None]) -> "StackGradient":
        """Runs in a replica, on each shard's gradient. A dense one may have the shard's shape."""
        array = stack.storage
        present = [gradient for gradient in gradients if gradient is not None]
        if len(present) == 1 and (trip := vouched.trip_of(present[0], stack)) is not None:
            return cls(_merged(stack, present[0]), [], trip)
        if array.keys:
            slices, conditions = keyed_gradients.joined(stack, gradients)
            return cls(_merged(stack, slices), conditions)
        count, path = array.shape[0], array.path
        parts = []
        for shard, given in zip(stack.shards, gradients, strict=True):
            if isinstance(given, tf.Tensor) and given.shape == shard.shape != array.shape:
                runs = sorted(array.layout.runs(shard.index), key=lambda run: run.start)
                given = tf.IndexedSlices(given, tf.concat([as_tensor(run.rows) for run in runs], 0))
            if given is not None:
                gradient = checks.standardize(given, tf.TensorShape(array.shape), path)
                is_dense = not isinstance(gradient, tf.IndexedSlices)
                parts.append(tf.IndexedSlices(gradient, tf.range(count)) if is_dense else gradient)
        parts = [part for part in parts if part.indices.shape.num_elements() != 0] or parts[:1]
        conditions = []
        slices = parts[0]
        if len(parts) > 1 or not Picked.behind(slices, count):
            values = tf.concat([tf.cast(part.values, stack.compute_dtype) for part in parts], 0)
            with on_host():
                ids = tf.concat([tf.cast(part.indices, tf.int64) for part in parts], 0)
                # A bad id is reported later, by all workers at once.
                slices = tf.IndexedSlices(values, tf.where(checks.in_range(ids, count), ids, 0))
            conditions = checks.check_slices(tf.IndexedSlices(values, ids), count, path)
        return cls(_merged(stack, slices), conditions)


def _merged(stack: Stack, slices: tf.IndexedSlices) -> Merged:
    count, *row_shape = stack.storage.gradient_shape()
    with placed(stack.lookup_device):
        merged = merge(slices, count, stack.storage.path)
        (sums,) = idle_replicas.finite_if_idle([tf.ensure_shape(merged.sums, [None, *row_shape])])
    if library.is_on_gpu(stack.shards[0].variable) and library.has_kernel(sums.dtype):
        # The host routes the rows, and need not wait for the GPU to learn which they are.
        with on_host():
            ids = unique(tf.cast(slices.indices, tf.int64), BackEnd.KERNEL)[0]
        merged = merged._replace(ids=ids)
    return merged._replace(sums=sums)


def unmoved_updates(weights: Sequence[WeightGradient[D]]) -> list[Update[D]]:
    """For a lone replica, whose gradients already number each shard's own rows, or carry keys."""
    updates: list[Update[D]] = []
    for weight, gradients, destinations in weights:
        if (stack := stack_of(weight)) and stack.storage.keys:
            pairs = zip(destinations, keyed_gradients.by_shard(stack, gradients), strict=True)
            updates += [Update(destination, own, by_key=True) for destination, own in pairs]
        else:
            pairs = zip(destinations, gradients, strict=True)
            updates += [Update(d, d.standardize(own)) for d, own in pairs if own is not None]
    return updates


class Arrived(NamedTuple):
    """Merged gradient rows from several replicas, so an id may occur once for each of them."""

    ids: tf.Tensor
    rows: Picked
    counts: tf.Tensor  # how many occurrences each row sums

    @classmethod
    def join(cls, parts: Sequence[Merged]) -> "Arrived":
        with on_host():
            ids = tf.concat([part.ids for part in parts], 0)
            picks = tf.range(tf.size(ids))
        counts = tf.concat([part.counts for part in parts], 0)
        return cls(ids, Picked([part.sums for part in parts], picks), counts)

    def take(self, positions: tf.Tensor) -> "Arrived":
        with on_host():
            ids = tf.gather(self.ids, positions)
        return Arrived(ids, self.rows.take(positions), tf.gather(self.counts, positions))


class Parcel(NamedTuple):
    """All that this process's replicas have for one stack."""

    stack: Stack
    gradients: Sequence[StackGradient]
    is_counted: bool  # whether the owners need to know how often each id occurred

    @property
    def conditions(self) -> list[checks.Check]:
        return [condition for gradient in self.gradients for condition in gradient.conditions]


def replicated_rows(stack: Stack, merged: Merged) -> tf.Tensor:
    """Returns one replica's gradient of the replicated tables as a matrix, with the counts last.

    Its rows are the first of any shard. The replicas add these up as they do dense gradients.
    """
    layout, (ids, sums, counts) = stack.storage.layout, merged
    with on_host():
        positions = tf.where(layout.is_copied(ids))[:, 0]
        rows = stack.index.rows_of(tf.gather(ids, positions), 0)
    with placed(sums.device):
        fields = [
            tf.gather(sums, positions),
            tf.cast(tf.gather(counts, positions), sums.dtype)[:, None],
        ]
        return tf.math.unsorted_segment_sum(tf.concat(fields, 1), rows, layout.copied_rows)


def touched_rows(total: tf.Tensor) -> Merged:
    """Takes the sum of the replicas' `replicated_rows`."""
    touched = tf.where(total[:, -1] > 0)[:, 0]
    total = tf.gather(total, touched)
    return Merged(touched, total[:, :-1], tf.cast(total[:, -1], tf.int64))


def update_for_shard(
    shard: StackShard, arrived: Arrived, replicated: Merged | None
) -> tuple[tf.IndexedSlices, tf.Tensor]:
    """Turns the ids that a shard is due into its rows. Returns their slices and their counts."""
    stack = shard.stack
    if len(stack.shards) > 1 and library.is_on_gpu(shard.variable):  # CPUs share their memory
        arrived = arrived._replace(rows=arrived.rows.trimmed())
    with placed(shard.variable.device):
        rows, counts = stack.index.rows_of(arrived.ids, shard.index), arrived.counts
        decoded = [stack.wire.decode(m, stack.compute_dtype) for m in arrived.rows.matrices]
    values = arrived.rows._replace(matrices=decoded)
    if replicated is not None and shard.index < stack.storage.devices.holder_count:
        rows, counts = (
            tf.concat([replicated.ids, rows], 0),
            tf.concat([replicated.counts, counts], 0),
        )
        first = tf.size(replicated.ids)
        picks = tf.concat([tf.range(first), first + values.picks], 0)
        values = Picked([replicated.sums, *values.matrices], picks)
    with placed(shard.variable.device):
        return values.slices(rows, stack.storage.gradient_shape(shard.index)), counts
