"""Stochastic rounding in stock ops. cc/core/storage.h does the same with other random bits."""

import tensorflow as tf

# The bits after the point, and the spacing of subnormals. Those of bfloat16 are flushed.
_FORMATS = {tf.float16: (10, 2.0**-24), tf.bfloat16: (7, 2.0**-126)}
_EXPONENT_MASK = 0x7F800000


def is_half(dtype: tf.DType) -> bool:
    return dtype in _FORMATS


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
