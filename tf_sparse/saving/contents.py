"""What of a model is saved, in an order that follows its structure and not its names."""

from typing import Any, NamedTuple

import keras

from tf_sparse.distribute.layout import Section
from tf_sparse.distribute.sharded_array import Shard, without_later_shards
from tf_sparse.distribute.window import Window
from tf_sparse.distribute.workers import Workers


class TableRows(NamedTuple):
    """One table of a sharded array. It has the attributes of a variable that a manifest needs."""

    window: Window
    section: Section
    place: int  # among the array's tables
    path: str
    dtype: str
    shape: tuple[int, ...]


def _by_table(variables: list[keras.Variable]) -> list[Any]:
    entries: list[Any] = []
    for variable in without_later_shards(variables):
        if not isinstance(variable, Shard):
            entries.append(variable)
            continue
        sections = variable.array.layout.sections
        for place, (table, section) in enumerate(zip(variable.array.tables, sections, strict=True)):
            entries.append(
                TableRows(table, section, place, table.path, variable.dtype, table.shape)
            )
    return entries


def workers_of(model: keras.Model) -> Workers | None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not model.built:
        raise ValueError(f"Model '{model.name}' has no weights yet. Call it on a batch first.")
    tables = [
        weight.array.replicas.workers for weight in model.weights if isinstance(weight, Shard)
    ]
    return next(filter(None, tables), None) or Workers.of(model.distribute_strategy)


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
    return entry.section.name if isinstance(entry, TableRows) else None
