"""Writes a table's ids and rows, a piece at a time, in formats that other programs read.

.npz          `ids`, as int64 or as bytes, and `rows`
.npy          the rows of the ids from 0 on
.vec, .txt    a line for each id, with its row; in `.vec`, after a line with the count and the width

Rows are float32 in all of them. No writer seeks, so each can write to any stream.
"""

import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from tf_sparse.tables.pieces import pieces

# Some ids, as int64 or as an object array of bytes, and the row of each.
IdsAndRows: TypeAlias = tuple[np.ndarray, np.ndarray]

# NumPy pads every string to the longest, so one of a megabyte would make a file of terabytes.
LONGEST_IN_NPZ = 1024


class Rows(NamedTuple):
    """What a file is to hold. Its `pieces` are read once."""

    table: str  # for messages
    shape: tuple[int, int]
    pieces: Iterable[IdsAndRows]
    is_range: bool  # whether the ids are 0, 1, 2 and so on, in that order
    are_strings: bool


Writer: TypeAlias = Callable[[Rows, IO[bytes]], None]


def writer_for(path: str, rows: Rows) -> Callable[[IO[bytes]], None]:
    """Returns a function that writes the rows in the format that the path's suffix names."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _WRITERS:
        raise ValueError(f"The name of {path} must end in one of {', '.join(_WRITERS)}.")
    if suffix == ".npy" and not rows.is_range:
        raise ValueError(
            f"The rows of '{rows.table}' need their keys, which {path} could not hold. Write an "
            ".npz file."
        )
    return partial(_WRITERS[suffix], rows)


def _write_header(stream: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)


def _write_npy(rows: Rows, stream: IO[bytes]) -> None:
    _write_header(stream, "<f4", rows.shape)
    for _, values in rows.pieces:
        stream.write(values.astype("<f4", copy=False).tobytes())


def _write_npz(rows: Rows, stream: IO[bytes]) -> None:
    """An archive has one array after the other, so the ids wait in a temporary file."""
    longest_by_piece: list[int] = []

    def setting_ids_aside(aside: IO[bytes]) -> Iterator[IdsAndRows]:
        for ids, values in rows.pieces:
            if not rows.is_range:
                lengths = _checked_lengths(rows, ids) if rows.are_strings else None
                np.save(aside, ids if lengths is None else lengths)
                aside.write(b"" if lengths is None else b"".join(ids))
                longest_by_piece.append(1 if lengths is None else int(lengths.max(initial=1)))
            yield ids, values

    with zipfile.ZipFile(stream, "w") as archive, tempfile.TemporaryFile() as aside:
        with archive.open("rows.npy", "w", force_zip64=True) as member:
            _write_npy(rows._replace(pieces=setting_ids_aside(aside)), member)
        aside.seek(0)
        dtype = f"|S{max(longest_by_piece, default=1)}" if rows.are_strings else "<i8"
        with archive.open("ids.npy", "w", force_zip64=True) as member:
            _write_header(member, dtype, rows.shape[:1])
            for ids in _ids_again(rows, aside, len(longest_by_piece), dtype):
                member.write(ids.tobytes())


def _ids_again(rows: Rows, aside: IO[bytes], count: int, dtype: str) -> Iterator[np.ndarray]:
    """Yields all ids in this dtype. Unless they are a range, `count` pieces were set aside."""
    for part in pieces(rows.shape[0]) if rows.is_range else []:
        yield np.arange(part.start, part.stop, dtype=dtype)
    for numbers in (np.load(aside) for _ in range(count)):
        if not rows.are_strings:
            yield numbers.astype(dtype, copy=False)
            continue
        for part in pieces(len(numbers), np.dtype(dtype).itemsize):
            yield np.array(list(map(aside.read, numbers[part.start : part.stop].tolist())), dtype)


def _checked_lengths(rows: Rows, strings: np.ndarray) -> np.ndarray:
    for string in strings:
        if len(string) > LONGEST_IN_NPZ:
            raise _unfit(rows, string, f"an .npz file takes at most {LONGEST_IN_NPZ:,} bytes")
        if string.endswith(b"\0"):
            raise _unfit(rows, string, "NumPy would drop the zero at its end")
    return np.fromiter(map(len, strings), np.int64, len(strings))


def _write_text(rows: Rows, stream: IO[bytes], has_header: bool) -> None:
    # Nine digits tell any two float32 apart.
    line = (b"%s" if rows.are_strings else b"%d") + b" %.9g" * rows.shape[1] + b"\n"
    stream.write(b"%d %d\n" % rows.shape if has_header else b"")
    for ids, values in rows.pieces:
        for string in ids if rows.are_strings else []:
            if string.split() != [string]:
                raise _unfit(rows, string, "in a text file it cannot be empty or have white space")
        # As Python's objects, a row takes some 32 times the memory.
        for part in pieces(len(ids), 32, rows.shape[1]):
            some = slice(part.start, part.stop)
            pairs = zip(ids[some].tolist(), values[some].astype(np.float32).tolist(), strict=True)
            stream.write(b"".join(line % (name, *row) for name, row in pairs))


def _unfit(rows: Rows, string: bytes, reason: str) -> ValueError:
    shown = f"{string[:60]!r}{'...' * (len(string) > 60)}"
    return ValueError(
        f"The string {shown} of '{rows.table}' cannot be written: {reason}. Choose another format, "
        "or write the keys in place of the strings."
    )


_WRITERS: dict[str, Writer] = {
    ".npz": _write_npz,
    ".npy": _write_npy,
    ".vec": partial(_write_text, has_header=True),
    ".txt": partial(_write_text, has_header=False),
}
