"""Pairs arrays that no name identifies, as far as their order and shapes leave no doubt."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_sparse.saving.manifest import Array

# Each saved array, with the model's that it goes into.
Pairs: TypeAlias = list[tuple[Array, Array]]


def fits(source: Array, array: Array) -> bool:
    """One of our tables, or its state, may have more rows than were saved. It may change dtype."""
    grew = (
        array.piece_rows
        and source.shape[1:] == array.shape[1:]
        and [] < source.shape[:1] < array.shape[:1]
    )
    floats = all(tf.as_dtype(each.dtype).is_floating for each in (source, array))
    casts = floats and (source.piece_rows or array.piece_rows)
    if source.keyed or array.keyed:  # whether the capacity is enough depends on the keys
        same_rows = source.keyed == array.keyed and source.shape[1:] == array.shape[1:]
        return same_rows and (source.dtype == array.dtype or floats)
    return bool((source.shape == array.shape or grew) and (source.dtype == array.dtype or casts))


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


def fit_in_order(saved: Sequence[Array], current: Sequence[Array]) -> bool:
    return len(saved) == len(current) and all(
        fits(*pair) and not names_differ(*pair) for pair in zip(saved, current, strict=True)
    )


def _size(table: Array) -> int:
    """Returns its `input_dim` or its capacity."""
    return sum(table.census.limits) if table.census else table.shape[0]


def could_have_moved(tables: Pairs) -> bool:
    """Whether a table of another size than was saved may really be another one of these.

    Tables of 20 and 50 rows fit into tables of 50 and 80. But they may not have grown: the first
    may have been dropped, and a third added.
    """
    for (source, table), (other_source, other) in itertools.permutations(tables, 2):
        if _size(source) != _size(table) and (fits(other_source, table) or fits(source, other)):
            other_changed = _size(other_source) != _size(other)
            if other_changed or _size(other) in (_size(source), _size(table)):
                return True
    return False


def _layers(arrays: Sequence[Array]) -> list[list[Array]]:
    by_layer = itertools.groupby(arrays, lambda array: array.path.rpartition("/")[0])
    return [list(weights) for _, weights in by_layer]


def by_variable_name(saved: Sequence[Array], current: Sequence[Array]) -> Pairs | None:
    """Pairs the weights of one layer with those of one saved layer. Otherwise it returns None."""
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
