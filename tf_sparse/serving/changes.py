"""Writes what has changed since the last export or change file."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops.host import HOST
from tf_sparse.saving import files, history, nans, shipments
from tf_sparse.saving.contents import Holder, check_built, storages_of, transport_of
from tf_sparse.saving.manifest import ShippedArray
from tf_sparse.saving.optimizers import StepWatch
from tf_sparse.saving.shipments import Record, identity_of
from tf_sparse.serving import change_file, encodings, shipping
from tf_sparse.serving.sources import Source
from tf_sparse.serving.tables import sources_of
from tf_sparse.tables import fingerprints, turns
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.span import Span

_NOT_WRITTEN = "No change file was written."
# Models with tables take turns by those.
_WITHOUT_TABLES = threading.RLock()


def export_changes(model: keras.Model, path: str | os.PathLike[str]) -> int:
    """Writes one `.npz` file that brings a running server of the model up to date.

    The server needs only `loaded.signatures["update"](**np.load(path))`. The file holds the changed
    rows of tracked tables, the keys that dynamic tables have dropped, and all other weights whole.
    Every worker must call this, and the chief writes. If it fails, the next file has these changes.

    Call `save_checkpoint` afterwards: that is how a later process knows what has been shipped.

    Args:
        model: A model that was exported with `updatable=True`, or that has loaded a checkpoint
            which was saved since.
        path: The file to write; any path that `tf.io.gfile` takes. Each file needs a new one.

    Returns:
        The file's number. Those of each export count from 1, and must be applied in order.

    Raises:
        ValueError: The model has changed in more than its weights, a weight holds NaN, or the file
            would be too large for a server. Nothing is written then.
    """
    check_built(model)
    path, transport, arrays = os.fspath(path), transport_of(model), storages_of(model)
    processes = transport.topology.processes
    with contextlib.nullcontext() if arrays else _WITHOUT_TABLES, transport.between_steps(arrays):
        with processes.together():
            turns.require_whole(arrays, "shipped")
            history.require_loaded_whole(model.variables, "shipped")
            watch = StepWatch(model, [])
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
        for name, value in zip(change_file.HEADER, header, strict=False):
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
    """Puts the file in place, all at once, and keeps its record. It does both or neither."""
    with change_file.drafted(path, entries) as draft, turns.uninterrupted():
        try:
            tf.io.gfile.rename(draft, path, overwrite=True)
            shipments.keep(record)
        except BaseException:
            # A remote move may fail after it has happened, and a server may have seen the file.
            if (change_file.header_of(path) or {}).get("checksum") == record.shipment.checksum:
                shipments.keep(record)
            raise
    try:
        files.flush(os.path.dirname(path) or ".")
    except OSError as error:
        error.add_note(f"{path} is in place, and counts as change file {record.shipment.number}.")
        raise


class _Changed(NamedTuple):
    """What a file holds of one table. Only the chief knows that of a tracked one."""

    source: Source
    ids: range | np.ndarray
    dropped: np.ndarray | None = None

    def size(self, encoding: encodings.Encoding) -> int:
        keys = (part.nbytes for part in (self.ids, self.dropped) if isinstance(part, np.ndarray))
        return len(self.ids) * encoding.row_bytes + sum(keys)


def _entries(
    model: keras.Model, holders: Sequence[Holder], old: Record, new: Record, processes: Processes
) -> dict[str, np.ndarray]:
    """Returns all but the header, and gives the `new` record its tables' fingerprints."""
    sources = {identity_of(source.span): source for source in sources_of(model)}
    arrays = [
        (array, [_changed(sources[old.weights[at]], at, array, old, new) for at in array.tables])
        for array in old.shipment.arrays
    ]
    # Reading a variable that is summed across workers on reading needs them all.
    weights = {
        position: np.asarray(holder.numpy())
        for position, holder in enumerate(holders)
        if not isinstance(holder, Span)
    }
    with processes.together():
        sizes = {False: shipping.weight_bytes(holders), True: []}
        for array, tables in arrays:
            encoding = _encoding_of(array, tables)
            sizes[array.tracked] += [(table.source.name, table.size(encoding)) for table in tables]
        change_file.check_size(sizes[False], are_changes=False)
        change_file.check_size(sizes[False] + sizes[True], are_changes=True)

    entries = {}
    for index, (array, tables) in enumerate(arrays):
        for field, values in _table_entries(array, tables).items():
            entries[change_file.table_entry(index, field)] = values
    with processes.together():
        for position, values in weights.items():
            nans.refuse(holders[position].path, values, None, _NOT_WRITTEN)
            stored = change_file.stored_dtype(tf.as_dtype(values.dtype)).as_numpy_dtype
            entries[change_file.weight_entry(position)] = values.view(stored)
    return entries


def _changed(
    source: Source, position: int, array: ShippedArray, old: Record, new: Record
) -> _Changed:
    if not array.tracked:
        return _Changed(source, range(source.span.shape[0]))
    now = new.fingerprints[position] = source.fingerprints()
    then = old.fingerprints[position] if source.stack.topology.processes.is_chief else now
    if isinstance(source.span, KeyedSpan):
        return _Changed(source, *fingerprints.changed_keys(then, now))
    return _Changed(source, fingerprints.changed_ids(then, now))


def _encoding_of(array: ShippedArray, tables: Sequence[_Changed]) -> encodings.Encoding:
    return encodings.named(array.encoding, tables[0].source.span.shape[1], updatable=True)


def _table_entries(array: ShippedArray, tables: Sequence[_Changed]) -> dict[str, np.ndarray]:
    """Returns those of one served array. Only the chief gets any rows."""
    encoding, is_chief = (
        _encoding_of(array, tables),
        tables[0].source.stack.topology.processes.is_chief,
    )
    (part,) = encoding.parts
    count = sum(len(table.ids) for table in tables) if is_chief else 0
    rows = rest = np.empty([count, *part.shape], part.dtype.as_numpy_dtype)

    def write(target: np.ndarray, places: range, parts: list[np.ndarray]) -> None:
        (target[places.start : places.stop],) = parts

    entries, numbers, start = {"rows": rows}, [], 0
    for source, ids, dropped in tables:
        source.read(ids, encoding, partial(write, rest), _NOT_WRITTEN)
        rest = rest[len(ids) :]
        if isinstance(ids, np.ndarray):
            numbers.append(start + ids)
        if dropped is not None:
            entries["dropped"] = dropped
        start += source.span.shape[0]
    return entries | ({"ids": np.concatenate(numbers)} if array.tracked else {})
