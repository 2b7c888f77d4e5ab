"""Ad impressions in Criteo's layout: a label, 13 counts and 26 categories, any of them empty."""

import itertools
import math
import re
import sys
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
from text_files import TextError, lines_of, rows_of

COUNTS, CATEGORIES = 13, 26
COLUMNS = [
    "label",
    *(f"i{i + 1}" for i in range(COUNTS)),
    *(f"c{i + 1}" for i in range(CATEGORIES)),
]
SEPARATORS = ("\t", ",", ";", "|")
# How far down a header or the first impression may be.
PREAMBLE_LINES = 30
# Several times a line's length, so that the start of a huge file can be read without the rest.
LINE_BYTES = 2048
# Digits in groups, such as 1,382, are not taken: they may as well be a fraction.
NUMBER = re.compile(r"[-+]?\d+([.,]0{1,2}|(\.\d+)?[eE]\+?\d{1,2})?")


class Clicks(NamedTuple):
    labels: np.ndarray
    counts: np.ndarray  # NaN where empty
    categories: np.ndarray  # strings, as objects: `fit` takes no other array of them


def generate(examples: int, seed: int = 0) -> Clicks:
    """Made-up impressions whose clicks follow two counts, a few categories and a pair of them."""
    random = np.random.default_rng(seed)
    sizes = np.geomspace(5, 100_000, CATEGORIES).astype(int)
    categories = random.zipf(1.2, (examples, CATEGORIES)) % sizes
    counts = np.floor(random.lognormal(1, 1.5, (examples, COUNTS)))
    effects = [random.normal(size=size)[ids] for size, ids in zip(sizes, categories.T, strict=True)]
    logits = (
        0.5 * sum(effects[::4]) + effects[1] * effects[2] + np.log1p(counts[:, :2]) @ [0.5, -0.5]
    )
    labels = random.logistic(size=examples) < logits - np.mean(logits) - 1.5
    counts[random.random(counts.shape) < 0.1] = np.nan
    words = np.array([f"{number:08x}" for number in range(sizes.max())], object)[categories]
    return Clicks(labels.astype("float32"), counts.astype("float32"), words)


def _header_columns(cells: list[str]) -> list[int] | None:
    names = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
    if len(set(names) & set(COLUMNS)) < len(COLUMNS) / 2:
        return None
    if wrong := [name.upper() for name in COLUMNS if names.count(name) != 1]:
        raise TextError(f"the header must have each of {', '.join(wrong)} exactly once.")
    return [names.index(name) for name in COLUMNS]


def _layout(preamble: list[str]) -> tuple[str, list[int], int, int]:
    """The separator, where each of COLUMNS is, the cells in a line, and the first line of data."""
    for number, line in enumerate(preamble, 1):
        for separator in SEPARATORS:
            for _, cells in rows_of([line], separator):
                if columns := _header_columns(cells):
                    return separator, columns, len(cells), number + 1
                if len(cells) > COUNTS and any(map(NUMBER.fullmatch, cells[:COUNTS])):
                    return separator, list(range(len(COLUMNS))), len(COLUMNS), number
    raise TextError(
        "found no impressions. Expected a label, 13 counts and 26 categories on each line, in that "
        "order or under the header Label, I1 to I13 and C1 to C26."
    )


def _number(cell: str) -> float | None:
    value = float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else math.inf
    return value if abs(value) < 1e30 else None


def _read(path: Path, limit: int) -> Clicks:
    lines = lines_of(path, min((PREAMBLE_LINES + limit) * LINE_BYTES, path.stat().st_size))
    preamble = list(itertools.islice(lines, PREAMBLE_LINES))
    separator, columns, width, first = _layout(preamble)
    labels, counts = array("f"), array("f")
    categories: list[str] = []
    for number, cells in rows_of(itertools.chain(preamble, lines), separator):
        if number < first or not any(cells) or (cells[0][:1] == "#" and not any(cells[COUNTS:])):
            continue
        if len(cells) <= max(columns) or any(cells[width:]):
            raise TextError(f"line {number} has {len(cells)} columns, but {width} were expected.")
        label, *fields = (cells[column] for column in columns)
        if (value := _number(label)) not in (0, 1):
            if _header_columns(cells) == columns:
                continue  # files joined end to end
            raise TextError(f"line {number}: the label {label!r} is neither 0 nor 1.")
        labels.append(value or 0)
        for index, cell in enumerate(fields[:COUNTS], 1):
            if (value := _number(cell) if cell else math.nan) is None:
                raise TextError(
                    f"line {number}: the count I{index}, {cell!r}, is not plainly a whole number. "
                    "Write it in digits alone, or leave it empty."
                )
            counts.append(value)
        categories.extend(map(sys.intern, fields[COUNTS:]))
        if len(labels) == limit:
            break
    if not labels:
        raise TextError("there is a header but no impressions.")
    words = np.array(categories, object).reshape(-1, CATEGORIES)
    return Clicks(np.array(labels), np.reshape(counts, (-1, COUNTS)), words)


def load(path: Path, limit: int) -> Clicks:
    """The first `limit` impressions."""
    try:
        return _read(path, limit)
    except (OSError, TextError) as error:
        raise TextError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
