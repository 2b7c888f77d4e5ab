"""Multiplies by a served table's transpose, for tied weights, one block of rows after another.

A product with the variable itself would copy the table for each request: TensorFlow copies on
every read once anything has gathered from a variable. Encoded rows need decoding in any case.
"""

import math

import tensorflow as tf

from tf_sparse.serving.arrays import ServedArray
from tf_sparse.tables.pieces import piece_length

# The blocks are written out in the graph, because the converters are poor at loops.
_MOST_BLOCKS = 64


def of_rows(array: ServedArray, rows: range, hidden: tf.Tensor) -> tf.Tensor:
    """Returns the product of each vector along the last axis of `hidden` with each of the rows."""
    width = array.encoding.width
    vectors = tf.reshape(hidden, [-1, width])
    length = max(piece_length(width), math.ceil(len(rows) / _MOST_BLOCKS))
    # From constant row numbers, TensorFlow would work out every block's in advance, and keep them.
    zero = tf.minimum(tf.size(vectors, tf.int64), 0)
    products: list[tf.Tensor] = []
    for start in rows[::length]:
        with tf.control_dependencies(products[-1:]):  # so that one block is in memory at a time
            numbers = tf.range(zero + start, min(start + length, rows.stop))
        block, _ = array.read(numbers)
        products.append(tf.matmul(vectors, tf.cast(block, hidden.dtype), transpose_b=True))
    result = tf.reshape(tf.concat(products, 1), tf.concat([tf.shape(hidden)[:-1], [len(rows)]], 0))
    result.set_shape(hidden.shape[:-1].concatenate([len(rows)]))
    return result
