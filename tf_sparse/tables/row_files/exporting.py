"""Brings a live table's rows to the chief in pieces, and writes them to a file there."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from tf_sparse.cluster.processes import Processes
from tf_sparse.tables import nans, turns
from tf_sparse.tables.keyed.strings import require_all
from tf_sparse.tables.row_files import formats
from tf_sparse.tables.row_files.base import ID_ELEMENTS, IdsAndRows, Rows
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Use


def export_rows(
    span: Span,
    read_rows: Callable[[range | np.ndarray], np.ndarray],
    processes: Processes,
    path: str,
    strings: bool,
) -> int:
    """Returns how many rows the chief wrote. Every process calls, in one turn."""
    with processes.together():
        turns.require_whole([span.storage], "exported")
    shape = span.statistics(processes)["held"], span.shape[1]

    def fetched() -> Iterator[tuple[np.ndarray, np.ndarray, list[np.ndarray]]]:
        for ids in span.id_pieces(processes, shape[1] + ID_ELEMENTS):
            asked = ids if processes.is_chief else ids[:0]
            keys = np.arange(asked.start, asked.stop) if isinstance(asked, range) else asked
            yield keys, read_rows(asked), list(span.strings_of(keys, processes)) if strings else []

    def checked(ids: np.ndarray, rows: np.ndarray, texts: list[np.ndarray]) -> IdsAndRows:
        with np.errstate(over="ignore"):
            rows = rows.astype(np.float32, copy=False)
        if message := nans.find(span.path, rows, ids, or_inf=True):
            raise nans.NanError(f"{message} {path} was not written.")
        if not strings:
            return ids, rows
        require_all(span.path, ids, words := np.concatenate(texts))
        return words, rows

    with processes.together(), contextlib.closing(_led_by_chief(processes, fetched())) as parts:
        next(parts)
        if processes.is_chief:
            is_range = Use.WHOLE_TABLE not in span.storage.refusals
            pieces = itertools.starmap(checked, parts)
            formats.write(path, Rows(span.path, shape, pieces, is_range, strings), overwrite=True)
        else:
            collections.deque(parts, maxlen=0)
    return shape[0]


def _led_by_chief(processes: Processes, parts: Iterator[Any]) -> Generator[Any, None, None]:
    """Yields None and then the parts, and ends on every process once the chief closes it.

    All take part in fetching each, and so must hear when the chief has failed to write one. The
    None comes first because a generator that has not begun does nothing when it is closed.
    """
    for part in itertools.chain([None], parts):
        word = "stop"
        try:
            yield part
            word = "go on"
        finally:
            word = processes.texts(word, limited=False)[0]
        if word == "stop":
            return
