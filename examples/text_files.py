"""Reads delimited text as people and spreadsheets save it."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from pathlib import Path


class TextError(ValueError):
    """The message names the cause, and the line if there is one."""


def lines_of(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise TextError("this is an archive or a workbook. Unpack it, or save it as CSV.")
    utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # No example needs to know what a letter in another encoding was, only that it stays itself.
    with path.open(encoding="utf-16" if utf16 else "utf-8-sig", errors="backslashreplace") as file:
        for line in file:
            yield line.strip("\x1a")


def rows_of(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise TextError(f"line {reader.line_num} is not CSV: {error}.") from None
