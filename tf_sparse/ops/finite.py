"""Says whether gradients hold NaN, inf or huge numbers, and copies no picked row to find out."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import compute_dtype

Values: TypeAlias = tf.Tensor | Picked

# A gradient is judged before its rows and replicas are summed, and rules and norms square the sum.
# Of numbers below this, no sum overflows float32, and it takes 18,000 for a sum's square to.
LIMIT = 1e15


def all_below(gradients: Sequence[Values], limit: float) -> tf.Tensor:
    """Whether every number's magnitude is below `limit`, which that of NaN never is."""
    return tf.reduce_all([tf.reduce_all(_magnitudes(values) < limit) for values in gradients])


def are_sound(gradients: Sequence[Values]) -> tf.Tensor:
    """Returns `all_below(gradients, LIMIT)` on the host, mostly from one quick pass.

    A small sum of squares settles it. A large one may come from a row that nothing picks, such as
    that of a key which read zeros, so only then is each number looked at.
    """
    if not gradients:
        return tf.constant(True)
    picked = [values for values in gradients if isinstance(values, Picked)]
    tensors = [values for values in gradients if not isinstance(values, Picked)]
    bound = _half_of_squares([*tensors, *(matrix for rows in picked for matrix in rows.matrices)])
    if scales := [rows.scales for rows in picked if rows.scales is not None]:
        bound *= 1 + 2 * _half_of_squares(scales)
    is_small = bound < LIMIT**2 / 4  # with room, so that the order of the sum never decides

    def settled() -> tf.Tensor:
        with on_host():
            return tf.constant(True)

    with on_host():
        is_small = tf.identity(is_small)
        return tf.cond(is_small, settled, lambda: all_below(gradients, LIMIT))


def _widened(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, compute_dtype(values.dtype))


def _magnitudes(values: Values) -> tf.Tensor:
    """Returns the magnitude of each number, or for picked rows that of each one's largest."""
    if not isinstance(values, Picked):
        with placed(values.device):
            return tf.abs(_widened(values))
    peaks = []
    for matrix in values.matrices:
        with placed(matrix.device):  # a maximum may pass over a NaN
            magnitudes = tf.where(tf.math.is_nan(matrix), np.inf, tf.abs(matrix))
            peaks.append(tf.reduce_max(magnitudes, -1, keepdims=True))
    return tf.abs(values._replace(matrices=peaks).values_portably())


def _half_of_squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns half the sum of the squares. Tensors that are views of one source count once."""
    halves = {}
    for tensor in tensors:
        while tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Identity", "Reshape"):
            tensor = tensor.op.inputs[0]
        if id(tensor) not in halves:
            with placed(tensor.device):
                halves[id(tensor)] = tf.cast(tf.nn.l2_loss(_widened(tensor)), tf.float32)
    return tf.add_n(list(halves.values()))
