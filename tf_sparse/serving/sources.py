"""Brings a live table's rows to the chief, encoded, in bounded pieces."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras.models import all_layers
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops.host import HOST
from tf_sparse.saving.history import require_loaded_whole
from tf_sparse.saving.optimizers import StepWatch, known_to
from tf_sparse.tables import nans, turns
from tf_sparse.tables.encodings import Encoding, encode_checked
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.span import Span
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Storage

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

    def read(
        self,
        ids: range | np.ndarray,
        encoding: Encoding,
        write: Callable[[range, list[np.ndarray]], object],
        outcome: str = NOTHING_WRITTEN,
    ) -> float:
        """Encodes the ids' rows in pieces, on the chief, and returns the largest error.

        `write` gets each piece's places in `ids`, and its parts. A range of ids must be the same
        everywhere; of an array, only the chief's counts. `outcome` ends the refusal of a NaN.
        """
        span, processes, largest = self.span, self.tables.processes, 0.0
        count = len(ids) if isinstance(ids, range) else processes.integers([len(ids)])[0][0]
        for number, piece in enumerate(pieces(count, *span.shape[1:]), 1):
            asked = ids[piece.start : piece.stop] if processes.is_chief else ids[:0]
            rows = self.tables.transport.read_rows(self.stack, span, asked)
            with processes.together(), tf.device(HOST):
                if processes.is_chief:
                    parts, error = encode_checked(encoding, rows, asked, self.name)
                    nans.refuse(self.name, rows, asked, outcome)
                    write(piece, parts)
                    largest = max(largest, error)
            if number % _PIECES_BETWEEN_TRIMS == 0:
                _trim_heap()
        return largest


def sources_of(model: keras.Model) -> list[Source]:
    return [
        Source(layer.name, tables, name)
        for layer in all_layers(model)
        if isinstance(layer, TableLayer) and (tables := tables_of(layer)).stacks
        for name in tables.options
    ]


def begin_reading(model: keras.Model, storages: Sequence[Storage], action: str) -> StepWatch:
    """Refuses a model that is half written, and starts to watch for steps that do not wait."""
    turns.require_whole(storages, action)
    require_loaded_whole(model.variables, action)
    return StepWatch(model, known_to(model))


def _trim_heap() -> None:
    """Gives the memory of freed tensors back to the system, if the allocator is glibc's.

    Before 2.38, glibc seldom fits an aligned block into the hole that one of the same size has
    left. So the tensors of hundreds of pieces would stay in memory.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
