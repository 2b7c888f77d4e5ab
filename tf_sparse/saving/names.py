"""The names that users gave to layers. Those that Keras makes up differ from run to run."""

import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

import keras

from tf_sparse.compat.keras.models import all_layers, child_layers, default_name
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.collection import DistEmbeddingCollection
from tf_sparse.layers.embedding import DistEmbedding
from tf_sparse.saving.manifest import Array
from tf_sparse.tables.shard import Shard


def _is_made_up(name: str, defaults: Collection[str]) -> bool:
    """Whether it is a default name, perhaps numbered, or with `Bidirectional`'s direction."""
    stem = re.sub(r"^(forward|backward)_", "", name)
    return any(n in defaults or re.sub(r"_\d+$", "", n) in defaults for n in (name, stem))


def given_name(layer: keras.Layer) -> str | None:
    """Returns the layer's name if a user chose it, and None if Keras did."""
    return None if _is_made_up(layer.name, [default_name(type(layer))]) else layer.name


def named_layers(model: keras.Layer) -> Iterator[tuple[keras.Layer, list[str]]]:
    """Yields each layer, once for each way to it, with the given names on that way.

    A `Dense` in a model that is called "tower" gets ["tower"], or if it is called "top" itself,
    ["tower", "top"]. The outermost model's name does not count.
    """
    yield model, []
    for child in child_layers(model):
        given = [child.name] if given_name(child) else []
        yield from ((layer, given + names) for layer, names in named_layers(child))


def given_names(model: keras.Model) -> dict[int, list[str]]:
    """Returns the given names by each variable's `id`. A shared one has those of all its ways."""
    ways = defaultdict(list)
    for layer, names in named_layers(model):
        inner = {id(variable) for child in child_layers(layer) for variable in _named(child)}
        for variable in (v for v in _named(layer) if id(v) not in inner):
            # A layer may also hold another's weight.
            made_it = variable.path.split("/")[-2:-1] == [layer.name]
            ways[id(variable)].append((made_it, names[::-1]))
    result, hints = {}, _class_hints(model)
    for key, found in ways.items():
        backwards = [names for made_it, names in found if made_it] or [names for _, names in found]
        levels = zip(*backwards, strict=False)
        common = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
        result[key] = [level[0] for level in common][::-1] or hints.get(key, [])
    return result


def _named(layer: keras.Layer) -> list[keras.Variable]:
    """Returns its variables, less those that a subclass adds to ours: checkpoints name none."""
    ours = (inner for inner in all_layers(layer) if isinstance(inner, TableLayer))
    added = {id(w) for inner in ours for w in inner.weights if not isinstance(w, Shard)}
    return [variable for variable in layer.variables if id(variable) not in added]


def _class_hints(model: keras.Model) -> dict[int, list[str]]:
    """Returns names such as "<user_tower>" for the variables of the only layer of a user's class.

    Such a layer's name may well be a given one that looks like Keras's default.
    """
    layers = [layer for layer in all_layers(model) if layer is not model]
    counts = Counter(map(type, layers))
    return {
        id(variable): [f"<{default_name(type(layer))}>"]
        for layer in reversed(layers)  # so that the outermost wins
        if counts[type(layer)] == 1
        and type(layer).__module__.split(".")[0] not in ("keras", "tf_sparse")
        for variable in _named(layer)
    }


def named_by_path(arrays: Sequence[Array], model: keras.Model) -> list[Array]:
    """Returns the arrays with `layers` taken from their paths, as version 1 stored no more."""
    stock = (kind for kind in vars(keras.layers).values() if isinstance(kind, type))
    kinds = {*stock, *map(type, all_layers(model)), DistEmbedding, DistEmbeddingCollection}
    defaults = set(map(default_name, kinds))

    def names(array: Array) -> list[str]:
        layer = [name for name in array.path.split("/")[-2:-1] if not _is_made_up(name, defaults)]
        return [*layer, array.table] if array.table else layer

    return [dataclasses.replace(array, layers=names(array)) for array in arrays]
