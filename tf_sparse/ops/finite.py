"""Says whether gradients hold NaN, inf or huge numbers, and copies no picked row to find out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import compute_dtype

Values: TypeAlias = tf.Tensor | Picked

# A gradient is judged before its rows and replicas are summed, and rules and norms square the sum.
# Of numbers below this, no sum overflows float32, and it takes 18,000 for a sum's square to.
LIMIT = 1e15


def all_below(tensors: Sequence[tf.Tensor], limit: float) -> tf.Tensor:
    """Whether every number's magnitude is below `limit`, which that of NaN never is."""
    answers = []
    for tensor in tensors:
        with placed(tensor.device):
            answers.append(tf.reduce_all(tf.abs(_widened(tensor)) < limit))
    return tf.reduce_all(answers)


def are_sound(gradients: Sequence[Values]) -> tf.Tensor:
    """Whether the gradients are below `LIMIT`, as a scalar on the host. One pass mostly tells.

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

    def one_by_one() -> tf.Tensor:
        return all_below([*tensors, *_sizes_of_rows(picked)], LIMIT)

    with on_host():
        return tf.cond(tf.identity(is_small), settled, one_by_one)


def _widened(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, compute_dtype(values.dtype))


def _source(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor of which this is a view. Many tables may view one concatenation."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Identity", "Reshape"):
        tensor = tensor.op.inputs[0]
    return tensor


def _half_of_squares(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns half the sum of the squares, in which each source counts once."""
    halves = []
    for source in {id(source): source for source in map(_source, tensors)}.values():
        with placed(source.device):
            halves.append(tf.cast(tf.nn.l2_loss(_widened(source)), tf.float32))
    return tf.add_n(halves)


def _sizes_of_rows(picked: Sequence[Picked]) -> Iterator[tf.Tensor]:
    """Yields the sum of each row's magnitudes, where a maximum could pass over a NaN.

    A step pays even for the ops of a branch that it does not take, so parts with the same matrices
    share theirs.
    """
    groups = defaultdict(list)
    for rows in picked:
        sources = [(id(_source(matrix)), matrix.shape[-1] or id(rows)) for matrix in rows.matrices]
        groups[rows.scales is None, *sources].append(rows)
    for group in groups.values():
        sums = []
        for matrix in group[0].matrices:
            with placed(matrix.device):
                sums.append(tf.reduce_sum(tf.abs(matrix), -1, keepdims=True))
        picks = tf.concat([rows.picks for rows in group], 0)
        scales = [rows.scales for rows in group if rows.scales is not None]
        yield Picked(sums, picks, tf.concat(scales, 0) if scales else None).values_portably()
