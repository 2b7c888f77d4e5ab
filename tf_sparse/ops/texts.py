"""Turns bytes into strings, and tensors into bytes and back, in stock ops."""

from collections.abc import Sequence

import tensorflow as tf


def from_bytes(codes: tf.Tensor) -> tf.Tensor:
    """Returns a vector of uint8 as one string. No op does that, but a tensor's proto ends in it."""
    proto, size = tf.io.serialize_tensor(codes), tf.size(codes)
    return tf.strings.substr(proto, tf.strings.length(proto) - size, size)


def serialized(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.io.serialize_tensor(tf.stack([tf.io.serialize_tensor(one) for one in tensors]))


def parsed(text: tf.Tensor, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Undoes `serialized`, for tensors of the same dtypes and ranks as these."""
    parts = tf.unstack(tf.io.parse_tensor(text, tf.string), len(like))
    return [
        tf.ensure_shape(tf.io.parse_tensor(part, one.dtype), [None] * one.shape.rank)
        for part, one in zip(parts, like, strict=True)
    ]
