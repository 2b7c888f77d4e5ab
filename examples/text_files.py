"""Reads delimited text as people and spreadsheets save it."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer


class TextError(ValueError):
    """The message names the cause, and the line if there is one."""


def lines_of(path: Path, most_bytes: int = -1, encodings: list[str] | None = None) -> Iterator[str]:
    with path.open("rb") as file:
        text = charset_normalizer.from_bytes(file.read(most_bytes), cp_isolation=encodings).best()
    if text is None:
        raise TextError(
            "this is not text. If it is an archive or a workbook, unpack it or save it as CSV."
        )
    return io.StringIO(str(text).rstrip("\x1a"), newline=None)


def rows_of(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise TextError(f"line {reader.line_num} is not CSV: {error}.") from None
