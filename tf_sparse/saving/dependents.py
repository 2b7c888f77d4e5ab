"""Finds the weights whose rows are chosen by the ids that a preprocessing layer makes."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import keras

from tf_sparse.compat.keras import models
from tf_sparse.layers.collection import DistEmbeddingCollection
from tf_sparse.saving.contents import Contents
from tf_sparse.saving.manifest import Array
from tf_sparse.saving.order import is_table

# The layers from the model down to one of its layers, both included.
_Way: TypeAlias = list[keras.Layer]


def weights_fed_by(encoder: keras.Layer, model: keras.Model, weights: Contents) -> list[Array]:
    """Returns the tables that take the encoder's ids or, if none does, the other weights that do.

    Only a functional model shows where an output goes. In any other, all its weights count.
    """
    tables: list[Array] = []
    others: list[Array] = []
    for way in _ways_to(encoder, [model]):
        reached: list[Array] = []
        for layer, parent in zip(way[::-1], way[-2::-1], strict=False):  # from the inside out
            if models.symbolic_inputs(parent) is not None and models.was_called_symbolically(layer):
                calls = models.first_with_weights_after(layer)
                found = [a for later, keys in calls for a in _weights_of(later, keys, weights)]
            else:
                found = [] if reached else _weights_of(parent, [], weights)
            reached += filter(is_table, found)
            others = others or found
        tables += reached
    return tables or others


def _ways_to(target: keras.Layer, way: _Way) -> Iterator[_Way]:
    """Yields each continuation of the way that ends at the target."""
    if way[-1] is target:
        yield way
    for child in models.child_layers(way[-1]):
        yield from _ways_to(target, [*way, child])


def _weights_of(layer: keras.Layer, features: Sequence[str], weights: Contents) -> list[Array]:
    """Returns a layer's weights. Of a collection, those are the tables of the `features`."""
    held = {id(variable) for variable in layer.weights}
    arrays = [array for array in weights.weights if id(weights.variables[array.key]) in held]
    if not (features and isinstance(layer, DistEmbeddingCollection)):
        return arrays
    tables = {table for name, table, *_ in layer.get_config()["features"] if name in features}
    return [array for array in arrays if array.table in tables]
