"""A step of lookup, backward pass and update, for any layer and either TensorFlow."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.common.workloads import Workload

Update = Callable[[tf.Tensor], None]


def random_keys(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 2**63, count)


@functools.cache
def _upstream(workload: Workload) -> tf.Tensor:
    """Copies a gradient into memory that TensorFlow allocates, as a backward pass would."""
    return tf.constant(workload.gradients()[0]) * 1


def updater(
    layer: Callable[..., tf.Tensor], weights: Any, optimizer: Any, workload: Workload
) -> Any:
    """Returns the step, untraced. `weights()` are the layer's, once it has been called."""
    upstream = _upstream(workload)

    def update(keys: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            rows = layer(keys)
        gradients = tape.gradient(rows, weights(), upstream)
        optimizer.apply_gradients(list(zip(gradients, weights(), strict=True)))

    return update


def each_once(keys: np.ndarray, workload: Workload) -> Iterator[tf.Tensor]:
    """Yields all the keys in batches of the workload's size. The last reaches back to be full."""
    size = workload.ids or 1
    for start in range(0, len(keys), size):
        yield tf.constant(keys[min(start, len(keys) - size) :][:size])


def stepper(update: Update, keys: np.ndarray, workload: Workload) -> Callable[[int], None]:
    """Puts every key into the table, and returns a step on the workload's batches."""
    function = tf.function(update)
    for batch in each_once(keys, workload):
        function(batch)
    batches = [tf.constant(keys[ids]) for ids in workload.id_batches()]
    return lambda batch: function(batches[batch])
