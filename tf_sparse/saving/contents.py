"""Describes what a checkpoint of a model holds, as the arrays of a manifest."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras

from tf_sparse.cluster.compression import Residual
from tf_sparse.cluster.processes import Processes
from tf_sparse.compat.keras.models import all_layers, child_layers
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.optimizers.copies import given_name
from tf_sparse.saving import optimizers, slots
from tf_sparse.saving.manifest import Array, OptimizerEntry
from tf_sparse.saving.names import given_names
from tf_sparse.saving.optimizers import Found
from tf_sparse.tables.shard import Shard, Weight, backing, name_of, without_later_shards
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.base import Transport
from tf_sparse.transport.choice import transport_for

PIECE_BYTES = 1 << 25

# What an array is read from, and loaded into.
Holder: TypeAlias = keras.Variable | Span


class Contents(NamedTuple):
    """A model's arrays, and where the values of each are kept."""

    weights: list[Array]  # and after them the seeds of layers such as Dropout
    state: list[Array]  # of one optimizer after the other
    optimizers: list[OptimizerEntry]
    holders: dict[str, Holder]  # by the key of each array
    variables: dict[str, keras.Variable]  # likewise for weights; for a table, the first shard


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
        kind, name = optimizers.kind_of(optimizer), given_name(optimizer)
        result.optimizers.append(OptimizerEntry(kind, attribute, name, keys, len(state)))
    return result


def _state_of(
    optimizer: keras.Optimizer, trained: Sequence[Weight], by_variable: Mapping[int, list[Array]]
) -> Iterator[tuple[Array, Holder]]:
    """Yields an optimizer's state, less that for another model's tables."""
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
    """Yields an array for each variable, or for each table in one. `names` go by its `id`."""
    pairs = [
        (holder, variable)
        for variable in without_later_shards(variables)
        for holder in (variable.storage.spans() if isinstance(variable, Shard) else [variable])
    ]
    for index, (holder, variable) in enumerate(pairs):
        fields: dict[str, Any] = {}
        if isinstance(holder, Residual):
            fields = {"parts": holder.part_count}
        if isinstance(holder, Span):
            fields = {"table": holder.section.name, **holder.saved_fields(PIECE_BYTES)}
        if names is not None:
            table = [fields["table"]] if fields.get("table") else []
            fields["layers"] = [*names.get(id(variable), []), *table]
        key, shape = f"{part}{index}", list(holder.shape)
        yield Array(key, variable.dtype, shape, name=holder.path, **fields), holder, variable


def transport_of(model: keras.Model) -> Transport:
    """Returns the tables' transport. They may have been made in a scope without the model."""
    for layer in all_layers(model):
        if isinstance(layer, TableLayer) and tables_of(layer).transport.topology.strategy:
            return tables_of(layer).transport
    return transport_for(model.distribute_strategy)


def storages_of(model: keras.Model) -> list[Storage]:
    return list({weight.storage: None for weight in model.weights if isinstance(weight, Shard)})


@contextlib.contextmanager
def between_steps(model: keras.Model) -> Iterator[Processes]:
    """Runs the block while no step uses the model's tables. Every process must call this."""
    transport = transport_of(model)
    with transport.between_steps(storages_of(model)):
        yield transport.topology.processes


def check_built(model: object) -> None:
    """Raises unless the model has its weights, whether or not it has ever been called."""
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
