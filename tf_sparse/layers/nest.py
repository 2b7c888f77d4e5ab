"""The nest of dicts, lists and tuples in which a converted collection takes and gives features."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_KINDS = {kind.__name__: kind for kind in (OrderedDict, dict, list, tuple)}


@dataclass(frozen=True)
class Nest:
    """A dict, list or tuple of smaller nests, or one feature.

    A feature is named by its path: the `x` in `{"user": [w, x]}` is "user.1". Unlike `keras.tree`,
    this class keeps a dict's order, takes a list of ids for one value, and names what does not fit.
    """

    path: str
    kind: str | None = None  # None for a feature
    parts: tuple[tuple[str | int, "Nest"], ...] = ()

    @classmethod
    def of(cls, given: Any, path: str = "") -> "Nest":
        """Returns the structure of `given`. Raises if a Keras file could not hold it."""
        kind = next((name for name, kind in _KINDS.items() if isinstance(given, kind)), None)
        if kind is None:
            return cls(path)
        is_dict = isinstance(given, dict)
        if hasattr(given, "_fields") or (is_dict and not all(isinstance(k, str) for k in given)):
            raise ValueError(
                "Features may be nested in lists, plain tuples, and dicts whose keys are strings. "
                f"Received{_at(path)}: {_described(given)}"
            )
        items = given.items() if is_dict else enumerate(given)
        parts = ((key, cls.of(part, f"{path}.{key}" if path else str(key))) for key, part in items)
        return cls(path, kind, tuple(parts))

    def leaves_of(self, original: Any) -> Iterator[tuple[str, Any]]:
        """Yields each feature's name and value, from what this nest was made `of`."""
        if self.kind is None:
            yield self.path, original
        for key, part in self.parts:
            yield from part.leaves_of(original[key])

    def unpack(self, given: Any, subject: str, whole: bool = True) -> Iterator[tuple[str, Any]]:
        """Yields each feature's name and value. Unless `whole`, any part may be None or absent.

        `subject` begins the message, if `given` has another structure.
        """
        if given is None and not whole:
            return
        if self.kind is None:
            if given is None or isinstance(given, Mapping):
                raise self._misfit(given, subject)
            yield self.path, given
            return
        keys = [key for key, _ in self.parts]
        if issubclass(_KINDS[self.kind], dict):
            if not isinstance(given, Mapping) or not set(given) <= set(keys):
                raise self._misfit(given, subject)
            values = [given.get(key) for key in keys]
        else:
            if not isinstance(given, list | tuple) or len(given) != len(keys):
                raise self._misfit(given, subject)
            values = list(given)
        for (_, part), value in zip(self.parts, values, strict=True):
            yield from part.unpack(value, subject, whole)

    def pack(self, by_name: Mapping[str, Any]) -> Any:
        """Puts each feature's value in its place, and None where it has none."""
        if self.kind is None:
            return by_name.get(self.path)
        kind, items = _KINDS[self.kind], {key: part.pack(by_name) for key, part in self.parts}
        return kind(items if issubclass(kind, dict) else items.values())

    def _misfit(self, given: Any, subject: str) -> ValueError:
        expected = _described(self.pack({})) if self.kind else "a tensor"
        return ValueError(
            f"{subject} in the nest of its feature configs, which has {expected}{_at(self.path)}. "
            f"Received: {_described(given)}"
        )

    def as_config(self) -> list[Any]:
        """Returns the nest in lists alone, because Keras reads a meaning into some dicts."""
        return [self.path, self.kind, [[key, part.as_config()] for key, part in self.parts]]

    @classmethod
    def from_config(cls, config: list[Any]) -> "Nest":
        path, kind, parts = config
        return cls(path, kind, tuple((key, cls.from_config(part)) for key, part in parts))


def _at(path: str) -> str:
    return f" at '{path}'" if path else ""


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return "nothing" if value is None else type(value).__name__
