"""Brings a dynamic table's saved keys back, from any file, under any sharding and capacity."""

import dataclasses
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.tables.initial_values import fixed_seed
from tf_sparse.tables.keyed import index
from tf_sparse.tables.keyed.index import KEY, PLACE
from tf_sparse.tables.loader import Loader, Read
from tf_sparse.tables.saved import RECORDS, STRINGS, Piece, SavedArray, Statistics

if TYPE_CHECKING:
    from tf_sparse.tables.keyed.span import KeyedSpan

# A key gets its saved place back if that is within so many times the places that its shard needs,
# or within the shard's first bytes. Further ones would each take a page of memory to themselves.
_SPREAD, _FIRST_BYTES = 4, 4 << 20
_RECORD_BYTES = 16

# Some held keys' records, their rows, and their strings if the file has those.
Held: TypeAlias = tuple[np.ndarray, np.ndarray, tf.Tensor | None]


class Restoration:
    """The way of a file's keys into a table, or without `statistics` into that table's state.

    Making one writes nothing, so the caller can first see how many keys would be `lost`.
    """

    def __init__(
        self, span: "KeyedSpan", statistics: Statistics | None, records: Iterable[np.ndarray]
    ) -> None:
        """`records` are all the held keys'. They are read only if the shards have changed."""
        self._span, self._statistics, self.lost = span, statistics, 0
        if statistics is None:
            return
        capacity, limits = span.shape[0], statistics.limits
        rooms = [len(span.section.rows_of(shard)) for shard in span.owners]
        same_shards = len(statistics.held) == len(rooms)
        needed = statistics.held if same_shards else self._count_by_shard(records)
        if not (same_shards and sum(limits) == capacity and np.all(np.less_equal(limits, rooms))):
            needed_here = np.minimum(needed, rooms).tolist()
            fits = sum(needed_here) <= capacity
            limits = index.limits_for(capacity, needed_here if fits else [0] * len(rooms))
        self.lost = sum(max(count - limit, 0) for count, limit in zip(needed, limits, strict=True))
        row_bytes = math.prod(span.shape[1:]) * span.storage.dtype.size + _RECORD_BYTES
        # Stochastic rounding goes by a key's place, so a run resumes bit for bit only if that is
        # kept. It is, unless the table has shrunk to a small part of what it once held.
        self._kept_places = max(_SPREAD * max(needed), _FIRST_BYTES // row_bytes) * same_shards
        chosen = fixed_seed(span.options.embeddings_initializer)  # a saved one does not replace it
        seed = statistics.seed if chosen is None else chosen
        self._statistics = dataclasses.replace(statistics, limits=limits, seed=seed)

    def _count_by_shard(self, batches: Iterable[np.ndarray]) -> list[int]:
        owners = self._span.owners
        counts = np.zeros(owners.stop, np.int64)
        for records in batches:
            counts += np.bincount(self._span.shards_of(records[:, KEY]), minlength=owners.stop)
        return counts[owners.start :].tolist()

    def write(self, held: Iterable[Held], waiting: Iterable[np.ndarray]) -> None:
        """Replaces the contents by pieces of held keys, and of waiting keys' records."""
        if self._statistics:
            self._span.clear(self._statistics)
        for records, rows, strings in held:
            if self._statistics:
                self._restore(records, self._kept_places, waiting=False)
            self._span.write_ids(records[:, KEY], rows)
            if strings is not None:
                self._span.give_strings(records[:, KEY], strings)
        for records in waiting:
            self._restore(records, 0, waiting=True)
        if self._statistics and self._span.options.mask_zero:  # the file's table may have had none
            self._span.drop_padding()
        if self._statistics:  # and it may have had a longer `ttl`
            self._span.expire_by_periods()
        self._span.storage.notify_written()

    def _restore(self, records: np.ndarray, kept_places: int, waiting: bool) -> None:
        """Adds keys to the index. One saved beyond the `kept_places` takes any free place."""
        records = np.array(records)
        records[records[:, PLACE] >= kept_places, PLACE] = -1
        self._span.restore(records, waiting)


class KeyLoader(Loader):
    """Loads a table or its state from a checkpoint, by a `Restoration` that `check` makes."""

    def __init__(self, saved: SavedArray, span: "KeyedSpan") -> None:
        moved = saved.shards != len(span.owners)  # if not, each key has the owner that saved it
        super().__init__(saved, lambda p: moved or span.owners[p.shard] in span.local_shards)
        self._span = span

    def _records(self, read: Read, piece: Piece) -> np.ndarray:
        return read(piece, {RECORDS: self.saved.specs(piece)[RECORDS]})[RECORDS].numpy()

    def check(self, read: Read) -> None:
        super().check(read)
        records = (self._records(read, piece) for piece in self.pieces if piece.has_values)
        self._restoration = Restoration(self._span, self.saved.census, records)

    def check_size(self, skip_mismatch: bool) -> str:
        count, lost = self.saved.shape[0], self._restoration.lost
        if count and self._span.keeps_strings and not self.saved.strings:
            warnings.warn(
                f"The checkpoint has no strings for '{self._span.path}'. A key has an empty one "
                "until it is next trained, or is given to `set_rows`, as a string.",
                stacklevel=3,
            )
        without = ", without their strings" * (self.saved.strings and not self._span.keeps_strings)
        if not lost:
            return f"{count:,} keys{without}" if self.saved.census else ""
        cause = (
            f"'{self._span.path}' has capacity={self._span.shape[0]:,}, which cannot hold the "
            f"checkpoint's {count:,} keys."
        )
        if not skip_mismatch:
            raise ValueError(f"{cause} Raise it, or pass skip_mismatch=True to keep the freshest.")
        warnings.warn(f"{cause} The {lost:,} stalest are left out.", stacklevel=3)
        return f"the freshest {count - lost:,} of {count:,} keys{without}"

    def write(self, read: Read) -> None:
        held = (read(piece, self.saved.specs(piece)) for piece in self.pieces if piece.has_values)
        self._restoration.write(
            ((t[RECORDS].numpy(), t[self.saved.key].numpy(), t.get(STRINGS)) for t in held),
            (self._records(read, piece) for piece in self.pieces if not piece.has_values),
        )
