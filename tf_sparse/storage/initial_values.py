"""Fills a table from a Keras initializer, with the same values under any sharding."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from tf_sparse.ops.rows import compute_dtype
from tf_sparse.storage.row_span import RowSpan, pieces

# Changing this changes the table that a seed gives.
_BLOCK_ELEMENTS = 1 << 18
_LARGE_BYTES = 1 << 28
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

# A stateless sampler, and its two parameters.
_Distribution = tuple[Callable[..., tf.Tensor], float, float]


class Agreement(Protocol):
    """How the processes that share a table come to the same random numbers."""

    @property
    def is_chief(self) -> bool: ...

    def from_chief(self, text: str) -> str: ...

    def tensor_from_chief(self, tensor: tf.Tensor) -> tf.Tensor: ...

    def together(self) -> AbstractContextManager[None]: ...


def _distribution(initializer: Any, rows: int, width: int) -> _Distribution | None:
    """Only for Keras's own classes: a subclass may draw in any way."""
    kind = type(initializer)
    if kind is initializers.RandomUniform:
        return tf.random.stateless_uniform, initializer.minval, initializer.maxval
    if kind is initializers.RandomNormal:
        return tf.random.stateless_normal, initializer.mean, initializer.stddev
    if kind is initializers.TruncatedNormal:
        return tf.random.stateless_truncated_normal, initializer.mean, initializer.stddev
    own_axes = any(getattr(initializer, axes, None) for axes in ("input_axes", "output_axes"))
    if kind not in _VARIANCE_SCALING or own_axes:
        return None
    fan = {"fan_in": rows, "fan_out": width, "fan_avg": (rows + width) / 2}[initializer.mode]
    stddev = math.sqrt(initializer.scale / fan)
    if initializer.distribution == "truncated_normal":
        return tf.random.stateless_truncated_normal, 0.0, stddev / _TRUNCATED_STDDEV
    if initializer.distribution == "untruncated_normal":
        return tf.random.stateless_normal, 0.0, stddev
    return tf.random.stateless_uniform, -math.sqrt(3) * stddev, math.sqrt(3) * stddev


def _constant(initializer: Any) -> float | None:
    kind = type(initializer)
    if kind is initializers.Constant and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    return {initializers.Zeros: 0.0, initializers.Ones: 1.0}.get(kind)


def _seed(initializer: Any) -> int:
    if isinstance(initializer.seed, keras.random.SeedGenerator):
        return int(keras.random.randint((), 0, tf.int32.max, seed=initializer.seed))
    return int(initializer.seed)


def method_of(initializer: Any) -> str:
    """Names the way in which `initialize` would fill a table. All processes must take the same."""
    if (constant := _constant(initializer)) is not None:
        return f"the constant {constant}"
    return "random blocks" if _distribution(initializer, 1, 1) else "one call of its initializer"


def initialize(table: RowSpan, initializer: Any, processes: Agreement) -> None:
    (rows, width), dtype = table.shape, compute_dtype(table.array.dtype)
    if (constant := _constant(initializer)) is not None:
        table.fill(constant)
    elif distribution := _distribution(initializer, rows, width):
        sample, *parameters = distribution
        seed = int(processes.from_chief(str(_seed(initializer))))
        block_rows = max(_BLOCK_ELEMENTS // width, 1)
        for block, start in enumerate(range(0, rows, block_rows)):
            ids = range(start, min(start + block_rows, rows))
            if table.holds_any(ids):
                key = tf.constant([seed, block], tf.int64)
                table.write_rows(ids, sample((len(ids), width), key, *parameters, dtype=dtype))
    else:
        _initialize_at_once(table, initializer, processes)


def _initialize_at_once(table: RowSpan, initializer: Any, processes: Agreement) -> None:
    """Only the chief calls the initializer, whose randomness we cannot repeat elsewhere."""
    dtype = compute_dtype(table.array.dtype)
    size = math.prod(table.shape) * dtype.size
    if size >= _LARGE_BYTES:
        warnings.warn(
            f"The initializer of '{table.path}' is called once on the whole table, which takes "
            f"at least {size / 2**30:.1f} GiB more. Keras's element-wise initializers do not.",
            stacklevel=2,
        )
    whole = None
    with processes.together():
        if processes.is_chief:
            whole = tf.cast(tf.convert_to_tensor(initializer(table.shape, dtype=dtype.name)), dtype)
            table.check_shape(whole.shape)
    for piece in pieces(*table.shape):
        shape = (len(piece), table.shape[1])
        values = tf.zeros(shape, dtype) if whole is None else whole[piece.start : piece.stop]
        table.write_rows(piece, processes.tensor_from_chief(values))
