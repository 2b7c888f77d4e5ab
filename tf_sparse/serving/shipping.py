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
from tf_sparse.serving import blueprint, change_file
from tf_sparse.serving.tables import ServedTables
from tf_sparse.tables.span import Span

_SHIP_LESS = (
    "Each file holds all of every weight that is not tracked. Give large tables "
    "track_changes=True or a smaller `table_dtype`, and call tf_sparse.export again."
)
_SHIP_SOONER = "Call tf_sparse.export again, and from then on `export_changes` more often."


def holders_of(model: keras.Model) -> dict[Identity, Holder]:
    """Returns the model's tables and other weights, in the order of a new shipment."""
    return {identity_of(holder): holder for holder in contents_of(model, None).holders.values()}


def _form_of(holder: Holder) -> str:
    """Says what must stay the same about a weight while a series of change files lasts."""
    if isinstance(holder, Span):
        return holder.served_shape()
    return f"{holder.dtype} of shape {tuple(holder.shape)}"


def begin(model: keras.Model, tables: ServedTables, processes: Processes) -> Record:
    """Returns the record of a new export, whose tables are filled. Every process must call this."""
    holders = holders_of(model)
    positions = {identity: position for position, identity in enumerate(holders)}
    shipped: list[ShippedArray] = []
    fingerprints: dict[int, np.ndarray] = {}
    for array in tables.arrays:
        spans = {positions[identity_of(span)]: span for span in array.starts}
        shipped.append(ShippedArray(list(spans), array.encoding.name, array.tracked))
        for position, span in spans.items() if array.tracked else []:
            fingerprints[position] = array.fingerprints(span, tables.sources[span].tables.processes)
    export, started = processes.integers([secrets.randbits(63), time.time_ns()])[0]
    forms = list(map(_form_of, holders.values()))
    name, hashes = given_name(model), blueprint.constant_hashes(model)
    shipment = Shipment(export, started, 0, 0, name, forms, shipped, hashes)
    return _as_of_now(Record(shipment, list(holders), fingerprints), model, holders)


def _as_of_now(record: Record, model: keras.Model, holders: Mapping[Identity, Holder]) -> Record:
    names = [holders[identity].path for identity in record.weights]
    layers = blueprint.describe(model, record.weights)
    shipment = dataclasses.replace(record.shipment, names=names, layers=layers)
    return record._replace(shipment=shipment, model=weakref.ref(model))


def check_size(holders: Iterable[Holder], tables: Sequence[tuple[str, int, bool]]) -> None:
    """Raises unless one change file can hold the other weights among `holders`, and the tables.

    Each table comes as its name, its bytes in the file, and whether it is tracked.
    """
    weights = (holder for holder in holders if not isinstance(holder, Span))
    whole = [(w.path, math.prod(w.shape) * tf.as_dtype(w.dtype).size) for w in weights]
    whole += [(name, size) for name, size, tracked in tables if not tracked]
    changed = [(name, size) for name, size, tracked in tables if tracked]
    for sizes, remedy in (whole, _SHIP_LESS), (whole + changed, _SHIP_SOONER):
        if (total := sum(size for _, size in sizes)) > change_file.MOST_BYTES:
            name, largest = max(sizes, key=lambda pair: pair[1])
            raise ValueError(
                f"A change file would have {total / 2**30:.2f} GiB, of which {largest / 2**30:.2f} "
                f"are for '{name}', and a server takes less than 2 GiB in one request. {remedy}"
            )


def check_can_begin(model: keras.Model, tables: ServedTables) -> None:
    """Raises unless change files could keep an export of these tables up to date."""
    holders = holders_of(model)
    sources = {identity_of(span): source for span, source in tables.sources.items()}
    for identity in sources.keys() - holders.keys():
        raise outside_the_model(sources[identity].name)
    for holder in holders.values():
        if not isinstance(holder, Span) and tf.as_dtype(holder.dtype) == tf.string:
            raise ValueError(f"A change file cannot hold the strings of '{holder.path}'.")
    whole_tables = [
        (tables.sources[span].name, span.shape[0] * array.encoding.row_bytes, False)
        for array in tables.arrays
        for span in array.starts
        if not array.tracked
    ]
    check_size(holders.values(), whole_tables)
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
    """Returns the model's record and its weights in that order. Refuses a changed model."""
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
        blueprint.check_unchanged(record.shipment, current.shipment.layers, model)
    return current, ordered


def _why_unknown(model: keras.Model, holders: Mapping[Identity, Holder]) -> str:
    """Says why a model has no record, by comparing it with the export that is most like it."""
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
