"""Remembers what the servers of each updatable export hold, in memory and in checkpoints.

A record belongs to a set of weights, and not to a model. So that of one tower is saved with the
whole model, and found again by a tower that is built anew. It describes the server and not the
weights, so loading older weights leaves it true.
"""

import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.saving import files
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.manifest import Shipment
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.row_span import TableSpan

# Stands for a weight or a table, without keeping it alive.
Identity: TypeAlias = tuple[int, int]
Key: TypeAlias = tuple[frozenset[Identity], str | None]


class Record(NamedTuple):
    shipment: Shipment
    weights: list[Identity]  # in the order of the shipment's lists
    fingerprints: dict[int, np.ndarray]  # of each tracked table by position, only on the chief

    @property
    def key(self) -> Key:
        return frozenset(self.weights), self.shipment.model_name


_records: dict[Key, Record] = {}
_watched: set[int] = set()


def identity_of(holder: Holder) -> Identity:
    owner, part = (
        (holder.array, holder.table_index) if isinstance(holder, TableSpan) else (holder, 0)
    )
    if id(owner) not in _watched:
        _watched.add(id(owner))
        weakref.finalize(owner, _forget, id(owner)).atexit = False
    return id(owner), part


def _forget(owner: int) -> None:
    _watched.discard(owner)
    for key in list(_records):
        if any(owner == own for own, _ in key[0]):
            _records.pop(key, None)


def find(holders: Iterable[Holder], model_name: str | None) -> Record | None:
    return _records.get((frozenset(map(identity_of, holders)), model_name))


def keep(record: Record) -> None:
    _records[record.key] = record


# In a checkpoint.


def within(holders: Mapping[str, Holder]) -> list[Record]:
    """Takes a checkpoint's weights by key, and returns the records to save with them."""
    keys = {identity_of(holder): key for key, holder in holders.items()}
    found = []
    for shipment, weights, fingerprints in list(_records.values()):
        if keys.keys() >= set(weights):
            known = (fingerprints.get(position) for position in range(len(weights)))
            lengths = [-1 if own is None else own.shape[1] for own in known]
            stored = dataclasses.replace(shipment, keys=[keys[w] for w in weights], lengths=lengths)
            found.append(Record(stored, weights, fingerprints))
    return found


def write(folder: str, records: Sequence[Record]) -> None:
    for number, record in enumerate(records):
        with tf.device(HOST):
            tensors = {str(at): tf.constant(own) for at, own in record.fingerprints.items()}
        files.write(folder, f"shipment{number}", tensors)


def read(
    folder: str, shipments: Sequence[Shipment], loaded: Mapping[str, Holder], is_chief: bool
) -> list[Record]:
    """Returns the records whose weights are all `loaded`, which has them by their saved keys."""
    records = []
    for number, shipment in enumerate(shipments):
        if not loaded.keys() >= set(shipment.keys):
            continue
        holders, fingerprints = [loaded[key] for key in shipment.keys], {}
        for at, (holder, length) in enumerate(zip(holders, shipment.lengths, strict=True)):
            if is_chief and length >= 0:
                spec = tf.TensorSpec([2 if isinstance(holder, KeyedSpan) else 1, length], tf.int64)
                fingerprints[at] = files.read(folder, f"shipment{number}", str(at), spec).numpy()
        records.append(Record(shipment, list(map(identity_of, holders)), fingerprints))
    return records


def adopt(records: Iterable[Record]) -> None:
    """A later record stays, because loading an older checkpoint does not take a server back."""

    def age(record: Record) -> tuple[int, int]:
        return record.shipment.started, record.shipment.number

    for record in records:
        known = _records.get(record.key, record)
        if age(known) > age(record):
            continue
        keep(record)
        if known.shipment.export != record.shipment.export:
            warnings.warn(
                "This checkpoint records a later updatable export than the model's own, so "
                "`export_changes` now writes for that one. To bring its weights to the servers of "
                "the earlier export, load them with `load_weights` or `set_table` instead.",
                stacklevel=3,
            )
