"""Notices when a model's preprocessing would send old values to other rows than it did."""

import json
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras.models import layers_after, vocabulary_of
from tf_sparse.layers.base import TableLayer
from tf_sparse.saving.manifest import Encoder
from tf_sparse.saving.names import named_layers

_LOOKUP_SETTINGS = ("num_oov_indices", "mask_token", "oov_method", "salt")
# For each kind of layer, the attributes that decide a value's id. TextVectorization has a lookup.
_SETTINGS = {
    keras.layers.Hashing: ("num_bins", "salt", "mask_value"),
    keras.layers.HashedCrossing: ("num_bins",),
    keras.layers.Discretization: ("bin_boundaries",),
    keras.layers.StringLookup: _LOOKUP_SETTINGS,
    keras.layers.IntegerLookup: _LOOKUP_SETTINGS,
}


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
