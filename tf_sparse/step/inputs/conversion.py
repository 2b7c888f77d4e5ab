"""Turns lists, arrays, columns and iterators of ids into tensors, and changes no id on the way.

NumPy cannot be left to do it. It pads strings to the longest, strips their last zero bytes, and
makes floats of integers that lie on both sides of 2^63.
"""

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops import checks

FOR_STRINGS = "For strings, use tf_sparse.DynamicEmbedding, or put a StringLookup layer first."
_TEXT = str | bytes | bytearray | memoryview
_SCALAR = _TEXT | numbers.Number | np.generic


def to_tensor(ids: Any, table: str, takes_keys: bool) -> Any:
    """Returns tensors as they are, and also what could not hold ids, for the caller to refuse."""
    if tf.is_tensor(ids) or isinstance(ids, keras.KerasTensor | Mapping):
        return ids
    if not isinstance(ids, _SCALAR | Iterable) and not hasattr(ids, "__array__"):
        return ids
    given = _opened(ids, table)
    if not isinstance(given, np.ndarray):
        shape, values = _flattened([], [given], table)
    elif given.dtype.kind in "biufc" or given.dtype == tf.bfloat16.as_numpy_dtype:
        return tf.convert_to_tensor(given)
    elif given.dtype.kind in "OSUT":
        shape, values = _flattened(list(given.shape), given.ravel().tolist(), table)
    else:
        raise _refusal(given.dtype.name, table, takes_keys)
    return tf.convert_to_tensor(_as_vector(values, table, takes_keys).reshape(shape))


def _opened(value: Any, table: str) -> Any:
    """Returns a scalar, a list, a tuple or an array of rank 1 or more."""
    if isinstance(value, _SCALAR | list | tuple):
        return value
    if isinstance(value, set | frozenset):
        raise TypeError(
            f"{checks.prefix(table)}a set has no order to match its ids with rows. Pass a list."
        )
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array if array.ndim else array[()]
    return list(value) if isinstance(value, Iterable) else value


def _flattened(shape: list[int], level: list[Any], table: str) -> tuple[list[int], list[Any]]:
    """Takes the elements of an array of this shape, and opens them until they are scalars."""
    while not all(issubclass(kind, _SCALAR) for kind in set(map(type, level))):
        level = [_opened(value, table) for value in level]
        lengths = {len(v) if isinstance(v, list | tuple | np.ndarray) else -1 for v in level}
        if len(lengths) > 1:
            raise ValueError(
                f"{checks.prefix(table)}the lists of ids differ in length. Pad them, or pass a "
                "tf.RaggedTensor."
            )
        if lengths == {-1}:
            break
        shape, level = [*shape, *lengths], list(itertools.chain.from_iterable(level))
    return shape, level


def _as_vector(values: list[Any], table: str, takes_keys: bool) -> np.ndarray:
    kinds = set(map(type, values))
    if bool not in kinds and all(issubclass(kind, numbers.Integral) for kind in kinds):
        return _as_integers(list(map(int, values)), table, takes_keys)
    if takes_keys and all(issubclass(kind, _TEXT) for kind in kinds):
        return np.array([v if isinstance(v, str) else bytes(v) for v in values], object)
    are_real = all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds)
    if are_real and (array := np.array(values)).dtype.kind != "O":
        return array
    raise _refusal(" and ".join(sorted(kind.__name__ for kind in kinds)), table, takes_keys)


def _as_integers(values: list[int], table: str, takes_keys: bool) -> np.ndarray:
    least, most = min(values, default=0), max(values, default=0)
    if least >= -(2**63) and most < 2**63:
        return np.array(values, np.int64)
    if least < (-(2**63) if takes_keys else 0) or most >= 2**64:
        raise _refusal(f"integers from {least} to {most}", table, takes_keys)
    bits = np.array([value % 2**64 for value in values], np.uint64)
    return bits.view(np.int64) if takes_keys else bits


def _refusal(received: str, table: str, takes_keys: bool) -> TypeError:
    rule = f"ids must be integers that fit in 64 bits. {FOR_STRINGS}"
    if takes_keys:
        rule = (
            "keys must be all strings, or all integers that fit in 64 bits. A missing value must "
            'be filled in, for example with "" or 0.'
        )
    return TypeError(f"{checks.prefix(table)}{rule} Received: {received}")
