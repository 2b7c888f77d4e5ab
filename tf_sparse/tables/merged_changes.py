"""Merges one served array's entries from several change files: an id's last event decides."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from tf_sparse.tables.keyed import strings
from tf_sparse.tables.pieces import pieces

Entries = Mapping[str, np.ndarray]

_LENGTHS, _BYTES = strings.ENTRIES
# The entries that say what becomes of each id. They are small beside the rows.
LISTS = ("ids", "dropped", _LENGTHS)
_ID_BYTES = 8
_DROPPED = -1


def fit(shapes: Mapping[str, tuple[int, ...]], lists: Entries) -> bool:
    """Whether entries of these shapes, with these `LISTS`, can belong to one tracked array."""
    ids = lists["ids"]
    if any(values.ndim != 1 or values.dtype != np.int64 for values in lists.values()):
        return False
    if len(rows := shapes.get("rows", ())) != 2 or rows[0] != len(ids):
        return False
    if _LENGTHS not in lists:
        return True
    return len(size := shapes.get(_BYTES, ())) == 1 and bool(
        strings.fit(lists[_LENGTHS], size[0], len(ids))
    )


class MergedChanges:
    """What a run of files does to one tracked array.

    First `note` each file's `LISTS`, oldest first. That gives the `size`, without any row. Then
    `allocate`, and let it `take` from each file the rows that are still wanted.

    An id that came and went within the run is still listed as dropped. A file does not say whether
    an id is new, and a server in the middle of the run may have it.
    """

    def __init__(self, files: Iterable[Entries], row_bytes: int) -> None:
        """Takes the `LISTS` of every file, to make a place for each id that they name."""
        named = (lists[field] for lists in files for field in ("ids", "dropped") if field in lists)
        self._ids, self._row_bytes = _union(named), row_bytes
        self._sources = np.full(len(self._ids), _DROPPED, np.int32)  # the file with each one's row
        self._sizes = np.zeros(len(self._ids), np.int64)  # each one's bytes in the merged file
        self.size = 0  # in bytes, for the files that have been noted
        self.entries: dict[str, np.ndarray] = {}

    def note(self, source: int, lists: Entries) -> None:
        if "dropped" in lists:
            self._set(lists["dropped"], _DROPPED, _ID_BYTES)
        texts = lists[_LENGTHS] + lists[_LENGTHS].itemsize if _LENGTHS in lists else 0
        self._set(lists["ids"], source, _ID_BYTES + self._row_bytes + texts)

    def _set(self, ids: np.ndarray, source: int, sizes: int | np.ndarray) -> None:
        places = np.searchsorted(self._ids, ids)
        self.size -= int(self._sizes[places].sum())
        self._sources[places], self._sizes[places] = source, sizes
        self.size += int(self._sizes[places].sum())

    def allocate(self, fields: Collection[str], width: int, dtype: np.dtype) -> None:
        """Makes the `entries`, of which the rows and the strings are still to be taken."""
        kept = self._sources != _DROPPED
        self.entries = {"ids": self._ids[kept], "rows": np.empty([kept.sum(), width], dtype)}
        if "dropped" in fields:
            self.entries["dropped"] = self._ids[~kept]
        if _LENGTHS in fields:
            lengths = self._sizes[kept] - _ID_BYTES - self._row_bytes - self._sizes.itemsize
            self.entries |= {_LENGTHS: lengths, _BYTES: np.empty(lengths.sum(), np.uint8)}
            self._starts = lengths.cumsum() - lengths

    def take(self, source: int, changes: Entries) -> None:
        """Copies from one file's entries the rows and strings that no later file replaces."""
        wanted = np.flatnonzero(self._sources[np.searchsorted(self._ids, changes["ids"])] == source)
        places = np.searchsorted(self.entries["ids"], changes["ids"][wanted])
        for piece in _slices(len(wanted), changes["rows"].shape[1]):
            self.entries["rows"][places[piece]] = changes["rows"][wanted[piece]]
        if _LENGTHS in changes and wanted.size:
            starts = (changes[_LENGTHS].cumsum() - changes[_LENGTHS])[wanted]
            lengths = changes[_LENGTHS][wanted]
            for piece in _slices(len(wanted), int(lengths.mean()) + 1):
                codes = changes[_BYTES][_ranges(starts[piece], lengths[piece])]
                self.entries[_BYTES][_ranges(self._starts[places[piece]], lengths[piece])] = codes


def _slices(count: int, width: int) -> Iterator[slice]:
    return (slice(piece.start, piece.stop) for piece in pieces(count, width))


def _union(lists: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the distinct ids, ascending. It holds and sorts about twice as many at a time."""

    def distinct(parts: list[np.ndarray]) -> np.ndarray:
        ids = np.concatenate(parts)
        ids.sort()  # in place, whereas `np.unique` would build a hash table
        return np.delete(ids, np.flatnonzero(ids[1:] == ids[:-1]))

    parts, waiting = [np.zeros(0, np.int64)], 0
    for ids in lists:
        parts.append(ids)
        if (waiting := waiting + len(ids)) > len(parts[0]):
            parts, waiting = [distinct(parts)], 0
    return distinct(parts)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns ranges end to end. The starts [7, 2] and the lengths [2, 3] give [7, 8, 2, 3, 4]."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
