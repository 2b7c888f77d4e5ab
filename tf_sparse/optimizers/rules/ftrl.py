"""Follow the regularized leader."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.compression import Compression
from tf_sparse.optimizers.base import LearningRate, SparseOptimizer
from tf_sparse.optimizers.row_state import Slot

_OPTIONS = (
    "learning_rate_power",
    "initial_accumulator_value",
    "l1_regularization_strength",
    "l2_regularization_strength",
    "l2_shrinkage_regularization_strength",
    "beta",
)

# A sentinel in `z`: the weight was set from outside, so `z` is derived from it. After its first
# step the sentinel is negated, until the weight is 0. kGiven in cc/core/rules.h says why.
_GIVEN = 2.0**-100


@dataclass(frozen=True)
class FtrlRule:
    """One step in stock ops. `name` and `hyperparameters` select and feed the same step in C++."""

    exponent: float  # minus the `learning_rate_power`
    l1: float
    l2: float
    shrinkage: float
    beta: float

    @property
    def name(self) -> str:
        return "ftrl" if self.exponent == 0.5 else "ftrl_power"

    @property
    def hyperparameters(self) -> list[float]:
        return [self.exponent, self.l1, self.l2, self.shrinkage, self.beta]

    def update(
        self, g: tf.Tensor, w: tf.Tensor, state: list[tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        rate, n = tf.cast(learning_rate, g.dtype), state[0] + g * g
        before, after = (tf.pow(squares, self.exponent) for squares in (state[0], n))
        divisor = (after + self.beta) / rate + 2 * self.l2
        given = tf.equal(tf.abs(state[1]), _GIVEN)
        pull = tf.where(tf.equal(state[1], _GIVEN), g, g + 2 * self.shrinkage * w)
        z = tf.where(
            given,
            pull - w * divisor - tf.sign(w) * self.l1,
            state[1] + pull - (after - before) / rate * w,
        )
        beyond_l1 = tf.clip_by_value(z, -self.l1, self.l1) - z
        computed = beyond_l1 / tf.maximum(divisor, np.finfo("float32").tiny)
        rate_is_zero = tf.math.is_inf(1 / rate)  # or too small to divide by
        keeps_w = rate_is_zero | (given & tf.equal(divisor, 0))
        new_z = tf.where(given & tf.not_equal(computed, 0), tf.constant(-_GIVEN, z.dtype), z)
        new_state = [tf.where(rate_is_zero, state[0], n), tf.where(keeps_w, state[1], new_z)]
        return tf.where(keeps_w, w, computed), new_state


@keras.saving.register_keras_serializable("tf_sparse")
class SparseFtrl(SparseOptimizer):
    """FTRL that merges repeated ids and updates only the rows that a batch touches.

    For a row with merged gradient `g`, and `p = -learning_rate_power`::

        z += g + 2 shrinkage w - ((n + g^2)^p - n^p) / learning_rate w
        n += g^2
        w = (clip(z, -l1, l1) - z) / ((n^p + beta) / learning_rate + 2 l2)

    That is the step of `keras.optimizers.Ftrl` on the dense gradient, except that 0 / 0 is 0 here.
    Rows that are not in the batch stay as they are, whereas Keras sets them to zero at its first
    step. A step at a learning rate of 0 changes nothing.

    A weight follows from `z` and `n` alone, so a row from the initializer loses most of its value
    at its first update. Pretrained rows of tf_sparse's layers keep their values, as
    :doc:`/docs/update-rules` explains.

    Args:
        learning_rate: A number above 0, a Keras schedule or a callable.
        learning_rate_power: 0 or less. Any but the default costs two powers for each weight.
        initial_accumulator_value: Where `n` starts.
        l1_regularization_strength: `l1`. A weight is exactly zero while `|z|` is at most this.
        l2_regularization_strength: `l2` in the formula.
        l2_shrinkage_regularization_strength: `shrinkage`, a penalty that does not enter `n`.
        beta: Lowers the rate of weights that have had few updates.
        l2: Adds `l2 * w` to `g`, as in `SparseAdam`. It is not the `l2` of the formula.
        duplicates, compression, skip_non_finite: As in `SparseAdam`.
        **kwargs: The :ref:`options of every Keras optimizer <keras-options>`.

    Raises:
        TypeError: `compression` is not one of ours.
        ValueError: Another argument is not valid.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> table = tf.Variable(tf.zeros([3, 1]))
        >>> optimizer = tf_sparse.SparseFtrl(
        ...     0.1, initial_accumulator_value=0, l1_regularization_strength=1.5
        ... )
        >>> optimizer.apply([tf.IndexedSlices(tf.ones([4, 1]), [1, 1, 1, 2])], [table])
        >>> [round(float(row[0]), 4) for row in table.numpy()]
        [0.0, -0.05, 0.0]
    """

    stock_name = "ftrl"
    rule_options = _OPTIONS

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *,
        duplicates: str = "sum",
        l2: float = 0.0,
        compression: Compression | None = None,
        skip_non_finite: bool = False,
        **kwargs: Any,
    ) -> None:
        if not callable(learning_rate):
            arguments.positive_number("learning_rate", learning_rate)
        super().__init__(learning_rate, duplicates, l2, compression, skip_non_finite, **kwargs)
        if not (arguments.is_real(learning_rate_power) and -np.inf < learning_rate_power <= 0):
            raise ValueError(
                "`learning_rate_power` must be a number that is 0 or less. "
                f"Received: learning_rate_power={learning_rate_power!r}"
            )
        self.learning_rate_power = float(learning_rate_power)
        options = locals()
        for name in _OPTIONS[1:]:
            setattr(self, name, arguments.number(name, options[name]))

    def _slots(self, is_table: bool) -> list[Slot]:
        linear = Slot("linear", given_value=_GIVEN)
        return [Slot("accumulator", self.initial_accumulator_value), linear]

    def _rule(self, is_table: bool, step: tf.Tensor) -> FtrlRule:
        return FtrlRule(-self.learning_rate_power, *(getattr(self, name) for name in _OPTIONS[2:]))

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "SparseFtrl":
        """Makes the optimizer, even with a rate of 0, which a callback may have reached."""
        if config.get("learning_rate") != 0:
            return super().from_config(config, custom_objects)
        optimizer = super().from_config({**config, "learning_rate": 1.0}, custom_objects)
        optimizer.learning_rate = 0.0
        return optimizer
