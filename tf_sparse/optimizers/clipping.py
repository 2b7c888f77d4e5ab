"""Keras's three ways to clip, on merged gradients."""

from collections import defaultdict
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.distribute.replicas import placed
from tf_sparse.distribute.workers import Workers
from tf_sparse.optimizers.state import Target


def clips(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def clip(
    optimizer: keras.Optimizer,
    gradients: Sequence[tf.Tensor],
    targets: Sequence[Target],
    workers: Workers | None,
) -> list[tf.Tensor]:
    limit = optimizer.clipvalue or optimizer.clipnorm or optimizer.global_clipnorm
    factors = {}
    if not optimizer.clipvalue:
        squares = _squared_norms(gradients, targets, workers)
        total = tf.add_n(list(squares.values()))
        for weight, square in squares.items():
            norm = tf.sqrt(square if optimizer.clipnorm else total)
            factors[weight] = limit / tf.maximum(norm, limit)
            if not optimizer.clipnorm:
                factors[weight] += norm - norm  # as in Keras, an infinite global norm gives NaN
    clipped = []
    for gradient, target in zip(gradients, targets, strict=True):
        with placed(target.device):
            if optimizer.clipvalue:
                clipped.append(tf.clip_by_value(gradient, -limit, limit))
            else:
                clipped.append(gradient * tf.cast(factors[target.weight], gradient.dtype))
    return clipped


def _squared_norms(
    gradients: Sequence[tf.Tensor], targets: Sequence[Target], workers: Workers | None
) -> dict[int, tf.Tensor]:
    """One for each weight: over all the shards of a table, and over one copy of anything else."""
    parts = defaultdict(list)
    for gradient, target in zip(gradients, targets, strict=True):
        if target.copy == 0:
            with placed(target.device):
                parts[target.weight].append(tf.cast(tf.reduce_sum(tf.square(gradient)), tf.float64))
    squares = {weight: tf.add_n(own) for weight, own in parts.items()}
    spanning = sorted({target.weight for target in targets if target.routed})
    if workers and spanning:
        totals = tf.reduce_sum(workers.all_gather(tf.stack([squares[w] for w in spanning])), 0)
        squares.update(zip(spanning, tf.unstack(totals), strict=True))
    return squares
