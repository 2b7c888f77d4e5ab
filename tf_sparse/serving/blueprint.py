"""Describes all that decides a model's answers but its weights' values, and refuses a change.

Each layer gets a hash of each of its options. Layers are numbered in the order in which a walk
from the outputs meets them, and weights by their positions in the shipment, so names that Keras
makes up do not matter. Neither do sharding, capacity and whatever acts only in training.
"""

import dataclasses
import hashlib
import inspect
import json
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras import models, wiring
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.layers.collection import DistEmbeddingCollection, order_of_features, wiring_of
from tf_sparse.layers.feature import Feature, options_for
from tf_sparse.saving import encoders
from tf_sparse.saving.manifest import Shipment
from tf_sparse.saving.names import given_name
from tf_sparse.saving.shipments import Identity, identity_of
from tf_sparse.serving.sources import sources_of
from tf_sparse.serving.user_code import UserCode, function_of, is_users
from tf_sparse.tables.shard import Shard

# Options of stock layers that do not change what a server answers.
_IDLE = re.compile(
    r"name|dtype|autocast|trainable|weights|seed|momentum|unroll|use_cudnn|l1|l2"
    r"|synchronized|flash_attention|rate|noise_shape|stddev"
    r"|(\w+_)?(dropout|dropout_rate|initializer|regularizer|constraint)"
)
_LOOKUPS = keras.layers.StringLookup | keras.layers.IntegerLookup
# Another Python compiles the same code otherwise.
_CODE = f"code in Python {sys.version_info.major}.{sys.version_info.minor}"


def describe(model: keras.Model, weights: Sequence[Identity]) -> list[str]:
    """Returns a JSON text for each layer. `weights` are in the order of the shipment."""
    walk = _Walk(model, weights)
    return [json.dumps(walk.entry(layer)) for layer in walk.layers]  # which grow meanwhile


def constant_hashes(model: keras.Model) -> list[list[str]]:
    """Returns the name of each table and each layer with a vocabulary or statistics, and a hash."""
    found: list[tuple[str, object]] = [
        (encoder.name, (encoder.settings, encoder.vocabulary_hash))
        for encoder in encoders.fingerprints(model)
    ]
    for layer in models.all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            statistics = [np.asarray(part).tolist() for part in (layer.mean, layer.variance)]
            found.append((layer.name, statistics))
    for source in sources_of(model):
        table = source.tables.options[source.table]
        found.append((source.name, (table.combiner, table.mask_zero, table.out_of_range)))
    return [[name, _hash(repr(value).encode(), digits=16)] for name, value in found]


def check_unchanged(shipment: Shipment, layers: Sequence[str], model: keras.Model) -> None:
    """Raises if the model, which `layers` describe, is not the one that was exported.

    A shipment that an older version began has only `constant_hashes`, until its next change file.
    """
    options = _changed_options(shipment.layers, layers)
    if names := list(options) or _changed_constants(shipment.constants, model):
        details = "".join(f" In '{name}': {', '.join(keys)}." for name, keys in options.items())
        raise ValueError(
            f"The vocabulary, statistics or options of {names} have changed since the export."
            f"{details} A change file holds only weights. Call tf_sparse.export again."
        )


def _changed_constants(exported: Sequence[Sequence[str]], model: keras.Model) -> list[str]:
    """Returns the names whose hashes have changed. Only a name that the user gave is matched."""
    current = constant_hashes(model)
    made_up = {layer.name for layer in models.all_layers(model) if not given_name(layer)}
    given = {name for name, _ in current if made_up.isdisjoint(name.split("/"))}
    gone = Counter(digest for _, digest in exported) - Counter(digest for _, digest in current)
    return [
        name
        for name, digest in exported
        if [name, digest] not in current and (digest in gone or name in given)
    ]


def _changed_options(old: Sequence[str], new: Sequence[str]) -> dict[str, list[str]]:
    """Returns the options that differ between two descriptions, by their layers' names.

    An option that only one has does not count, since another version of Keras may have added it.
    """
    before, after = ([json.loads(text) for text in texts] for texts in (old, new))
    same_layers = [entry["kind"] for entry in before] == [entry["kind"] for entry in after]
    found: dict[str, list[str]] = {}
    for was, now in zip(before, after, strict=False):
        options = [key for key, value in now.items() if was.get(key, value) != value]
        if options := [key for key in options if key != "name"]:
            found[now["name"]] = ["kind"] if "kind" in options else options
            if not same_layers:
                break  # since the later ones have other numbers
    return found


class _Walk:
    """Describes layers one by one, and appends to `layers` each new one that they refer to."""

    def __init__(self, model: keras.Model, weights: Sequence[Identity]) -> None:
        self.layers: list[keras.Operation] = [model]
        self._numbers = {id(model): 0}
        self._positions = {identity: position for position, identity in enumerate(weights)}

    def _number_of(self, layer: keras.Operation) -> int:
        if id(layer) not in self._numbers:
            self._numbers[id(layer)] = len(self.layers)
            self.layers.append(layer)
        return self._numbers[id(layer)]

    def entry(self, layer: keras.Operation) -> dict[str, str]:
        """Returns a layer's name, its stock class, and the hash of each of its options."""
        code = UserCode(layer)
        plain = partial(self._plain, code=code)
        stock = next(kind for kind in type(layer).__mro__ if not is_users(kind))
        if isinstance(layer, TableLayer):
            options = dict(self._table_options(layer))
        elif ends := wiring.ends_of(layer):
            options = {"connections": self._connections(*ends, plain)}
        else:
            options = {name: plain(value) for name, value in _stock_options(layer, stock)}
        if function := function_of(type(layer).call):
            code.add(function)
        for name, value in sorted(code.values.items()):
            if name not in ("name", "built"):
                options[name] = plain(value)
        options[_CODE] = plain(code.instructions)
        if isinstance(layer, keras.Layer):
            options |= self._contents(layer)
        hashes = {key: _hash(json.dumps(value).encode()) for key, value in options.items()}
        return {**hashes, "name": layer.name, "kind": stock.__name__}

    def _contents(self, layer: keras.Layer) -> dict[str, object]:
        """Returns the numbers of a layer's children and weights, and its compute dtype."""
        children = [
            c for c in models.child_layers(layer) if not isinstance(c, keras.layers.InputLayer)
        ]
        if isinstance(layer, keras.Sequential):
            numbers = list(map(self._number_of, layer.layers))
        else:
            children.sort(key=lambda child: given_name(child) or "")
            numbers = sorted(map(self._number_of, children))
        weights = (identity_of(weight) for weight in layer.weights if not isinstance(weight, Shard))
        positions = sorted(self._positions.get(weight, -1) for weight in weights)
        return {"layers": numbers, "weights": positions, "dtype": layer.compute_dtype}

    def _table_options(self, layer: TableLayer) -> Iterator[tuple[str, object]]:
        """Yields for each feature which table it reads, and the options that shape its output."""
        tables = tables_of(layer)
        features = [[name, name] for name in tables.options]
        is_collection = isinstance(layer, DistEmbeddingCollection)
        if isinstance(layer, DistEmbeddingCollection):
            config = wiring_of(layer)
            features = config["features"]
            yield "output", config["output"]
            if order := order_of_features(layer):
                yield "order of the features", order
        for name, *arguments in features if tables.stacks else []:
            feature = Feature(*arguments)
            table = options_for(feature, tables.options[feature.table])
            subject = f" of feature '{name}'" if is_collection else ""
            span = tables.find(feature.table)[1]
            yield f"table{subject}", self._positions.get(identity_of(span))
            for option in ("combiner", "mask_zero", "out_of_range"):
                yield option + subject, getattr(table, option)

    def _connections(self, inputs: Any, outputs: Any, plain: Callable[[Any], object]) -> object:
        """Lists each call that the outputs depend on, with where its arguments come from."""
        named = {id(t): _input_name(path, t) for path, t in keras.tree.flatten_with_path(inputs)}
        calls: list[Any] = []
        numbers: dict[int, int] = {}

        def source(value: Any) -> object:
            if not isinstance(value, keras.KerasTensor):
                return value
            if id(value) in named:
                return f"input {named[id(value)]}"
            call, place = wiring.origin_of(value)
            if numbers.setdefault(id(call), len(calls)) == len(calls):
                calls.append(call)
            return f"output {place} of call {numbers[id(call)]}"

        listed = [plain(keras.tree.map_structure(source, outputs))]
        for call in calls:  # which grow meanwhile
            operation, positional, keywords = wiring.parts_of(call)
            given = [positional, {k: value for k, value in keywords.items() if value is not None}]
            listed.append(plain([operation, keras.tree.map_structure(source, given)]))
        return listed

    def _plain(self, value: Any, code: UserCode) -> object:
        """Returns a form for JSON that is the same in each process. Functions join `code`."""
        plain = partial(self._plain, code=code)
        if isinstance(value, keras.Operation):
            return ["layer", self._number_of(value)]
        if isinstance(value, keras.Variable):
            return ["weight", self._positions.get(identity_of(value))]
        if isinstance(value, tf.lookup.StaticHashTable):
            keys, values = value.export()
            return encoders.hash_of_pairs(keys, tf.fingerprint(values))
        if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
            value = value.numpy()
        if isinstance(value, np.ndarray) and value.size > 1 and value.dtype != object:
            return [value.shape, _hash(value.tobytes())]
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, str | int | float | None):
            return int(value) if isinstance(value, float) and value.is_integer() else value
        if isinstance(value, bytes | range | tf.DType | np.dtype) or value is ...:
            return repr(value)
        if isinstance(value, slice):
            return plain([value.start, value.stop, value.step])
        if isinstance(value, set | frozenset):
            return sorted(map(repr, map(plain, value)))
        if isinstance(value, list | tuple):
            return [plain(item) for item in list(value)]
        if isinstance(value, Mapping):
            return [[repr(key), plain(value[key])] for key in _keys_in_use(value, code.words)]
        if isinstance(value, Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
            return plain({n: getattr(value, n) for n in code.words if hasattr(value, n)})
        if isinstance(value, partial):
            return plain([value.func, value.args, value.keywords])
        if function := function_of(value):
            code.add(function)
            return "a function"
        return getattr(value, "__name__", "") if inspect.isroutine(value) else ""


def _stock_options(layer: keras.Operation, stock: type) -> Iterator[tuple[str, object]]:
    """Yields the options of a layer's stock class that can change an answer, and its vocabulary.

    `get_config` would fail on some layers, and has a lambda's file and line in it.
    """
    for name, value in models.constructor_attributes(layer, stock).items():
        if not _IDLE.fullmatch(name):
            yield name, value.numpy() if isinstance(value, tf.Variable) else value
    if isinstance(layer, _LOOKUPS) and (pairs := models.vocabulary_of(layer)):
        yield "vocabulary", encoders.hash_of_pairs(pairs[0], tf.fingerprint(pairs[1]))


def _keys_in_use(mapping: Mapping[Any, Any], words: Collection[str]) -> list[Any]:
    """Returns the keys that the code mentions, or all of them if it mentions none."""
    return sorted([key for key in mapping if key in words] or mapping, key=repr)


def _input_name(path: Sequence[object], tensor: keras.KerasTensor) -> object:
    """Returns an input's key in a dict, or the name that the user gave it, or else its place."""
    has_key = any(isinstance(step, str) for step in path)
    is_made_up = re.match(r"input_layer(_\d+)?$|keras_tensor", tensor.name)
    return path if has_key or is_made_up else tensor.name


def _hash(content: bytes, digits: int = 12) -> str:
    return hashlib.sha256(content).hexdigest()[:digits]
