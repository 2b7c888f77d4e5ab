"""Brings the replicas' gradients of a table to where its shards are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.exchange import Route
from tf_sparse.distribute.replicas import placed
from tf_sparse.distribute.sharded_array import Shard, ShardedArray, shards_of, without_later_shards
from tf_sparse.ops import checks
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import compute_dtype


def by_table(gradients: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Lets the first shard stand for each table, with a list of its shards' gradients, or None."""
    given = {id(v): g for g, v in zip(gradients, variables, strict=True) if g is not None}
    weights = without_later_shards(variables)
    if {id(shards_of(variable)[0]) for variable in variables} != set(map(id, weights)):
        raise ValueError("Among several replicas, pass all the shards of a table to `apply`.")
    return [
        ([given[id(s)] for s in weight.array.shards if id(s) in given] or None)
        if isinstance(weight, Shard)
        else given.get(id(weight))
        for weight in weights
    ], weights


@dataclass(frozen=True, eq=False)
class TableGradient:
    """One replica's merged gradient for a whole table."""

    merged: Merged
    conditions: list[checks.Check]

    @classmethod
    def of(cls, table: ShardedArray, gradients: Any) -> "TableGradient":
        """In a replica, from one or a list of gradients whose ids number the whole table."""
        parts = []
        for gradient in gradients if isinstance(gradients, list) else [gradients]:
            gradient = checks.standardize(gradient, tf.TensorShape(table.shape), table.path)
            if not isinstance(gradient, tf.IndexedSlices):
                gradient = tf.IndexedSlices(gradient, tf.range(table.shape[0]))
            parts.append(gradient)
        if len(parts) == 1 and Picked.behind(parts[0], table.shape[0]):
            return cls(merge(parts[0], table.shape[0], table.path), [])
        ids = tf.concat([tf.cast(part.indices, tf.int64) for part in parts], 0)
        values = tf.concat([tf.cast(p.values, compute_dtype(table.dtype)) for p in parts], 0)
        conditions = checks.check_slices(tf.IndexedSlices(values, ids), table.shape[0], table.path)
        # A bad id is reported later, by all workers at once.
        ids = tf.where(checks.in_range(ids, table.shape[0]), ids, 0)
        return cls(merge(tf.IndexedSlices(values, ids), table.shape[0], table.path), conditions)


def deliver(
    table: ShardedArray, gradients: Sequence[TableGradient], with_counts: bool
) -> list[tuple[tf.IndexedSlices, tf.Tensor | None]]:
    """Across replicas. For each shard of this process: its slices, and how many rows each sums."""
    conditions = [condition for gradient in gradients for condition in gradient.conditions]
    parts = [gradient.merged for gradient in gradients]
    copied = None
    if table.layout.copied_rows:
        copied, parts = _split_off_copied(table, parts)
    ids, counts = tf.concat([p.ids for p in parts], 0), tf.concat([p.counts for p in parts], 0)
    matrices = [_with_width(table, part.sums) for part in parts]
    sums = Picked(matrices, tf.range(tf.size(ids)))
    if workers := table.replicas.workers:
        own = parts[0]
        if len(parts) > 1:
            own = merge(sums.slices(ids, table.shape), table.shape[0], "", counts)
        route = Route(workers, table.owner_of(own.ids), conditions)
        fields = [own.ids, own.counts] if with_counts else [own.ids]
        labels = route.send(tf.stack(fields, 1)).values()
        ids, counts = labels[:, 0], labels[:, -1]
        sums = route.send(table.wire.encode(_with_width(table, own.sums)))
    else:
        for index, gradient in enumerate(gradients):
            with placed(gradient.merged.sums.device):
                matrices[index] = table.wire.encode(matrices[index])
        sums = sums._replace(matrices=matrices)
        with tf.control_dependencies(checks.enforce(conditions)):
            ids = tf.identity(ids)

    place, local = table.locate(ids)
    delivered = []
    for index, shard in enumerate(table.shards):
        rows, values, occurrences = local, sums, counts
        if len(table.shards) > 1:
            mine = tf.where(tf.equal(place, index))[:, 0]
            rows, occurrences = tf.gather(local, mine), tf.gather(counts, mine)
            values = sums.take(mine)
        with placed(shard.variable.device):
            dtype = compute_dtype(table.dtype)
            values = values._replace(
                matrices=[table.wire.decode(m, dtype) for m in values.matrices]
            )
        if copied and shard.index < table.replicas.holders:
            rows = tf.concat([copied.ids, rows], 0)
            occurrences = tf.concat([copied.counts, occurrences], 0)
            count = tf.size(copied.ids)
            picks = tf.concat([tf.range(count), count + values.picks], 0)
            values = Picked([copied.sums, *values.matrices], picks)
        delivered.append((values.slices(rows, shard.shape), occurrences if with_counts else None))
    return delivered


def _with_width(table: ShardedArray, sums: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(sums, [None, *table.row_shape])


def _split_off_copied(table: ShardedArray, parts: list[Merged]) -> tuple[Merged, list[Merged]]:
    """Sums the rows that every device holds over all replicas, and leaves the others as they are.

    The sum's ids number a shard's rows. It travels as a dense matrix, with the counts last.
    """
    rest: list[Merged] = []
    copied: list[Merged] = []
    for part in parts:
        side = tf.cast(table.layout.is_copied(part.ids), tf.int32)
        halves = zip(*(tf.dynamic_partition(field, side, 2) for field in part), strict=True)
        for own, half in zip((rest, copied), halves, strict=True):
            own.append(Merged(*half))
    ids, sums, counts = (tf.concat(field, 0) for field in zip(*copied, strict=True))
    total = tf.math.unsorted_segment_sum(
        tf.concat([_with_width(table, sums), tf.cast(counts, sums.dtype)[:, None]], 1),
        table.layout.locate(ids)[1],
        table.layout.copied_rows,
    )
    if table.replicas.workers:
        total = table.replicas.workers.all_sum(total)
    touched = tf.where(total[:, -1] > 0)[:, 0]
    total = tf.gather(total, touched)
    return Merged(touched, total[:, :-1], tf.cast(total[:, -1], tf.int64)), rest
