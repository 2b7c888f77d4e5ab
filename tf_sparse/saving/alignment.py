"""Pairs arrays in order, around any that were added or dropped, as `diff` pairs lines."""

import difflib
from collections.abc import Callable, Hashable

from tf_sparse.saving.manifest import Array

Pairs = list[tuple[Array, Array]]


def aligned(saved: list[Array], own: list[Array]) -> Pairs:
    """Leaves out any pair that would be another if the lists were read from their other ends."""
    # The same kinds in the same order have only been reshaped, whatever shapes happen to recur.
    if [(a.is_named, _kind(a)) for a in saved] == [(a.is_named, _kind(a)) for a in own]:
        return _paired(saved, own)
    keys = _named_shape, _shape, _kind
    backwards = {(old.key, new.key) for old, new in _paired(saved[::-1], own[::-1], *keys)}
    return [
        (old, new) for old, new in _paired(saved, own, *keys) if (old.key, new.key) in backwards
    ]


def _kind(array: Array) -> Hashable:
    return "embeddings" if array.table else array.variable


def _shape(array: Array) -> Hashable:
    """The rows of a dynamic table differ from day to day."""
    return _kind(array), array.keyed, *array.shape[array.keyed :]


def _named_shape(array: Array) -> Hashable:
    return array.is_named, _shape(array)


def _paired(saved: list[Array], own: list[Array], *keys: Callable[[Array], Hashable]) -> Pairs:
    """Pairs the runs that agree in the first key, and the gaps between them by the other keys."""
    if not keys:
        return list(zip(saved, own, strict=True)) if len(saved) == len(own) else []
    before, after = list(map(keys[0], saved)), list(map(keys[0], own))
    pairs: Pairs = []
    for tag, i, j, k, m in difflib.SequenceMatcher(
        None, before, after, autojunk=False
    ).get_opcodes():
        pairs += _paired(saved[i:j], own[k:m], *(() if tag == "equal" else keys[1:]))
    return pairs
