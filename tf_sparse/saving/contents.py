"""What of a model is saved, described as a manifest describes it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras

from tf_sparse.cluster.residual import Residual
from tf_sparse.compat.keras.models import all_layers, child_layers
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.saving import optimizers, slots
from tf_sparse.saving.manifest import Array, OptimizerEntry
from tf_sparse.saving.names import given_names
from tf_sparse.saving.optimizers import Found
from tf_sparse.tables.keyed.index import RECORD_FIELDS
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.shard import Shard, Weight, backing, name_of, without_later_shards
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.base import Transport
from tf_sparse.transport.choice import transport_for

PIECE_BYTES = 1 << 25

# What an array is read from, and loaded into.
Holder: TypeAlias = keras.Variable | Span


class Contents(NamedTuple):
    weights: list[Array]  # and after them the seeds of layers such as Dropout
    state: list[Array]  # of one optimizer after the other
    optimizers: list[OptimizerEntry]
    holders: dict[str, Holder]  # by key
    variables: dict[str, keras.Variable]  # of each weight by key; for a table, the first shard


def contents_of(model: keras.Model, found: Sequence[Found] | None) -> Contents:
    """Describes the model's weights, and the state of the optimizers that were `found`."""
    known = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    seeds = [variable for variable in model.variables if id(variable) not in known]
    result, by_variable = Contents([], [], [], {}, {}), defaultdict(list)
    for array, holder, variable in _describe("model", [*model.weights, *seeds], given_names(model)):
        result.weights.append(array)
        result.holders[array.key], result.variables[array.key] = holder, variable
        by_variable[id(backing(variable))].append(array)
    for optimizer, attribute in found or []:
        trained = without_later_shards(optimizers.variables_of(optimizer))
        state = list(_state_of(optimizer, trained, by_variable))
        for array, holder in state:
            key = f"optimizer{len(result.state)}"
            result.state.append(dataclasses.replace(array, key=key))
            result.holders[key] = holder
        keys = [array.key for v in trained for array in by_variable.get(id(backing(v)), [])]
        kind, name = optimizers.kind_of(optimizer), optimizers.given_name(optimizer)
        result.optimizers.append(OptimizerEntry(kind, attribute, name, keys, len(state)))
    return result


def _state_of(
    optimizer: keras.Optimizer, trained: Sequence[Weight], by_variable: Mapping[int, list[Array]]
) -> Iterator[tuple[Array, Holder]]:
    """Leaves out the state of another model's tables, which belongs in that one's checkpoint."""
    weights, other_tables = [], set()
    for number, variable in enumerate(trained):
        if id(backing(variable)) in by_variable:
            weights += by_variable[id(backing(variable))]
        elif isinstance(variable, Shard):
            other_tables.add(id(variable.storage.layout))
        else:
            weights.append(slots.outside(number, name_of(variable)))
    variables = [
        variable
        for variable in optimizer.variables
        if not (isinstance(variable, Shard) and id(variable.storage.layout) in other_tables)
    ]
    described = list(_describe("optimizer", variables, None))
    state = slots.with_weights([a for a, _, _ in described], weights, {a.key for a in weights})
    return zip(state, (holder for _, holder, _ in described), strict=True)


def _describe(
    part: str, variables: Sequence[keras.Variable], names: Mapping[int, list[str]] | None
) -> Iterator[tuple[Array, Holder, keras.Variable]]:
    pairs = [
        (holder, variable)
        for variable in without_later_shards(variables)
        for holder in (variable.storage.spans() if isinstance(variable, Shard) else [variable])
    ]
    for index, (holder, variable) in enumerate(pairs):
        fields = _layout(holder)
        if names is not None:
            table = [fields["table"]] if fields.get("table") else []
            fields["layers"] = [*names.get(id(variable), []), *table]
        array = Array(f"{part}{index}", holder.path, variable.dtype, list(holder.shape), **fields)
        yield array, holder, variable


def _layout(holder: Holder) -> dict[str, Any]:
    if not isinstance(holder, Span):
        return {"parts": holder.part_count} if isinstance(holder, Residual) else {}
    partition, table, _ = holder.section
    row_bytes = max(math.prod(holder.shape[1:]), 1) * holder.storage.dtype.size
    if isinstance(holder, KeyedSpan):  # whose layout is known only when it is saved
        piece_rows = max(PIECE_BYTES // (row_bytes + 8 * RECORD_FIELDS), 1)
        return {"piece_rows": piece_rows, "table": table, "keyed": True}
    return {
        "piece_rows": max(PIECE_BYTES // row_bytes, 1),
        "shards": partition.shards,
        "boundaries": list(partition.boundaries) if partition.boundaries else None,
        "table": table,
    }


def transport_of(model: keras.Model) -> Transport:
    """Returns that of the model's tables, which may have been made in a scope without the model."""
    layers = (layer for layer in all_layers(model) if isinstance(layer, TableLayer))
    distributed = (
        t for t in (tables_of(layer).transport for layer in layers) if t.topology.strategy
    )
    return next(distributed, None) or transport_for(model.distribute_strategy)


def storages_of(model: keras.Model) -> list[Storage]:
    """Returns the storages that hold the model's tables."""
    return list({weight.storage: None for weight in model.weights if isinstance(weight, Shard)})


def check_built(model: object) -> None:
    """A model whose `train_step` uses its layers directly is never called, and need not be."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if model.built:
        return
    waiting = [
        layer.name
        for layer in all_layers(model)
        if not (layer.built or layer.weights or child_layers(layer))
        and type(layer).build is not keras.Layer.build
    ]
    if waiting or not model.weights:
        where = f" in its layers {waiting}" if waiting and model.weights else ""
        raise ValueError(
            f"Model '{model.name}' has no weights yet{where}. Call it on a batch first, or call "
            "each layer's `build`. If those layers are never used, set `model.built = True`."
        )
