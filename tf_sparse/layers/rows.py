"""Reads and writes some rows of a table between steps."""

import hashlib
import warnings
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import ArrayLike

from tf_sparse.layers.table_set import TableSet


def get_rows(tables: TableSet, table: str, ids: ArrayLike) -> np.ndarray:
    stack, span = tables.find(table)
    with _between_steps(tables):
        given = _checked_ids(ids, span.shape[0], span.path)
    rows = tables.transport.get_rows(stack, span.first + given.ravel())
    return rows.reshape(*given.shape, *span.shape[1:])


def set_rows(tables: TableSet, table: str, ids: ArrayLike, rows: ArrayLike) -> None:
    stack, span = tables.find(table)
    with _between_steps(tables):
        given, values = _checked_ids(ids, span.shape[0], span.path), np.asarray(rows)
        expected = (*given.shape, *span.shape[1:])
        if values.shape != expected or values.dtype.kind in "OSUcMm":
            raise ValueError(
                f"'{span.path}' needs real numbers of shape {expected}, a row for each id. "
                f"Received: {values.dtype} of shape {values.shape}"
            )
        finite = np.isfinite(values)
        with np.errstate(over="ignore"):
            values = values.astype(span.array.dtype.as_numpy_dtype)
        if np.any(finite & np.isinf(values)):
            raise ValueError(
                f"The rows for '{span.path}' have values too large for {values.dtype}."
            )
        values = values.reshape(-1, *span.shape[1:])
    _check_same_everywhere(tables, span.path, given, values)
    distinct, from_end = np.unique(given.ravel()[::-1], return_index=True)
    for state in stack.optimizer_states:
        state.before_rows_change(span.table_index, distinct)
    span.write_ids(distinct, values[::-1][from_end])


def reset_rows(tables: TableSet, table: str, ids: ArrayLike) -> None:
    stack, span = tables.find(table)
    with _between_steps(tables):
        distinct = np.unique(_checked_ids(ids, span.shape[0], span.path))
    _check_same_everywhere(tables, span.path, distinct)
    for optimizer in span.array.stock_optimizers:
        warnings.warn(
            f"`reset_rows` cannot reach the state that {type(optimizer).__name__} keeps for "
            f"'{span.path}', which stays as it is. That of tf_sparse's optimizers is reset.",
            stacklevel=4,
        )
    tables.initializers[table].reset(distinct)
    for state in stack.optimizer_states:
        state.reset_rows(span.table_index, distinct)


def _between_steps(tables: TableSet) -> AbstractContextManager[None]:
    """An error in the block is raised on every worker."""
    tables.transport.finish_steps()
    tables.transport.processes.wait_for_all()
    return tables.transport.processes.together()


def _checked_ids(ids: ArrayLike, count: int, table: str) -> np.ndarray:
    given = np.asarray(ids)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"The ids of '{table}' must be integers. Received: {given.dtype}")
    if (outside := given[(given < 0) | (given >= count)]).size:
        raise ValueError(f"'{table}' has no id {outside[0]}: its ids run from 0 to {count - 1}.")
    return given.astype(np.int64)


def _check_same_everywhere(tables: TableSet, table: str, *arrays: np.ndarray) -> None:
    """Each worker writes only the rows that it holds, so other rows would be lost."""
    processes = tables.transport.processes
    if processes.count > 1:
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        if len(set(processes.texts(digest))) > 1:
            raise ValueError(f"To change rows of '{table}', every worker must pass the same ones.")
