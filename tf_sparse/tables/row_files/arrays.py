"""NumPy's files. An .npz file has `ids` and `rows`, and an .npy file the rows of the ids from 0 on.

`np.load` would read an archive's arrays whole, so NumPy reads only their headers here.
"""

import contextlib
import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO

import numpy as np

from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.row_files.base import ID_ELEMENTS, IdsAndRows, Part, Reading, Rows, row_place

# NumPy pads every string to the longest, so one of a megabyte would make a file of terabytes.
LONGEST_IN_NPZ = 1024


def _write_header(stream: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)


def write_npy(rows: Rows, stream: IO[bytes]) -> None:
    _write_header(stream, "<f4", rows.shape)
    for _, values in rows.pieces:
        stream.write(values.astype("<f4", copy=False).tobytes())


def write_npz(rows: Rows, stream: IO[bytes]) -> None:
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
            write_npy(rows._replace(pieces=setting_ids_aside(aside)), member)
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
            raise rows.unfit(string, f"an .npz file takes at most {LONGEST_IN_NPZ:,} bytes")
        if string.endswith(b"\0"):
            raise rows.unfit(string, "NumPy would drop the zero at its end")
    return np.fromiter(map(len, strings), np.int64, len(strings))


class _Array:
    """An array in NumPy's format, which is read from front to back. `name` is for messages."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.stream, self.name, form = stream, name, np.lib.format
        try:
            is_first = form.read_magic(stream) == (1, 0)
            read_header = form.read_array_header_1_0 if is_first else form.read_array_header_2_0
            self.shape, self._is_by_column, self.dtype = read_header(stream)
        except (ValueError, tokenize.TokenError) as error:
            raise ValueError(f"{name} is not an array as `np.save` writes one: {error}") from None
        if self.dtype.hasobject:
            raise ValueError(
                f"{name} holds Python's objects, which only unpickling could read. Save strings "
                "with `.astype(str)`, and a column of vectors with `np.stack`."
            )

    def _next(self, *shape: int) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if len(content := self.stream.read(size)) < size:
            raise ValueError(f"{self.name} is cut short: it has less than its shape {self.shape}.")
        values = np.frombuffer(content, self.dtype).reshape(shape)
        return values.astype(self.dtype.newbyteorder("="), copy=False)

    def read(self, elements: int) -> Iterator[np.ndarray]:
        """Yields the rows in pieces, for which each counts as so many elements."""
        count, *row_shape = self.shape
        if self._is_by_column and row_shape:
            yield from self._transposed(elements)
        else:
            yield from (self._next(len(part), *row_shape) for part in pieces(count, elements))
            self._check_end()

    def _check_end(self) -> None:
        if self.stream.read(1):
            raise ValueError(f"{self.name} has more than its shape {self.shape}. Save one array.")

    def _transposed(self, elements: int) -> Iterator[np.ndarray]:
        """Reads Fortran's order, which a pandas frame has, by seeking each column's part."""
        with contextlib.ExitStack() as stack:
            if isinstance(self.stream, zipfile.ZipExtFile):  # which seeks by reading from its start
                member, self.stream = self.stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(member, self.stream)
                self.stream.seek(0)
            (count, width), start = self.shape, self.stream.tell()
            for part in pieces(count, elements):
                rows = np.empty((len(part), width), self.dtype.newbyteorder("="))
                for column in range(width):
                    self.stream.seek(start + (column * count + part.start) * self.dtype.itemsize)
                    rows[:, column] = self._next(len(part))
                yield rows
            self._check_end()


def _rows_in(stream: IO[bytes], name: str, reading: Reading) -> _Array:
    rows = _Array(stream, name)
    if len(rows.shape) != 2 or rows.dtype.kind not in "fiu":
        raise ValueError(
            f"{name} must be a matrix of real numbers, but is {rows.dtype} of shape {rows.shape}."
        )
    if rows.shape[1] != reading.width:
        raise reading.wrong_width(f"Each row of {name}", rows.shape[1])
    reading.check_count(rows.shape[0])
    return rows


def read_npy(stream: IO[bytes], reading: Reading) -> Iterator[Part]:
    done = 0
    for rows in _rows_in(stream, reading.path, reading).read(reading.width + ID_ELEMENTS):
        yield Part(np.arange(done, done + len(rows)), rows, partial(row_place, reading.path, done))
        done += len(rows)


def read_npz(stream: IO[bytes], reading: Reading) -> Iterator[Part]:
    try:
        with zipfile.ZipFile(stream) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if not {"ids.npy", "rows.npy"} <= set(archive.namelist()):
                raise ValueError(
                    f"{reading.path} needs the arrays `ids` and `rows`, but has {names}. Write it "
                    "with `np.savez(path, ids=ids, rows=rows)`."
                )
            with archive.open("ids.npy") as ids, archive.open("rows.npy") as rows:
                yield from _paired(ids, rows, reading)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"{reading.path} is damaged, or is not an .npz file: {error}") from None


def _paired(of_ids: IO[bytes], of_rows: IO[bytes], reading: Reading) -> Iterator[Part]:
    rows = _rows_in(of_rows, f"`rows` in {reading.path}", reading)
    ids, done = _Array(of_ids, f"`ids` in {reading.path}"), 0
    if ids.shape != rows.shape[:1] or (ids.dtype.kind not in "iuSU" and rows.shape[0]):
        raise ValueError(
            f"{ids.name} must have an integer or a string for each of the {rows.shape[0]:,} rows, "
            f"but is {ids.dtype} of shape {ids.shape}."
        )
    elements = reading.width + ID_ELEMENTS + ids.dtype.itemsize // 4
    for some, values in zip(ids.read(elements), rows.read(elements), strict=True):
        some = some.astype(object) if some.dtype.kind in "SU" else some
        yield Part(some, values, partial(row_place, reading.path, done))
        done += len(some)
