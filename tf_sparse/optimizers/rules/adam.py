"""Adam."""

import warnings
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.compression import Compression
from tf_sparse.compat.keras.stores import saved_name
from tf_sparse.ops.rows import along_rows
from tf_sparse.optimizers.base import LearningRate, SparseOptimizer
from tf_sparse.optimizers.row_state import Slot
from tf_sparse.tables.keras_store import Store


@dataclass(frozen=True)
class AdamRule:
    """One step in stock ops. `name` and `hyperparameters` select and feed the same step in C++."""

    beta_1: float
    beta_2: float
    epsilon: float
    step: float | tf.Tensor  # from 1
    amsgrad: bool = False
    per_row: bool = False

    @property
    def name(self) -> str:
        return ("amsgrad" if self.amsgrad else "adam") + ("_per_row" if self.per_row else "")

    @property
    def hyperparameters(self) -> list[float | tf.Tensor]:
        return [self.beta_1, self.beta_2, self.epsilon, self.step]

    def update(
        self, g: tf.Tensor, w: tf.Tensor, state: list[tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        m = state[0] + (g - state[0]) * (1 - self.beta_1)
        v = state[1] + (g * g - state[1]) * (1 - self.beta_2)
        moments = [m, v, tf.maximum(state[2], v)] if self.amsgrad else [m, v]
        counts = [state[-1] + 1] if self.per_row else []
        t = along_rows(tf.cast(counts[0], tf.float64), g) if self.per_row else self.step
        root_c2 = tf.sqrt(1 - tf.pow(tf.constant(self.beta_2, tf.float64), t))
        alpha = learning_rate * root_c2 / (1 - tf.pow(tf.constant(self.beta_1, tf.float64), t))
        epsilon = tf.cast(self.epsilon * root_c2, g.dtype) if self.per_row else self.epsilon
        return w - m * tf.cast(alpha, g.dtype) / (tf.sqrt(moments[-1]) + epsilon), moments + counts


@keras.saving.register_keras_serializable("tf_sparse")
class SparseAdam(SparseOptimizer):
    """Adam that merges repeated ids and updates only the rows that a batch touches.

    For a row with merged gradient `g`, at the optimizer's step `t`::

        m = beta_1 m + (1 - beta_1) g
        v = beta_2 v + (1 - beta_2) g^2
        w -= learning_rate sqrt(1 - beta_2^t) / (1 - beta_1^t) m / (sqrt(v) + epsilon)

    That is the step of `keras.optimizers.Adam` on the dense gradient. Other rows stay as they are,
    as in `torch.optim.SparseAdam`, whereas Keras lets them drift on their momentum.
    :doc:`/docs/update-rules` has the order of a step, and the settings that match other libraries.

    Args:
        learning_rate: A number, a Keras schedule or a callable.
        beta_1: The decay of `m`, from 0 and below 1.
        beta_2: The decay of `v`, from 0 and below 1.
        epsilon: Keeps the divisor from zero.
        amsgrad: Whether to divide by the largest `v` so far.
        bias_correction: `"global"`, or `"per_row"` as in DGL: `t` counts the row's own updates, and
            `w -= learning_rate (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon)`. It
            applies to embedding tables and to matrices that no layer owns.
        duplicates: Whether `g` is the `"sum"` or the `"mean"` of an id's gradient rows.
        l2: Adds `l2 * w` to `g`, for every variable.
        compression: `tf_sparse.distribute.Float16()`, `TopK` or `Threshold`, for the dense
            gradients that replicas exchange.
        skip_non_finite: Whether to skip a whole step, on all replicas, if any gradient holds NaN,
            inf or a magnitude of 1e15 or more. `skipped_steps` counts them, and the first warns.
        **kwargs: The :ref:`options of every Keras optimizer <keras-options>`, such as `clipnorm`.

    Raises:
        TypeError: `compression` is not one of those three.
        ValueError: Another argument is not valid.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> table = tf.Variable(tf.zeros([3, 1]))
        >>> gradient = tf.IndexedSlices(tf.ones([3, 1]), [1, 1, 1])
        >>> tf_sparse.SparseAdam(0.1).apply([gradient], [table])
        >>> [round(float(row[0]), 4) for row in table.numpy()]
        [0.0, -0.1, 0.0]
    """

    stock_name = "adam"
    rule_options = ("beta_1", "beta_2", "epsilon", "amsgrad", "bias_correction")

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *,
        bias_correction: str = "global",
        duplicates: str = "sum",
        l2: float = 0.0,
        compression: Compression | None = None,
        skip_non_finite: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, duplicates, l2, compression, skip_non_finite, **kwargs)
        self.beta_1 = arguments.number("beta_1", beta_1, below=1)
        self.beta_2 = arguments.number("beta_2", beta_2, below=1)
        self.epsilon = arguments.number("epsilon", epsilon)
        self.amsgrad = bool(amsgrad)
        corrections = ("global", "per_row")
        self.bias_correction = arguments.one_of("bias_correction", bias_correction, corrections)

    def _per_row(self, is_table: bool) -> bool:
        return is_table and self.bias_correction == "per_row"

    def _slots(self, is_table: bool) -> list[Slot]:
        slots = [Slot("momentum"), Slot("velocity")]
        if self.amsgrad:
            slots.append(Slot("velocity_hat"))
        if self._per_row(is_table):
            slots.append(Slot.of_counts("steps"))
        return slots

    def _rule(self, is_table: bool, step: tf.Tensor) -> AdamRule:
        per_row = self._per_row(is_table)
        return AdamRule(self.beta_1, self.beta_2, self.epsilon, step, self.amsgrad, per_row)

    def load_own_variables(self, store: Store) -> None:
        """Loads the state, unless it is stock Adam's with `amsgrad`, which is in another order."""
        if self.amsgrad and saved_name(store).startswith("adam") and saved_name(store) != self.name:
            warnings.warn(
                f"Skipping variable loading for optimizer '{self.name}', because the file has the "
                "state of Keras's own Adam, which orders that of `amsgrad` differently.",
                stacklevel=2,
            )
        else:
            super().load_own_variables(store)
