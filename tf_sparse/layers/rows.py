"""Reads and writes the rows of a table between steps, in pieces of a bounded size."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops import checks
from tf_sparse.optimizers import stock_state
from tf_sparse.step.inputs import ids as id_rules
from tf_sparse.tables import given_rows, turns
from tf_sparse.tables.keyed.span import KeyedSpan, warn_of_first_eviction
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.span import TableSpan


def get_table(tables: TableSet, table: str) -> np.ndarray:
    stack, span = tables.find(table)
    result = _empty_rows(span, span.shape[0])
    with _turn(tables, span):
        for ids in pieces(*span.shape):
            result[ids.start : ids.stop] = tables.transport.read_table(stack, span, ids)
    return result


def set_table(tables: TableSet, table: str, values: np.ndarray) -> None:
    span = tables.find(table)[1]
    span.check_range(values)
    alone = span.shape == span.storage.shape
    with _turn(tables, span), _writing(span, "set_table", whole=alone):
        span.give(values)


def get_rows(tables: TableSet, table: str, ids: ArrayLike) -> np.ndarray:
    stack, span = tables.find(table)
    with _turn(tables, span):
        with _on_all_workers(tables):
            given = _checked_ids(tables, table, ids)
        flat, result = given.ravel(), _empty_rows(span, given.size)
        # Workers exchange each piece, so one with few ids must take part in as many as any other.
        (most,) = max(tables.transport.processes.integers([len(flat)]))
        for piece in pieces(most, *span.shape[1:]):
            part = slice(piece.start, piece.stop)
            result[part] = tables.transport.get_rows(stack, span.ids_of(flat[part]))
    return result.reshape(*given.shape, *span.shape[1:])


def set_rows(tables: TableSet, table: str, ids: ArrayLike, rows: ArrayLike) -> None:
    span = tables.find(table)[1]
    with _turn(tables, span):
        with _on_all_workers(tables):
            given = _checked_ids(tables, table, ids)
            values = _checked_rows(span, given.shape, rows)
        dtype = span.storage.dtype.as_numpy_dtype
        cast = (values[piece.start : piece.stop].astype(dtype) for piece in pieces(*values.shape))
        _check_same_everywhere(tables, span.path, given, cast)
        distinct, from_end = np.unique(given.ravel()[::-1], return_index=True)
        if isinstance(span, KeyedSpan):
            with tables.transport.processes.together():
                _check_storable(span, distinct, tables.options[table].mask_zero)
        with _writing(span, "set_rows"):
            evicts = _write_rows(span, distinct, values[::-1], from_end)
    if evicts and isinstance(span, KeyedSpan):  # only now, since a warning may be raised
        warn_of_first_eviction(span.eviction_warning, span.table_index, span.index.has_evicted)


def _write_rows(span: TableSpan, ids: np.ndarray, values: np.ndarray, places: np.ndarray) -> bool:
    """Gives each distinct id the row of `values` at its place. Returns whether that evicts keys."""
    record, evicts = given_rows.of(span.storage), False
    for state in record.followers:
        state.before_rows_change(span.table_index, ids)
    if isinstance(span, KeyedSpan):  # only now, because a new key's average begins with its row
        evicts = span.include(ids)
    else:
        record.note_ids(span.table_index, span.shape[0], ids, given=True)
    for piece in pieces(len(ids), *span.shape[1:]):
        part = slice(piece.start, piece.stop)
        span.write_ids(ids[part], values[places[part]], given=True)
    return evicts


def reset_rows(tables: TableSet, table: str, ids: ArrayLike) -> None:
    stack, span = tables.find(table)
    record = given_rows.of(span.storage)
    with _turn(tables, span):
        with _on_all_workers(tables):
            distinct = np.unique(_checked_ids(tables, table, ids, any_order=True))
        _check_same_everywhere(tables, span.path, distinct)
        stock_resets = [
            stock_state.resetter(optimizer, stack.shards[0], span)
            for optimizer in span.storage.stock_optimizers
        ]
        with _writing(span, "reset_rows"):
            for state in record.followers:
                state.reset_rows(span.table_index, distinct)
            if isinstance(span, KeyedSpan):
                span.drop(distinct)
            else:
                tables.initializers[table].reset(distinct)
                record.note_ids(span.table_index, span.shape[0], distinct, given=False)
            for reset in stock_resets:
                reset(distinct)


def keys(tables: TableSet, table: str) -> np.ndarray:
    stack, span = tables.find(table)
    with _turn(tables, span), _on_all_workers(tables):
        return _dynamic(span).keys(stack.processes.add_up)


def stats(tables: TableSet, table: str) -> dict[str, int]:
    stack, span = tables.find(table)
    with _turn(tables, span), _on_all_workers(tables):
        census = _dynamic(span).census(stack.processes.add_up)
    tallies = {name: getattr(census, name) for name in ("admitted", "expired", "evicted")}
    return {"held": sum(census.held), "waiting": sum(census.waiting), **tallies}


def _empty_rows(span: TableSpan, count: int) -> np.ndarray:
    """Allocates rows for a user. NumPy's files and Arrow know no bfloat16, so it is widened."""
    dtype = tf.float32 if span.storage.dtype == tf.bfloat16 else span.storage.dtype
    return np.empty((count, *span.shape[1:]), dtype.as_numpy_dtype)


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


@contextmanager
def _turn(tables: TableSet, span: TableSpan) -> Iterator[None]:
    with turns.between_steps([span.storage]):
        tables.transport.finish_steps()
        yield


@contextmanager
def _writing(span: TableSpan, action: str, whole: bool = False) -> Iterator[None]:
    """Holds Ctrl-C back. If anything else ends the block, the table refuses to be saved."""
    with turns.uninterrupted(), turns.overwriting([span.storage], action, whole=whole):
        yield


def _on_all_workers(tables: TableSet) -> AbstractContextManager[None]:
    """Waits for the other workers. An error in the block is raised on all of them."""
    tables.transport.processes.wait_for_all()
    return tables.transport.processes.together()


def _checked_rows(span: TableSpan, id_shape: tuple[int, ...], rows: ArrayLike) -> np.ndarray:
    """Returns a matrix with a row for each id, in the dtype that it came in."""
    values, expected = np.asarray(rows), (*id_shape, *span.shape[1:])
    if values.shape != expected or values.dtype.kind in "OSUcMm":
        raise ValueError(
            f"'{span.path}' needs real numbers of shape {expected}, a row for each id. "
            f"Received: {values.dtype} of shape {values.shape}"
        )
    values = values.reshape(-1, *span.shape[1:])
    span.check_range(values)
    return values


def _checked_ids(
    tables: TableSet, table: str, ids: ArrayLike, any_order: bool = False
) -> np.ndarray:
    """Returns int64 ids or keys, in the given shape."""
    span, options = tables.find(table)[1], tables.options[table]
    tensor = id_rules.as_tensor(ids, span.path, options, any_order)
    if not hasattr(tensor, "dtype"):
        raise TypeError(f"The ids of '{span.path}' must be an array or a list. Received: {ids!r}")
    if isinstance(span, KeyedSpan):
        id_rules.check_dtype(tensor.dtype, span.path, options)
        found, present, _, conditions = id_rules.flatten_keys(tensor, options.mask_zero, span.path)
        checks.enforce(conditions)
        return np.reshape(found if present is None else np.where(present, found, 0), tensor.shape)
    given = np.asarray(tensor)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"The ids of '{span.path}' must be integers. Received: {given.dtype}")
    count = span.shape[0]
    if (outside := given[(given < 0) | (given >= count)]).size:
        raise ValueError(
            f"'{span.path}' has no id {outside[0]}: its ids run from 0 to {count - 1}."
        )
    return given.astype(np.int64)


def _check_same_everywhere(
    tables: TableSet, table: str, ids: np.ndarray, rows: Iterable[np.ndarray] = ()
) -> None:
    """Each worker writes only the rows that it holds, so other rows would be lost."""
    processes = tables.transport.processes
    if processes.count > 1:
        digest = hashlib.sha256(ids.tobytes())
        for piece in rows:
            digest.update(piece.tobytes())
        if len(set(processes.texts(digest.hexdigest()))) > 1:
            raise ValueError(f"To change rows of '{table}', every worker must pass the same ones.")
