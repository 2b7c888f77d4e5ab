"""Strings as keys, and in files of numbers: as their lengths, and all their bytes end to end."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tf_sparse.ops import texts
from tf_sparse.ops.host import HOST

# In a piece of a bounded size, a string counts as a row of this many elements.
STRING_ELEMENTS = 16
ENTRIES = ("string_lengths", "string_bytes")


def keys_of(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, 2**63 - 1)


def require_all(table: str, keys: np.ndarray, strings: np.ndarray) -> None:
    """Raises if one of the keys has no string. It is then stored with b""."""
    with tf.device(HOST):
        lacking = keys[keys_of(tf.constant(strings, tf.string)).numpy() != keys]
    if len(lacking):
        raise ValueError(
            f"In '{table}', key {lacking[0]} has no string, because it has not occurred as one "
            "since the table began to keep them. Ask for the keys instead, with `strings=False` "
            "or `dump --keys`."
        )


def packed(pieces: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Returns the `ENTRIES` for arrays of strings. NumPy would pad each to the longest."""
    lengths, codes = [np.zeros(0, np.int64)], bytearray()
    for piece in pieces:
        lengths.append(np.fromiter(map(len, piece), np.int64, len(piece)))
        codes += b"".join(piece)
    return [np.concatenate(lengths), np.frombuffer(codes, np.uint8)]


def fit(lengths: tf.Tensor, size: int | tf.Tensor, count: int | tf.Tensor) -> tf.Tensor:
    """Whether these can be the lengths of `count` strings that have `size` bytes in all."""
    size = tf.cast(size, tf.int64)
    adds_up = tf.reduce_all((lengths >= 0) & (size >= lengths)) & (tf.reduce_sum(lengths) == size)
    return adds_up & tf.equal(tf.size(lengths), count)


def unpacked(lengths: tf.Tensor, codes: tf.Tensor) -> tf.Tensor:
    """Undoes `packed`, in stock ops."""
    return tf.strings.substr(texts.from_bytes(codes), tf.cumsum(lengths, exclusive=True), lengths)
