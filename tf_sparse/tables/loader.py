"""Brings one array of a checkpoint into a table or a variable, a piece at a time."""

import abc
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf

from tf_sparse.tables.saved import Piece, SavedArray, Tensors

if TYPE_CHECKING:
    from tf_sparse.tables.span import Span

# Reads the named tensors of a piece, and raises if they are damaged or unlike their specs. The
# array's values come in the dtype of the table or variable that they are for.
Read: TypeAlias = Callable[[Piece, Mapping[str, tf.TensorSpec]], Tensors]


class Loader(abc.ABC):
    """One array's load. All loaders `check`, then all `check_size`, and only then all `write`."""

    def __init__(self, saved: SavedArray, is_needed: Callable[[Piece], bool]) -> None:
        self.saved = saved
        self.pieces = list(filter(is_needed, saved.pieces()))  # those that this process reads

    def check(self, read: Read) -> None:
        for piece in self.pieces:
            read(piece, self.saved.specs(piece))

    def check_size(self, skip_mismatch: bool) -> str:
        """Raises if there is no room for all that was saved. Returns a note for the report."""
        return ""

    @abc.abstractmethod
    def write(self, read: Read) -> None:
        """Overwrites this process's part of the table or the variable."""


class RowLoader(Loader):
    """Loads rows in order of id. A table that has more rows than were saved keeps the others."""

    def __init__(self, saved: SavedArray, span: "Span") -> None:
        super().__init__(saved, lambda piece: not saved.piece_rows or span.holds_any(piece.rows))
        self._span = span

    def check_size(self, skip_mismatch: bool) -> str:
        count, size = self.saved.shape[0], self._span.shape[0]
        return f"the first {count:,} of {size:,} rows" if count < size else ""

    def write(self, read: Read) -> None:
        for piece in self.pieces:
            self._span.write_rows(piece.rows, read(piece, self.saved.specs(piece))[self.saved.key])
            self._span.storage.notify_written()
