"""Decides which saved array goes into which of a model's, without reading or writing any."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

import tensorflow as tf

from tf_sparse.saving.alignment import aligned
from tf_sparse.saving.manifest import Array

K = TypeVar("K", bound=Hashable)

_FOR_WEIGHTS = "Pass skip_mismatch=True to load the rest, and leave those as they are."
_FOR_OPTIMIZER = "For the weights alone, pass optimizer=False or load before `compile`."
_FOR_STATE = f"{_FOR_OPTIMIZER} With skip_mismatch=True, the state that fits is loaded too."
_MOST_NAMED = 20


class Matching:
    def __init__(self, skip_mismatch: bool) -> None:
        self.skip_mismatch = skip_mismatch
        self.sources: dict[str, Array] = {}  # the saved array, by the key of the model's
        self.reasons: dict[str, str] = {}  # why one of the model's is not loaded, by its key
        self.remarks: dict[str, str] = {}  # what was left out of a saved array, by its key
        self.renamed: list[str] = []
        self._problems: list[str] = []

    def match_weights(self, saved: Sequence[Array], own: Sequence[Array]) -> None:
        """Goes by the names that users gave, and for the rest by order."""
        saved_groups, own_groups = (
            _grouped(arrays, lambda a: tuple(a.layers)) for arrays in (saved, own)
        )
        by_name = set()
        for saved_names, own_names in _same_names(saved_groups, own_groups):
            self._match_in_order(saved_groups[saved_names], own_groups[own_names], by_name=True)
            by_name |= {id(a) for a in saved_groups[saved_names] + own_groups[own_names]}
        # A collection's table goes only to one of its own name.
        saved_rest, own_rest = (
            _grouped([a for a in arrays if id(a) not in by_name], lambda a: a.table)
            for arrays in (saved, own)
        )
        for table in {**own_rest, **saved_rest}:
            self._match_in_order(saved_rest[table], own_rest[table], by_name=False)
        self._raise_problems(_FOR_WEIGHTS)

    def match_state(
        self, saved: Sequence[Array], own: Sequence[Array], trained: Collection[str]
    ) -> None:
        """State follows its weight. `trained` has the keys of the model's that are not frozen."""
        available = {(array.weight, array.slot): array for array in saved}
        with_state = {array.weight for array in saved if not array.parts} - {None}
        for array in own:
            source = self.sources.get(array.weight or "")
            if array.weight and source is None:
                self.reasons[array.key] = "its weight was not loaded"
            elif found := available.pop((source.key if source else None, array.slot), None):
                self._pair(found, array)
            elif source and with_state and source.key not in with_state:
                self.reasons[array.key] = "its weight was frozen"
            elif array.parts or _is_learning_rate(array):  # compression may begin at any time
                self.reasons[array.key] = "it is not in the checkpoint"
            else:
                self._missing(array)
        still_trained = {source.key for key, source in self.sources.items() if key in trained}
        for array in available.values():
            if array.weight in still_trained or not (array.weight or _is_learning_rate(array)):
                self._left_over(array)
        self._raise_problems(_FOR_STATE)

    def refuse_state(self, own: Sequence[Array], saved_kind: str | None, own_kind: str) -> None:
        self._problems.append(f"It has the state of {saved_kind}, but the model has {own_kind}.")
        self.reasons |= {array.key: f"the checkpoint is of {saved_kind}" for array in own}
        self._raise_problems(_FOR_OPTIMIZER)

    def _match_in_order(self, saved: list[Array], own: list[Array], by_name: bool) -> None:
        if len(saved) == len(own) and not self.skip_mismatch:
            pairs = list(zip(saved, own, strict=True))
        else:
            pairs = aligned(saved, own)
            if not by_name and len(saved) != len(own):  # order cannot say what was renamed
                pairs = [pair for pair in pairs if not _names_differ(*pair)]
        for source, array in pairs:
            if by_name or not _names_differ(source, array):
                self._pair(source, array)
            elif self.skip_mismatch:
                self.reasons[array.key] = f"the checkpoint has '{source.full_name}' in its place"
            else:
                self.renamed.append(f"'{source.full_name}' into '{array.full_name}'")
                self._pair(source, array)
        paired = {id(array) for pair in pairs for array in pair}
        unused = [array for array in saved if id(array) not in paired]
        for array in (array for array in own if id(array) not in paired):
            self._missing(array)
            if any(s.shape == array.shape and not _names_differ(s, array) for s in unused):
                self.reasons[array.key] = "its place among the saved arrays is unclear: name it"
        for array in unused:
            self._left_over(array)

    def _pair(self, source: Array, array: Array) -> None:
        if _fits(source, array):
            self.sources[array.key] = source
            return
        saved = _described(source)
        self.reasons[array.key] = f"the checkpoint has {saved}"
        self._problems.append(
            f"'{array.full_name}' is {_described(array)}, but the "
            f"checkpoint has '{source.full_name}' in its place, which is {saved}."
        )

    def _missing(self, array: Array) -> None:
        self.reasons[array.key] = "it is not in the checkpoint"
        self._problems.append(f"'{array.full_name}' is not among the checkpoint's arrays.")

    def _left_over(self, array: Array) -> None:
        self._problems.append(
            f"The checkpoint's '{array.full_name}' is not among the model's arrays."
        )

    def _raise_problems(self, remedy: str) -> None:
        if self._problems and not self.skip_mismatch:
            lines, more = self._problems[:_MOST_NAMED], len(self._problems) - _MOST_NAMED
            lines += [f"There are {more} more like these."] if more > 0 else []
            raise ValueError(
                "\n  ".join(["The checkpoint does not fit the model.", *lines]) + f"\n{remedy}"
            )


def _grouped(arrays: Sequence[Array], key: Callable[[Array], K]) -> dict[K, list[Array]]:
    groups = defaultdict(list)
    for array in arrays:
        groups[key(array)].append(array)
    return groups


def _same_names(
    saved: Collection[tuple[str, ...]], own: Collection[tuple[str, ...]]
) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Pairs equal names, and then those of a layer that has moved into or out of a named model."""
    equal = [(names, names) for names in own if names and names in saved]
    moved = [
        (old, new)
        for old in (names for names in saved if names and names not in own)
        for new in (names for names in own if names and names not in saved)
        if old[-len(new) :] == new or new[-len(old) :] == old
    ]
    olds, news = [old for old, _ in moved], [new for _, new in moved]
    return equal + [(old, new) for old, new in moved if olds.count(old) == news.count(new) == 1]


def _names_differ(source: Array, array: Array) -> bool:
    """For arrays that were not matched by name. Gaining or losing a name is no difference."""
    both = bool(source.layers and array.layers) and source.is_named == array.is_named
    return both and source.layers != array.layers


def _described(array: Array) -> str:
    if array.keyed:
        return f"{array.dtype} rows by key, of shape {tuple(array.shape[1:])}"
    return f"{array.dtype} of shape {tuple(array.shape)}"


def _fits(source: Array, array: Array) -> bool:
    """One of our tables, or its state, may have more rows than were saved. It may change dtype."""
    grew = (
        array.piece_rows
        and source.shape[1:] == array.shape[1:]
        and [] < source.shape[:1] < array.shape[:1]
    )
    floats = all(tf.as_dtype(own.dtype).is_floating for own in (source, array))
    casts = floats and (source.piece_rows or array.piece_rows)
    if source.keyed or array.keyed:  # whether the capacity is enough depends on the keys
        same_rows = source.keyed == array.keyed and source.shape[1:] == array.shape[1:]
        return same_rows and (source.dtype == array.dtype or floats)
    return bool((source.shape == array.shape or grew) and (source.dtype == array.dtype or casts))


def _is_learning_rate(array: Array) -> bool:
    """A schedule has none."""
    return array.weight is None and array.variable == "learning_rate"
