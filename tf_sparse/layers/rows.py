"""Reads and writes some rows of a table between steps."""

import hashlib
import warnings
from contextlib import AbstractContextManager

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.layers.inputs import ids as id_rules
from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops import checks
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.row_span import TableSpan


def get_rows(tables: TableSet, table: str, ids: ArrayLike) -> np.ndarray:
    stack, span = tables.find(table)
    with _between_steps(tables):
        given = _checked_ids(tables, table, ids)
    rows = tables.transport.get_rows(stack, span.ids_of(given.ravel()))
    return rows.reshape(*given.shape, *span.shape[1:])


def set_rows(tables: TableSet, table: str, ids: ArrayLike, rows: ArrayLike) -> None:
    stack, span = tables.find(table)
    with _between_steps(tables):
        given, values = _checked_ids(tables, table, ids), np.asarray(rows)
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
    if isinstance(span, KeyedSpan):
        with tables.transport.processes.together():
            _check_storable(span, distinct, tables.options[table].mask_zero)
    for state in stack.optimizer_states:
        state.before_rows_change(span.table_index, distinct)
    if isinstance(span, KeyedSpan):  # only now, because a new key's average begins with its row
        span.include(distinct)
    span.write_ids(distinct, values[::-1][from_end])


def reset_rows(tables: TableSet, table: str, ids: ArrayLike) -> None:
    stack, span = tables.find(table)
    with _between_steps(tables):
        distinct = np.unique(_checked_ids(tables, table, ids))
    _check_same_everywhere(tables, span.path, distinct)
    for optimizer in span.array.stock_optimizers:
        warnings.warn(
            f"`reset_rows` cannot reach the state that {type(optimizer).__name__} keeps for "
            f"'{span.path}', which stays as it is. That of tf_sparse's optimizers is reset.",
            stacklevel=4,
        )
    for state in stack.optimizer_states:
        state.reset_rows(span.table_index, distinct)
    if isinstance(span, KeyedSpan):
        span.drop(distinct)
    else:
        tables.initializers[table].reset(distinct)


def keys(tables: TableSet, table: str) -> np.ndarray:
    stack, span = tables.find(table)
    with _between_steps(tables):
        return _dynamic(span).keys(stack.processes.add_up)


def stats(tables: TableSet, table: str) -> dict[str, int]:
    stack, span = tables.find(table)
    with _between_steps(tables):
        census = _dynamic(span).census(stack.processes.add_up)
    tallies = {name: getattr(census, name) for name in ("admitted", "expired", "evicted")}
    return {"held": sum(census.held), "waiting": sum(census.waiting), **tallies}


def _dynamic(span: TableSpan) -> KeyedSpan:
    if not isinstance(span, KeyedSpan):
        raise ValueError(f"'{span.path}' has no keys, because it is not a tf_sparse.DynamicTable.")
    return span


def _check_storable(span: KeyedSpan, distinct: np.ndarray, mask_zero: bool) -> None:
    if mask_zero and 0 in distinct:
        raise ValueError(
            f"'{span.path}' has mask_zero=True, so 0 and \"\" are padding, with no row."
        )
    if not span.has_room_for(distinct):
        raise ValueError(
            f"'{span.path}' has capacity={span.shape[0]}, and one of its shards cannot hold its "
            f"part of these {len(distinct)} keys. Raise the capacity."
        )


def _between_steps(tables: TableSet) -> AbstractContextManager[None]:
    """An error in the block is raised on every worker."""
    tables.transport.finish_steps()
    tables.transport.processes.wait_for_all()
    return tables.transport.processes.together()


def _checked_ids(tables: TableSet, table: str, ids: ArrayLike) -> np.ndarray:
    """Returns int64 ids or keys, in the given shape."""
    span, options = tables.find(table)[1], tables.options[table]
    if isinstance(span, KeyedSpan):
        tensor = id_rules.as_tensor(
            ids if tf.is_tensor(ids) or isinstance(ids, list) else np.asarray(ids),
            span.path,
            options,
        )
        id_rules.check_dtype(tensor.dtype, span.path, options)
        found, present, _, conditions = id_rules.flatten_keys(tensor, options.mask_zero, span.path)
        checks.enforce(conditions)
        return np.reshape(found if present is None else np.where(present, found, 0), tensor.shape)
    given = np.asarray(ids)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"The ids of '{span.path}' must be integers. Received: {given.dtype}")
    count = span.shape[0]
    if (outside := given[(given < 0) | (given >= count)]).size:
        raise ValueError(
            f"'{span.path}' has no id {outside[0]}: its ids run from 0 to {count - 1}."
        )
    return given.astype(np.int64)


def _check_same_everywhere(tables: TableSet, table: str, *arrays: np.ndarray) -> None:
    """Each worker writes only the rows that it holds, so other rows would be lost."""
    processes = tables.transport.processes
    if processes.count > 1:
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        if len(set(processes.texts(digest))) > 1:
            raise ValueError(f"To change rows of '{table}', every worker must pass the same ones.")
