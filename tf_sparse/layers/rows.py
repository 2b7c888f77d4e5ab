"""Reads and writes the rows of a layer's table between steps, for its public methods.

Every worker calls each function, and an error on one is raised on all.
"""

import hashlib
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.arguments import real_array
from tf_sparse.cluster.processes import Processes
from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.optimizers import stock_state
from tf_sparse.step.inputs.features import as_ids
from tf_sparse.tables import turns
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Use


def get_table(tables: TableSet, table: str) -> np.ndarray:
    stack, span = tables.find(table)
    result = _empty_rows(span, span.shape[0])
    with tables.transport.between_steps([span.storage]):
        for ids in pieces(*span.shape):
            result[ids.start : ids.stop] = tables.transport.read_rows(stack, span, ids)
    return result


def set_table(tables: TableSet, table: str, values: np.ndarray) -> None:
    span = tables.find(table)[1]
    span.check_range(values)
    is_alone = span.shape == span.storage.shape
    with tables.transport.between_steps([span.storage]):  # noqa: SIM117
        with turns.rewriting([span.storage], "set_table", whole=is_alone):
            span.set_all_rows(values)


def get_rows(tables: TableSet, table: str, ids: ArrayLike) -> np.ndarray:
    """Returns the row of each id. Workers may ask for different ones."""
    (stack, span), processes = tables.find(table), tables.processes
    with tables.transport.between_steps([span.storage]):
        with processes.together():
            given = _checked_ids(tables, table, ids)
        flat, result = given.ravel(), _empty_rows(span, given.size)
        # Workers exchange each piece, so one with few ids must take part in as many as any other.
        (most,) = max(processes.integers([len(flat)]))
        for piece in pieces(most, *span.shape[1:]):
            part = slice(piece.start, piece.stop)
            result[part] = tables.transport.read_rows(stack, span, flat[part])
            if table in tables.unknown_rows:
                _fill_in_unknown(tables, table, flat[part], result[part])
    return result.reshape(*given.shape, *span.shape[1:])


def _fill_in_unknown(tables: TableSet, table: str, ids: np.ndarray, rows: np.ndarray) -> None:
    """Gives the table's learned row to the ids that have none, other than padding."""
    searcher = tables.find(table)[1].searcher(tables.processes, Mode(BackEnd.KERNEL))
    lacking = ~searcher.contains(tf.constant(ids), []).numpy()
    is_padding = (ids == 0) & tables.options[table].mask_zero
    rows[lacking & ~is_padding] = tables.unknown_rows[table].numpy()


def set_rows(tables: TableSet, table: str, ids: Any, rows: ArrayLike) -> None:
    """Overwrites the row of each id. A repeated id gets its last row."""
    span, processes = tables.find(table)[1], tables.processes
    with tables.transport.between_steps([span.storage]):
        with processes.together():
            ids = as_ids(ids, span.path, tables.options[table])
            given = _checked_ids(tables, table, ids)
            shape = (*given.shape, *span.shape[1:])
            values = real_array(f"'{span.path}'", rows, shape, ", a row for each id")
            values = values.reshape(-1, *span.shape[1:])
            span.check_range(values)
        dtype = span.storage.dtype.as_numpy_dtype
        cast = (values[piece.start : piece.stop].astype(dtype) for piece in pieces(*values.shape))
        _check_same_everywhere(processes, span.path, given, cast)
        distinct, from_end = np.unique(given.ravel()[::-1], return_index=True)
        with processes.together():
            span.check_can_set(distinct)
        with turns.rewriting([span.storage], "set_rows", whole=False):
            warning = span.set_rows(distinct, values[::-1], from_end)
            if ids.dtype == tf.string:
                span.give_strings(given.ravel(), tf.reshape(ids, [-1]))
    if warning:  # only now, since a filter may turn it into an error
        warnings.warn(warning, stacklevel=3)


def reset_rows(tables: TableSet, table: str, ids: ArrayLike) -> int:
    """Makes the ids and their state what they were before any training, and counts those known."""
    (stack, span), processes = tables.find(table), tables.processes
    with tables.transport.between_steps([span.storage]):
        with processes.together():
            listed = list(ids) if isinstance(ids, set | frozenset) else ids
            distinct = np.unique(_checked_ids(tables, table, listed))
        _check_same_everywhere(processes, span.path, distinct)
        stock_resets = [
            stock_state.resetter(optimizer, stack.shards[0], span)
            for optimizer in span.storage.stock_optimizers
        ]
        before = span.count_known(processes)
        with turns.rewriting([span.storage], "reset_rows", whole=False):
            span.reset_rows(distinct)
            for reset in stock_resets:
                reset(distinct)
        return (
            len(distinct) if span.storage.has_stable_rows else before - span.count_known(processes)
        )


def next_period(tables: TableSet, table: str) -> int:
    """Ends one of the table's periods, and returns how many ids have lost their rows."""
    span = tables.find(table)[1]
    span.storage.require(Use.PERIODS, span.path)
    if not tf.executing_eagerly():
        raise ValueError(
            f"`next_period` of '{span.path}' cannot be part of a tf.function, which would end the "
            "period only once, while it is traced. Call it between steps."
        )
    with tables.transport.between_steps([span.storage]):
        return span.next_period(tables.processes)


def list_ids(tables: TableSet, table: str) -> np.ndarray:
    """Returns the ids that have a row, in ascending order."""
    span = _listable(tables, table)
    with tables.transport.between_steps([span.storage]), tables.processes.together():
        return np.asarray(span.list_ids(tables.processes))


def statistics(tables: TableSet, table: str) -> dict[str, int]:
    span = _listable(tables, table)
    with tables.transport.between_steps([span.storage]), tables.processes.together():
        return span.statistics(tables.processes)


def _listable(tables: TableSet, table: str) -> Span:
    span = tables.find(table)[1]
    span.storage.require(Use.LISTING, span.path)
    return span


def _empty_rows(span: Span, count: int) -> np.ndarray:
    """Allocates rows for a user. NumPy's files and Arrow know no bfloat16, so it is widened."""
    dtype = tf.float32 if span.storage.dtype == tf.bfloat16 else span.storage.dtype
    return np.empty((count, *span.shape[1:]), dtype.as_numpy_dtype)


def _checked_ids(tables: TableSet, table: str, ids: object) -> np.ndarray:
    span = tables.find(table)[1]
    tensor = as_ids(ids, span.path, tables.options[table])
    if not hasattr(tensor, "dtype"):
        raise TypeError(f"The ids of '{span.path}' must be an array or a list. Received: {ids!r}")
    return span.checked_ids(tensor)


def _check_same_everywhere(
    processes: Processes, table: str, ids: np.ndarray, rows: Iterable[np.ndarray] = ()
) -> None:
    """Raises unless all workers pass the same, since each writes only the rows that it holds."""
    if processes.count > 1:
        digest = hashlib.sha256(ids.tobytes())
        for piece in rows:
            digest.update(piece.tobytes())
        if len(set(processes.texts(digest.hexdigest()))) > 1:
            raise ValueError(f"To change rows of '{table}', every worker must pass the same ones.")
