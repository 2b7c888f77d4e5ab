"""Pairs arrays that no name identifies, as far as their order and shapes leave no doubt."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from tf_sparse.saving.manifest import Array

# Each saved array, with the model's that it goes into.
Pairs: TypeAlias = list[tuple[Array, Array]]


def names_differ(source: Array, array: Array) -> bool:
    """Whether users gave them different names. Gaining or losing a name is no difference."""
    if source.is_named != array.is_named:
        return False
    fewer, more = sorted((source.layers, array.layers), key=len)
    remaining = iter(more)
    return not all(name in remaining for name in fewer)


def is_table(array: Array) -> bool:
    """Whether it is one of our tables, or that of a stock `Embedding`."""
    return array.piece_rows is not None or array.variable == "embeddings"


def is_seed(array: Array) -> bool:
    return array.variable == "seed_generator_state"


def may_pair(source: Array, array: Array) -> bool:
    return source.fits(array) and not names_differ(source, array)


def fit_in_order(saved: Sequence[Array], current: Sequence[Array]) -> bool:
    return len(saved) == len(current) and all(map(may_pair, saved, current))


def could_have_moved(tables: Pairs) -> bool:
    """Whether a table of another size than was saved may really be another one of these.

    Tables of 20 and 50 rows fit into tables of 50 and 80. But they may not have grown: the first
    may have been dropped, and a third added.
    """
    for (source, table), (other_source, other) in itertools.permutations(tables, 2):
        suspect = other_source.size != other.size or other.size in (source.size, table.size)
        could_swap = other_source.fits(table) or source.fits(other)
        if source.size != table.size and suspect and could_swap:
            return True
    return False


def _layers(arrays: Sequence[Array]) -> list[list[Array]]:
    by_layer = itertools.groupby(arrays, lambda array: array.path.rpartition("/")[0])
    return [list(weights) for _, weights in by_layer]


def by_variable_name(saved: Sequence[Array], current: Sequence[Array]) -> Pairs | None:
    """Pairs one layer's weights by name. Returns None for several layers, or repeated names."""
    sources = {array.variable: array for array in saved}
    distinct = len(sources) + len({array.variable for array in current})
    if len(_layers(saved)) != 1 or len(_layers(current)) != 1 or distinct < len([*saved, *current]):
        return None
    return [(sources[array.variable], array) for array in current if array.variable in sources]


def by_shapes(saved: Sequence[Array], current: Sequence[Array]) -> Pairs:
    """Pairs layers whose weights have the same shapes, if both sides have equally many such."""
    groups: dict[Hashable, tuple[list[Array], list[Array]]] = defaultdict(lambda: ([], []))
    for side, arrays in enumerate((saved, current)):
        for layer in _layers(arrays):
            form = tuple((array.variable, array.dtype, *array.shape) for array in layer)
            groups[form][side].extend(layer)
    alike = (group for group in groups.values() if fit_in_order(*group))
    return [pair for group in alike for pair in zip(*group, strict=True)]
