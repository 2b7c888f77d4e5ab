"""The scalars that a step reads from its optimizer."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse.ops import host
from tf_sparse.optimizers.state import StatefulOptimizer
from tf_sparse.optimizers.target import Target


class Clock(NamedTuple):
    """They are float64, and on the host if there is a GPU."""

    learning_rate: tf.Tensor
    calls: tf.Tensor  # of `apply`, with this one
    step: tf.Tensor  # the update that this call belongs to, from 1

    @classmethod
    def read(cls, optimizer: StatefulOptimizer, slowdown: tf.Tensor | None) -> "Clock":
        rate = optimizer.learning_rate
        is_number = isinstance(rate, int | float)
        rate = tf.constant(rate, tf.float64) if is_number else tf.cast(rate, tf.float64)
        if rate.shape.rank not in (None, 0):
            raise ValueError(f"`learning_rate` must be a scalar, but has shape {rate.shape}.")
        if slowdown is not None:
            rate /= tf.cast(slowdown, tf.float64)
        rate, done = host.fetched([rate, tf.cast(optimizer.step_counter(), tf.float64)])
        steps = optimizer.gradient_accumulation_steps
        with host.on_host():
            return cls(rate, done + 1, (done // steps if steps else done) + 1)

    def learning_rate_of(self, target: Target) -> tf.Tensor:
        if target.shard is None or target.shard.learning_rate_scale == 1:
            return self.learning_rate
        with host.on_host():
            return self.learning_rate * target.shard.learning_rate_scale


def divides(period: int, count: tf.Tensor) -> tf.Tensor:
    with host.on_host():
        return tf.equal(tf.cast(count, tf.int64) % period, 0)
