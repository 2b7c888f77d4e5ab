"""The forms in which rows and ids travel between replicas or servers."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.compat.tf.graphs import opaque

_BIAS, _MANTISSA_BITS = 127, 23  # of float32
_PEAK_EXPONENT = 14  # float16 ends just short of 2^16


def float16_exponent(peak: tf.Tensor) -> tf.Tensor:
    """Returns the exponent of a power of two that takes magnitudes up to `peak` below 2^15.

    Unscaled, a large value would become inf, and the small gradients of a large batch zero.
    """
    bits = tf.bitcast(tf.abs(tf.cast(peak, tf.float32)), tf.int32)
    return tf.minimum(_PEAK_EXPONENT - (bits // 2**_MANTISSA_BITS - _BIAS), _BIAS - 1)


def power_of_two(exponent: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.bitcast((exponent + _BIAS) * 2**_MANTISSA_BITS, tf.float32), dtype)


def to_words(ids: tf.Tensor) -> tf.Tensor:
    """Returns a row of int64 for each id: one, or two for the 16 bytes of a complex128."""
    ids = tf.ensure_shape(ids, [None])
    return ids[:, None] if ids.dtype == tf.int64 else tf.bitcast(ids, tf.int64)


def from_words(matrix: tf.Tensor) -> tf.Tensor:
    if matrix.shape[1] == 1:
        return tf.reshape(matrix, [-1])
    # Read as floats, small integers are denormal. An optimizer of constants takes those for zeros.
    return tf.bitcast(tf.ensure_shape(opaque(matrix), [None, 2]), tf.complex128)


class Wire(NamedTuple):
    """The form in which a table's rows and their gradients travel. By default, as they are."""

    dtype: str | None = None

    @classmethod
    def of(cls, wire_dtype: arguments.DTypeLike) -> "Wire":
        return cls(arguments.dtype_name("wire_dtype", wire_dtype, ("float16", "bfloat16")))

    def encode(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the rows as they travel. In float16 each is scaled, and ends in its exponent."""
        if self.dtype != "float16":
            return tf.cast(rows, self.dtype or rows.dtype)
        exponent = float16_exponent(tf.reduce_max(tf.abs(rows), 1, keepdims=True))
        scaled = rows * power_of_two(exponent, rows.dtype)
        return tf.concat([tf.cast(scaled, tf.float16), tf.cast(exponent, tf.float16)], 1)

    def decode(self, rows: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        if self.dtype != "float16":
            return tf.cast(rows, dtype)
        return tf.cast(rows[:, :-1], dtype) * power_of_two(-tf.cast(rows[:, -1:], tf.int32), dtype)
