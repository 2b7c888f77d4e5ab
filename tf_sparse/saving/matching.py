"""Decides which saved array goes into which of a model's, and reports that. It opens no file."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from tf_sparse.saving import order, slots
from tf_sparse.saving.manifest import Array

K = TypeVar("K", bound=Hashable)
_Names: TypeAlias = tuple[str, ...]  # the given names of a layer and of the models around it

_FOR_WEIGHTS = "Pass skip_mismatch=True to load the rest, and leave those as they are."
_FOR_OPTIMIZER = "For the weights alone, pass optimizer=False."
_FOR_STATE = f"{_FOR_OPTIMIZER} With skip_mismatch=True, the state that fits is loaded too."
_FOR_NAMES = (
    "To name or rename a layer, load the checkpoint into the model as it was saved but with no "
    "name on that layer, or with a name where it had none, and save that."
)
_FOR_IDS = (
    "Build that layer with the saved settings and vocabulary, and only append to the vocabulary."
)
_MOST_NAMED = 20


class Matching:
    """The pairs found so far. Unless it may `skip_mismatch`, any problem raises a ValueError."""

    def __init__(self, skip_mismatch: bool) -> None:
        self.skip_mismatch = skip_mismatch
        self.sources: dict[str, Array] = {}  # the saved array, by the key of the model's
        self.reasons: dict[str, str] = {}  # why one of the model's is not loaded, by its key
        self.notes: dict[str, str] = {}  # what the report says of a saved array, by its key
        self._problems: list[str] = []
        self._remedies: dict[str, None] = {}

    def match_weights(
        self, saved: Sequence[Array], current: Sequence[Array], other_ids: Mapping[str, str]
    ) -> None:
        """Pairs weights by the names that users gave, and the rest by order.

        `other_ids` says, by the key of a weight, why its ids now mean something else.
        """
        saved_groups, groups = (_grouped(a, lambda a: tuple(a.layers)) for a in (saved, current))
        by_name = set()
        for saved_names, names in _same_names(saved_groups, groups):
            self._match_group(saved_groups[saved_names], groups[names], by_name=True)
            by_name |= {id(a) for a in saved_groups[saved_names] + groups[names]}
        # A collection's table goes only to one of the same name.
        saved_rest, rest = (
            _grouped([a for a in arrays if id(a) not in by_name], lambda a: a.table)
            for arrays in (saved, current)
        )
        for table in [*filter(None, {**rest, **saved_rest}), None]:
            self._match_group(saved_rest[table], rest[table], by_name=False)
        for array in current:
            if array.key in other_ids and self.sources.pop(array.key, None) is not None:
                self.reasons[array.key] = change = other_ids[array.key]
                problem = f"{change}, so old ids would read other rows of '{array.full_name}'."
                self._add_problem(problem, _FOR_IDS)
        self._raise_problems(_FOR_WEIGHTS)

    def match_state(
        self, saved: Sequence[Array], current: Sequence[Array], trained: Collection[str]
    ) -> None:
        """Pairs one optimizer's state by weight and slot. `trained` has its weights' keys."""
        outside = [[a for a in arrays if slots.is_outside(a)] for arrays in (saved, current)]
        if [(a.slot, a.shape) for a in outside[0]] == [(a.slot, a.shape) for a in outside[1]]:
            for pair in zip(*outside, strict=True):
                self._pair(*pair)
        else:
            reason = "its variable is not in the model"
            self.notes |= {array.key: reason for array in outside[0]}
            self.reasons |= {array.key: reason for array in outside[1]}
        available = {(a.weight, a.slot): a for a in saved if not slots.is_outside(a)}
        with_state = {array.weight for array in saved if not array.parts} - {None}
        for array in (array for array in current if not slots.is_outside(array)):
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

    def refuse_state(self, problem: str) -> None:
        """Reports a problem that keeps a whole optimizer's state from being loaded."""
        self._add_problem(problem)
        self._raise_problems(_FOR_OPTIMIZER)

    def _match_group(self, saved: list[Array], current: list[Array], by_name: bool) -> None:
        """Pairs arrays that have the same names, or else those that no name has matched."""
        tables = [[a for a in arrays if order.is_table(a)] for arrays in (saved, current)]
        table_pairs = list(zip(*tables, strict=False))
        weights = ([a for a in arrays if not order.is_seed(a)] for arrays in (saved, current))
        # Without a name, only the order of a whole model that fits can tell which table is which.
        trusted = order.fit_in_order(*weights) and len(tables[0]) == len(tables[1])
        trusted &= by_name or not self._problems or all(a.table for a in current)
        trusted = trusted and not order.could_have_moved(table_pairs)
        if trusted and order.fit_in_order(saved, current):
            pairs = list(zip(saved, current, strict=True))
        elif by_name and (in_layer := order.by_variable_name(saved, current)) is not None:
            pairs = in_layer
        else:
            others = ([a for a in arrays if not order.is_table(a)] for arrays in (saved, current))
            is_alone = by_name and len(tables[0]) == len(tables[1]) == 1
            pairs = (table_pairs if trusted or is_alone else []) + order.by_shapes(*others)
            self._explain_order(saved, current)
        for pair in pairs:
            self._pair(*pair)
        paired = {id(array) for pair in pairs for array in pair}
        unused = [array for array in saved if id(array) not in paired]
        for array in (array for array in current if id(array) not in paired):
            if any(order.may_pair(source, array) for source in unused):
                self.reasons[array.key] = "its place among the saved arrays is unclear: name it"
                self._add_problem(
                    f"No name tells which saved array is '{array.full_name}', and the model has "
                    "changed too much for their order to tell.",
                    _FOR_NAMES,
                )
            else:
                self._missing(array)
        for array in unused:
            self._left_over(array)

    def _explain_order(self, saved: list[Array], current: list[Array]) -> None:
        """Names the arrays that stand in each other's place, and cannot be paired."""
        for source, array in zip(saved, current, strict=True) if len(saved) == len(current) else []:
            if order.names_differ(source, array):
                self._add_problem(
                    f"The checkpoint has '{source.full_name}' in place of '{array.full_name}', and "
                    "different names are never paired.",
                    _FOR_NAMES,
                )
            elif not source.fits(array):
                self._add_problem(_misfit(source, array))

    def _pair(self, source: Array, array: Array) -> None:
        if source.fits(array):
            self.sources[array.key] = source
        else:
            self.reasons[array.key] = f"the checkpoint has {source.description}"
            self._add_problem(_misfit(source, array))

    def _missing(self, array: Array) -> None:
        self.reasons[array.key] = "it is not in the checkpoint"
        self._add_problem(f"'{array.full_name}' is not among the checkpoint's arrays.")

    def _left_over(self, array: Array) -> None:
        self._add_problem(f"The checkpoint's '{array.full_name}' is not among the model's arrays.")

    def _add_problem(self, problem: str, remedy: str | None = None) -> None:
        self._problems.append(problem)
        if remedy:
            self._remedies[remedy] = None

    def _raise_problems(self, remedy: str) -> None:
        if self._problems and not self.skip_mismatch:
            problems = list(dict.fromkeys(self._problems))
            lines, more = problems[:_MOST_NAMED], len(problems) - _MOST_NAMED
            lines += [f"There are {more} more like these."] if more > 0 else []
            listed = "\n  ".join(["The checkpoint does not fit the model.", *lines])
            raise ValueError("\n".join([listed, *self._remedies, remedy]))


def _grouped(arrays: Sequence[Array], key: Callable[[Array], K]) -> dict[K, list[Array]]:
    groups = defaultdict(list)
    for array in arrays:
        groups[key(array)].append(array)
    return groups


def _same_names(
    saved: Collection[_Names], current: Collection[_Names]
) -> list[tuple[_Names, _Names]]:
    """Pairs equal names, and then those of a layer that has moved into or out of a named model."""
    equal = [(names, names) for names in current if names and names in saved]
    moved = [
        (old, new)
        for old in (names for names in saved if names and names not in current)
        for new in (names for names in current if names and names not in saved)
        if old[-len(new) :] == new or new[-len(old) :] == old
    ]
    olds, news = [old for old, _ in moved], [new for _, new in moved]
    return equal + [(old, new) for old, new in moved if olds.count(old) == news.count(new) == 1]


def _misfit(source: Array, array: Array) -> str:
    return (
        f"'{array.full_name}' is {array.description}, but the checkpoint has "
        f"'{source.full_name}' in its place, which is {source.description}."
    )


def _is_learning_rate(array: Array) -> bool:
    """Whether it is a learning rate, which an optimizer with a schedule does not have."""
    return array.weight is None and array.variable == "learning_rate"


class LoadReport:
    """What `load_checkpoint` returns. It prints as a table, with the reason for each skip.

    Attributes:
        loaded: The names of the model's and its optimizer's arrays that were loaded.
        skipped: The names of those that were left as they were.
        unused: The names of the checkpoint's arrays that went nowhere.

    Example:
        >>> import keras, tf_sparse
        >>> def make_model(name):
        ...     table = tf_sparse.DistEmbedding(10, 4, name=name)
        ...     return keras.Sequential([keras.Input((), dtype="int64"), table], name="m")
        >>> tf_sparse.save_checkpoint(make_model("users"), "saved")
        >>> report = tf_sparse.load_checkpoint(make_model("items"), "saved", skip_mismatch=True)
        >>> report.loaded, report.skipped, report.unused
        ([], ['m/items/embeddings'], ['m/users/embeddings'])
    """

    def __init__(
        self, matching: Matching, saved: Sequence[Array], current: Sequence[Array]
    ) -> None:
        sources, used = matching.sources, {source.key for source in matching.sources.values()}
        loaded = [(a.full_name, _note(a, matching)) for a in current if a.key in sources]
        skipped = [(a.full_name, matching.reasons[a.key]) for a in current if a.key not in sources]
        unused = [(a.full_name, matching.notes.get(a.key, "")) for a in saved if a.key not in used]
        self._lines = {"loaded": loaded, "skipped": skipped, "unused": unused}
        self.loaded, self.skipped, self.unused = (
            [name for name, _ in lines] for lines in self._lines.values()
        )

    def __repr__(self) -> str:
        lines = [("array", "outcome", "note")]
        lines += [(name, key, note) for key, found in self._lines.items() for name, note in found]
        width = max(len(name) for name, _, _ in lines)
        return "\n".join(f"{a:{width}}  {b:7}  {c}".rstrip() for a, b, c in lines)


def _note(array: Array, matching: Matching) -> str:
    """Says how a loaded array of the model differs from the saved one."""
    source = matching.sources[array.key]
    renamed = f"from '{source.full_name}'" if source.name != array.name else ""
    cast = f"cast from {source.dtype}" if source.dtype != array.dtype else ""
    return ", ".join(filter(None, [renamed, matching.notes[source.key], cast]))
