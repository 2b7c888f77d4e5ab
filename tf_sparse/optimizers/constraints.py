"""Applies a variable's constraint after its update."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops import rows


def acts_on_each_row(constraint: Any, rank: int = 2) -> bool:
    """Whether some rows can be constrained without the others.

    Keras's norm constraints default to `axis=0`, which is a norm down each column of the table.
    """
    if constraint is None or type(constraint) is keras.constraints.NonNeg:
        return True
    axis = getattr(constraint, "axis", None)
    return axis is not None and not {0, -rank} & set(np.ravel(axis).tolist())


def constrain(variable: tf.Variable, constraint: Any, ids: tf.Tensor | None) -> Any:
    if not acts_on_each_row(constraint, variable.shape.rank):
        ids = None
    return rows.write(variable, ids, constraint(rows.read(variable, ids)))
