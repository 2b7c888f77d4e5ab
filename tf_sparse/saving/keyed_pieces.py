"""A dynamic table's bundles. Each holds some rows with their keys, or some waiting keys."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.saving import files
from tf_sparse.saving.manifest import Array, Piece
from tf_sparse.tables.keyed.index import KEY, RECORD_FIELDS
from tf_sparse.tables.keyed.restoration import Restoration
from tf_sparse.tables.keyed.span import KeyedSpan

# A table's own bundles hold whole records under this name, and those of its state only the keys.
_RECORDS = "records"

# What one bundle holds, by name.
Tensors: TypeAlias = dict[str, tf.Tensor]


def as_saved(array: Array, span: KeyedSpan, processes: Processes) -> Array:
    """Gives the array the size that the table has now. Every process must call this."""
    census = span.all_statistics(processes)
    return dataclasses.replace(
        array,
        shape=[sum(census.held), *array.shape[1:]],
        shards=len(census.held),
        boundaries=np.cumsum([0, *census.held]).tolist(),
        census=None if span.storage.is_state else census,
    )


def reads(array: Array, span: KeyedSpan) -> Iterator[tuple[Piece, Callable[[], Tensors]]]:
    """Yields each local piece, with a function that reads it. They must be called in order."""

    def read(piece: Piece, listed: Iterator[np.ndarray], waiting: bool) -> Tensors:
        records = next(listed, None)
        if records is None or len(records) != len(piece.rows):
            raise RuntimeError(
                f"The keys of '{span.path}' changed while it was being saved, so nothing was "
                "saved. Save from the thread that trains, for example in a callback."
            )
        tensors = {_RECORDS: records[:, :1] if span.storage.is_state else records}
        if not waiting:
            tensors[array.key] = span.rows_at(span.owners[piece.shard], records)
        return tensors

    assert array.piece_rows is not None
    for waiting, pieces in ((False, array.pieces()), (True, array.waiting_pieces())):
        listed = {s: span.records(s, array.piece_rows, waiting) for s in span.local_shards}
        for piece in pieces:
            if (shard := span.owners[piece.shard]) in listed:
                yield piece, partial(read, piece, listed[shard], waiting)


def keys_among(tensors: Tensors) -> np.ndarray:
    """Returns the keys of a piece that `reads` has read."""
    return tensors[_RECORDS][:, KEY]


class KeyedSource:
    """One saved array on its way into a dynamic table, or into that table's state."""

    def __init__(self, array: Array, span: KeyedSpan, folder: str) -> None:
        self._array, self._span, self._folder = array, span, folder
        self._restoration = Restoration(span, array.census, map(self._records, array.pieces()))

    def check_capacity(self, skip_mismatch: bool) -> str | None:
        """Returns what to say of the keys that will be lost, if that is allowed."""
        if not self._restoration.lost:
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

    def _needed(self, pieces: Iterator[Piece]) -> list[Piece]:
        """Under as many shards as saved it, a key has the same owner."""
        span = self._span
        moved = self._array.shards != len(span.owners)
        return [piece for piece in pieces if moved or span.owners[piece.shard] in span.local_shards]

    def pieces(self) -> list[Piece]:
        return self._needed(self._array.pieces())

    def waiting(self) -> Iterator[np.ndarray]:
        return map(self._records, self._needed(self._array.waiting_pieces()))

    def _records(self, piece: Piece) -> np.ndarray:
        with files.opened(self._folder, piece.bundle) as bundle:
            return self.records_in(bundle, piece)

    def records_in(self, bundle: files.Bundle, piece: Piece) -> np.ndarray:
        fields = RECORD_FIELDS if self._array.census else 1
        spec = tf.TensorSpec([len(piece.rows), fields], tf.int64)
        return bundle.read(_RECORDS, spec, piece.rows).numpy()

    def write(self, held: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
        self._restoration.write(held, self.waiting())
