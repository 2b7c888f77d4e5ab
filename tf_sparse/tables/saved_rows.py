"""Reads a table of a checkpoint without a model: its description, and its ids with their rows."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.tables.keyed.index import KEY
from tf_sparse.tables.keyed.strings import STRING_ELEMENTS, keys_of, require_all
from tf_sparse.tables.loader import Read
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.row_files.base import IdsAndRows
from tf_sparse.tables.saved import RECORDS, STRINGS, Piece, SavedArray


@dataclass(frozen=True)
class TableDescription:
    """One table as a checkpoint holds it. A `CheckpointReader` has these in its `tables`.

    Attributes:
        kind: `"fixed"` or `"dynamic"`.
        rows: Its `input_dim`, or the number of keys that it holds.
        width: Its `output_dim`.
        dtype: Its `table_dtype`.
        bytes: The size of the rows, without keys, strings and optimizer state.
        shards: How many shards it was saved from.
        capacity: The most keys that it can hold, or None for a fixed table.
        stats: What the layer's `stats()` returned, or None for a fixed table. It has `periods`
            once one has ended.
        has_strings: Whether its keys have their strings.
        has_unknown_row: Whether it has a learned row for the keys that it does not hold.

    Example:
        >>> import keras, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 4, num_shards=2, name="items")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> tf_sparse.save_checkpoint(model, "checkpoint")
        >>> table = tf_sparse.read_checkpoint("checkpoint").tables["items"]
        >>> table.kind, table.rows, table.bytes, table.shards
        ('fixed', 100, 1600, 2)
    """

    kind: str
    rows: int
    width: int
    dtype: str
    bytes: int
    shards: int
    capacity: int | None
    stats: dict[str, int] | None
    has_strings: bool
    has_unknown_row: bool


class SavedRows:
    """One saved table. `read` reads its pieces, and `name` is for messages."""

    def __init__(self, name: str, saved: SavedArray, read: Read) -> None:
        self._name, self._saved, self._read = name, saved, read
        self._width, self._dtype = saved.shape[1], tf.as_dtype(saved.dtype).as_numpy_dtype

    def describe(self, has_unknown_row: bool) -> TableDescription:
        saved, census = self._saved, self._saved.census
        return TableDescription(
            kind="dynamic" if census else "fixed",
            rows=saved.shape[0],
            width=self._width,
            dtype=saved.dtype,
            bytes=saved.bytes,
            shards=saved.shards,
            capacity=saved.size if census else None,
            stats=census.counts(census.periods > 0) if census else None,
            has_strings=saved.strings,
            has_unknown_row=has_unknown_row,
        )

    def read(self, ids: Any, strings: bool) -> Iterator[IdsAndRows]:
        """Checks the arguments of `CheckpointReader.rows`, and returns what that yields."""
        saved, wanted = self._saved, None if ids is None else self._checked_ids(ids)
        if strings and not saved.strings:
            raise ValueError(f"'{self._name}' was saved without `keep_strings`, so it has none.")
        held = [piece for piece in saved.pieces() if piece.has_values]
        if saved.keyed:
            parts = (self._with_keys(piece, wanted, strings) for piece in held)
        elif wanted is None and saved.shards > 1 and not saved.boundaries:
            by_start = itertools.groupby(sorted(held, key=lambda p: p.start), lambda p: p.start)
            parts = (self._interleaved(list(group)) for _, group in by_start)
        else:
            parts = (self._with_range(piece, wanted) for piece in held)
        return itertools.chain.from_iterable(parts)

    def _checked_ids(self, ids: Any) -> np.ndarray:
        """Returns the distinct ids or keys, in ascending order."""
        saved, ids = self._saved, list(ids) if isinstance(ids, set | frozenset) else ids
        given = np.asarray(ids).ravel()
        if given.dtype.kind in "OSU":
            values = np.asarray(ids, object).ravel()  # NumPy's strings lose zeros at their ends
            if saved.keyed and all(isinstance(value, str | bytes) for value in values):
                with tf.device(HOST):
                    given = keys_of(tf.constant(values, tf.string)).numpy()
            else:
                given = np.array(values.tolist())
        if given.size and given.dtype.kind not in "iu":
            kinds = "integers or strings" if saved.keyed else "integers"
            raise TypeError(f"The ids of '{self._name}' must be {kinds}. Received: {given.dtype}")
        if not saved.keyed and (outside := given[(given < 0) | (given >= saved.size)]).size:
            raise ValueError(
                f"'{self._name}' has no id {outside[0]}: its ids run from 0 to {saved.size - 1}."
            )
        return np.unique(given.astype(np.int64))

    def _tensor(self, piece: Piece, name: str) -> tf.Tensor:
        return self._read(piece, {name: self._saved.specs(piece)[name]})[name]

    def _values(self, piece: Piece) -> np.ndarray:
        return self._tensor(piece, self._saved.key).numpy()

    def _for_user(self, rows: np.ndarray) -> np.ndarray:
        """Returns a copy, which keeps no piece alive. As in `get_rows`, bfloat16 is widened."""
        return rows.astype(np.float32 if self._saved.dtype == "bfloat16" else rows.dtype)

    def _with_range(self, piece: Piece, wanted: np.ndarray | None) -> Iterator[IdsAndRows]:
        """Yields a fixed table's piece in parts, and reads it only if it has a wanted id."""
        start, stop, step = piece.rows.start, piece.rows.stop, piece.rows.step
        if wanted is not None:
            wanted = wanted[slice(*np.searchsorted(wanted, [start, stop]))]
            if not len(wanted := wanted[(wanted - start) % step == 0]):
                return
        values, chosen = self._values(piece), piece.rows if wanted is None else wanted
        for part in pieces(len(chosen), self._width):
            some = chosen[part.start : part.stop]
            ids = np.arange(some.start, some.stop, step) if isinstance(some, range) else some
            yield ids, self._for_user(values[(ids - start) // step])

    def _interleaved(self, group: list[Piece]) -> Iterator[IdsAndRows]:
        """Yields in order of id the pieces that begin at the same place in shards that take turns.

        With three shards, [0, 3, 6], [1, 4] and [2, 5] become [0, 1, 2, 3, 4, 5, 6]. They pass
        through a temporary file, so that memory does not grow with the number of shards.
        """
        ways, row_bytes = self._saved.shards, self._width * np.dtype(self._dtype).itemsize
        lengths = [len(piece.rows) for piece in group]
        with tempfile.TemporaryFile(prefix="tf_sparse-") as file:
            for piece in group:
                file.write(self._values(piece).view(np.uint8).data)
            for part in pieces(lengths[0], len(group), self._width):
                counts = [min(length, part.stop) - part.start for length in lengths]
                rows = np.empty((sum(counts), self._width), self._dtype)
                for shard, first in enumerate(itertools.accumulate(lengths[:-1], initial=0)):
                    file.seek((first + part.start) * row_bytes)
                    stored = np.frombuffer(file.read(counts[shard] * row_bytes), self._dtype)
                    rows[shard::ways] = stored.reshape(-1, self._width)
                first_id = group[0].rows[part.start]
                yield np.arange(first_id, first_id + len(rows)), self._for_user(rows)

    def _with_keys(
        self, piece: Piece, wanted: np.ndarray | None, strings: bool
    ) -> Iterator[IdsAndRows]:
        """Yields a dynamic table's piece in parts, and reads its rows only for a wanted key."""
        keys = self._tensor(piece, RECORDS).numpy()[:, KEY].copy()
        places = np.arange(len(keys)) if wanted is None else np.flatnonzero(np.isin(keys, wanted))
        if not len(places):
            return
        values, texts = self._values(piece), self._tensor(piece, STRINGS) if strings else None
        for part in pieces(len(places), self._width + STRING_ELEMENTS * strings):
            some = places[part.start : part.stop]
            ids = keys[some] if texts is None else self._strings(keys[some], texts, some)
            yield ids, self._for_user(values[some])

    def _strings(self, keys: np.ndarray, texts: tf.Tensor, places: np.ndarray) -> np.ndarray:
        with tf.device(HOST):
            strings = tf.gather(texts, places).numpy()
        require_all(self._name, keys, strings)
        return strings
