"""What each field of a manifest may hold, in each version."""

import itertools
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

Rule = Callable[[Any], object]

# The names of the folders that hold the bundles, by version.
GENERATIONS = {1: re.compile(r"data-[0-9a-f]{32}"), 2: re.compile(r"tf_sparse-[0-9a-f]{32}")}
GENERATIONS[3] = GENERATIONS[2]


def _text(value: object) -> bool:
    return isinstance(value, str)


def _integer(least: int) -> Rule:
    return lambda value: type(value) is int and least <= value <= tf.int64.max


def _optional(rule: Rule) -> Rule:
    return lambda value: value is None or rule(value)


def _list(rule: Rule) -> Rule:
    return lambda value: isinstance(value, list) and all(map(rule, value))


def _record(value: object) -> bool:
    return isinstance(value, dict)


def _dtype(value: object) -> bool:
    try:
        return isinstance(value, str) and tf.as_dtype(value).name == value
    except (TypeError, ValueError):
        return False


_MANIFEST: dict[str, Rule] = {
    "format": _text,
    "version": _integer(1),
    "generation": _text,
    "model": _list(_record),
    "optimizer": _list(_record),
    "optimizer_kind": _optional(_text),
    "epoch": _optional(_integer(0)),
}
_ARRAY: dict[str, Rule] = {
    "key": _text,
    "name": _text,
    "dtype": _dtype,
    "shape": _list(_integer(0)),
    "piece_rows": _optional(_integer(1)),
    "shards": _integer(1),
    "boundaries": _optional(_list(_integer(0))),
    "table": _optional(_text),
    "parts": _optional(_integer(1)),
}
_OPTIMIZER: dict[str, Rule] = {
    "kind": _text,
    **dict.fromkeys(["attribute", "name"], _optional(_text)),
    "weights": _list(_text),
    "arrays": _integer(0),
}
_ENCODER: dict[str, Rule] = {
    "name": _text,
    "layers": _list(_text),
    "settings": _text,
    "vocabulary_size": _integer(0),
    "vocabulary_hash": _text,
}
_CENSUS: dict[str, Rule] = {
    "seed": _integer(tf.int64.min),
    **dict.fromkeys(["clock", "admitted", "expired", "evicted"], _integer(0)),
    **dict.fromkeys(["limits", "held", "waiting"], _list(_integer(0))),
}
_SCORE: dict[str, Rule] = {
    "monitor": _text,
    "value": lambda value: isinstance(value, float),
    "mode": lambda value: value in ("min", "max"),
}
_SHIPMENT: dict[str, Rule] = {
    **dict.fromkeys(["export", "started", "number"], _integer(0)),
    "checksum": _integer(tf.int64.min),
    "model_name": _optional(_text),
    **dict.fromkeys(["forms", "keys", "names", "layers"], _list(_text)),
    "arrays": _list(_record),
    "ended": _list(_integer(0)),
    "lengths": _list(_integer(-1)),
    "constants": _list(lambda pair: _list(_text)(pair) and len(pair) == 2),
}
_SHIPPED_ARRAY: dict[str, Rule] = {
    "tables": _list(_integer(0)),
    "encoding": _text,
    "tracked": lambda value: isinstance(value, bool),
}
_MANIFESTS = {
    1: _MANIFEST,
    2: {
        **_MANIFEST,
        "encoders": _list(_record),
        "score": _optional(_record),
        "shipments": _list(_record),
        "checksum": _text,
    },
}
_ARRAYS = {
    1: _ARRAY,
    2: {
        **_ARRAY,
        "layers": _list(_text),
        "weight": _optional(_text),
        "slot": _optional(_text),
        "keyed": lambda value: isinstance(value, bool),
        "census": _optional(_record),
    },
}
_DEFAULTS = {1: {"table": None, "parts": None}, 2: {"keyed": False, "census": None}}

_MANIFESTS[3] = {**_MANIFESTS[2], "optimizers": _list(_record), "run": _optional(_text)}
del _MANIFESTS[3]["optimizer_kind"]
_ARRAYS[3], _DEFAULTS[3] = _ARRAYS[2], {}


def problems(content: dict[str, Any]) -> Iterator[str]:
    """Take only the first: each check relies on those before it."""
    version = content.get("version")
    if type(version) is not int or version not in _MANIFESTS:
        yield f"`version` cannot be {reprlib.repr(version)}"
        return
    yield from _fields(
        ({"shipments": []} if version > 1 else {}) | content, _MANIFESTS[version], ""
    )
    if not GENERATIONS[version].fullmatch(content["generation"]):
        yield f"`generation` cannot be {reprlib.repr(content['generation'])}"
    if version < 3 and bool(content["optimizer"]) != bool(content["optimizer_kind"]):
        yield "`optimizer` and `optimizer_kind` contradict each other"
    for index, entry in enumerate(content.get("optimizers", [])):
        yield from _fields(entry, _OPTIMIZER, f"optimizers[{index}].")
    for part in ("model", "optimizer"):
        for index, array in enumerate(content[part]):
            place = f"{part}[{index}]."
            array = _DEFAULTS[version] | array
            yield from _fields(array, _ARRAYS[version], place)
            yield from _contradictions(array, f"{part}{index}", place)
            yield from _census_problems(array, part, place)
    for index, encoder in enumerate(content.get("encoders", [])):
        yield from _fields(encoder, _ENCODER, f"encoders[{index}].")
    for index, shipment in enumerate(content.get("shipments", [])):
        shipment = {"constants": [], "names": [], "layers": [], "ended": []} | shipment
        yield from _fields(shipment, _SHIPMENT, f"shipments[{index}].")
        for array in shipment["arrays"]:
            yield from _fields(array, _SHIPPED_ARRAY, f"shipments[{index}].arrays.")
    if content.get("score") is not None:
        yield from _fields(content["score"], _SCORE, "score.")


def _fields(record: dict[str, Any], rules: Mapping[str, Rule], place: str) -> Iterator[str]:
    yield from (f"`{place}{name}` is no known field" for name in record if name not in rules)
    for name, rule in rules.items():
        if name not in record:
            yield f"`{place}{name}` is missing"
        elif not rule(record[name]):
            yield f"`{place}{name}` cannot be {reprlib.repr(record[name])}"


def _census_problems(array: dict[str, Any], part: str, place: str) -> Iterator[str]:
    census, keyed = array.get("census"), array.get("keyed", False)
    if (census is not None) != (keyed and part == "model") or (keyed and not array["boundaries"]):
        yield f"`{place}keyed` contradicts its `census` or its `boundaries`"
    if census is not None:
        yield from _fields(census, _CENSUS, f"{place}census.")
        held = [stop - start for start, stop in itertools.pairwise(array["boundaries"])]
        if census["held"] != held or {len(census["limits"]), len(census["waiting"])} != {len(held)}:
            yield f"`{place}census` does not describe its shards"


def _contradictions(array: dict[str, Any], key: str, place: str) -> Iterator[str]:
    shape, shards, cuts = array["shape"], array["shards"], array["boundaries"]
    if array["key"] != key:
        yield f"`{place}key` must be {key!r}"
    if array.get("table") and not array["name"].endswith(f"/{array['table']}"):
        yield f"`{place}name` does not end with its `table`"
    if array["piece_rows"] is None:
        if shards != 1 or cuts is not None:
            yield f"`{place}piece_rows` is null, but the array has shards"
    elif not shape or array.get("parts"):
        yield f"`{place}piece_rows` must be null for a scalar or a residual"
    elif cuts is not None:
        ascend = all(start <= stop for start, stop in itertools.pairwise(cuts))
        if len(cuts) != shards + 1 or cuts[0] != 0 or cuts[-1] != shape[0] or not ascend:
            yield f"`{place}boundaries` do not cut {shape[0]} rows into {shards} shards"
