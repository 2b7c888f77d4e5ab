"""Applies a variable's constraint after its update."""

from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops import rows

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
    variable: tf.Variable, constraint: Constraint, ids: tf.Tensor | None
) -> tf.Operation | None:
    if not acts_on_each_row(constraint, variable.shape.rank):
        ids = None
    return rows.write(variable, ids, constraint(rows.read(variable, ids)))
