"""Applies a variable's constraint after its update."""

import tensorflow as tf

from tf_sparse.ops import rows
from tf_sparse.ops.apply import write_rounded
from tf_sparse.tables.table import Constraint, acts_on_each_row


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
