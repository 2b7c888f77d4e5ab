"""The half of a storage's interface that is used between steps, on one table at a time."""

import abc
import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops.mode import Mode
from tf_sparse.tables import given_rows
from tf_sparse.tables.encodings import Encoding
from tf_sparse.tables.loader import Loader, RowLoader
from tf_sparse.tables.pieces import as_ids, pieces, read_variable_rows, write_variable_rows
from tf_sparse.tables.saved import Piece, SavedArray, Tensors
from tf_sparse.tables.served import ServedArray
from tf_sparse.tables.storage import Storage
from tf_sparse.tables.traffic import Usage

if TYPE_CHECKING:
    from tf_sparse.tables.keras_store import Entries
    from tf_sparse.tables.searcher import Searcher

# Some rows of a variable.
Rows: TypeAlias = tuple[tf.Variable, range | np.ndarray]


class Span(abc.ABC):
    """One table of a stack, or its part of the stack's optimizer state, whatever the sharding.

    Its methods take the table's ids as int64, and act on the shards of this process.
    """

    def __init__(self, storage: Storage, table_index: int, size: int) -> None:
        self.storage, self.table_index = storage, table_index
        self.section = storage.layout.sections[table_index]
        self.shape = (size, *storage.row_shape)

    @property
    def path(self) -> str:
        name = self.section.name
        return f"{self.storage.path}/{name}" if name else self.storage.path

    # What differs between kinds. The defaults suit one where every id has a row.

    @abc.abstractmethod
    def start(self, processes: Processes) -> None:
        """Gives a new table its initial contents. Every process must call this."""

    @abc.abstractmethod
    def checked_ids(self, ids: tf.Tensor) -> np.ndarray:
        """Returns a user's ids as int64 of the same shape, and raises if one is not valid."""

    @abc.abstractmethod
    def local_rows(self, ids: np.ndarray) -> Iterator[tuple[tf.Variable, np.ndarray, np.ndarray]]:
        """Yields each local variable with some of the ids, their rows, and a mask of those ids."""

    @abc.abstractmethod
    def local_pieces(self) -> Iterator[Rows]:
        """Yields all the local rows that belong to an id, a bounded number at a time."""

    def list_ids(self, processes: Processes) -> range | np.ndarray:
        """Returns the ids that have a row, in ascending order. Every process must call this."""
        return range(self.shape[0])

    def id_pieces(self, processes: Processes, elements: int) -> Iterator[range | np.ndarray]:
        """Yields those ids in pieces, for which each counts as so many elements, in any order."""
        return pieces(self.shape[0], elements)

    def statistics(self, processes: Processes) -> dict[str, int]:
        """Returns what a layer's `stats` reports. Every process must call this."""
        return {"held": len(self.list_ids(processes))}

    def count_known(self, processes: Processes) -> int:
        """Returns how many ids have a row or wait for one. Every process must call this."""
        found = self.statistics(processes)
        return found["held"] + found.get("waiting", 0)

    def next_period(self, processes: Processes) -> int:
        """Ends a period, and returns how many ids lose their rows. Every process must call."""
        raise NotImplementedError

    def check_can_set(self, ids: np.ndarray) -> None:  # noqa: B027
        """Raises unless all these distinct ids can have a row at once."""

    def check_can_hold(self, ids: np.ndarray) -> None:  # noqa: B027
        """Raises if one of these valid ids can never have a row."""

    def count_new(self, ids: np.ndarray) -> np.ndarray:
        """Counts for each shard the distinct ids that would need a new row in this process."""
        return np.zeros(self.storage.layout.shards, np.int64)

    def reserve(self, new: np.ndarray, processes: Processes) -> None:  # noqa: B027
        """Raises unless the ids of `count_new` fit beside the others. Every process must call."""

    def take_in(self, ids: np.ndarray) -> str | None:
        """Prepares distinct ids for rows that a user gives. May return a warning for that user."""
        given_rows.of(self.storage).note_ids(self.table_index, self.shape[0], ids, given=True)
        return None

    @abc.abstractmethod
    def reset(self, ids: np.ndarray) -> None:
        """Makes distinct, ascending ids read what they did before any training."""

    @abc.abstractmethod
    def entries(self, name: str) -> "Entries":
        """Returns how the table is stored in a Keras file, under this name."""

    def read(self, ids: range) -> np.ndarray:
        """Returns the rows of a range of ids, all of which this process must hold."""
        result = np.empty((len(ids), *self.shape[1:]), self.storage.dtype.as_numpy_dtype)
        self.read_into(result, ids)
        return result

    def read_into(self, result: np.ndarray, ids: range) -> None:
        for variable, rows, held in self.local_rows(np.arange(ids.start, ids.stop, ids.step)):
            result[held] = read_variable_rows(variable, rows)

    def set_all_rows(self, values: np.ndarray) -> None:
        """Overwrites the rows of the ids from 0 on with a user's."""
        ids = np.arange(len(values))
        self.set_rows(ids, values, ids)

    def served_array(self, encoding: Encoding, tracked: bool) -> ServedArray:
        """Returns an empty array of the form in which an export holds this kind of table."""
        return ServedArray(encoding, tracked)

    def searcher(self, processes: Processes, mode: Mode) -> "Searcher":
        """Returns the object that searches the table and draws from it, in a step too."""
        raise ValueError(f"'{self.path}' is a kind of table that cannot be searched or sampled.")

    def give_strings(self, ids: np.ndarray, strings: tf.Tensor) -> None:  # noqa: B027
        """With `keep_strings`, keeps the strings of those ids that have a row."""

    def strings_of(self, keys: np.ndarray, processes: Processes) -> Iterator[np.ndarray]:
        """With `keep_strings`, yields the strings of the chief's ids. Every process must call."""
        raise NotImplementedError

    def served_shape(self) -> str:
        """Says what no change file can alter. Checkpoints store the text, so it never changes."""
        return f"a table of shape {self.shape}"

    def holds_any(self, ids: range) -> bool:
        """Whether this process holds the row of any of the ids."""
        found = self.local_rows(np.arange(ids.start, ids.stop, ids.step))
        return any(held.any() for _, _, held in found)

    def write_rows(self, ids: range, values: tf.Tensor | np.ndarray) -> None:
        """Overwrites the rows of a range of ids, as far as this process holds them."""
        self.write_ids(np.arange(ids.start, ids.stop, ids.step), np.asarray(values))

    # In a checkpoint. The default stores rows in order of id, which suits a kind where every id
    # has a row, and a process holds the ids that the section's partition gives to its shards.

    def saved_fields(self, piece_bytes: int) -> dict[str, Any]:
        """Returns the fields of a `SavedArray` that say how the table is cut into pieces."""
        partition = self.section.partition
        row_bytes = max(math.prod(self.shape[1:]), 1) * self.storage.dtype.size
        return {
            "piece_rows": max(piece_bytes // row_bytes, 1),
            "shards": partition.shards,
            "boundaries": list(partition.boundaries) if partition.boundaries else None,
        }

    def measured_fields(self, processes: Processes) -> dict[str, Any]:
        """Returns the fields that depend on what the table holds now. Every process must call."""
        return {}

    def dump(self, saved: SavedArray) -> Iterator[tuple[Piece, Tensors]]:
        """Yields each of the `pieces_to_dump` with the tensors of its bundle."""
        for piece in self.pieces_to_dump(saved):
            yield piece, {saved.key: self.read(piece.rows)}

    def pieces_to_dump(self, saved: SavedArray) -> list[Piece]:
        """Returns the pieces of this process's shards."""
        return [piece for piece in saved.pieces() if piece.shard in self.storage.variables]

    def loader(self, saved: SavedArray) -> Loader:
        """Returns the object that checks a saved array which `fits` the table, and writes it."""
        return RowLoader(saved, self)

    # For a monitor. The defaults suit a kind where every id has a row, and nothing is counted.

    def distinct_shards(self) -> list[int]:
        """Returns the shards that have a part of the table. Of copies, it is only the first."""
        return self.section.partition.shards_with_rows()

    def usage(self, shard: int) -> Usage:
        """Returns the figures of one of the `distinct_shards` that is local."""
        return Usage(len(self.section.rows_of(shard)))

    def why_uncounted(self) -> str:
        """Says why `usage` and `local_counts` miss the table's updates, if they do."""
        return ""

    def local_sample(self, count: int) -> Iterator[Rows]:
        """Yields this process's part of at most so many rows from all over the table."""
        size = self.shape[0]
        ids = np.random.default_rng(0).choice(size, min(count, size), replace=False)
        first = self.storage.variables.get(0)
        for variable, rows, _ in self.local_rows(ids):
            if self.section.copies == 1 or variable is first:
                yield variable, rows

    def local_counts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the ids of the local `distinct_shards` in pieces, with how frequent each is."""
        for shard in filter(self.storage.variables.__contains__, self.distinct_shards()):
            ids = self.section.rows_of(shard)
            for piece in pieces(len(ids)):
                part = ids[piece.start : piece.stop]
                yield np.arange(part.start, part.stop, part.step), self._counts_at(shard, piece)

    def _counts_at(self, shard: int, places: range) -> np.ndarray:
        return np.zeros(len(places), np.int64)

    # What all kinds share.

    def stack_ids(self, ids: range | np.ndarray | tf.Tensor) -> tf.Tensor:
        return self.storage.stack_ids(as_ids(ids), self.table_index)

    def set_rows(self, ids: np.ndarray, values: np.ndarray, places: np.ndarray) -> str | None:
        """Gives each distinct id the user's row at its place in `values`. May return a warning."""
        for state in given_rows.of(self.storage).followers:
            state.before_rows_change(self.table_index, ids)
        warning = self.take_in(ids)  # only now, because a new id's average begins with its row
        for piece in pieces(len(ids), *self.shape[1:]):
            part = slice(piece.start, piece.stop)
            self.write_ids(ids[part], values[places[part]], given=True)
        return warning

    def reset_rows(self, ids: np.ndarray) -> None:
        """Resets distinct, ascending ids, and the state that our optimizers have for them."""
        for state in given_rows.of(self.storage).followers:
            state.reset_rows(self.table_index, ids)
        self.reset(ids)

    def write_ids(self, ids: np.ndarray, values: np.ndarray, given: bool = False) -> None:
        """Overwrites the rows of distinct ids in every local copy. `given` rows are a user's."""
        for piece in pieces(len(ids), *self.shape[1:]):
            part = slice(piece.start, piece.stop)
            cast = np.asarray(values[part], self.storage.dtype.as_numpy_dtype)
            for variable, rows, held in self.local_rows(ids[part]):
                if given:
                    given_rows.write(self.storage, variable, rows, cast[held])
                else:
                    write_variable_rows(variable, rows, cast[held])

    def fill(self, value: float, ids: np.ndarray | None = None) -> None:
        """Writes one value all over the rows of distinct ids, or of every id."""
        if ids is not None:
            self.write_ids(ids, np.broadcast_to(value, (len(ids), *self.shape[1:])))
            return
        for variable, rows in self.local_pieces():
            write_variable_rows(variable, rows, np.float64(value))

    @contextlib.contextmanager
    def given(self, load: object = None, count: int | None = None) -> Iterator[None]:
        """Tells the optimizers that the block loads all rows, or the first `count`, and no state.

        State that is written afterwards replaces what this did. A reader that may come to the
        state first names its `load`, with the same value around the state's write and the table's.
        """
        record, table = given_rows.of(self.storage), self.table_index
        followers = [f for f in record.followers if load is None or not f.came_with(load)]

        def parts() -> Iterable[np.ndarray | None]:
            if count is None or count == self.shape[0]:
                return [None]
            return (np.arange(part.start, part.stop) for part in pieces(count, *self.shape[1:]))

        for follower in followers:
            for ids in parts():
                follower.before_rows_change(table, ids)
        yield
        for ids in parts():
            if ids is None:
                record.last_load = load
                record.note_table(table)
            else:
                record.note_ids(table, self.shape[0], ids, given=True)
            for follower in followers:
                follower.start_from_rows(table, ids)

    def check_range(self, values: np.ndarray, of_stack: bool = False) -> None:
        """Raises if the table's dtype would turn a finite value of these rows into infinity."""
        dtype, path = self.storage.dtype, self.storage.path if of_stack else self.path
        if np.can_cast(values.dtype, dtype.as_numpy_dtype):
            return
        for piece in pieces(*values.shape):
            part = values[piece.start : piece.stop]
            with np.errstate(over="ignore"):
                lost = np.isinf(part.astype(dtype.as_numpy_dtype)) & np.isfinite(part)
            if lost.any():
                raise ValueError(
                    f"The rows for '{path}' have values too large for {dtype.name}, such as "
                    f"{part[lost][0]}. Scale them down, or give the table a wider `table_dtype`."
                )
