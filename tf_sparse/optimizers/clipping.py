"""Keras's three ways to clip, on merged gradients."""

from collections import defaultdict
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.distribute.replicas import placed
from tf_sparse.distribute.workers import Workers
from tf_sparse.ops import rows
from tf_sparse.ops.checks import Gradient
from tf_sparse.optimizers.state import Target


def clips(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def clip(
    optimizer: keras.Optimizer,
    gradients: Sequence[Gradient],
    targets: Sequence[Target],
    workers: Workers | None,
) -> list[Gradient]:
    limit = optimizer.clipvalue or optimizer.clipnorm or optimizer.global_clipnorm
    factors = {}
    if not optimizer.clipvalue:
        squares = _squared_norms(gradients, targets, workers)
        total = tf.reduce_sum(tf.concat(list(squares.values()), 0), keepdims=True)
        for weight, square in squares.items():
            norm = tf.sqrt(square if optimizer.clipnorm else total)
            factors[weight] = limit / tf.maximum(norm, limit)
            if not optimizer.clipnorm:
                factors[weight] += norm - norm  # as in Keras, an infinite global norm gives NaN
    clipped = []
    for gradient, target in zip(gradients, targets, strict=True):
        values = rows.values_of(gradient)
        with placed(target.device):
            if optimizer.clipvalue:
                values = tf.clip_by_value(values, -limit, limit)
            else:
                tables = _table_of_each_row(gradient, target) if optimizer.clipnorm else None
                own = tf.cast(factors[target.weight], values.dtype)
                values *= own[0] if tables is None else tf.gather(own, tables)[:, None]
        clipped.append(rows.with_values(gradient, values))
    return clipped


def _table_of_each_row(gradient: Gradient, target: Target) -> tf.Tensor | None:
    """None unless the target is a stack of a collection's tables."""
    shard, ids = target.shard, rows.ids_of(gradient)
    if shard is None or isinstance(shard.held, range):
        return None
    ids = tf.range(shard.shape[0]) if ids is None else ids
    return shard.array.layout.section_of(shard.index, ids)


def _own_squares(gradient: Gradient, target: Target) -> tf.Tensor:
    squares, tables = tf.square(rows.values_of(gradient)), _table_of_each_row(gradient, target)
    if tables is None or target.shard is None:
        return tf.cast(tf.reduce_sum(squares), tf.float64)[None]
    # A replicated table counts in its first copy alone.
    sections = target.shard.array.layout.sections
    counted = [section.copies == 1 or target.shard.index == 0 for section in sections]
    of_rows = tf.cast(tf.reduce_sum(squares, 1), tf.float64)
    return tf.where(counted, tf.math.unsorted_segment_sum(of_rows, tables, len(sections)), 0)


def _squared_norms(
    gradients: Sequence[Gradient], targets: Sequence[Target], workers: Workers | None
) -> dict[int, tf.Tensor]:
    """For each weight a vector, with an entry for each table that it holds or else just one.

    A norm is over all the shards of a table, and over one copy of anything else.
    """
    parts = defaultdict(list)
    for gradient, target in zip(gradients, targets, strict=True):
        if target.copy == 0:
            with placed(target.device):
                parts[target.weight].append(_own_squares(gradient, target))
    squares = {weight: tf.add_n(own) for weight, own in parts.items()}
    spanning = sorted({target.weight for target in targets if target.routed})
    if workers and spanning:
        own = [squares[weight] for weight in spanning]
        totals = tf.reduce_sum(workers.all_gather(tf.concat(own, 0)), 0)
        squares.update(zip(spanning, tf.split(totals, [v.shape[0] for v in own]), strict=True))
    return squares
