"""What of a model is saved, in an order that follows its structure and not its names."""

from typing import Any

import keras

from tf_sparse.distribute.sharded_array import Shard, without_later_shards
from tf_sparse.distribute.workers import Workers


def workers_of(model: keras.Model) -> Workers | None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not model.built:
        raise ValueError(f"Model '{model.name}' has no weights yet. Call it on a batch first.")
    tables = [
        weight.array.replicas.workers for weight in model.weights if isinstance(weight, Shard)
    ]
    return next(filter(None, tables), None) or Workers.of(model.distribute_strategy)


def model_arrays(model: keras.Model) -> list[keras.Variable]:
    """The weights, and then the seeds of layers such as Dropout. A table is its first shard."""
    known = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    seeds = [variable for variable in model.variables if id(variable) not in known]
    return without_later_shards([*model.weights, *seeds])


def optimizer_arrays(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return without_later_shards(optimizer.variables)


def optimizer_kind(optimizer: Any) -> str:
    inner = (
        [optimizer.inner_optimizer]
        if hasattr(optimizer, "inner_optimizer")
        else getattr(optimizer, "optimizers", [])
    )
    return type(optimizer).__name__ + (
        f"({', '.join(map(optimizer_kind, inner))})" if inner else ""
    )


def whole_shape(variable: keras.Variable) -> tuple[int, ...]:
    return variable.array.shape if isinstance(variable, Shard) else tuple(variable.shape)
