"""Reads and writes one table of a sharded array, or all of it, in bounded pieces."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.tables import given_rows
from tf_sparse.tables.layout import Section
from tf_sparse.tables.pieces import (
    as_ids,
    beside,
    part_of,
    pieces,
    read_variable_rows,
    write_variable_rows,
)
from tf_sparse.tables.storage import Storage


def give_variable_rows(
    array: Storage,
    variable: tf.Variable,
    ids: range | np.ndarray,
    values: tf.Tensor | ArrayLike,
) -> None:
    """Writes a user's rows, and lets the state of the array's optimizers see what they change."""
    with beside(variable):
        values = tf.convert_to_tensor(values)
        for follower in given_rows.of(array).followers:
            follower.start_from_changes(variable, as_ids(ids), values)
    write_variable_rows(variable, ids, values)


class RowSpan:
    """Consecutive stack ids of an array. Id 0 here is the span's first, not the stack's."""

    def __init__(self, array: Storage, first: int = 0, count: int | None = None) -> None:
        self.storage = array
        self.first = first
        self.shape = (array.shape[0] if count is None else count, *array.row_shape)

    @property
    def path(self) -> str:
        return self.storage.path

    def _local_parts(self, ids: range) -> Iterator[tuple[tf.Variable, range, slice]]:
        """Yields each local variable with some of the ids, its rows, and their places in `ids`."""
        stack_ids = range(self.first + ids.start, self.first + ids.stop, ids.step)
        for shard, variable in self.storage.variables.items():
            for shard_rows, positions in self.storage.layout.overlap(shard, stack_ids):
                yield variable, shard_rows, positions

    def _table_indices(self) -> Sequence[int]:
        return range(len(self.storage.layout.sections))

    @contextmanager
    def given(self, load: object = None) -> Iterator[None]:
        """Goes around a load of all the span's rows that brings no optimizer state with it.

        State that is written afterwards replaces what this did. A reader that may come to the
        state first names its `load`, with the same value around the state's write and the table's.
        """
        record, tables = given_rows.of(self.storage), self._table_indices()
        followers = [f for f in record.followers if load is None or not f.came_with(load)]
        for follower, table in itertools.product(followers, tables):
            follower.before_rows_change(table, None)
        yield
        record.last_load = load
        for table in tables:
            record.note_table(table)
        for follower, table in itertools.product(followers, tables):
            follower.start_from_rows(table, None)

    def before_change(self) -> None:
        """Must precede a write of any of the span's rows by `give_variable_rows`."""
        followers = given_rows.of(self.storage).followers
        for follower, table in itertools.product(followers, self._table_indices()):
            follower.before_rows_change(table, None)

    def holds_any(self, ids: range) -> bool:
        return next(self._local_parts(ids), None) is not None

    def local_pieces(self) -> Iterator[tuple[tf.Variable, range]]:
        """Yields all the rows that this process holds, a bounded part of a variable at a time."""
        for variable, shard_rows, _ in self._local_parts(range(self.shape[0])):
            for piece in pieces(len(shard_rows), *self.shape[1:]):
                yield variable, shard_rows[piece.start : piece.stop]

    def fill(self, value: float) -> None:
        for variable, shard_rows in self.local_pieces():
            write_variable_rows(variable, shard_rows, np.float64(value))

    def write_rows(self, ids: range, values: tf.Tensor | np.ndarray) -> None:
        """Overwrites those of the rows that this process holds, in place to keep huge pages."""
        if not tf.is_tensor(values):
            values = np.asarray(values, self.storage.dtype.as_numpy_dtype)
        for variable, shard_rows, positions in self._local_parts(ids):
            with beside(variable):
                part = values if len(shard_rows) == len(ids) else values[positions]
            write_variable_rows(variable, shard_rows, part)

    def check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self.shape:
            raise ValueError(
                f"'{self.path}' has shape {self.shape}, but the array to load into it has shape "
                f"{tuple(shape)}."
            )

    def check_range(self, values: np.ndarray) -> None:
        """Raises if the array's dtype would turn a finite value of these rows into infinity."""
        dtype = self.storage.dtype
        if np.can_cast(values.dtype, dtype.as_numpy_dtype):
            return
        for piece in pieces(*values.shape):
            part = values[piece.start : piece.stop]
            with np.errstate(over="ignore"):
                lost = np.isinf(part.astype(dtype.as_numpy_dtype)) & np.isfinite(part)
            if lost.any():
                raise ValueError(
                    f"The rows for '{self.path}' have values too large for {dtype.name}, such as "
                    f"{part[lost][0]}. Scale them down, or give the table a wider `table_dtype`."
                )

    def write(self, source: Any) -> None:
        """Overwrites all rows from anything that can be sliced, such as a data set on disk."""
        self.check_shape(source.shape)
        for piece in pieces(*self.shape):
            if self.holds_any(piece):
                self.write_rows(piece, part_of(source, piece))
        self.storage.notify_written()

    def read(self, ids: range | None = None) -> np.ndarray:
        """Returns these rows, or all."""
        self.storage.require_local("a Keras file", "save_checkpoint")
        ids = range(self.shape[0]) if ids is None else ids
        result = np.empty((len(ids), *self.shape[1:]), self.storage.dtype.as_numpy_dtype)
        for variable, shard_rows, positions in self._local_parts(ids):
            for piece in pieces(len(shard_rows), *self.shape[1:]):
                part = slice(piece.start, piece.stop)
                result[positions][part] = read_variable_rows(variable, shard_rows[part])
        return result


class TableSpan(RowSpan):
    """One table of a stack, or that table's part of the stack's optimizer state."""

    def __init__(self, array: Storage, table_index: int) -> None:
        self.table_index = table_index
        self.section: Section = array.layout.sections[table_index]
        super().__init__(array, array.layout.starts[table_index], self.section.partition.rows)

    @property
    def number_in_ids(self) -> int | None:
        """What the ids of a dynamic table carry beside their keys. See ops/keys.py."""
        return self.table_index if len(self.storage.layout.sections) > 1 else None

    def _table_indices(self) -> Sequence[int]:
        return [self.table_index]

    def ids_of(self, ids: np.ndarray) -> tf.Tensor:
        """Returns the stack ids of a vector of the table's own."""
        return tf.constant(self.first + ids, tf.int64)

    @property
    def path(self) -> str:
        return (
            f"{self.storage.path}/{self.section.name}" if self.section.name else self.storage.path
        )

    def read_from_shard(self, shard: int, start: int, count: int) -> tf.Tensor:
        """Returns `count` of the table's rows in a local shard, from the `start`th of them on."""
        first = self.storage.layout.runs(shard)[self.table_index].start + start
        return read_variable_rows(self.storage.variables[shard], range(first, first + count))

    def local_rows(self, ids: np.ndarray) -> Iterator[tuple[tf.Variable, np.ndarray, np.ndarray]]:
        """Yields each local variable with some of the ids, its rows, and a mask of those ids."""
        for shard, variable in self.storage.variables.items():
            run = self.storage.layout.runs(shard)[self.table_index]
            steps, rest = np.divmod(self.first + ids - run.rows.start, run.rows.step)
            held = (rest == 0) & (steps >= 0) & (steps < len(run.rows))
            if held.any():
                yield variable, run.start + steps[held], held

    def give(self, values: np.ndarray) -> None:
        """Overwrites all rows with a user's. A weight that stays as it is keeps its state."""
        self.check_shape(values.shape)
        self.before_change()
        for piece in pieces(*self.shape):
            part = np.asarray(values[piece.start : piece.stop], self.storage.dtype.as_numpy_dtype)
            for variable, shard_rows, positions in self._local_parts(piece):
                give_variable_rows(self.storage, variable, shard_rows, part[positions])
        given_rows.of(self.storage).note_table(self.table_index)
        self.storage.notify_written()

    def write_ids(self, ids: np.ndarray, values: np.ndarray, given: bool = False) -> None:
        """Overwrites the rows of distinct ids, in every copy that this process holds."""
        write = partial(give_variable_rows, self.storage) if given else write_variable_rows
        values = np.asarray(values)
        for piece in pieces(len(ids), *self.shape[1:]):
            part = slice(piece.start, piece.stop)
            cast = np.asarray(values[part], self.storage.dtype.as_numpy_dtype)
            for variable, shard_rows, held in self.local_rows(ids[part]):
                write(variable, shard_rows, cast[held])
