"""Loads a dynamic table, or one array of its optimizer state, from a checkpoint."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tf_sparse.tables.keyed.index import RECORD_FIELDS
from tf_sparse.tables.keyed.restoration import Restoration
from tf_sparse.tables.loader import Loader, Read
from tf_sparse.tables.saved import RECORDS, Piece, SavedArray

if TYPE_CHECKING:
    from tf_sparse.tables.keyed.span import KeyedSpan


class KeyLoader(Loader):
    """Hands a checkpoint's pieces to a `Restoration`, which `check` makes."""

    def __init__(self, saved: SavedArray, span: "KeyedSpan") -> None:
        moved = saved.shards != len(span.owners)  # if not, each key has the owner that saved it
        super().__init__(saved, lambda p: moved or span.owners[p.shard] in span.local_shards)
        self._span = span

    def specs(self, piece: Piece) -> dict[str, tf.TensorSpec]:
        shape = [len(piece.rows), RECORD_FIELDS if self.saved.census else 1]
        return {**super().specs(piece), RECORDS: tf.TensorSpec(shape, tf.int64)}

    def _records(self, read: Read, piece: Piece) -> np.ndarray:
        return read(piece, {RECORDS: self.specs(piece)[RECORDS]})[RECORDS].numpy()

    def check(self, read: Read) -> None:
        super().check(read)
        records = (self._records(read, piece) for piece in self.pieces if piece.has_values)
        self._restoration = Restoration(self._span, self.saved.census, records)

    def check_size(self, skip_mismatch: bool) -> str:
        count, lost = self.saved.shape[0], self._restoration.lost
        if not lost:
            return f"{count:,} keys" if self.saved.census else ""
        cause = (
            f"'{self._span.path}' has capacity={self._span.shape[0]:,}, which cannot hold the "
            f"checkpoint's {count:,} keys."
        )
        if not skip_mismatch:
            raise ValueError(f"{cause} Raise it, or pass skip_mismatch=True to keep the freshest.")
        warnings.warn(f"{cause} The {lost:,} stalest are left out.", stacklevel=3)
        return f"the freshest {count - lost:,} of {count:,} keys"

    def write(self, read: Read) -> None:
        held = (read(piece, self.specs(piece)) for piece in self.pieces if piece.has_values)
        self._restoration.write(
            ((tensors[RECORDS].numpy(), tensors[self.saved.key].numpy()) for tensors in held),
            (self._records(read, piece) for piece in self.pieces if not piece.has_values),
        )
