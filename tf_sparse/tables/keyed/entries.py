"""A dynamic table, or one array of its optimizer state, in Keras's files.

Both have the entries "rows" and "keys". The table's keys come as whole records, and it also has the
records of the "waiting" keys, and its statistics as "totals" and "shards". Once a period has ended,
the totals go on with the number of periods and their ends. If it keeps strings, those are in
"string_lengths" and "string_bytes".
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.tables.keras_store import Entries, Visit
from tf_sparse.tables.keyed import strings
from tf_sparse.tables.keyed.index import KEY, RECORD_FIELDS
from tf_sparse.tables.keyed.restoration import Restoration
from tf_sparse.tables.pieces import piece_length, pieces
from tf_sparse.tables.saved import Statistics

if TYPE_CHECKING:
    from tf_sparse.tables.keyed.span import KeyedSpan

_TOTALS = "seed", "clock", "admitted", "expired", "evicted"
_BY_SHARD = "limits", "held", "waiting"


def _as_arrays(statistics: Statistics) -> list[np.ndarray]:
    totals = [getattr(statistics, name) for name in _TOTALS]
    totals += [statistics.periods, *statistics.period_ends] if statistics.periods else []
    by_shard = [getattr(statistics, name) for name in _BY_SHARD]
    return [np.array(totals, np.int64), np.array(by_shard, np.int64)]


def _from_arrays(totals: Any, by_shard: Any) -> Statistics:
    totals, by_shard = np.asarray(totals).tolist(), np.asarray(by_shard).tolist()
    periods, *ends = totals[len(_TOTALS) :] or [0]
    fields = zip((*_TOTALS, *_BY_SHARD), [*totals[: len(_TOTALS)], *by_shard], strict=True)
    return Statistics(**dict(fields), periods=periods, period_ends=ends)


class KeyEntries(Entries):
    def __init__(self, name: str, span: "KeyedSpan") -> None:
        self._span, self._is_state = span, span.storage.is_state
        parts = ["rows", "keys", *([] if self._is_state else ["waiting", "totals", "shards"])]
        parts += strings.ENTRIES if span.keeps_strings else []
        # In the names of a collection's tables, % is escaped.
        super().__init__([f"{name}%{part}" for part in parts], [span])

    def check_names(self, stored: Collection[str]) -> None:
        rows = self.names[0]
        has_strings = rows.removesuffix("rows") + strings.ENTRIES[0] in stored
        if rows in stored and has_strings != self._span.keeps_strings:
            raise ValueError(
                f"'{self._span.path}' was saved with keep_strings={has_strings}. To change that, "
                "go through tf_sparse.save_checkpoint and load_checkpoint."
            )

    def read(self) -> list[np.ndarray]:
        span = self._span
        statistics, length = span.all_statistics(Processes()), piece_length(*span.shape[1:])
        rows = np.empty((sum(statistics.held), *span.shape[1:]), span.storage.dtype.as_numpy_dtype)
        records, start = np.empty((len(rows), RECORD_FIELDS), np.int64), 0
        for shard in span.owners:
            for part in span.records(shard, length):
                places = slice(start, start := start + len(part))
                records[places], rows[places] = part, span.rows_at(shard, part)
        if self._is_state:
            return [rows, records[:, :1]]
        waiting = [part for shard in span.owners for part in span.records(shard, length, True)]
        arrays = [rows, records, np.concatenate([records[:0], *waiting]), *_as_arrays(statistics)]
        if span.keeps_strings:
            arrays += strings.packed(span.strings_of(records[:, KEY], Processes()))
        return arrays

    def checked(self, arrays: Sequence[Any], visit: Visit) -> Callable[[], None]:
        span, (rows, records, *others) = self._span, arrays
        if rows.shape != (len(records), *span.shape[1:]):
            raise ValueError(
                f"'{span.path}' has rows of shape {span.shape[1:]}, but for {len(records)} keys "
                f"the file has an array of shape {rows.shape}."
            )
        span.check_range(rows)
        waiting, *numbers = others[:3] or [[]]
        lengths, codes = others[3:] or [None, None]
        if lengths is not None:
            lengths = np.asarray(lengths)
            if not strings.fit(lengths, len(codes), len(records)):
                raise ValueError(f"The file's strings for '{span.path}' do not fit its keys.")
        statistics = None if self._is_state else _from_arrays(*numbers)
        restoration = Restoration(span, statistics, self._in_pieces(records))
        if restoration.lost:
            raise ValueError(
                f"'{span.path}' has capacity={span.shape[0]}, which cannot hold the file's "
                f"{len(records)} keys. Raise it. To keep only the freshest keys, go through "
                "tf_sparse.save_checkpoint and load_checkpoint(..., skip_mismatch=True)."
            )
        # Loading the table starts its state afresh, so state that came before it is written again.
        of_state = visit.state_writes.setdefault((span.index, span.table_index), [])

        def write() -> None:
            texts = itertools.repeat(None) if lengths is None else self._strings(lengths, codes)
            held = zip(self._in_pieces(records), self._in_pieces(rows), texts, strict=False)
            restoration.write(held, self._in_pieces(waiting))
            for write_again in [] if self._is_state else of_state:
                write_again()

        if self._is_state:
            of_state.append(write)
        return write

    def _strings(self, lengths: np.ndarray, codes: Any) -> Iterator[tf.Tensor]:
        start = 0
        for part in self._in_pieces(lengths):
            yield strings.unpacked(tf.constant(part), codes[start : (start := start + part.sum())])

    def _in_pieces(self, source: Any) -> Iterator[np.ndarray]:
        return (source[p.start : p.stop] for p in pieces(len(source), *self._span.shape[1:]))
