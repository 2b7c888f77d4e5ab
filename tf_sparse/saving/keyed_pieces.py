"""A dynamic table's bundles. Each holds some rows with their keys, or some waiting keys."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import tensorflow as tf

from tf_sparse.saving import files
from tf_sparse.saving.manifest import Array, Piece
from tf_sparse.storage.key_index import KEY, RECORD_FIELDS
from tf_sparse.storage.keyed_span import AddUp, KeyedSpan
from tf_sparse.storage.restoration import Restoration

# A table's own bundles hold whole records under this name, and those of its state only the keys.
_RECORDS = "records"


def as_saved(array: Array, span: KeyedSpan, add_up: AddUp) -> Array:
    """Gives the array the size that the table has now. Every process must call this."""
    census = span.census(add_up)
    return dataclasses.replace(
        array,
        shape=[sum(census.held), *array.shape[1:]],
        shards=len(census.held),
        boundaries=np.cumsum([0, *census.held]).tolist(),
        census=None if span.is_state else census,
    )


def writes(array: Array, span: KeyedSpan, folder: str) -> Iterator[Callable[[], None]]:
    """Yields a function for each of this process's bundles. They must be called in order."""

    def write(piece: Piece, listed: Iterator[np.ndarray], waiting: bool) -> None:
        records = next(listed)
        tensors = {_RECORDS: records[:, :1] if span.is_state else records}
        if not waiting:
            tensors[array.key] = span.rows_at(span.owners[piece.shard], records)
        files.write(folder, piece.bundle, tensors, piece.rows)

    assert array.piece_rows is not None
    for waiting, pieces in ((False, array.pieces()), (True, array.waiting_pieces())):
        listed = {s: span.records(s, array.piece_rows, waiting) for s in span.local_shards}
        for piece in pieces:
            if (shard := span.owners[piece.shard]) in listed:
                yield partial(write, piece, listed[shard], waiting)


class KeyedSource:
    """One saved array on its way into a dynamic table, or into that table's state."""

    def __init__(self, array: Array, span: KeyedSpan, folder: str) -> None:
        self._array, self._span, self._folder = array, span, folder
        self._restoration = None
        if array.census:
            self._restoration = Restoration(span, array.census, map(self.records, array.pieces()))

    def check_capacity(self, skip_mismatch: bool) -> str | None:
        """Returns what to say of the keys that will be lost, if that is allowed."""
        if not (self._restoration and self._restoration.lost):
            return None
        saved, lost = self._array.shape[0], self._restoration.lost
        cause = (
            f"'{self._span.path}' has capacity={self._span.shape[0]:,}, which cannot hold the "
            f"checkpoint's {saved:,} keys."
        )
        if not skip_mismatch:
            raise ValueError(f"{cause} Raise it, or pass skip_mismatch=True to keep the freshest.")
        warnings.warn(f"{cause} The {lost:,} stalest are left out.", stacklevel=3)
        return f"the freshest {saved - lost:,} of {saved:,} keys"

    def _own(self, pieces: Iterator[Piece]) -> list[Piece]:
        """Under as many shards as saved it, a key has the same owner."""
        span = self._span
        moved = self._array.shards != len(span.owners)
        return [piece for piece in pieces if moved or span.owners[piece.shard] in span.local_shards]

    def pieces(self) -> list[Piece]:
        return self._own(self._array.pieces())

    def waiting(self) -> Iterator[np.ndarray]:
        return map(self.records, self._own(self._array.waiting_pieces()))

    def records(self, piece: Piece) -> np.ndarray:
        spec = tf.TensorSpec(
            [len(piece.rows), RECORD_FIELDS if self._array.census else 1], tf.int64
        )
        return files.read(self._folder, piece.bundle, _RECORDS, spec, piece.rows).numpy()

    def begin(self) -> None:
        if self._restoration:
            self._restoration.begin()
            for records in self.waiting():
                self._restoration.add(records, None)
        self._span.array.notify_written()

    def write(self, piece: Piece, rows: tf.Tensor) -> None:
        if self._restoration:
            self._restoration.add(self.records(piece), rows.numpy())
        else:
            self._span.write_ids(self.records(piece)[:, KEY], rows.numpy())
