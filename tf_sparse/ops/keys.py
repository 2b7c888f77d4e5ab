"""The ids of dynamic tables, which are keys of any value and not numbers of rows.

A stack of one table takes its keys as int64. In a stack of several, an id is a key and then its
table's number. TensorFlow has no integer that wide, and `tf.IndexedSlices` needs a vector, so the
16 bytes travel as one complex128. They are only ever copied, never computed with.
"""

import tensorflow as tf

from tf_sparse.compat.tf.graphs import opaque
from tf_sparse.ops import library

# Stands where a table's number of rows would, and says that the ids are keys.
ANY_KEY = 2**63 - 1
# A key's count stops here. See Stamp in cc/cpu/key_set.h.
MAX_COUNT = 2**24 - 1


def are_keys(rows: int | tf.Tensor) -> bool:
    return isinstance(rows, int) and rows == ANY_KEY


def of_strings(strings: tf.Tensor) -> tf.Tensor:
    """TfSparsePackBags computes the same. Stored keys rest on it, so it must never change."""
    return tf.strings.to_hash_bucket_fast(strings, 2**63 - 1)


def in_table(keys: tf.Tensor, table: int | None) -> tf.Tensor:
    """Returns the ids of a vector of keys. `table` is None for the only table of a stack."""
    if table is None:
        return keys
    return from_words(tf.stack([keys, tf.fill(tf.shape(keys), tf.constant(table, tf.int64))], 1))


def words(ids: tf.Tensor) -> tf.Tensor:
    """Returns a row of one or two int64 for each id."""
    ids = tf.ensure_shape(ids, [None])
    return ids[:, None] if ids.dtype == tf.int64 else tf.bitcast(ids, tf.int64)


def from_words(matrix: tf.Tensor) -> tf.Tensor:
    if matrix.shape[1] == 1:
        return tf.reshape(matrix, [-1])
    # Read as floats, small integers are denormal. An optimizer of constants takes those for zeros.
    return tf.bitcast(tf.ensure_shape(opaque(matrix), [None, 2]), tf.complex128)


def unique(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct ids in the order that they first occur, and each id's place there."""
    return library.kernels.tf_sparse_unique_keys(ids)
