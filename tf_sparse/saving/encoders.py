"""Notices when a model's preprocessing would send old values to other rows than it did."""

import json
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.internals.models import vocabulary_of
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
    """One such layer of the model."""

    def __init__(self, layer: keras.Layer, kind: type, names: list[str]) -> None:
        self.layer, self.names = layer, names
        self._has_vocabulary = _SETTINGS[kind] is _LOOKUP_SETTINGS
        values = {name: np.array(getattr(layer, name, None)).tolist() for name in _SETTINGS[kind]}
        self._settings = f"{kind.__name__} {json.dumps(values, default=repr)}"

    def fingerprint(self, most: int = tf.int64.max) -> Encoder:
        """Covers the tokens whose ids are below `most`."""
        size, total = 0, np.uint64(0)
        if self._has_vocabulary and (vocabulary := vocabulary_of(self.layer)):
            tokens, ids = (tf.boolean_mask(own, vocabulary[1] < most) for own in vocabulary)
            # A sum, because the table gives its entries in any order.
            pairs = tf.concat([tf.fingerprint(tokens), tf.bitcast(ids, tf.uint8)], 1)
            total = tf.fingerprint(pairs).numpy().view("<u8").sum()
            size = int(ids.numpy().max(initial=-1)) + 1
        name = "/".join(dict.fromkeys([*self.names, self.layer.name]))
        return Encoder(name, self.names, self._settings, size, f"{total:016x}")

    def change_since(self, saved: Encoder) -> str | None:
        if saved.settings != self._settings:
            return f"was {saved.settings}, and is now {self._settings}"
        if self.fingerprint(saved.vocabulary_size).vocabulary_hash != saved.vocabulary_hash:
            return "has a vocabulary that does not begin with the saved one"
        return None


def _encoders(model: keras.Model) -> list[_Current]:
    found = {
        id(layer): _Current(layer, kind, names)
        for layer, names in named_layers(model)
        for kind in _SETTINGS
        if isinstance(layer, kind) and not getattr(layer, "invert", False)
    }
    return list(found.values())


def fingerprints(model: keras.Model) -> list[Encoder]:
    return [encoder.fingerprint() for encoder in _encoders(model)]


def changes(saved: Sequence[Encoder], model: keras.Model) -> Iterator[str]:
    """Layers go by their given names. Of the rest, those that have not changed find each other."""
    saved, current, pairs = list(saved), _encoders(model) if saved else [], []
    for by_name in (True, False):
        for unchanged in (True, False):
            for old in list(saved):
                named_alike = (c for c in current if not by_name or c.names == old.layers != [])
                new = next(
                    (c for c in named_alike if not (unchanged and c.change_since(old))), None
                )
                if new:
                    pairs += [] if unchanged else [(old, new)]
                    saved.remove(old)
                    current.remove(new)
    for old, new in pairs:
        yield f"Layer '{new.fingerprint(0).name}' {new.change_since(old)}"
