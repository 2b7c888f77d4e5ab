"""Remembers what the servers of each updatable export hold, in memory and in checkpoints.

A record belongs to a set of weights, and not to a model. So that of one tower is saved with the
whole model, and found again by a tower that is built anew. It describes the server and not the
weights, so loading older weights leaves it true.

A series is an export with its change files. A record may list ids that were since deleted from the
model, so it must end with its series, or every later checkpoint would keep those ids.
"""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras.models import all_layers
from tf_sparse.ops.host import HOST
from tf_sparse.saving import files
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.manifest import Shipment
from tf_sparse.saving.names import given_name
from tf_sparse.tables.span import Span

# Stands for a weight or a table, without keeping it alive.
Identity: TypeAlias = tuple[int, int]
Key: TypeAlias = tuple[frozenset[Identity], str | None]

# Stands for a weight of an export that was not loaded.
MISSING: Identity = (0, 0)


class Record(NamedTuple):
    """What the servers of one export hold, and which of this process's weights it is about."""

    shipment: Shipment
    weights: list[Identity]  # in the order of the shipment's lists
    fingerprints: dict[int, np.ndarray]  # of each tracked table by position, only on the chief
    # Weak references to the model that has shipped for it in this process, and to one that has
    # loaded it with a checkpoint of which it covers every weight.
    model: Callable[[], object] = lambda: None
    heir: Callable[[], object] = lambda: None

    @property
    def key(self) -> Key:
        """What the record is found by: its weights and its model's name."""
        return frozenset(self.weights), self.shipment.model_name

    @property
    def age(self) -> tuple[int, int]:
        """A value that is greater for a later record."""
        return self.shipment.started, self.shipment.number


_records: dict[Key, Record] = {}
_watched: set[int] = set()


def identity_of(holder: Holder) -> Identity:
    """Returns the holder's identity, and arranges that its records go when it is collected."""
    owner, part = (holder.storage, holder.table_index) if isinstance(holder, Span) else (holder, 0)
    if id(owner) not in _watched:
        _watched.add(id(owner))
        weakref.finalize(owner, _forget, id(owner)).atexit = False
    return id(owner), part


def _forget(owner: int) -> None:
    """Drops the records of the variable or the storage that had this `id`."""
    _watched.discard(owner)
    for key in list(_records):
        if any(owner == other for other, _ in key[0]):
            _records.pop(key, None)


def find(holders: Iterable[Holder], model_name: str | None) -> Record | None:
    return _records.get((frozenset(map(identity_of, holders)), model_name))


def all_records() -> list[Record]:
    return list(_records.values())


def keep(record: Record) -> None:
    """Stores the record of a change file, or of a new export, which ends the series before."""
    earlier = all_records()
    if all(other.shipment.export != record.shipment.export for other in earlier):
        over = [o for o in earlier if o.key == record.key or _succeeds(record, o, earlier)]
        record = ending(record, (n for o in over for n in (o.shipment.export, *o.shipment.ended)))
        for other in over:
            _records.pop(other.key, None)
    _records[record.key] = record


def ending(record: Record, exports: Iterable[int]) -> Record:
    """Returns the record with these among the exports whose change files it may overwrite."""
    ended = sorted({*record.shipment.ended, *exports})
    return record._replace(shipment=dataclasses.replace(record.shipment, ended=ended))


def _share_name(one: Record, other: Record) -> bool:
    """Whether they have a weight in common, and the same name or both none."""
    same_name = one.shipment.model_name == other.shipment.model_name
    return same_name and not set(one.weights).isdisjoint(set(other.weights) - {MISSING})


def _succeeds(new: Record, old: Record, peers: Sequence[Record]) -> bool:
    """Whether a later export's model is an earlier one's, with other weights or another name.

    It could also be a second model on the same weights, such as a tower, whose series must go on.
    `peers` are the records that were known beside the earlier one.
    """
    if new.key == old.key or MISSING in new.weights:
        return False
    if _share_name(new, old) and new.shipment.model_name:
        return True
    if old.model() is not None:
        return False
    if _share_name(new, old):  # neither has one
        began_first = (p.key == new.key and p.age < old.age for p in peers)
        return set(old.weights) - {MISSING} <= set(new.weights) and not any(began_first)
    model = new.model()
    if model is None or model is not old.heir() or any(_share_name(new, p) for p in peers):
        return False
    inner = {given_name(layer) for layer in all_layers(model) if layer is not model}
    return old.shipment.model_name not in inner - {None}


# In a checkpoint.


def within(holders: Mapping[str, Holder]) -> list[Record]:
    """Returns the records to save with a checkpoint's weights, which are given by their keys."""
    keys = {identity_of(holder): key for key, holder in holders.items()}
    found = []
    for shipment, weights, fingerprints, *_ in all_records():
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
        fingerprints = dict(saved_fingerprints(folder, number, shipment)) if is_chief else {}
        records.append(Record(shipment, weights, fingerprints))
    return records


def saved_fingerprints(
    folder: str, number: int, shipment: Shipment
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the position and the fingerprints of each tracked table of a manifest's shipment."""
    with files.opened(folder, f"shipment{number}") as bundle:
        for at, length in enumerate(shipment.lengths):
            if length >= 0:
                yield at, bundle.read(str(at), tf.TensorSpec([None, length], tf.int64)).numpy()


def adopt(records: Iterable[Record], model: keras.Model, saved_weights: int) -> None:
    """Keeps loaded records, unless later ones are known: a load does not take a server back.

    `model` has loaded them, from a checkpoint with so many `saved_weights`.
    """
    loaded = [
        record._replace(heir=weakref.ref(model)) if len(record.weights) == saved_weights else record
        for record in records
    ]
    others = [known for known in all_records() if all(known.key != r.key for r in loaded)]
    # Earlier versions saved a named model's finished series beside its current one.
    others += [record for record in loaded if record.shipment.model_name]
    for record in loaded:
        known = _records.get(record.key, record)
        record = record._replace(model=known.model)
        is_over = any(new.age > record.age and _succeeds(new, record, loaded) for new in others)
        if known.age > record.age or is_over:
            continue
        _records[record.key] = record
        for old in all_records():
            if old.age < record.age and old.shipment.model_name and _succeeds(record, old, loaded):
                _records.pop(old.key, None)
        if known.shipment.export != record.shipment.export and MISSING not in record.weights:
            warnings.warn(
                "This checkpoint records a later updatable export than the model's own, so "
                "`export_changes` now writes for that one. To bring its weights to the servers of "
                "the earlier export, load them with `load_weights` or `set_table` instead.",
                stacklevel=3,
            )
