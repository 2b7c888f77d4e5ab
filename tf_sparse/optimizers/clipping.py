"""Keras's three ways to clip, on merged gradients."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import keras
import tensorflow as tf


def clips(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def clip(
    optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], weights: Sequence[Hashable]
) -> list[tf.Tensor]:
    """`weights` says whose each gradient is: the shards of a table share one norm."""
    if optimizer.clipvalue:
        return [tf.clip_by_value(g, -optimizer.clipvalue, optimizer.clipvalue) for g in gradients]

    limit = optimizer.clipnorm or optimizer.global_clipnorm
    groups = weights if optimizer.clipnorm else [None] * len(gradients)
    squares = defaultdict(list)
    for group, gradient in zip(groups, gradients, strict=True):
        squares[group].append(tf.cast(tf.reduce_sum(tf.square(gradient)), tf.float64))
    factors = {}
    for group, parts in squares.items():
        norm = tf.sqrt(tf.add_n(parts))
        factors[group] = limit / tf.maximum(norm, limit)
        if not optimizer.clipnorm:
            factors[group] += norm - norm  # as in Keras, an infinite global norm gives NaN
    return [
        g * tf.cast(factors[group], g.dtype) for group, g in zip(groups, gradients, strict=True)
    ]
