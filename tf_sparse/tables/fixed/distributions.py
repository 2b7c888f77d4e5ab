"""Turns the counts that a user gives for a table's ids into a distribution to draw from."""

import collections
import warnings
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.arguments import real_array
from tf_sparse.ops import checks
from tf_sparse.tables.searcher import Draws

_MOST_KEPT = 2


class Distribution(NamedTuple):
    """Each id's weight, and the running sum of those, in float64."""

    weights: tf.Tensor
    sums: tf.Tensor

    def draw(self, uniforms: tf.Tensor) -> Draws:
        """Finds the first sum that reaches a point in (0, total], so none that adds a 0."""
        total = self.sums[-1]
        ids = tf.searchsorted(self.sums, (1 - uniforms) * total, out_type=tf.int64)
        return Draws(ids, tf.gather(self.weights, ids) / total)


class Distributions:
    """One table's latest distributions. Making one costs the whole table, and drawing does not."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: collections.deque[tuple[Any, float, Distribution]] = collections.deque(
            maxlen=_MOST_KEPT
        )

    def of(self, counts: Any, power: float, first_id: int, table: str) -> Distribution:
        """Returns the distribution of the ids from `first_id` on."""
        subject = f"`counts` for '{table}'"
        may_vary = isinstance(counts, tf.Variable | keras.Variable) or tf.is_symbolic_tensor(counts)
        if may_vary and not tf.executing_eagerly():
            warnings.warn(
                f"The {subject} are a variable or a symbolic tensor, so each "
                "step must read them all. Pass an array or a constant that the function captures.",
                stacklevel=1,
            )
            counts = tf.ensure_shape(tf.convert_to_tensor(counts), [self._size])
            return _made(counts, power, first_id, subject)
        # A tensor cannot change, so it is known by its identity. An array has to be compared.
        as_array = partial(real_array, subject, shape=(self._size,), note=", one for each id")
        given = counts if isinstance(counts, tf.Tensor) else as_array(counts)
        for kept, kept_power, distribution in self._kept:
            are_arrays = isinstance(kept, np.ndarray) and isinstance(given, np.ndarray)
            if kept_power == power and (
                np.array_equal(kept, given) if are_arrays else kept is given
            ):
                return distribution
        with tf.init_scope():  # which keeps the caller's device
            distribution = _made(tf.constant(as_array(given)), power, first_id, subject)
        self._kept.append((given if tf.is_tensor(given) else given.copy(), power, distribution))
        return distribution


def _made(counts: tf.Tensor, power: float, first_id: int, subject: str) -> Distribution:
    counts = tf.cast(counts[first_id:], tf.float64)
    largest = tf.reduce_max(counts)
    valid = tf.reduce_all(tf.math.is_finite(counts) & (counts >= 0)) & (largest > 0)
    message = f"{subject} must be finite, not negative, and not all 0."
    if tf.executing_eagerly() and not valid:
        raise ValueError(message)
    with tf.control_dependencies(checks.enforce([checks.Check(valid, lambda: [message])])):
        weights = tf.pad((counts / largest) ** tf.constant(power, tf.float64), [[first_id, 0]])
    return Distribution(weights, tf.cumsum(weights))
