"""What of a model is saved, described as a manifest describes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras

from tf_sparse.cluster.remainder import Remainder
from tf_sparse.internals.models import all_layers, trained_by
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.saving import slots
from tf_sparse.saving.manifest import Array
from tf_sparse.saving.names import given_names
from tf_sparse.storage.key_index import RECORD_FIELDS
from tf_sparse.storage.keyed_span import KeyedSpan, spans_of
from tf_sparse.storage.row_span import TableSpan
from tf_sparse.storage.shard import Shard, without_later_shards
from tf_sparse.storage.sharded_array import ShardedArray
from tf_sparse.transport.base import Transport
from tf_sparse.transport.choice import transport_for

PIECE_BYTES = 1 << 25

# What an array is read from, and loaded into.
Holder: TypeAlias = keras.Variable | TableSpan


class Contents(NamedTuple):
    weights: list[Array]  # and after them the seeds of layers such as Dropout
    state: list[Array]
    holders: dict[str, Holder]  # by key
    trained: set[str]  # the keys of the weights that the optimizer was built for


def contents_of(model: keras.Model, optimizer: keras.Optimizer | None) -> Contents:
    known = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    seeds = [variable for variable in model.variables if id(variable) not in known]
    weights = list(_describe("model", [*model.weights, *seeds], given_names(model)))
    state = list(_describe("optimizer", optimizer.variables if optimizer else [], None))
    built_for = {id(v) for inner in unwrapped(optimizer) for v in trained_by(inner)}
    trained = {array.key for array, _, variable in weights if id(variable) in built_for}
    arrays = [array for array, _, _ in weights]
    return Contents(
        arrays,
        slots.with_weights([array for array, _, _ in state], arrays, trained),
        {array.key: holder for array, holder, _ in weights + state},
        trained,
    )


def _describe(
    part: str, variables: Sequence[keras.Variable], names: Mapping[int, list[str]] | None
) -> Iterator[tuple[Array, Holder, keras.Variable]]:
    pairs = [
        (holder, variable)
        for variable in without_later_shards(variables)
        for holder in (spans_of(variable.array) if isinstance(variable, Shard) else [variable])
    ]
    for index, (holder, variable) in enumerate(pairs):
        fields = _layout(holder)
        if names is not None:
            table = [fields["table"]] if fields.get("table") else []
            fields["layers"] = [*names.get(id(variable), []), *table]
        array = Array(f"{part}{index}", holder.path, variable.dtype, list(holder.shape), **fields)
        yield array, holder, variable


def _layout(holder: Holder) -> dict[str, Any]:
    if not isinstance(holder, TableSpan):
        return {"parts": holder.part_count} if isinstance(holder, Remainder) else {}
    partition, table, _ = holder.section
    row_bytes = max(math.prod(holder.shape[1:]), 1) * holder.array.dtype.size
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
    distributed = (t for t in (tables_of(layer).transport for layer in layers) if t.strategy)
    return next(distributed, None) or transport_for(model.distribute_strategy)


def arrays_of(model: keras.Model) -> list[ShardedArray]:
    """Returns the arrays that hold the model's tables."""
    return list({weight.array: None for weight in model.weights if isinstance(weight, Shard)})


def check_built(model: object) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not model.built:
        raise ValueError(f"Model '{model.name}' has no weights yet. Call it on a batch first.")


def _wrapped_by(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", []))


def unwrapped(optimizer: keras.Optimizer | None) -> list[keras.Optimizer]:
    if optimizer is None:
        return []
    return [own for inner in _wrapped_by(optimizer) for own in unwrapped(inner)] or [optimizer]


def optimizer_kind(optimizer: keras.Optimizer) -> str:
    inner = ", ".join(map(optimizer_kind, _wrapped_by(optimizer)))
    return type(optimizer).__name__ + (f"({inner})" if inner else "")
