"""Moves rows between variables and NumPy in pieces of a bounded size."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.ops import library, rows
from tf_sparse.ops.host import on_host, placed

# Whole arrays move in pieces of this many elements, so that no second copy is needed.
PIECE_ELEMENTS = 1 << 20


def piece_length(*row_shape: int) -> int:
    return max(PIECE_ELEMENTS // max(math.prod(row_shape), 1), 1)


def pieces(count: int, *row_shape: int) -> Iterator[range]:
    """Cuts `range(count)` into ranges whose rows together have a bounded size."""
    length = piece_length(*row_shape)
    return (range(start, min(start + length, count)) for start in range(0, count, length))


def beside(variable: tf.Variable) -> AbstractContextManager[None]:
    """Keeps eager tensors on the host if the variable is there. By default they go to a GPU."""
    return on_host(not library.is_on_gpu(variable))


def as_ids(ids: range | np.ndarray | tf.Tensor) -> tf.Tensor:
    if isinstance(ids, range):
        return tf.range(ids.start, max(ids.start, ids.stop), ids.step, dtype=tf.int64)
    return tf.convert_to_tensor(ids, tf.int64)


def read_variable_rows(variable: tf.Variable, ids: range | np.ndarray) -> tf.Tensor:
    with beside(variable):
        return rows.read(variable, as_ids(ids))


def write_variable_rows(
    variable: tf.Variable, ids: range | np.ndarray, values: tf.Tensor | ArrayLike
) -> None:
    with beside(variable):
        rows.write(variable, as_ids(ids), tf.convert_to_tensor(values))


def part_of(source: Any, ids: range) -> Any:
    """Slices a tensor where it lies: any other device would first be sent all of it."""
    with placed(source.device if isinstance(source, tf.Tensor) else None):
        return source[ids.start : ids.stop]
