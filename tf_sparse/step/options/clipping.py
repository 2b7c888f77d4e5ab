"""Keras's three ways to clip, on merged gradients."""

from collections import defaultdict
from collections.abc import Container, Sequence

import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops import library, rows
from tf_sparse.ops.host import on_host, placed
from tf_sparse.step.plan import Target, UpdatePlan
from tf_sparse.transport.messages import Update


def clip(plan: UpdatePlan, updates: Sequence[Update[Target]], scale: float) -> list[Update[Target]]:
    """Multiplies gradients with distinct rows by `scale`, and clips them as the plan says."""
    limit = plan.clip_limit
    if scale != 1:
        updates = [_scaled(update, scale) for update in updates]
    factors = {} if plan.clipvalue else _factors(plan, updates)
    clipped = []
    for update in updates:
        values = rows.values_of(update.gradient)
        with placed(update.target.device):
            if plan.clipvalue:
                values = tf.clip_by_value(values, -limit, limit)
            else:
                tables = _table_of_each_row(update) if plan.clipnorm else None
                factor = tf.cast(factors[update.target.weight_index], values.dtype)
                values *= factor[0] if tables is None else tf.gather(factor, tables)[:, None]
        clipped.append(update._replace(gradient=rows.with_values(update.gradient, values)))
    return clipped


def _factors(plan: UpdatePlan, updates: Sequence[Update[Target]]) -> dict[int, tf.Tensor]:
    """Returns what multiplies each weight's gradient, under `clipnorm` for each table in it."""
    limit = plan.clip_limit
    # The norm of a table on the host is worked out there, or the step would wait for its return.
    on_gpu = {u.target.weight_index for u in updates if library.is_on_gpu(u.target.variable)}
    squares = _squared_norms(updates, plan.transport.topology.processes, on_gpu)
    if not plan.clipnorm:
        norm = tf.sqrt(tf.reduce_sum(tf.concat(list(squares.values()), 0), keepdims=True))
        # As in Keras, an infinite global norm gives NaN.
        return dict.fromkeys(squares, limit / tf.maximum(norm, limit) + (norm - norm))
    factors = {}
    for weight, square in squares.items():
        with on_host(weight not in on_gpu):
            factors[weight] = limit / tf.maximum(tf.sqrt(square), limit)
    return factors


def _scaled(update: Update[Target], factor: float) -> Update[Target]:
    with placed(update.target.device):
        values = rows.values_of(update.gradient) * factor
    return update._replace(gradient=rows.with_values(update.gradient, values))


def _table_of_each_row(update: Update[Target]) -> tf.Tensor | None:
    """Returns the table that each gradient row belongs to, or None outside a collection."""
    shard, ids = update.target.shard, rows.ids_of(update.gradient)
    if shard is None or isinstance(shard.held_ids, range):
        return None
    ids = tf.range(shard.shape[0]) if ids is None else ids
    return shard.storage.layout.section_of(shard.index, ids)


def _sums_of_squares(update: Update[Target]) -> tf.Tensor:
    shard = update.target.shard
    squares, tables = tf.square(rows.values_of(update.gradient)), _table_of_each_row(update)
    if tables is None or shard is None:
        return tf.cast(tf.reduce_sum(squares), tf.float64)[None]
    # A replicated table counts in its first copy alone.
    sections = shard.storage.layout.sections
    counted = [section.copies == 1 or shard.index == 0 for section in sections]
    of_rows = tf.cast(tf.reduce_sum(squares, 1), tf.float64)
    return tf.where(counted, tf.math.unsorted_segment_sum(of_rows, tables, len(sections)), 0)


def _squared_norms(
    updates: Sequence[Update[Target]], processes: Processes, on_gpu: Container[int]
) -> dict[int, tf.Tensor]:
    """Returns the squared norm of each weight's gradient, with an entry for each table in it.

    A norm is over all the shards of a table, and over one copy of anything else.
    """
    parts, spanning = defaultdict(list), set()
    for update in updates:
        target = update.target
        if target.copy == 0:
            with placed(target.device):
                parts[target.weight_index].append(_sums_of_squares(update))
        if target.shard is not None and target.shard.storage.devices.spans_processes:
            spanning.add(target.weight_index)
    squares = {}
    for weight, terms in parts.items():
        with on_host(weight not in on_gpu):
            squares[weight] = tf.add_n(terms)
    if spanning:
        local = [squares[weight] for weight in sorted(spanning)]
        totals = tf.split(processes.add_up(tf.concat(local, 0)), [v.shape[0] for v in local])
        squares.update(zip(sorted(spanning), totals, strict=True))
    return squares
