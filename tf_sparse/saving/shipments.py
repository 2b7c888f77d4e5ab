"""Remembers what the servers of each updatable export hold, in memory and in checkpoints.

A record belongs to a set of weights, and not to a model. So that of one tower is saved with the
whole model, and found again by a tower that is built anew. It describes the server and not the
weights, so loading older weights leaves it true.

A record lists the keys that its servers hold, deleted ones among them. So it must end with its
series, or every later checkpoint would keep those keys.
"""

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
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

# Stands for a weight of an export that was not loaded.
MISSING: Identity = (0, 0)


class Record(NamedTuple):
    shipment: Shipment
    weights: list[Identity]  # in the order of the shipment's lists
    fingerprints: dict[int, np.ndarray]  # of each tracked table by position, only on the chief
    model: Callable[[], object] = lambda: None  # weakly, the one that has shipped in this process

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
        if any(owner == other for other, _ in key[0]):
            _records.pop(key, None)


def find(holders: Iterable[Holder], model_name: str | None) -> Record | None:
    return _records.get((frozenset(map(identity_of, holders)), model_name))


def all_records() -> list[Record]:
    return list(_records.values())


def keep(record: Record) -> None:
    """Takes the record of a change file, or that of a new export, which ends the series before."""
    replaced = _records.get(record.key)
    _records[record.key] = record
    if replaced and replaced.shipment.export == record.shipment.export:
        return
    for other in all_records():
        # A series that began after this model's last one is not its forerunner, but a tower's.
        is_later = replaced and other.shipment.started > replaced.shipment.started
        if _has_same_name(record, other) or (_has_outgrown(record, other) and not is_later):
            _records.pop(other.key, None)


def _has_same_name(new: Record, old: Record) -> bool:
    """Whether both are of one named model, which has gained or lost weights in between."""
    name, shared = new.shipment.model_name, set(new.weights) & set(old.weights)
    return bool(name and name == old.shipment.model_name and shared and new.key != old.key)


def _has_outgrown(new: Record, old: Record) -> bool:
    """The same for models without names, where a tower that is in use keeps its series."""
    unnamed = new.shipment.model_name is None and old.shipment.model_name is None
    fewer = set(old.weights) - {MISSING} <= set(new.weights) and new.key != old.key
    return unnamed and fewer and old.model() is None


# In a checkpoint.


def within(holders: Mapping[str, Holder]) -> list[Record]:
    """Takes a checkpoint's weights by key, and returns the records to save with them."""
    keys = {identity_of(holder): key for key, holder in holders.items()}
    found = []
    for shipment, weights, fingerprints, _ in all_records():
        if keys.keys() >= set(weights):
            known = (fingerprints.get(position) for position in range(len(weights)))
            lengths = [-1 if hashes is None else hashes.shape[1] for hashes in known]
            stored = dataclasses.replace(shipment, keys=[keys[w] for w in weights], lengths=lengths)
            found.append(Record(stored, weights, fingerprints))
    return found


def write(folder: str, records: Sequence[Record]) -> None:
    for number, record in enumerate(records):
        with tf.device(HOST):
            tensors = {str(at): tf.constant(hashes) for at, hashes in record.fingerprints.items()}
        files.write(folder, f"shipment{number}", tensors)


def read(
    folder: str, shipments: Sequence[Shipment], loaded: Mapping[str, Holder], is_chief: bool
) -> list[Record]:
    """Returns the records of the `loaded` weights, which are given by their saved keys.

    One that has `MISSING` weights is never saved again. It only explains why its series is over.
    """
    records = []
    for number, shipment in enumerate(shipments):
        weights = [identity_of(loaded[key]) if key in loaded else MISSING for key in shipment.keys]
        if MISSING in weights:
            records += [Record(shipment, weights, {})] if set(weights) != {MISSING} else []
            continue
        holders, fingerprints = [loaded[key] for key in shipment.keys], {}
        for at, (holder, length) in enumerate(zip(holders, shipment.lengths, strict=True)):
            if is_chief and length >= 0:
                spec = tf.TensorSpec([2 if isinstance(holder, KeyedSpan) else 1, length], tf.int64)
                fingerprints[at] = files.read(folder, f"shipment{number}", str(at), spec).numpy()
        records.append(Record(shipment, weights, fingerprints))
    return records


def adopt(records: Iterable[Record]) -> None:
    """Keeps loaded records, unless later ones are known: a load does not take a server back."""

    def age(record: Record) -> tuple[int, int]:
        return record.shipment.started, record.shipment.number

    loaded = {record.key: record for record in records}
    others = [record for record in all_records() if record.key not in loaded]
    for record in loaded.values():
        known = _records.get(record.key, record)
        is_over = known is record and any(
            age(other) > age(record) and _has_outgrown(other, record) for other in others
        )
        if is_over or age(known) > age(record):
            continue
        _records[record.key] = record._replace(model=known.model)
        if known.shipment.export != record.shipment.export and MISSING not in record.weights:
            warnings.warn(
                "This checkpoint records a later updatable export than the model's own, so "
                "`export_changes` now writes for that one. To bring its weights to the servers of "
                "the earlier export, load them with `load_weights` or `set_table` instead.",
                stacklevel=3,
            )
    for new, old in itertools.permutations(all_records(), 2):
        if age(new) > age(old) and _has_same_name(new, old) and MISSING not in new.weights:
            _records.pop(old.key, None)
