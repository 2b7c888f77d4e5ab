"""Reads, rounds and writes some rows of a variable, or with `ids=None` all of it.

Under XLA a write to a row past the end is dropped, which is how fixed-size id lists are padded.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse.compat.tf.graphs import compiling_with_xla, determinism_is_on
from tf_sparse.ops import library

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
# Lists the rows that are in use, where looking at all of them would cost too much.
Candidates: TypeAlias = Callable[[], tf.Tensor]

_ROUND_TRIP = (
    "Without tf_sparse's CUDA kernels, TensorFlow copies a whole array from the GPU to the host "
    'and back to write some of its rows, {}. Build the kernels, or use placement="host".'
)


# The bits of the mantissa, and the smallest step. bfloat16's subnormals are flushed to zero.
_FORMATS = {tf.float16: (10, 2.0**-24), tf.bfloat16: (7, 2.0**-126)}
_EXPONENT_MASK = 0x7F800000


def compute_dtype(dtype: tf.DType | str) -> tf.DType:
    """Returns the dtype of a variable's arithmetic and state. Half precision would underflow."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def is_half(dtype: tf.DType) -> bool:
    return dtype in _FORMATS


def ids_of(gradient: Gradient) -> tf.Tensor | None:
    return gradient.indices if isinstance(gradient, tf.IndexedSlices) else None


def values_of(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def with_values(gradient: Gradient, values: tf.Tensor) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values


def read(variable: tf.Variable, ids: tf.Tensor | None) -> tf.Tensor:
    # With int32 ids, TensorFlow's GPU kernels overflow past 2^31 elements.
    return variable.read_value() if ids is None else variable.sparse_read(tf.cast(ids, tf.int64))


def write(variable: tf.Variable, ids: tf.Tensor | None, values: tf.Tensor) -> tf.Operation | None:
    """Overwrites distinct rows, and returns the op. With ids, `values` may be a scalar."""
    values = tf.cast(values, variable.dtype)
    if ids is None:
        return variable.assign(values, read_value=False)
    ids = tf.cast(ids, tf.int64)
    if library.is_on_gpu(variable) and not compiling_with_xla():
        if library.has_kernel(tf.float32, variable.device):  # this one serves every dtype
            return library.kernels.tf_sparse_write_rows(variable.handle, ids, values)
        _warn_of_round_trip(variable)
        if values.shape.rank == 0:  # TensorFlow's scatter of a scalar overflows even with int64 ids
            values = tf.fill(tf.concat([tf.shape(ids), variable.shape[1:]], 0), values)
    # `Variable.scatter_update` would add a read of the whole variable to the graph.
    return tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=ids, updates=values)


def add(variable: tf.Variable, ids: tf.Tensor, values: tf.Tensor) -> tf.Operation | None:
    """Adds to rows, which must be distinct."""
    if library.is_on_gpu(variable) and not compiling_with_xla():
        return write(variable, ids, read(variable, ids) + values)
    return tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=ids, updates=values)


def _warn_of_round_trip(variable: tf.Variable) -> None:
    """Warns where TensorFlow would scatter on the host: see its DoScatterOnCpu."""
    if determinism_is_on():
        warnings.warn(_ROUND_TRIP.format("once op determinism is enabled"), stacklevel=1)
    elif variable.dtype.is_integer and not tf.executing_eagerly():
        options = 'use_ema, gradient_accumulation_steps or bias_correction="per_row"'
        warnings.warn(_ROUND_TRIP.format(f"at each step with {options}"), stacklevel=1)


def at_least(variable: tf.Variable, least: int, candidates: Candidates | None) -> tf.Tensor:
    """Returns the ascending indices at which a vector is `least` or more."""
    if candidates is None:
        return tf.where(read(variable, None) >= least)[:, 0]
    ids = candidates()
    return tf.boolean_mask(ids, read(variable, ids) >= least)


def along_rows(per_row: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reshapes one value for each row so that it broadcasts over the rows of `like`."""
    ones = tf.ones([tf.rank(like) - tf.rank(per_row)], tf.int32)
    return tf.reshape(per_row, tf.concat([tf.shape(per_row), ones], 0))


def concatenated(listed: tf.Tensor, dtype: tf.DType, shape: Sequence[int | None]) -> tf.Tensor:
    """Returns the elements of a TensorList one under another. `shape` is [-1, *row_shape]."""
    return tf.raw_ops.TensorListConcatV2(
        input_handle=listed, element_shape=shape, leading_dims=[], element_dtype=dtype
    ).tensor


def no_slices(variable: tf.Variable) -> tf.IndexedSlices:
    """Returns the gradient that touches no row."""
    values = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    return tf.IndexedSlices(values, tf.zeros([0], tf.int64))


def round_stochastically(values: tf.Tensor, dtype: tf.DType, key: tf.Tensor) -> tf.Tensor:
    """Rounds each float32 to one of its two neighbours in `dtype`, with no bias on average."""
    bits, least = _FORMATS[dtype]
    octave = tf.bitcast(tf.bitcast(values, tf.int32) & _EXPONENT_MASK, tf.float32)
    spacing = tf.maximum(octave * 2.0**-bits, least)
    steps = values / spacing
    # XLA keeps only the low half of each seed.
    noise = tf.random.stateless_uniform(tf.shape(values), [key[0] + key[2] * 65537, key[1]])
    rounded = (tf.floor(steps) + tf.cast(noise < steps - tf.floor(steps), tf.float32)) * spacing
    return tf.cast(tf.where(tf.math.is_finite(values), rounded, values), dtype)
