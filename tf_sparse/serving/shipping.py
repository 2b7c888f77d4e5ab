"""Begins the record of what an updatable export's servers hold, and finds it again."""

import dataclasses
import math
import secrets
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.saving import shipments
from tf_sparse.saving.contents import Holder, contents_of
from tf_sparse.saving.manifest import Shipment, ShippedArray
from tf_sparse.saving.names import given_name
from tf_sparse.saving.shipments import MISSING, Identity, Record, identity_of
from tf_sparse.serving import blueprint, change_file, constants
from tf_sparse.serving.arrays import ServedArray
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.span import Span


def holders_of(model: keras.Model) -> dict[Identity, Holder]:
    return {identity_of(holder): holder for holder in contents_of(model, None).holders.values()}


def _form_of(holder: Holder) -> str:
    if isinstance(holder, KeyedSpan):
        return f"rows of width {holder.shape[1]} by key"
    kind = "a table" if isinstance(holder, Span) else holder.dtype
    return f"{kind} of shape {tuple(holder.shape)}"


def begin(model: keras.Model, arrays: Sequence[ServedArray], processes: Processes) -> Record:
    """Every process must call this, once the arrays are filled."""
    holders = holders_of(model)
    positions = {identity: position for position, identity in enumerate(holders)}
    shipped: list[ShippedArray] = []
    fingerprints: dict[int, np.ndarray] = {}
    for array in arrays:
        tables = [positions[identity_of(source.span)] for source in array.sources]
        shipped.append(ShippedArray(tables, array.encoding.name, array.tracked))
        if array.tracked:
            for position, source in zip(tables, array.sources, strict=True):
                fingerprints[position] = source.fingerprints()
    export, started = processes.integers([secrets.randbits(63), time.time_ns()])[0]
    forms = list(map(_form_of, holders.values()))
    name, hashes = given_name(model), constants.hashes(model)
    shipment = Shipment(export, started, 0, 0, name, forms, shipped, hashes)
    return _as_of_now(Record(shipment, list(holders), fingerprints), model, holders)


def _as_of_now(record: Record, model: keras.Model, holders: Mapping[Identity, Holder]) -> Record:
    """Returns the record with a description of the model as it is."""
    names = [holders[identity].path for identity in record.weights]
    layers = blueprint.describe(model, record.weights)
    shipment = dataclasses.replace(record.shipment, names=names, layers=layers)
    return record._replace(shipment=shipment, model=weakref.ref(model))


def weight_bytes(holders: Iterable[Holder]) -> list[tuple[str, int]]:
    """Returns the name and the size of each weight that is not a table."""
    weights = (holder for holder in holders if not isinstance(holder, Span))
    return [(w.path, math.prod(w.shape) * tf.as_dtype(w.dtype).size) for w in weights]


def check_can_begin(model: keras.Model, arrays: Sequence[ServedArray]) -> None:
    holders = holders_of(model)
    sources = {identity_of(source.span): source for array in arrays for source in array.sources}
    for identity in sources.keys() - holders.keys():
        raise outside_the_model(sources[identity].name)
    for holder in holders.values():
        if not isinstance(holder, Span) and tf.as_dtype(holder.dtype) == tf.string:
            raise ValueError(f"A change file cannot hold the strings of '{holder.path}'.")
    whole_tables = [
        (source.name, source.span.shape[0] * array.encoding.row_bytes)
        for array in arrays
        for source in array.sources
        if not array.tracked
    ]
    change_file.check_size([*whole_tables, *weight_bytes(holders.values())], are_changes=False)
    if earlier := shipments.find(holders.values(), given_name(model)):
        served = {earlier.weights[at] for array in earlier.shipment.arrays for at in array.tables}
        if not (served <= sources.keys() or sources.keys() <= served):
            raise ValueError(
                "Another model with the same weights has an updatable export of other tables, and "
                "`export_changes` could not tell the two apart. Give each a different `name`."
            )


def outside_the_model(name: str) -> ValueError:
    return ValueError(
        f"An endpoint uses '{name}', which is not in the model, so `export_changes` could not "
        "keep it up to date. Export a model that has all the layers of its endpoints."
    )


def resume(model: keras.Model, is_chief: bool) -> tuple[Record, list[Holder]]:
    """Returns the model's record, and what each of its positions stands for."""
    holders = holders_of(model)
    if (record := shipments.find(holders.values(), given_name(model))) is None:
        raise ValueError(_why_unknown(model, holders))
    ordered = [holders[identity] for identity in record.weights]
    for holder, form in zip(ordered, record.shipment.forms, strict=True):
        if _form_of(holder) != form:
            raise ValueError(
                f"'{holder.path}' was exported as {form}, and is now {_form_of(holder)}. A change "
                "file cannot say that. Call tf_sparse.export again."
            )
    current = _as_of_now(record, model, holders)
    if is_chief:  # whose model was exported
        constants.check_unchanged(record.shipment, current.shipment.layers, model)
    return current, ordered


def _why_unknown(model: keras.Model, holders: Mapping[Identity, Holder]) -> str:
    """Compares the model with the nearest export that shares a weight with it."""
    name = given_name(model)

    def distance(record: Record) -> tuple[bool, int]:
        return record.shipment.model_name != name, len(holders.keys() ^ set(record.weights))

    related = [record for record in shipments.all_records() if holders.keys() & set(record.weights)]
    unknown = (
        f"No updatable export of model '{model.name}' is known. Call tf_sparse.export(..., "
        "updatable=True) on it first. In a new process, build it with the same weights and the "
        "same name, and call tf_sparse.load_checkpoint on a checkpoint that was saved after "
        "that export: no other kind of file says what has been shipped."
    )
    if not related:
        return unknown
    shipment, weights, *_ = min(related, key=distance)
    if shipment.model_name != name:
        other = f"'{shipment.model_name}'" if shipment.model_name else "one without a name"
        return f"{unknown} The model that was exported with weights of this one is {other}."
    added = [holder.path for identity, holder in holders.items() if identity not in set(weights)]
    exported = list(zip(weights, shipment.names or shipment.forms, strict=True))
    unloaded = [label for identity, label in exported if identity == MISSING]
    dropped = [label for identity, label in exported if identity not in {*holders, MISSING}]
    causes = {
        "it has {}, which the export lacks": added,
        "it lacks the export's {}": dropped,
        "nothing in it was loaded from the export's {}": unloaded,
    }
    found = ", and ".join(cause.format(names) for cause, names in causes.items() if names)
    return (
        f"Model '{model.name}' has other weights than its updatable export: {found}. A change file "
        "cannot say that. Call tf_sparse.export(..., updatable=True) again."
    )
