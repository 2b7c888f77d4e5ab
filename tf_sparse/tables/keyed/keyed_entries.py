"""A dynamic table, or one array of its optimizer state, in Keras's files.

Both have the entries "rows" and "keys". The table's keys come as whole records, and it also has the
records of the "waiting" keys, and its census as "totals" and "shards".
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tf_sparse.tables.keras_visit import Visit
from tf_sparse.tables.keyed.key_index import KEY, RECORD_FIELDS
from tf_sparse.tables.keyed.restoration import Restoration
from tf_sparse.tables.keyed.span import Census, KeyedSpan
from tf_sparse.tables.pieces import piece_length, pieces

_TOTALS = 5  # how many of a census's fields are not by shard


def names(span: KeyedSpan, name: str) -> list[str]:
    parts = ["rows", "keys", *([] if span.is_state else ["waiting", "totals", "shards"])]
    return [f"{name}%{part}" for part in parts]  # in a collection's own names, % is escaped


def read(span: KeyedSpan, name: str) -> Iterator[tuple[str, np.ndarray]]:
    span.storage.require_local("a Keras file", "save_checkpoint")
    census, length = span.census(lambda ledgers: ledgers), piece_length(*span.shape[1:])
    rows = np.empty((sum(census.held), *span.shape[1:]), span.storage.dtype.as_numpy_dtype)
    records, start = np.empty((len(rows), RECORD_FIELDS), np.int64), 0
    for shard in span.owners:
        for part in span.records(shard, length):
            own = slice(start, start := start + len(part))
            records[own], rows[own] = part, span.rows_at(shard, part)
    entries = [rows, records[:, :1] if span.is_state else records]
    if not span.is_state:
        waiting = [part for shard in span.owners for part in span.records(shard, length, True)]
        fields = dataclasses.astuple(census)
        entries += [np.concatenate([records[:0], *waiting])]
        entries += [np.array(own, np.int64) for own in (fields[:_TOTALS], fields[_TOTALS:])]
    return zip(names(span, name), entries, strict=True)


def checked(span: KeyedSpan, store: Any, name: str, visit: Visit) -> Callable[[], None]:
    """Returns the function that writes the entries."""
    rows, records, *others = (store[entry] for entry in names(span, name))
    if rows.shape != (len(records), *span.shape[1:]):
        raise ValueError(
            f"'{span.path}' has rows of shape {span.shape[1:]}, but for {len(records)} keys the "
            f"file has an array of shape {rows.shape}."
        )
    span.check_range(rows)

    def in_pieces(source: Any) -> Iterator[np.ndarray]:
        return (source[p.start : p.stop] for p in pieces(len(source), *span.shape[1:]))

    def write_state() -> None:
        for keys, values in zip(in_pieces(records), in_pieces(rows), strict=True):
            span.write_ids(keys[:, KEY], values)
        span.storage.notify_written()

    if span.is_state:
        visit.state_writes.append((span, write_state))
        return write_state
    waiting, totals, shards = others
    census = Census(*np.asarray(totals).tolist(), *np.asarray(shards).tolist())
    restoration = Restoration(span, census, in_pieces(records))
    if restoration.lost:
        raise ValueError(
            f"'{span.path}' has capacity={span.shape[0]}, which cannot hold the file's "
            f"{len(records)} keys. Raise it. To keep only the freshest keys, go through "
            "tf_sparse.save_checkpoint and load_checkpoint(..., skip_mismatch=True)."
        )

    def write() -> None:
        restoration.begin()
        for part, values in zip(in_pieces(records), in_pieces(rows), strict=True):
            restoration.add(part, values)
        for part in in_pieces(waiting):
            restoration.add(part, None)
        for state, write_again in visit.state_writes:
            if state.index is span.index and state.table_index == span.table_index:
                write_again()

    return write
