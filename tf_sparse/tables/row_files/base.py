"""What the formats' writers are given, and what their readers are asked for and yield."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

# Some ids, as integers or as an object array of strings, and the row of each.
IdsAndRows: TypeAlias = tuple[np.ndarray, np.ndarray]

# In a piece of a bounded size, an id with the work on it counts as this many elements.
ID_ELEMENTS = 16


class Rows(NamedTuple):
    """What a file is to hold. Its `pieces` are read once, and have int64 or bytes as ids."""

    table: str  # for messages
    shape: tuple[int, int]
    pieces: Iterable[IdsAndRows]
    is_range: bool  # whether the ids are 0, 1, 2 and so on, in that order
    are_strings: bool

    def unfit(self, string: bytes, reason: str) -> ValueError:
        return ValueError(
            f"The string {shown(string)} of '{self.table}' cannot be written: {reason}. Choose "
            "another format, or write the keys in place of the strings."
        )

    def check_utf8(self, strings: np.ndarray) -> None:
        for string in strings:
            try:
                string.decode()
            except UnicodeDecodeError:
                raise self.unfit(string, "this format takes only UTF-8") from None


class Reading(NamedTuple):
    """What a table asks of a file."""

    path: str
    table: str  # for messages
    width: int
    strings: bool | None  # whether the ids in text are strings; None leaves that to their looks
    check_count: Callable[[int], None]  # is given the number of rows, if the file begins with it

    def wrong_width(self, subject: str, width: int) -> ValueError:
        return ValueError(
            f"{subject} has {width:,} number{'s' * (width != 1)}, but '{self.table}' has "
            f"output_dim={self.width}."
        )


class Part(NamedTuple):
    """Some of a file's ids and rows. The rows have the right width, and any real dtype."""

    ids: np.ndarray
    rows: np.ndarray
    place: Callable[[int], str]  # says where one of them is, as in "Line 7 of words.txt"


def row_place(path: str, first: int, index: int) -> str:
    return f"Row {first + index} (counted from 0) of {path}"


def shown(value: object) -> str:
    """Returns an id or a field for a message, and cuts a long one short."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return f"{value[:60]!r}{'...' * (len(value) > 60)}" if isinstance(value, str) else str(value)
