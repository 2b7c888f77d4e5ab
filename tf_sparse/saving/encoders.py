"""Notices when preprocessing would send old values to other rows, and finds those weights."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras import models
from tf_sparse.compat.keras.models import layers_after, vocabulary_of
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.collection import DistEmbeddingCollection
from tf_sparse.saving.contents import Contents
from tf_sparse.saving.manifest import Array, Encoder
from tf_sparse.saving.names import named_layers
from tf_sparse.saving.order import is_table

_LOOKUP_SETTINGS = ("num_oov_indices", "mask_token", "oov_method", "salt")
# For each kind of layer, the attributes that decide a value's id. TextVectorization has a lookup.
_SETTINGS = {
    keras.layers.Hashing: ("num_bins", "salt", "mask_value"),
    keras.layers.HashedCrossing: ("num_bins",),
    keras.layers.Discretization: ("bin_boundaries",),
    keras.layers.StringLookup: _LOOKUP_SETTINGS,
    keras.layers.IntegerLookup: _LOOKUP_SETTINGS,
}


# The layers from the model down to one of its layers, both included.
_Way: TypeAlias = list[keras.Layer]


class _Current:
    """One of the model's encoders, which are the layers that turn raw values into ids."""

    def __init__(self, layer: keras.Layer, kind: type, given: list[str], names: list[str]) -> None:
        self.layer, self.names = layer, names
        self.name = "/".join(dict.fromkeys([*given, layer.name]))
        self._has_vocabulary = _SETTINGS[kind] is _LOOKUP_SETTINGS
        values = {name: np.array(getattr(layer, name, None)).tolist() for name in _SETTINGS[kind]}
        self._settings = f"{kind.__name__} {json.dumps(values, default=repr)}"

    def fingerprint(self, most: int = tf.int64.max) -> Encoder:
        """Returns the settings, and a hash of the tokens whose ids are below `most`."""
        size, total = 0, 0
        if self._has_vocabulary and (vocabulary := vocabulary_of(self.layer)):
            tokens, ids = (tf.boolean_mask(part, vocabulary[1] < most) for part in vocabulary)
            total = hash_of_pairs(tokens, tf.bitcast(ids, tf.uint8))
            size = int(ids.numpy().max(initial=-1)) + 1
        return Encoder(self.name, self.names, self._settings, size, f"{total:016x}")

    def change_since(self, saved: Encoder) -> str | None:
        """Says how the layer now gives old values other ids, or returns None if it does not."""
        if saved.settings != self._settings:
            return f"was {saved.settings}, and is now {self._settings}"
        if self.fingerprint(saved.vocabulary_size).vocabulary_hash != saved.vocabulary_hash:
            return "has a vocabulary that does not begin with the saved one"
        return None


def hash_of_pairs(keys: tf.Tensor, value_bytes: tf.Tensor) -> int:
    """Returns the sum of the pairs' hashes, because a hash table gives them in any order."""
    pairs = tf.concat([tf.fingerprint(keys), value_bytes], 1)
    return int(tf.fingerprint(pairs).numpy().view("<u8").sum())


def _encoders(model: keras.Model) -> list[_Current]:
    names_by_layer = {id(layer): names for layer, names in named_layers(model)}
    found = {
        id(layer): _Current(layer, kind, names, names or _next_names(layer, names_by_layer))
        for layer, names in named_layers(model)
        for kind in _SETTINGS
        if isinstance(layer, kind) and not getattr(layer, "invert", False)
    }
    return list(found.values())


def _next_names(layer: keras.Layer, names_by_layer: dict[int, list[str]]) -> list[str]:
    """Returns names for an unnamed layer: in a functional model, those of the table it feeds."""
    for later in layers_after(layer):
        if isinstance(later, TableLayer | keras.layers.Embedding):
            return [*names, "<input>"] if (names := names_by_layer.get(id(later))) else []
    return []


def fingerprints(model: keras.Model) -> list[Encoder]:
    return [encoder.fingerprint() for encoder in _encoders(model)]


def changes(saved: Sequence[Encoder], model: keras.Model) -> Iterator[tuple[keras.Layer, str]]:
    """Yields each layer that has changed, and says how.

    Layers go by name, and the rest in order, unless some were added or dropped.
    """
    old_rest, new_rest, pairs = list(saved), _encoders(model) if saved else [], []

    def pair_off(belong_together: Callable[[Encoder, _Current], bool]) -> None:
        for old in list(old_rest):
            if match := next((new for new in new_rest if belong_together(old, new)), None):
                pairs.append((old, match))
                old_rest.remove(old)
                new_rest.remove(match)

    pair_off(lambda old, new: old.layers == new.names != [])
    if len(old_rest) != len(new_rest):
        pair_off(lambda old, new: not new.change_since(old))
    pair_off(lambda old, new: True)
    for old, new in pairs:
        if change := new.change_since(old):
            yield new.layer, f"Layer '{new.name}' {change}"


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
