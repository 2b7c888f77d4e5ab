"""Keras's three ways to clip, on merged gradients."""

from collections import defaultdict
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.cluster.processes import Processes
from tf_sparse.ops import rows
from tf_sparse.step.plan import Target
from tf_sparse.transport.messages import Update


def clips(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def clip(
    optimizer: keras.Optimizer, updates: Sequence[Update[Target]], processes: Processes
) -> list[Update[Target]]:
    limit = optimizer.clipvalue or optimizer.clipnorm or optimizer.global_clipnorm
    factors = {}
    if not optimizer.clipvalue:
        squares = _squared_norms(updates, processes)
        total = tf.reduce_sum(tf.concat(list(squares.values()), 0), keepdims=True)
        for weight, square in squares.items():
            norm = tf.sqrt(square if optimizer.clipnorm else total)
            factors[weight] = limit / tf.maximum(norm, limit)
            if not optimizer.clipnorm:
                factors[weight] += norm - norm  # as in Keras, an infinite global norm gives NaN
    clipped = []
    for update in updates:
        values = rows.values_of(update.gradient)
        with placed(update.target.device):
            if optimizer.clipvalue:
                values = tf.clip_by_value(values, -limit, limit)
            else:
                tables = _table_of_each_row(update) if optimizer.clipnorm else None
                factor = tf.cast(factors[update.target.weight_index], values.dtype)
                values *= factor[0] if tables is None else tf.gather(factor, tables)[:, None]
        clipped.append(update._replace(gradient=rows.with_values(update.gradient, values)))
    return clipped


def _table_of_each_row(update: Update[Target]) -> tf.Tensor | None:
    """Returns None unless the target is a shard of a collection."""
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


def _squared_norms(updates: Sequence[Update[Target]], processes: Processes) -> dict[int, tf.Tensor]:
    """Returns a vector for each weight, with an entry for each table in it or else just one.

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
    squares = {weight: tf.add_n(terms) for weight, terms in parts.items()}
    if spanning:
        local = [squares[weight] for weight in sorted(spanning)]
        totals = tf.split(processes.add_up(tf.concat(local, 0)), [v.shape[0] for v in local])
        squares.update(zip(sorted(spanning), totals, strict=True))
    return squares
