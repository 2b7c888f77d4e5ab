"""Recognises a gradient that comes straight from a lookup in the same graph, and needs no check."""

import tensorflow as tf

_MARK = "tf_sparse_table_rows"


def vouch(ids: tf.Tensor, table_rows: int) -> tf.Tensor:
    """Marks ids that are rows of a table of this size, or else are never computed."""
    if tf.is_symbolic_tensor(ids):
        setattr(ids, _MARK, table_rows)
    return ids


def are_in_range(ids: tf.Tensor, table_rows: int | tf.Tensor) -> bool:
    """A tape reshapes the ids of a gather, and joins those of several."""
    if not tf.is_symbolic_tensor(ids) or not isinstance(table_rows, int):
        return False
    if getattr(ids, _MARK, None) == table_rows:
        return True
    sources = {"Reshape": 1, "ConcatV2": -1}.get(ids.op.type)
    return sources is not None and all(
        are_in_range(source, table_rows) for source in list(ids.op.inputs)[:sources]
    )


def have_a_row_each(slices: tf.IndexedSlices) -> bool:
    """The gradient of a gather reshapes the ids to `size`, and the values to `size` and more."""
    parts = slices.indices, slices.values
    if not all(tf.is_symbolic_tensor(part) and part.op.type == "Reshape" for part in parts):
        return False
    size, shape = (part.op.inputs[1] for part in parts)
    counted = size.op.type == "ExpandDims" and size.op.inputs[0].op.type == "Size"
    return counted and shape.op.type == "ConcatV2" and shape.op.inputs[0] is size
