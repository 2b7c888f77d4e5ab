"""Recognises a gradient that comes straight from a lookup in the same graph, and needs no check."""

import tensorflow as tf

_TABLE_ROWS, _IDS, _TRIP = "tf_sparse_table_rows", "tf_sparse_ids", "tf_sparse_trip"


def vouch(ids: tf.Tensor, table_rows: int, values: tf.Tensor | None = None) -> None:
    """Marks ids that are rows of a table of this size, or else are never computed.

    `values`, if given, have a row for each.
    """
    if tf.is_symbolic_tensor(ids):
        setattr(ids, _TABLE_ROWS, table_rows)
        if tf.is_symbolic_tensor(values):
            setattr(values, _IDS, ids)


def note_trip(slices: tf.IndexedSlices, table: object, trip: object) -> None:
    """Attaches to vouched slices what a transport knows of their lookup."""
    if tf.is_symbolic_tensor(slices.values):
        setattr(slices.values, _TRIP, (table, trip))


def trip_of(slices: object, table: object) -> object:
    """It depends on no shape, so workers whose batches differ get the same answer."""
    if (
        isinstance(slices, tf.IndexedSlices)
        and getattr(slices.values, _IDS, None) is slices.indices
    ):
        noted_for, trip = getattr(slices.values, _TRIP, (None, None))
        return trip if noted_for is table else None
    return None


def are_in_range(ids: tf.Tensor, table_rows: int | tf.Tensor) -> bool:
    """A tape reshapes the ids of a gather, and joins those of several lookups."""
    if not tf.is_symbolic_tensor(ids) or not isinstance(table_rows, int):
        return False
    if getattr(ids, _TABLE_ROWS, None) == table_rows:
        return True
    sources = {"Reshape": 1, "ConcatV2": -1}.get(ids.op.type)
    return sources is not None and all(
        are_in_range(source, table_rows) for source in list(ids.op.inputs)[:sources]
    )


def have_a_row_each(ids: tf.Tensor, values: tf.Tensor) -> bool:
    if not tf.is_symbolic_tensor(ids) or not tf.is_symbolic_tensor(values):
        return False
    if getattr(values, _IDS, None) is ids:
        return True
    own, other = list(ids.op.inputs), list(values.op.inputs)
    if ids.op.type == values.op.type == "ConcatV2" and len(own) == len(other):
        on_rows = tf.get_static_value(other[-1]) == 0
        return on_rows and all(map(have_a_row_each, own[:-1], other[:-1]))
    if not ids.op.type == values.op.type == "Reshape":
        return False
    # The gradient of a gather reshapes the ids to `size`, and the values to `size` and more.
    size, shape = own[1], other[1]
    counted = size.op.type == "ExpandDims" and size.op.inputs[0].op.type == "Size"
    return counted and shape.op.type == "ConcatV2" and shape.op.inputs[0] is size
