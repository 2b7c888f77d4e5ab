"""Describes a Keras initializer, so that we can draw any part of a table by itself."""

import inspect
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from tf_sparse.cluster.processes import Processes

# The standard deviation of a unit normal distribution that is cut off at two.
_TRUNCATED_STDDEV = 0.87962566103423978

_VARIANCE_SCALING = (
    initializers.VarianceScaling,
    initializers.GlorotNormal,
    initializers.GlorotUniform,
    initializers.HeNormal,
    initializers.HeUniform,
    initializers.LecunNormal,
    initializers.LecunUniform,
)

_SAMPLERS = (
    tf.random.stateless_uniform,
    tf.random.stateless_normal,
    tf.random.stateless_truncated_normal,
)
# A stateless sampler, and its two parameters.
_Distribution = tuple[Callable[..., tf.Tensor], float, float]


def distribution_of(
    initializer: initializers.Initializer, rows: int, width: int
) -> _Distribution | None:
    """Returns what an element-wise class of Keras's draws from. Any other gives None."""
    kind = type(initializer)
    if kind is initializers.RandomUniform:
        return tf.random.stateless_uniform, initializer.minval, initializer.maxval
    if kind is initializers.RandomNormal:
        return tf.random.stateless_normal, initializer.mean, initializer.stddev
    if kind is initializers.TruncatedNormal:
        return tf.random.stateless_truncated_normal, initializer.mean, initializer.stddev
    has_axes = any(getattr(initializer, axes, None) for axes in ("input_axes", "output_axes"))
    if kind not in _VARIANCE_SCALING or has_axes:
        return None
    fan = {"fan_in": rows, "fan_out": width, "fan_avg": (rows + width) / 2}[initializer.mode]
    stddev = math.sqrt(initializer.scale / fan)
    if initializer.distribution == "truncated_normal":
        return tf.random.stateless_truncated_normal, 0.0, stddev / _TRUNCATED_STDDEV
    if initializer.distribution == "untruncated_normal":
        return tf.random.stateless_normal, 0.0, stddev
    return tf.random.stateless_uniform, -math.sqrt(3) * stddev, math.sqrt(3) * stddev


def constant_of(initializer: initializers.Initializer) -> float | None:
    """Returns the one value that the initializer gives every element, if it does that."""
    kind = type(initializer)
    if kind is initializers.Constant and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    return {initializers.Zeros: 0.0, initializers.Ones: 1.0}.get(kind)


def method_of(initializer: initializers.Initializer) -> str:
    """Names the way in which a table would be filled. All processes must take the same."""
    if (constant := constant_of(initializer)) is not None:
        return f"the constant {constant}"
    return "random blocks" if distribution_of(initializer, 1, 1) else "one call of its initializer"


def key_distribution(
    initializer: initializers.Initializer, rows: int, width: int
) -> tuple[int, float, float]:
    """Describes the initializer as cc/cpu/initial_rows.h does, which draws a row for each key."""
    if (constant := constant_of(initializer)) is not None:
        return 0, constant, 0.0
    if (distribution := distribution_of(initializer, rows, width)) is None:
        raise ValueError(
            "A dynamic table draws each key's row by itself, so its `embeddings_initializer` must "
            "be a scalar constant, or one of the element-wise random classes in keras.initializers "
            "and no subclass of it, such as keras.initializers.RandomNormal. To give keys other "
            f"rows, use `set_rows`. Received: {_described(initializer)}"
        )
    sample, first, second = distribution
    return 1 + _SAMPLERS.index(sample), float(first), float(second)


def _described(initializer: initializers.Initializer) -> str:
    """Names an initializer with its package, since TensorFlow's have the same names as Keras's."""
    if type(initializer) is initializers.Constant:
        return f"a Constant of shape {np.shape(initializer.value)}"
    named = initializer if inspect.isroutine(initializer) else type(initializer)
    package = str(named.__module__).partition(".")[0]
    return f"{named.__name__} from {package}"


def fixed_seed(initializer: initializers.Initializer) -> int | None:
    """Returns the seed if it is a number that the user gave."""
    seed = initializer.get_config().get("seed")
    return seed if isinstance(seed, int) else None


def agreed_seed(initializer: initializers.Initializer, processes: Processes) -> int:
    """Returns the chief's seed for the initializer. Every process must call this."""
    seed = getattr(initializer, "seed", 0)
    if isinstance(seed, keras.random.SeedGenerator):
        seed = keras.random.randint((), 0, tf.int32.max, seed=seed)
    return int(processes.from_chief(str(int(seed))))


def one_row(
    initializer: initializers.Initializer, rows: int, width: int, processes: Processes
) -> np.ndarray:
    """Returns a matrix of one row, drawn as those of such a table are. Every process must call."""
    if (distribution := distribution_of(initializer, rows, width)) is None:
        return np.full([1, width], constant_of(initializer))
    sample, first, second = distribution
    return sample([1, width], [agreed_seed(initializer, processes), 1], first, second).numpy()
