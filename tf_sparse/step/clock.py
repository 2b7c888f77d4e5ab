"""The scalars that a step reads from its optimizer."""

import enum
from typing import NamedTuple

import tensorflow as tf

from tf_sparse.ops import host
from tf_sparse.ops.rows import is_half
from tf_sparse.step.plan import Target, UpdatePlan


class Clock(NamedTuple):
    """The learning rate and step numbers of one update, as float64 scalars on the host."""

    learning_rate: tf.Tensor
    earlier_calls: tf.Tensor  # of `apply`
    calls: tf.Tensor  # with this one
    step: tf.Tensor  # the update that this call belongs to, from 1

    @classmethod
    def read(cls, plan: UpdatePlan, slowdown: tf.Tensor | None) -> "Clock":
        """Reads the optimizer's variables, and divides its learning rate by `slowdown`."""
        rate = plan.read_learning_rate()
        is_number = isinstance(rate, int | float)
        rate = tf.constant(rate, tf.float64) if is_number else tf.cast(rate, tf.float64)
        if rate.shape.rank not in (None, 0):
            raise ValueError(f"`learning_rate` must be a scalar, but has shape {rate.shape}.")
        if slowdown is not None:
            rate /= tf.cast(slowdown, tf.float64)
        rate, done = host.fetched([rate, tf.cast(plan.step_counter, tf.float64)])
        steps = plan.accumulation_steps
        with host.on_host():
            return cls(rate, done, done + 1, (done // steps if steps else done) + 1)

    def learning_rate_of(self, target: Target) -> tf.Tensor:
        if target.learning_rate_scale == 1:
            return self.learning_rate
        with host.on_host():
            return self.learning_rate * target.learning_rate_scale


def divides(period: int, count: tf.Tensor) -> tf.Tensor:
    with host.on_host():
        return tf.equal(tf.cast(count, tf.int64) % period, 0)


class Writing(enum.IntEnum):
    """The writes of one step, each of which must round with different noise."""

    RULE = 0
    CONSTRAINT = 1 << 24
    AVERAGE = 2 << 24


def rounding_key(target: Target, step: tf.Tensor, writing: Writing) -> tf.Tensor | None:
    """Returns the key for stochastic rounding, or None for a variable that needs none.

    It has no state, so a resumed run rounds as an uninterrupted one does.
    """
    if not is_half(target.variable.dtype):
        return None
    # A collection goes by its shards' rows, which are the same for all copies of a table.
    ids = None if target.shard is None else target.shard.held_ids
    first, stride = (ids.start, ids.step) if isinstance(ids, range) else (0, 1)
    with host.on_host():
        seed = target.weight_index + writing.value
        return tf.stack([seed, tf.cast(step - 1, tf.int64), first, stride])
