"""Turns lists, arrays, columns and iterators of ids into tensors, and changes no id on the way.

NumPy cannot be left to do it. It pads strings to the longest, strips their last zero bytes, and
makes floats of integers that lie on both sides of 2^63.
"""

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.tables.table import TableOptions

_TEXT = str | bytes | bytearray | memoryview
_SCALAR = _TEXT | numbers.Number | np.generic


def to_tensor(ids: Any, name: str, table: TableOptions) -> Any:
    """Returns ids as a tensor. What could not hold ids is returned for the caller to refuse."""
    could_hold_ids = isinstance(ids, _SCALAR | Iterable) or hasattr(ids, "__array__")
    if isinstance(ids, Mapping) or not could_hold_ids:
        return ids
    given = _opened(ids, name)
    if not isinstance(given, np.ndarray):
        shape, values = _flattened([], [given], name)
    elif given.dtype.kind in "biufc" or given.dtype == tf.bfloat16.as_numpy_dtype:
        return tf.convert_to_tensor(given)
    elif given.dtype.kind in "OSUT":
        shape, values = _flattened(list(given.shape), given.ravel().tolist(), name)
    else:
        raise _refusal(given.dtype.name, name, table)
    return tf.convert_to_tensor(_as_vector(values, name, table).reshape(shape))


def _opened(value: Any, name: str) -> Any:
    """Turns a container into a list, a tuple or an array, and one of rank 0 into a scalar."""
    if isinstance(value, _SCALAR | list | tuple):
        return value
    if isinstance(value, set | frozenset):
        raise TypeError(
            f"{checks.prefix(name)}a set has no order to match its ids with rows. Pass a list."
        )
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array if array.ndim else array[()]
    return list(value) if isinstance(value, Iterable) else value


def _flattened(shape: list[int], level: list[Any], name: str) -> tuple[list[int], list[Any]]:
    """Takes the elements of an array of this shape, and opens them until they are scalars."""
    while not all(issubclass(kind, _SCALAR) for kind in set(map(type, level))):
        level = [_opened(value, name) for value in level]
        lengths = {len(v) if isinstance(v, list | tuple | np.ndarray) else -1 for v in level}
        if len(lengths) > 1:
            raise ValueError(
                f"{checks.prefix(name)}the lists of ids differ in length. Pad them, or pass a "
                "tf.RaggedTensor."
            )
        if lengths == {-1}:
            break
        shape, level = [*shape, *lengths], list(itertools.chain.from_iterable(level))
    return shape, level


def _as_vector(values: list[Any], name: str, table: TableOptions) -> np.ndarray:
    """Returns scalars as an array, and refuses a mixture or a type that the table does not take."""
    kinds = set(map(type, values))
    if bool not in kinds and all(issubclass(kind, numbers.Integral) for kind in kinds):
        return _as_integers(list(map(int, values)), name, table)
    if table.takes_strings and all(issubclass(kind, _TEXT) for kind in kinds):
        return np.array([v if isinstance(v, str) else bytes(v) for v in values], object)
    are_real = all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds)
    if are_real and (array := np.array(values)).dtype.kind != "O":
        return array
    raise _refusal(" and ".join(sorted(kind.__name__ for kind in kinds)), name, table)


def _as_integers(values: list[int], name: str, table: TableOptions) -> np.ndarray:
    """Returns Python's integers in 64 bits, or refuses those that do not fit."""
    least, most = min(values, default=0), max(values, default=0)
    if least >= -(2**63) and most < 2**63:
        return np.array(values, np.int64)
    if least < table.least_id or most >= 2**64:
        raise _refusal(f"integers from {least} to {most}", name, table)
    bits = np.array([value % 2**64 for value in values], np.uint64)
    return bits.view(np.int64) if table.least_id < 0 else bits


def _refusal(received: str, name: str, table: TableOptions) -> TypeError:
    return TypeError(f"{checks.prefix(name)}{table.id_rule} Received: {received}")
