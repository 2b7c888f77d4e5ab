"""Writes what has changed since the last export or change file."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops.host import HOST
from tf_sparse.saving import shipments
from tf_sparse.saving.contents import Holder, check_built, storages_of, transport_of
from tf_sparse.saving.shipments import Record, identity_of
from tf_sparse.serving import change_file, shipping
from tf_sparse.serving.sources import Source, begin_reading, sources_of
from tf_sparse.tables import disk, encodings, nans, turns
from tf_sparse.tables.span import Span

_NOT_WRITTEN = "No change file was written."
# Tables provide the lock between threads. This one is for a model that has none.
_WITHOUT_TABLES = threading.RLock()


def export_changes(model: keras.Model, path: str | os.PathLike[str]) -> int:
    """Writes one `.npz` file that brings a running server of the model up to date.

    The server needs only `loaded.signatures["update"](**np.load(path))`. The file holds the changed
    rows of tables that track changes, the ids that those have dropped, and all other weights whole.
    Every worker must call this, and the chief writes. If it fails, the next file has these changes.

    Call `save_checkpoint` afterwards: that is how a later process knows what has been shipped.
    :doc:`/docs/change-files` has the whole routine.

    Args:
        model: A model that was exported with `updatable=True`, or that has loaded a checkpoint
            which was saved after that export.
        path: The file to write; any path that `tf.io.gfile` takes. Use a new path each time.

    Returns:
        The file's number. Each export's files count from 1, and must be applied in order.

    Raises:
        ValueError: The model has no updatable export or has changed in more than its weights, a
            weight holds NaN, or the file would be too large for a server. Nothing is written then.
        FileExistsError: `path` holds a file that a server may need, or that is no change file.
        IsADirectoryError: `path` is a folder.

    Example:
        >>> import keras, numpy as np, tensorflow as tf, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 2, track_changes=True)
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> report = tf_sparse.export(model, "serving/1", updatable=True)
        >>> server = tf.saved_model.load("serving/1")
        >>> items.set_rows([7], [[1.0, 2.0]])
        >>> tf_sparse.export_changes(model, "1.npz")
        1
        >>> _ = server.signatures["update"](**np.load("1.npz"))
        >>> server.serve(tf.constant([7], tf.int64)).numpy().tolist()
        [[1.0, 2.0]]
    """
    check_built(model)
    path, transport, storages = os.fspath(path), transport_of(model), storages_of(model)
    processes = transport.topology.processes
    lock = contextlib.nullcontext() if storages else _WITHOUT_TABLES
    with lock, transport.between_steps(storages):
        with processes.together():
            watch = begin_reading(model, storages, "shipped")
            old, holders = shipping.resume(model, processes.is_chief)
            if processes.is_chief:
                change_file.check_free_to_write(path, old.shipment)
        # Only the chief knows whether the last file reached its place before a failure.
        number = processes.integers([old.shipment.number + 1])[0][0]
        new = old._replace(fingerprints={})
        entries = _entries(model, holders, old, new, processes)
        with processes.together():
            watch.check("shipped", _NOT_WRITTEN)
        header = old.shipment.export, number, old.shipment.checksum
        for name, value in zip(change_file.HEADER, header, strict=False):  # less the checksum
            entries[name] = np.array(value, np.int64)
        with processes.together(), tf.device(HOST):
            checksum = int(change_file.checksum(entries))
            entries["checksum"] = np.array(checksum, np.int64)
            shipment = dataclasses.replace(old.shipment, number=number, checksum=checksum)
            new = new._replace(shipment=shipment)
            if processes.is_chief:
                _publish(path, entries, new)
        shipments.keep(new)  # on the other workers
    return number


def _publish(path: str, entries: Mapping[str, np.ndarray], record: Record) -> None:
    """Puts the file in place, all at once, and keeps its record: both happen, or neither."""
    with change_file.drafted(path, entries) as draft, turns.uninterrupted():
        try:
            tf.io.gfile.rename(draft, path, overwrite=True)
            shipments.keep(record)
        except BaseException:
            # A remote move may fail after it has happened, and a server may have seen the file.
            found = change_file.found_at(path)
            if found and found.checksum == record.shipment.checksum:
                shipments.keep(record)
            raise
    try:
        disk.flush(os.path.dirname(path) or ".")
    except OSError as error:
        error.add_note(f"{path} is in place, and counts as change file {record.shipment.number}.")
        raise


class _Changed(NamedTuple):
    """One table's part of a change file. With `track_changes`, it is valid only on the chief."""

    source: Source
    encoding: encodings.Encoding
    ids: range | np.ndarray  # of the rows to ship
    listed: dict[str, np.ndarray]  # with `track_changes`, all its entries but the rows

    @property
    def size(self) -> int:
        return len(self.ids) * self.encoding.row_bytes + sum(a.nbytes for a in self.listed.values())


def _entries(
    model: keras.Model, holders: Sequence[Holder], old: Record, new: Record, processes: Processes
) -> dict[str, np.ndarray]:
    """Returns all entries but the header, and gives the `new` record its tables' fingerprints."""
    arrays = list(_changed_tables(model, old, new))
    # Reading a sync-on-read variable is a collective op, so every worker must do it.
    weights = {at: np.asarray(h.numpy()) for at, h in enumerate(holders) if not isinstance(h, Span)}
    with processes.together():
        sizes = [(t.source.name, t.size, bool(t.listed)) for tables in arrays for t in tables]
        shipping.check_size(holders, sizes)
        for position, values in weights.items():
            nans.refuse(holders[position].path, values, None, _NOT_WRITTEN)
    entries = {}
    for index, tables in enumerate(arrays):
        entries[change_file.table_entry(index, "rows")] = _rows(tables)
        for field in tables[0].listed:
            values = np.concatenate([table.listed[field] for table in tables])
            entries[change_file.table_entry(index, field)] = values
    for position, values in weights.items():
        stored = change_file.stored_dtype(tf.as_dtype(values.dtype)).as_numpy_dtype
        entries[change_file.weight_entry(position)] = values.view(stored)
    return entries


def _changed_tables(model: keras.Model, old: Record, new: Record) -> Iterator[list[_Changed]]:
    """Yields what to ship, by comparing rows' hashes with `old`'s. Puts today's in `new`."""
    by_identity = {identity_of(source.span): source for source in sources_of(model)}
    for shipped in old.shipment.arrays:
        sources = [by_identity[old.weights[position]] for position in shipped.tables]
        encoding = encodings.named(shipped.encoding, sources[0].span.shape[1], updatable=True)
        array, tables = sources[0].span.served_array(encoding, shipped.tracked), []
        array.lay_out(source.span for source in sources)
        for position, source in zip(shipped.tables, sources, strict=True):
            span, processes = source.span, source.tables.processes
            if shipped.tracked:
                now = new.fingerprints[position] = array.fingerprints(span, processes)
                then = old.fingerprints[position] if processes.is_chief else now
                ids, listed = array.changes(span, then, now)
                listed |= array.details(span, ids, processes)
                tables.append(_Changed(source, encoding, ids, listed))
            else:
                tables.append(_Changed(source, encoding, range(span.shape[0]), {}))
        yield tables


def _rows(tables: Sequence[_Changed]) -> np.ndarray:
    """Returns the encoded rows to ship of one served array. Only the chief gets any."""
    (part,), is_chief = tables[0].encoding.parts, tables[0].source.tables.processes.is_chief
    count = sum(len(table.ids) for table in tables) if is_chief else 0
    rows, first = np.empty([count, *part.shape], part.dtype.as_numpy_dtype), 0

    def write(first: int, places: range, parts: list[np.ndarray]) -> None:
        (rows[first + places.start : first + places.stop],) = parts

    for source, encoding, ids, _ in tables:
        source.read(ids, encoding, partial(write, first), _NOT_WRITTEN)
        first += len(ids)
    return rows
