"""Adagrad."""

from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.compression import Compression
from tf_sparse.optimizers.base import LearningRate, SparseOptimizer
from tf_sparse.optimizers.row_state import Slot


@dataclass(frozen=True)
class AdagradRule:
    """One step in stock ops. `name` and `hyperparameters` select and feed the same step in C++."""

    epsilon: float
    epsilon_inside_sqrt: bool = True
    row_wise: bool = False

    @property
    def name(self) -> str:
        return "adagrad_row_wise" if self.row_wise else "adagrad"

    @property
    def hyperparameters(self) -> list[float]:
        return [self.epsilon, 0.0] if self.epsilon_inside_sqrt else [0.0, self.epsilon]

    def update(
        self, g: tf.Tensor, w: tf.Tensor, state: list[tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        inside, outside = self.hyperparameters
        h = state[0] + (tf.reduce_mean(g * g, 1) if self.row_wise else g * g)
        divisor = tf.sqrt((h[:, None] if self.row_wise else h) + inside) + outside
        return w - g * tf.cast(learning_rate, g.dtype) / divisor, [h]


@keras.saving.register_keras_serializable("tf_sparse")
class SparseAdagrad(SparseOptimizer):
    """Adagrad that merges repeated ids and updates only the rows that a batch touches.

    For a row with merged gradient `g`, as `keras.optimizers.Adagrad` does on a dense gradient::

        h += g^2
        w -= learning_rate g / sqrt(h + epsilon)

    Args:
        learning_rate: A number, a Keras schedule or a callable.
        initial_accumulator_value: Where `h` starts. PyTorch starts at 0.
        epsilon: Keeps the divisor from zero.
        epsilon_inside_sqrt: False divides by `sqrt(h) + epsilon`, as PyTorch and FBGEMM do.
        row_wise: Whether to keep one `h` for each row, with `h += mean(g^2)`, which nearly halves
            the memory. It applies to embedding tables and to matrices that no layer owns.
        duplicates, l2, compression, skip_non_finite: As in `SparseAdam`.
        **kwargs: The :ref:`options of every Keras optimizer <keras-options>`.

    Raises:
        TypeError: `compression` is not one of ours.
        ValueError: Another argument is not valid.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> table = tf.Variable(tf.zeros([3, 1]))
        >>> optimizer = tf_sparse.SparseAdagrad(0.1, initial_accumulator_value=0)
        >>> optimizer.apply([tf.IndexedSlices(tf.ones([3, 1]), [1, 1, 1])], [table])
        >>> [round(float(row[0]), 4) for row in table.numpy()]
        [0.0, -0.1, 0.0]
    """

    stock_name = "adagrad"
    rule_options = ("initial_accumulator_value", "epsilon", "epsilon_inside_sqrt", "row_wise")

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *,
        epsilon_inside_sqrt: bool = True,
        row_wise: bool = False,
        duplicates: str = "sum",
        l2: float = 0.0,
        compression: Compression | None = None,
        skip_non_finite: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, duplicates, l2, compression, skip_non_finite, **kwargs)
        self.initial_accumulator_value = arguments.number(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.epsilon = arguments.number("epsilon", epsilon)
        self.epsilon_inside_sqrt = bool(epsilon_inside_sqrt)
        self.row_wise = bool(row_wise)

    def _slots(self, is_table: bool) -> list[Slot]:
        return [Slot("accumulator", self.initial_accumulator_value, self.row_wise and is_table)]

    def _rule(self, is_table: bool, step: tf.Tensor) -> AdagradRule:
        return AdagradRule(self.epsilon, self.epsilon_inside_sqrt, self.row_wise and is_table)
