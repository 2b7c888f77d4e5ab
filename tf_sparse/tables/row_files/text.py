"""The text of word2vec, fastText and GloVe: a line for each id, with the numbers of its row.

A first line may give the count and the width. Lines are split as bytes, at ASCII white space only,
because published vocabularies have words with every other kind.
"""

import codecs
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from tf_sparse.tables.pieces import piece_length, pieces
from tf_sparse.tables.row_files.base import Part, Reading, Rows, shown

LONGEST_LINE = 16 << 20
# The ids of so many lines say whether a file has strings or integers.
_SAMPLE = 1000
_HEADER = re.compile(rb"\s*(\d{1,19})\s+(\d{1,19})\s*")
# As a program prints one. "007" and "+7" are names, which must not become the key 7.
_INTEGER = re.compile(rb"0|-?[1-9]\d{0,19}")
# Ids that have been through an array of floats, as under `np.savetxt`. They are not words either.
_FLOAT = re.compile(rb"-?\d+\.\d+(e[-+]\d+)?")


def write(rows: Rows, stream: IO[bytes], has_header: bool) -> None:
    # Nine digits tell any two float32 apart. A lone number has its point, unlike a header's width.
    numbers = b" %#.9g" if rows.shape[1] == 1 else b" %.9g" * rows.shape[1]
    columns = b" %s\n" % b" ".join(_column_numbers(rows.shape[1]))  # which `read` would refuse
    line = (b"%s" if rows.are_strings else b"%d") + numbers + b"\n"
    stream.write(b"%d %d\n" % rows.shape if has_header else b"")
    for ids, values in rows.pieces:
        if rows.are_strings:
            _check_words(rows, ids)
        # As Python's objects, a row takes some 32 times the memory.
        for part in pieces(len(ids), 32, rows.shape[1]):
            some = slice(part.start, part.stop)
            pairs = zip(ids[some].tolist(), values[some].astype(np.float32).tolist(), strict=True)
            lines = b"".join(line % (name, *row) for name, row in pairs)
            stream.write(lines.replace(columns, b" 0.0" + columns[2:]))


def _column_numbers(width: int) -> list[bytes]:
    return [b"%d" % column for column in range(width)]


def _check_words(rows: Rows, strings: np.ndarray) -> None:
    rows.check_utf8(strings)
    for string in strings:
        if string.split() != [string]:
            raise rows.unfit(string, "in a text file it cannot be empty or have white space")


class _Block(NamedTuple):
    """Some lines that are not blank, and the number that each has in the file."""

    lines: list[bytes]
    numbers: Sequence[int]


def read(stream: IO[bytes], reading: Reading) -> Iterator[Part]:
    count, done = _stated_count(stream, reading), 0
    are_strings = reading.strings
    if are_strings is None:
        lines = (line for block in _blocks(stream, reading, count) for line in block.lines)
        words = [line.split(None, 1)[0] for line in itertools.islice(lines, _SAMPLE)]
        numbers = [word for word in words if _is_integer(word) or _FLOAT.fullmatch(word)]
        are_strings = 2 * len(numbers) < len(words)
    for block in _blocks(stream, reading, count):
        place = partial(_place, reading.path, block.numbers)
        words, rows = _parsed(block.lines, reading, place)
        yield Part(np.array(words, object) if are_strings else _integers(words, place), rows, place)
        done += len(words)
    if count not in (None, done):
        raise ValueError(
            f"The header of {reading.path} announces {count:,} rows, but {done:,} follow. If "
            "the file was cut or added to on purpose, correct that first line or remove it."
        )


def _place(path: str, numbers: Sequence[int], index: int) -> str:
    return f"Line {numbers[index]} of {path}"


def _stated_count(stream: IO[bytes], reading: Reading) -> int | None:
    """Returns the count in the file's header, if it has one."""
    first = next(_blocks(stream, reading, None), None)
    if first is None:
        raise ValueError(f"{reading.path} is empty, as a failed download or export leaves a file.")
    name, *fields = first.lines[0].split()
    if not _is_integer(name) and fields == _column_numbers(reading.width):
        raise ValueError(
            f"Line {first.numbers[0]} of {reading.path} has the numbers of the columns, as pandas "
            "writes them. Write the file with `header=False`. If it is a row, write 0 as 0.0."
        )
    if not (header := _HEADER.fullmatch(first.lines[0])):
        return None
    count, width = map(int, header.groups())
    if width == reading.width:
        reading.check_count(count)
        return count
    if reading.width == 1:  # so this is an id with its row
        return None
    raise reading.wrong_width(f"By the header of {reading.path}, each row", width)


def _blocks(stream: IO[bytes], reading: Reading, count: int | None) -> Iterator[_Block]:
    """Yields the file's lines from its start, less the header if that has stated a `count`."""
    stream.seek(0)
    if stream.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        stream.seek(0)
    first, skipped = 1, int(count is not None)
    while content := stream.read(piece_length()):
        rest = stream.readline(LONGEST_LINE)
        lines = (content + rest).splitlines()
        _check_text(lines, first, reading.path, len(rest) == LONGEST_LINE)
        numbers: Sequence[int] = range(first, first + len(lines))
        first += len(lines)
        if not all(stripped := list(map(bytes.strip, lines))):
            lines = list(filter(None, stripped))
            numbers = list(itertools.compress(numbers, stripped))
        if len(lines) > skipped:
            yield _Block(lines[skipped:], numbers[skipped:])
        if lines:
            skipped = 0


def _check_text(lines: list[bytes], first: int, path: str, is_cut: bool) -> None:
    if is_cut:
        raise ValueError(
            f"{path} has no line feed in the {LONGEST_LINE >> 20} MiB from line {first} on."
        )
    content = b"\n".join(lines)
    try:
        content.decode()
    except UnicodeDecodeError as error:
        number = first + content.count(b"\n", 0, error.start)
        raise ValueError(
            f"Line {number} of {path} is not UTF-8 text. Unpack a compressed file, convert another "
            "encoding with `iconv`, and have gensim save word2vec's binary format again with "
            "`binary=False`."
        ) from None


def _numbers(lines: Sequence[bytes]) -> np.ndarray | None:
    """Returns a row for each line, or None unless all are equally many numbers."""
    with contextlib.suppress(ValueError):
        return np.loadtxt(lines, np.float64, comments=None, ndmin=2, encoding="utf-8")
    return None


def _parsed(
    lines: list[bytes], reading: Reading, place: Callable[[int], str]
) -> tuple[list[bytes], np.ndarray]:
    """Returns each line's id and row. All lines go to NumPy at once, unless one is unusual."""
    pairs = [line.split(None, 1) for line in lines]
    if min(map(len, pairs)) == 2:
        rows = _numbers([pair[1] for pair in pairs])
        if rows is not None and rows.shape == (len(lines), reading.width):
            return [pair[0] for pair in pairs], rows
    one_by_one = [_parsed_line(line, reading, place(index)) for index, line in enumerate(lines)]
    return [word for word, _ in one_by_one], np.concatenate([row for _, row in one_by_one])


def _parsed_line(line: bytes, reading: Reading, place: str) -> tuple[bytes, np.ndarray]:
    """Takes a word with spaces, as GloVe has some, unless a part of it could be a number."""
    word, *fields = line.strip().rsplit(None, reading.width)
    surplus = word.split()[1:]
    row = _numbers([b" ".join(fields)]) if fields else None
    if row is None and (bad := [field for field in fields if _numbers([field]) is None]):
        raise ValueError(
            f"{place} has {shown(bad[0])} where a number should be. A line has an id and its "
            "numbers, with spaces between them, and the file has no title or names of columns."
        )
    if row is None or len(fields) < reading.width or any(_is_number(part) for part in surplus):
        raise reading.wrong_width(
            f"{place}, after {shown(word.split()[0])},", len(fields + surplus)
        )
    if surplus and word.startswith(b'"') and word.endswith(b'"'):
        raise ValueError(f"{place} has the quotes of a CSV file in {shown(word)}. Remove them.")
    return word, row


def _is_number(field: bytes) -> bool:
    with contextlib.suppress(ValueError):
        float(field)
        return True
    return False


def _is_integer(word: bytes) -> bool:
    return bool(_INTEGER.fullmatch(word)) and -(2**63) <= int(word) < 2**64


def _integers(words: list[bytes], place: Callable[[int], str]) -> np.ndarray:
    """Returns the ids as int64. As in a lookup, those from 2^63 on go by their bits."""
    if all(map(_INTEGER.fullmatch, words)):
        with contextlib.suppress(OverflowError):
            return np.fromiter(map(int, words), np.int64, len(words))
    for index in (index for index, word in enumerate(words) if not _is_integer(word)):
        raise ValueError(
            f"{place(index)} has the id {shown(words[index])}, which is not a plain integer of 64 "
            "bits. Write integer ids without a point. To read words, pass `strings=True` to a "
            "dynamic table, or a `vocabulary` of strings to a fixed one."
        )
    return np.array([int(word) % 2**64 for word in words], np.uint64).view(np.int64)
