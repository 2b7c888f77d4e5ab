"""Reads and writes a run of a sharded array's rows in bounded pieces: one table, or all."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_sparse.ops import rows

if TYPE_CHECKING:
    from tf_sparse.distribute.sharded_array import ShardedArray

# Whole arrays move in pieces of this many elements, so that no second copy is needed.
PIECE_ELEMENTS = 1 << 20


def pieces(count: int, row_shape: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Cuts `count` rows into (start, stop) pairs of bounded size."""
    length = max(PIECE_ELEMENTS // max(math.prod(row_shape), 1), 1)
    return ((start, min(start + length, count)) for start in range(0, count, length))


def as_ids(numbers: range) -> tf.Tensor:
    return tf.range(numbers.start, max(numbers.start, numbers.stop), numbers.step, dtype=tf.int64)


class Window:
    """Its methods number the rows from its own first."""

    def __init__(self, array: "ShardedArray", first: int, count: int, path: str) -> None:
        self.array = array
        self.first = first
        self.shape = (count, *array.row_shape)
        self.path = path

    def _held(self, numbers: range) -> Iterator[tuple[tf.Variable, range, slice]]:
        """The variables of this process that hold some of the rows, as in `Layout.overlap`."""
        shifted = range(self.first + numbers.start, self.first + numbers.stop, numbers.step)
        for shard in self.array.shards:
            for local, places in self.array.layout.overlap(shard.index, shifted):
                yield shard.variable, local, places

    def holds_any(self, numbers: range) -> bool:
        return next(self._held(numbers), None) is not None

    def fill(self, value: float) -> None:
        with tf.init_scope():
            for variable, local, _ in self._held(range(self.shape[0])):
                for start, stop in pieces(len(local), self.shape[1:]):
                    rows.write(variable, as_ids(local[start:stop]), tf.constant(value, tf.float64))

    def write_rows(self, numbers: range, values: Any) -> None:
        """Overwrites those of the rows that this process holds, in place to keep huge pages."""
        if not tf.is_tensor(values):
            values = np.asarray(values, self.array.dtype.as_numpy_dtype)
        for variable, local, places in self._held(numbers):
            own = values if len(local) == len(numbers) else values[places]
            rows.write(variable, as_ids(local), tf.convert_to_tensor(own))

    def check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self.shape:
            raise ValueError(
                f"'{self.path}' has shape {self.shape}, but the array to load into it has shape "
                f"{tuple(shape)}."
            )

    def write(self, source: Any) -> None:
        """Overwrites all rows from anything that can be sliced, such as a data set on disk."""
        self.check_shape(source.shape)
        for start, stop in pieces(self.shape[0], self.shape[1:]):
            if self.holds_any(range(start, stop)):
                self.write_rows(range(start, stop), source[start:stop])
        self.array.written()

    def read(self) -> np.ndarray:
        self.array.require_local("a Keras file", "save_checkpoint")
        whole = np.empty(self.shape, self.array.dtype.as_numpy_dtype)
        for variable, local, places in self._held(range(self.shape[0])):
            for start, stop in pieces(len(local), self.shape[1:]):
                whole[places][start:stop] = rows.read(variable, as_ids(local[start:stop]))
        return whole
