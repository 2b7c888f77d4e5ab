"""Reads and writes one fixed table between steps, in pieces of a bounded size."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops import library
from tf_sparse.ops.mode import Mode
from tf_sparse.tables import given_rows
from tf_sparse.tables.encodings import Encoding
from tf_sparse.tables.fixed.distributions import Distributions
from tf_sparse.tables.fixed.entries import RowEntries
from tf_sparse.tables.fixed.initializer import TableInitializer
from tf_sparse.tables.fixed.searcher import FixedSearcher
from tf_sparse.tables.fixed.served import FixedArray
from tf_sparse.tables.pieces import beside, part_of, pieces, read_variable_rows, write_variable_rows
from tf_sparse.tables.saved import Piece, SavedArray, Tensors
from tf_sparse.tables.span import Rows, Span
from tf_sparse.tables.traffic import Usage

if TYPE_CHECKING:
    from tf_sparse.tables.fixed.storage import FixedStorage


class FixedSpan(Span):
    """A table whose ids run from 0, so that whole ranges of them can be moved at once."""

    storage: "FixedStorage"

    def __init__(self, storage: "FixedStorage", table_index: int) -> None:
        super().__init__(storage, table_index, storage.layout.sections[table_index].partition.rows)
        self.first = storage.layout.starts[table_index]  # the stack id of its id 0
        self.distributions = Distributions(self.shape[0])

    def start(self, processes: Processes) -> None:
        options = self.storage.tables[self.table_index]
        initializer = TableInitializer(self, options.embeddings_initializer, processes)
        self.storage.initializers[self.table_index] = initializer
        if options.weights is None:
            initializer.fill()
            return
        self.check_range(options.weights)
        with self.given():
            self.write(options.weights)
        options.weights = None

    def served_array(self, encoding: Encoding, tracked: bool) -> FixedArray:
        return FixedArray(encoding, tracked)

    def searcher(self, processes: Processes, mode: Mode) -> FixedSearcher:
        return FixedSearcher(self, processes, mode)

    # By id.

    def checked_ids(self, ids: tf.Tensor) -> np.ndarray:
        given, count = np.asarray(ids), self.shape[0]
        if given.size and given.dtype.kind not in "iu":
            raise TypeError(f"The ids of '{self.path}' must be integers. Received: {given.dtype}")
        if (outside := given[(given < 0) | (given >= count)]).size:
            raise ValueError(
                f"'{self.path}' has no id {outside[0]}: its ids run from 0 to {count - 1}."
            )
        return given.astype(np.int64)

    def local_rows(self, ids: np.ndarray) -> Iterator[tuple[tf.Variable, np.ndarray, np.ndarray]]:
        for shard, variable in self.storage.variables.items():
            run = self.storage.layout.runs(shard)[self.table_index]
            steps, rest = np.divmod(self.first + ids - run.rows.start, run.rows.step)
            if (held := (rest == 0) & (steps >= 0) & (steps < len(run.rows))).any():
                yield variable, run.start + steps[held], held

    def reset(self, ids: np.ndarray) -> None:
        self.storage.initializers[self.table_index].reset(ids)
        given_rows.of(self.storage).note_ids(self.table_index, self.shape[0], ids, given=False)

    def entries(self, name: str) -> RowEntries:
        return RowEntries(name, [self])

    # For a monitor.

    def usage(self, shard: int) -> Usage:
        (updates, distinct), _ = self._traffic(shard, range(0))
        return super().usage(shard)._replace(updates=updates, distinct=distinct)

    def why_uncounted(self) -> str:
        storage = self.storage
        if any(map(library.is_on_gpu, storage.variables.values())):
            return "it is on a GPU, where counting would hold a step up"
        if storage.stock_optimizers:
            return "a stock optimizer trains it"
        return "it is float64" if storage.dtype == tf.float64 else ""

    def _counts_at(self, shard: int, places: range) -> np.ndarray:
        return self._traffic(shard, places)[1]

    def _traffic(self, shard: int, places: range) -> list[np.ndarray]:
        """Returns the outputs of TfSparseReadTraffic for some of the table's rows in a shard."""
        variable = self.storage.variables[shard]
        if library.is_on_gpu(variable):
            return [np.zeros(2, np.int64), np.zeros(len(places), np.int64)]
        first = self.storage.layout.runs(shard)[self.table_index].start + places.start
        with tf.init_scope(), tf.device(variable.device):
            found = library.kernels.tf_sparse_read_traffic(variable.handle, first, len(places))
        return [part.numpy() for part in found]

    # By range.

    def _local_parts(self, ids: range) -> Iterator[tuple[tf.Variable, range, slice]]:
        """Yields each local variable with some of the ids, their rows and their positions."""
        stack_ids = range(self.first + ids.start, self.first + ids.stop, ids.step)
        for shard, variable in self.storage.variables.items():
            for rows, positions in self.storage.layout.overlap(shard, stack_ids):
                yield variable, rows, positions

    def holds_any(self, ids: range) -> bool:
        return next(self._local_parts(ids), None) is not None

    def local_pieces(self) -> Iterator[Rows]:
        for variable, rows, _ in self._local_parts(range(self.shape[0])):
            for piece in pieces(len(rows), *self.shape[1:]):
                yield variable, rows[piece.start : piece.stop]

    def read_into(self, result: np.ndarray, ids: range) -> None:
        """Fills an array with the rows of the ids, and needs no second one of its size."""
        for variable, rows, positions in self._local_parts(ids):
            for piece in pieces(len(rows), *self.shape[1:]):
                part = slice(piece.start, piece.stop)
                result[positions][part] = read_variable_rows(variable, rows[part])

    def dump(self, saved: SavedArray) -> Iterator[tuple[Piece, Tensors]]:
        """Reads each piece straight from its shard, where its rows lie one after the other."""
        for piece in self.pieces_to_dump(saved):
            first = self.storage.layout.runs(piece.shard)[self.table_index].start + piece.start
            rows = range(first, first + len(piece.rows))
            yield piece, {saved.key: read_variable_rows(self.storage.variables[piece.shard], rows)}

    def write_rows(self, ids: range, values: tf.Tensor | np.ndarray) -> None:
        """Overwrites those of the rows that this process holds, in place to keep huge pages."""
        if not tf.is_tensor(values):
            values = np.asarray(values, self.storage.dtype.as_numpy_dtype)
        for variable, rows, positions in self._local_parts(ids):
            with beside(variable):
                part = values if len(rows) == len(ids) else values[positions]
            write_variable_rows(variable, rows, part)

    def write(self, source: Any, start: int = 0) -> None:
        """Overwrites all rows from anything that can be sliced, such as a data set on disk.

        The row of id 0 is at `start` in there.
        """
        for piece in pieces(*self.shape):
            if self.holds_any(piece):
                in_source = range(start + piece.start, start + piece.stop)
                self.write_rows(piece, part_of(source, in_source))
        self.storage.notify_written()

    def set_all_rows(self, values: np.ndarray) -> None:
        record = given_rows.of(self.storage)
        for follower in record.followers:
            follower.before_rows_change(self.table_index, None)
        for piece in pieces(*self.shape):
            part = np.asarray(values[piece.start : piece.stop], self.storage.dtype.as_numpy_dtype)
            for variable, rows, positions in self._local_parts(piece):
                given_rows.write(self.storage, variable, rows, part[positions])
        record.note_table(self.table_index)
        self.storage.notify_written()
