"""The parts of a tied output, `layer(hidden, reverse=True)`.

Its gradient has no number of occurrences, so `duplicates="mean"` refuses it. The backward pass sets
`Stack.is_tied` to say so, and the optimizer takes that mark off. Logits that only score set none.
"""

import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.tf import graphs, tapes
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.rows import Gradient
from tf_sparse.tables.stack import Stack


def logits(hidden: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns the product of each vector in `hidden` with each row.

    It multiplies two matrices, whatever the rank: the gradient of a batched product would hold a
    whole table for each element of the batch.
    """
    count, width = rows.shape
    product = tf.matmul(tf.reshape(hidden, [-1, width]), rows, transpose_b=True)
    result = tf.reshape(product, tf.concat([tf.shape(hidden)[:-1], [count]], 0))
    result.set_shape(hidden.shape[:-1].concatenate([count]))
    return result


def noting_gradient(rows: tf.Tensor, stack: Stack) -> tf.Tensor:
    """Returns the rows again. The stack is marked when their gradient is taken."""

    def note(upstream: list[Gradient]) -> list[Gradient]:
        stack.is_tied = True
        return upstream

    if tapes.has_tangents([rows]) or (not tf.executing_eagerly() and call_stack.exporting()):
        return rows
    return attach_gradient([rows], [rows], note)[0]


def forget_earlier_gradient(stack: Stack) -> None:
    """A step of `fit` applies only its own gradients, and none that was taken before it."""
    if stack.is_tied and graphs.directly_in_strategy_run():
        stack.is_tied = False
