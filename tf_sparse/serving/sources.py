"""Brings a live table's rows to the chief, encoded, in bounded pieces."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops.host import HOST
from tf_sparse.saving import nans
from tf_sparse.serving.encodings import Encoding, encode_checked
from tf_sparse.tables import fingerprints
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.span import Span
from tf_sparse.tables.stack import Stack

NOTHING_WRITTEN = "Nothing was exported."
_PIECES_BETWEEN_TRIMS = 4


class Source(NamedTuple):
    """One table of a layer. Every process must make the same calls of its methods."""

    layer: str
    tables: TableSet
    table: str

    @property
    def stack(self) -> Stack:
        return self.tables.find(self.table)[0]

    @property
    def span(self) -> Span:
        return self.tables.find(self.table)[1]

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.table}" if self.span.section.name else self.layer

    def fingerprints(self) -> np.ndarray:
        processes = self.stack.topology.processes
        return fingerprints.take(self.span, processes.add_up, processes.is_chief)

    def read(
        self,
        ids: range | np.ndarray,
        encoding: Encoding,
        write: Callable[[range, list[np.ndarray]], object],
        outcome: str = NOTHING_WRITTEN,
    ) -> float:
        """Gives `write` places in `ids` and their parts, on the chief. Returns the largest error.

        A range must be the same everywhere. Of an array, only the chief's counts. `outcome` ends
        the message that refuses a NaN.
        """
        stack, span, transport = self.stack, self.span, self.tables.transport
        processes, largest = stack.topology.processes, 0.0
        count = len(ids) if isinstance(ids, range) else processes.integers([len(ids)])[0][0]
        for number, piece in enumerate(pieces(count, *span.shape[1:]), 1):
            own = ids[piece.start : piece.stop]
            rows = transport.read_rows(stack, span, own if processes.is_chief else own[:0])
            with processes.together(), tf.device(HOST):
                if processes.is_chief:
                    parts, error = encode_checked(encoding, rows, own, self.name)
                    nans.refuse(self.name, rows, own, outcome)
                    write(piece, parts)
                    largest = max(largest, error)
            if number % _PIECES_BETWEEN_TRIMS == 0:
                _trim_heap()
        return largest


def _trim_heap() -> None:
    """Gives the memory of freed tensors back to the system, if the allocator is glibc's.

    Before 2.38, glibc seldom fits an aligned block into the hole that one of the same size has
    left. So the tensors of hundreds of pieces would stay in memory.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
