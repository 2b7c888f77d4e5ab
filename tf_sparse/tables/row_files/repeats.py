"""Finds the distinct and the repeated ones among more ids than memory should hold."""

import os
from collections.abc import Iterator
from typing import IO

import numpy as np

from tf_sparse.tables.pieces import piece_length

# An odd factor spreads any usual ids evenly over the 64 bits, and its inverse brings them back.
_FACTOR = 0x9E3779B97F4A7C15
_SPREAD, _UNSPREAD = np.uint64(_FACTOR), np.uint64(pow(_FACTOR, -1, 2**64))
_BUCKETS = 1 << 12
_FIRST_OF_BUCKET = np.arange(_BUCKETS, dtype=np.uint64) * np.uint64(2**64 // _BUCKETS)


class SortedRuns:
    """Sets ids aside in a file, in sorted runs of about a piece each.

    Equal ids lie in the same bucket of their runs. So they meet when some buckets of all the runs
    are read together, and the file is read only once.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pending: list[np.ndarray] = []
        self._offsets: list[np.ndarray] = []  # for each run, where its buckets begin and it ends

    def add(self, ids: np.ndarray) -> None:
        self._pending.append(ids.view(np.uint64) * _SPREAD)
        if sum(map(len, self._pending)) >= piece_length():
            self._end_run()

    def _end_run(self) -> None:
        run, self._pending = np.sort(np.concatenate(self._pending)), []
        # Two copies show a repeat, and more would swell their bucket.
        run = np.concatenate([run[:2], run[2:][run[2:] != run[:-2]]])
        places = np.append(np.searchsorted(run, _FIRST_OF_BUCKET), len(run))
        self._offsets.append(self._file.seek(0, os.SEEK_END) + places * run.itemsize)
        self._file.write(run.data)

    def groups(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each distinct id once, in pieces, and with each piece those of it that repeat."""
        if self._pending:
            self._end_run()
        if not self._offsets:
            return
        step = max(_BUCKETS // len(self._offsets), 1)
        for first in range(0, _BUCKETS, step):
            content = bytearray()
            for offsets in self._offsets:
                self._file.seek(offsets[first])
                content += self._file.read(offsets[min(first + step, _BUCKETS)] - offsets[first])
            ids = (np.sort(np.frombuffer(content, np.uint64)) * _UNSPREAD).view(np.int64)
            is_repeat = np.zeros(len(ids), bool)
            is_repeat[1:] = ids[1:] == ids[:-1]
            yield ids[~is_repeat], np.unique(ids[is_repeat])
