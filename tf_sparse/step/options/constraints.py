"""Applies a variable's constraint after its update."""

from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops import rows
from tf_sparse.ops.apply import write_rounded

Constraint: TypeAlias = Callable[[tf.Tensor], tf.Tensor]


def acts_on_each_row(constraint: Constraint | None, rank: int = 2) -> bool:
    """Whether some rows can be constrained without the others.

    Keras's norm constraints default to `axis=0`, which is a norm down each column of the table.
    """
    if constraint is None or type(constraint) is keras.constraints.NonNeg:
        return True
    axis = getattr(constraint, "axis", None)
    return axis is not None and not {0, -rank} & set(np.ravel(axis).tolist())


def constrain(
    variable: tf.Variable, constraint: Constraint, ids: tf.Tensor | None, rounding: tf.Tensor | None
) -> None:
    """Constrains the variable after an update of these rows, in the dtype of that update."""

    def write(wanted: tf.Tensor | None) -> None:
        values = tf.cast(rows.read(variable, wanted), rows.compute_dtype(variable.dtype))
        write_rounded(variable, wanted, constraint(values), rounding)

    if ids is None or acts_on_each_row(constraint, variable.shape.rank):
        write(ids)
    else:  # an update of no rows must leave the table as it is
        tf.cond(tf.reduce_any(ids < variable.shape[0]), lambda: write(None), lambda: None)
