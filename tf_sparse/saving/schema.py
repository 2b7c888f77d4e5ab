"""Builds dataclasses from parsed JSON, and refuses whatever their annotations do not allow.

An annotation is a plain type, a dataclass, `list[T]`, `T | None`, or `Annotated[T, test]`, where
`test` is a function that the value must pass. An `int` must fit in 64 bits.
"""

import dataclasses
import reprlib
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeAlias, get_args, get_origin

# Returns a dataclass's fields that the JSON must not have, and those that it need not have.
Exemptions: TypeAlias = Callable[[type], tuple[Collection[str], Collection[str]]]


def build(kind: Any, value: Any, place: str, exemptions: Exemptions) -> Any:
    """Returns the value as an instance of `kind`, or raises a ValueError that names its `place`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if type(None) in arguments:
        return None if value is None else build(arguments[0], value, place, exemptions)
    if origin is Annotated:
        if arguments[1](result := build(arguments[0], value, place, exemptions)):
            return result
    elif origin is list and isinstance(value, list):
        return [build(arguments[0], v, f"{place}[{i}]", exemptions) for i, v in enumerate(value)]
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _build_record(kind, value, f"{place}." if place else "", exemptions)
    elif type(value) is kind and (kind is not int or -(2**63) <= value < 2**63):
        return value
    raise ValueError(f"`{place}` cannot be {reprlib.repr(value)}")


def _build_record(kind: Any, record: dict[str, Any], prefix: str, exemptions: Exemptions) -> Any:
    """Returns an instance of a dataclass, in which the fields that are absent have defaults."""
    unknown, optional = exemptions(kind)
    types = {f.name: f.type for f in dataclasses.fields(kind) if f.name not in unknown}
    for name in sorted(record.keys() - types):
        raise ValueError(f"`{prefix}{name}` is no known field")
    for name in sorted(types.keys() - record - set(optional)):
        raise ValueError(f"`{prefix}{name}` is missing")
    return kind(**{n: build(types[n], v, prefix + n, exemptions) for n, v in record.items()})
