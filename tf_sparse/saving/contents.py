"""What of a model is saved, in an order that follows its structure and not its names."""

from typing import Any, NamedTuple

import keras

from tf_sparse.internals.models import all_layers
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.storage.row_span import TableSpan
from tf_sparse.storage.shard import Shard, without_later_shards
from tf_sparse.transport.base import Transport
from tf_sparse.transport.choice import transport_for


class TableRows(NamedTuple):
    """One table of a sharded array. It has the attributes of a variable that a manifest needs."""

    span: TableSpan
    path: str
    dtype: str
    shape: tuple[int, ...]


def _by_table(variables: list[keras.Variable]) -> list[Any]:
    entries: list[Any] = []
    for variable in without_later_shards(variables):
        if isinstance(variable, Shard):
            spans = TableSpan.all_of(variable.array)
            entries += [TableRows(span, span.path, variable.dtype, span.shape) for span in spans]
        else:
            entries.append(variable)
    return entries


def transport_of(model: keras.Model) -> Transport:
    """Returns that of the model's tables, which may have been made in a scope without the model."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not model.built:
        raise ValueError(f"Model '{model.name}' has no weights yet. Call it on a batch first.")
    layers = (layer for layer in all_layers(model) if isinstance(layer, TableLayer))
    distributed = (t for t in (tables_of(layer).transport for layer in layers) if t.strategy)
    return next(distributed, None) or transport_for(model.distribute_strategy)


def model_arrays(model: keras.Model) -> list[Any]:
    """The weights, and then the seeds of layers such as Dropout. A table is a `TableRows`."""
    known = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    seeds = [variable for variable in model.variables if id(variable) not in known]
    return _by_table([*model.weights, *seeds])


def optimizer_arrays(optimizer: keras.Optimizer) -> list[Any]:
    return _by_table(optimizer.variables)


def _wrapped_by(optimizer: Any) -> list[Any]:
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", []))


def unwrapped(optimizer: Any) -> list[Any]:
    return [own for inner in _wrapped_by(optimizer) for own in unwrapped(inner)] or [optimizer]


def optimizer_kind(optimizer: Any) -> str:
    inner = _wrapped_by(optimizer)
    return type(optimizer).__name__ + (
        f"({', '.join(map(optimizer_kind, inner))})" if inner else ""
    )


def table_name(entry: Any) -> str | None:
    return entry.span.section.name if isinstance(entry, TableRows) else None
