"""Gradient descent, with or without momentum."""

from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.compression import Compression
from tf_sparse.ops.apply import SgdRule
from tf_sparse.optimizers.base import LearningRate, SparseOptimizer
from tf_sparse.optimizers.row_state import Slot


@keras.saving.register_keras_serializable("tf_sparse")
class SparseSGD(SparseOptimizer):
    """Gradient descent that merges repeated ids and updates only the rows that a batch touches.

    For a row with merged gradient `g`, as `keras.optimizers.SGD` does on a dense gradient::

        velocity = momentum velocity - learning_rate g
        w += velocity                                   # or, with nesterov:
        w += momentum velocity - learning_rate g

    Other rows and their velocity stay as they are, whereas Keras lets them coast.

    Args:
        learning_rate: A number, a Keras schedule or a callable.
        momentum: From 0, which keeps no state, to 1.
        nesterov: Whether to use Nesterov's momentum.
        duplicates, l2, compression, skip_non_finite: As in `SparseAdam`.
        **kwargs: The :ref:`options of every Keras optimizer <keras-options>`.

    Raises:
        TypeError: `compression` is not one of ours.
        ValueError: Another argument is not valid.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> table = tf.Variable(tf.zeros([3, 1]))
        >>> gradient = tf.IndexedSlices(tf.ones([3, 1]), [1, 1, 1])
        >>> tf_sparse.SparseSGD(0.5).apply([gradient], [table])
        >>> table.numpy().ravel().tolist()
        [0.0, -1.5, 0.0]
    """

    stock_name = "sgd"
    rule_options = ("momentum", "nesterov")

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *,
        duplicates: str = "sum",
        l2: float = 0.0,
        compression: Compression | None = None,
        skip_non_finite: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, duplicates, l2, compression, skip_non_finite, **kwargs)
        self.momentum = arguments.number("momentum", momentum, at_most=1)
        self.nesterov = bool(nesterov)

    def _slots(self, is_table: bool) -> list[Slot]:
        return [Slot("momentum")] if self.momentum else []

    def _rule(self, is_table: bool, step: tf.Tensor) -> SgdRule:
        return SgdRule(self.momentum, self.nesterov)
