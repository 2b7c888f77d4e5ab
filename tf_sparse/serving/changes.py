"""Writes what has changed since the last export or change file."""

import dataclasses
import os
from collections.abc import Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.saving import shipments
from tf_sparse.saving.contents import check_built, transport_of
from tf_sparse.saving.manifest import ShippedArray
from tf_sparse.saving.shipments import Record, identity_of
from tf_sparse.serving import change_file, encodings, shipping
from tf_sparse.serving.sources import Source
from tf_sparse.serving.tables import sources_of
from tf_sparse.storage import fingerprints
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.row_span import TableSpan


def export_changes(model: keras.Model, path: str | os.PathLike[str]) -> int:
    """Writes one `.npz` file that brings a running server of the model up to date.

    The server needs only `loaded.signatures["update"](**np.load(path))`. The file holds the changed
    rows of tracked tables, the keys that dynamic tables have dropped, and all other weights whole.
    Every worker must call this, and the chief writes. If it fails, the next file has these changes.

    Call `save_checkpoint` afterwards: that is how a later process knows what has been shipped.

    Args:
        model: A model that was exported with `updatable=True`, or that has loaded a checkpoint
            which was saved since.
        path: The file to write; any path that `tf.io.gfile` takes.

    Returns:
        The file's number. Those of each export count from 1, and must be applied in order.
    """
    check_built(model)
    path, transport = os.fspath(path), transport_of(model)
    transport.finish_steps()
    processes = transport.processes
    processes.wait_for_all()
    with processes.together():
        record, holders = shipping.resume(model)
        shipment = record.shipment
        header = shipment.export, shipment.number + 1, shipment.checksum
        if processes.is_chief:
            change_file.check_free_to_write(path, *header[:2])

    by_identity = {identity_of(source.span): source for source in sources_of(model)}
    entries = {}
    current = record._replace(fingerprints={})
    for index, array in enumerate(shipment.arrays):
        sources = [by_identity[record.weights[position]] for position in array.tables]
        for field, values in _changes(array, sources, record, current).items():
            entries[change_file.table_entry(index, field)] = values
    for position, holder in enumerate(holders):
        if not isinstance(holder, TableSpan):
            stored = change_file.stored_dtype(tf.as_dtype(holder.dtype)).as_numpy_dtype
            entries[change_file.weight_entry(position)] = np.asarray(holder.numpy()).view(stored)

    entries |= dict(zip(change_file.HEADER, map(np.array, header), strict=False))
    with processes.together(), tf.device(HOST):
        entries["checksum"] = np.array(change_file.checksum(entries))
        if processes.is_chief:
            change_file.write(path, entries)
    shipment = dataclasses.replace(shipment, number=header[1], checksum=int(entries["checksum"]))
    shipments.keep(current._replace(shipment=shipment))
    return shipment.number


def _changes(
    array: ShippedArray, sources: Sequence[Source], old: Record, new: Record
) -> dict[str, np.ndarray]:
    """Returns one served array's entries, and gives the `new` record its tables' fingerprints."""
    is_chief, start = sources[0].stack.processes.is_chief, 0
    wanted, numbers, entries = [], [], {}
    for position, source in zip(array.tables, sources, strict=True):
        ids: range | np.ndarray = range(source.span.shape[0])
        if array.tracked:
            now = new.fingerprints[position] = source.fingerprints()
            then = old.fingerprints[position] if is_chief else now
            if isinstance(source.span, KeyedSpan):
                ids, entries["dropped"] = fingerprints.changed_keys(then, now)
            else:
                ids = fingerprints.changed_ids(then, now)
            numbers.append(start + ids)
        wanted.append(ids)
        start += source.span.shape[0]
    ids_entry = {"ids": np.concatenate(numbers)} if array.tracked else {}
    return {**entries, **ids_entry, "rows": _rows(array, sources, wanted)}


def _rows(
    array: ShippedArray, sources: Sequence[Source], wanted: Sequence[range | np.ndarray]
) -> np.ndarray:
    """Returns the encoded rows of each source's `wanted` ids. Only the chief gets any."""
    encoding = encodings.named(array.encoding, sources[0].span.shape[1], updatable=True)
    (part,) = encoding.parts
    count = sum(map(len, wanted)) if sources[0].stack.processes.is_chief else 0
    rows = rest = np.empty([count, *part.shape], part.dtype.as_numpy_dtype)

    def write(own: np.ndarray, places: range, parts: list[np.ndarray]) -> None:
        (own[places.start : places.stop],) = parts

    for source, ids in zip(sources, wanted, strict=True):
        source.read(ids, encoding, partial(write, rest))
        rest = rest[len(ids) :]
    return rows
