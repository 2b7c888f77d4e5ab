"""Begins the record of what an updatable export's servers hold, and finds it again."""

import secrets
import time
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.saving import shipments
from tf_sparse.saving.contents import Holder, contents_of
from tf_sparse.saving.manifest import Shipment, ShippedArray
from tf_sparse.saving.names import given_name
from tf_sparse.saving.shipments import Identity, Record, identity_of
from tf_sparse.serving import constants
from tf_sparse.serving.arrays import ServedArray
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.row_span import TableSpan


def holders_of(model: keras.Model) -> dict[Identity, Holder]:
    return {identity_of(own): own for own in contents_of(model, None).holders.values()}


def _form_of(holder: Holder) -> str:
    if isinstance(holder, KeyedSpan):
        return f"rows of width {holder.shape[1]} by key"
    kind = "a table" if isinstance(holder, TableSpan) else holder.dtype
    return f"{kind} of shape {tuple(holder.shape)}"


def begin(model: keras.Model, arrays: Sequence[ServedArray], processes: Processes) -> Record:
    """Every process must call this, once the arrays are filled."""
    holders = holders_of(model)
    positions = {identity: position for position, identity in enumerate(holders)}
    shipped: list[ShippedArray] = []
    fingerprints: dict[int, np.ndarray] = {}
    for array in arrays:
        own = [positions[identity_of(source.span)] for source in array.sources]
        shipped.append(ShippedArray(own, array.encoding.name, array.tracked))
        if array.tracked:
            fingerprints |= {at: s.fingerprints() for at, s in zip(own, array.sources, strict=True)}
    export, started = processes.integers([secrets.randbits(63), time.time_ns()])[0]
    forms = list(map(_form_of, holders.values()))
    name, hashes = given_name(model), constants.hashes(model)
    shipment = Shipment(export, started, 0, 0, name, forms, shipped, hashes)
    return Record(shipment, list(holders), fingerprints)


def check_can_begin(model: keras.Model, arrays: Sequence[ServedArray]) -> None:
    holders = holders_of(model)
    sources = {identity_of(own.span): own for array in arrays for own in array.sources}
    for identity in sources.keys() - holders.keys():
        raise outside_the_model(sources[identity].name)
    for holder in holders.values():
        if not isinstance(holder, TableSpan) and tf.as_dtype(holder.dtype) == tf.string:
            raise ValueError(f"A change file cannot hold the strings of '{holder.path}'.")
    if earlier := shipments.find(holders.values(), given_name(model)):
        served = {earlier.weights[at] for array in earlier.shipment.arrays for at in array.tables}
        if not (served <= sources.keys() or sources.keys() <= served):
            raise ValueError(
                "Another model with the same weights has an updatable export of other tables, and "
                "`export_changes` could not tell the two apart. Give each a `name` of its own."
            )


def outside_the_model(name: str) -> ValueError:
    return ValueError(
        f"An endpoint uses '{name}', which is not in the model, so `export_changes` could not "
        "keep it up to date. Export a model that has all the layers of its endpoints."
    )


def resume(model: keras.Model) -> tuple[Record, list[Holder]]:
    """Returns the model's record, and what each of its positions stands for."""
    holders = holders_of(model)
    if (record := shipments.find(holders.values(), given_name(model))) is None:
        raise ValueError(
            f"No updatable export of model '{model.name}' is known. Call tf_sparse.export(..., "
            "updatable=True) on it first. In a new process, build it with the same weights and the "
            "same name, and call tf_sparse.load_checkpoint on a checkpoint that was saved after "
            "that export: no other kind of file says what has been shipped."
        )
    ordered = [holders[identity] for identity in record.weights]
    for holder, form in zip(ordered, record.shipment.forms, strict=True):
        if _form_of(holder) != form:
            raise ValueError(
                f"'{holder.path}' was exported as {form}, and is now {_form_of(holder)}. A change "
                "file cannot say that. Call tf_sparse.export again."
            )
    constants.check_unchanged(record.shipment.constants, model)
    return record, ordered
