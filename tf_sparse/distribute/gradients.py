"""Brings the replicas' gradients to where the variables are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.exchange import Route
from tf_sparse.distribute.replicas import Replicas, placed
from tf_sparse.distribute.sharded_array import Shard, ShardedArray, shards_of, without_later_shards
from tf_sparse.ops import checks
from tf_sparse.ops.merge import Merged, merge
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
    ids, sums, counts = (tf.concat(f, 0) for f in zip(*(g.merged for g in gradients), strict=True))
    if workers := table.replicas.workers:
        if len(gradients) > 1:
            ids, sums, counts = merge(tf.IndexedSlices(sums, ids), table.shape[0], "", counts)
        route = Route(workers, table.replicas.worker_of(table.partition.locate(ids)[0]), conditions)
        labels = route.send(tf.stack([ids, counts] if with_counts else [ids], 1))
        ids, counts, sums = (
            labels[:, 0],
            labels[:, -1],
            route.send(tf.ensure_shape(sums, [None, *table.row_shape])),
        )
    else:
        with tf.control_dependencies(checks.enforce(conditions)):
            ids = tf.identity(ids)

    place, local = table.locate(ids)
    fields = [[field] for field in (sums, local, counts)]
    if len(table.shards) > 1:
        fields = [tf.dynamic_partition(field, place, len(table.shards)) for (field,) in fields]
    delivered = []
    for shard, values, rows, occurrences in zip(table.shards, *fields, strict=True):
        with placed(shard.variable.device):
            slices = tf.IndexedSlices(tf.identity(values), tf.identity(rows))
        delivered.append((slices, occurrences if with_counts else None))
    return delivered


def sum_over_replicas(replicas: Replicas, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    """Across replicas. For each gradient and ordinary variable, the sum for each local copy."""
    if not pairs:
        return []
    assert replicas.strategy is not None
    strategy = replicas.strategy

    def reduce() -> list[Any]:
        summed = strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        return [replicas.local(gradient) for gradient in summed]

    return replicas.workers.watchdog.run(reduce) if replicas.workers else reduce()
