"""Chooses a format by a file's suffix, and opens or writes that file."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

import tensorflow as tf

from tf_sparse.tables import disk
from tf_sparse.tables.row_files import arrays, parquet, text
from tf_sparse.tables.row_files.base import Part, Reading, Rows

gfile = tf.io.gfile


class Format(NamedTuple):
    """A reader and a writer. No writer seeks, so each can write to any stream."""

    read: Callable[[IO[bytes], Reading], Iterator[Part]]
    write: Callable[[Rows, IO[bytes]], None]
    has_ids: bool = True
    is_text: bool = False


_FORMATS = {
    ".npz": Format(arrays.read_npz, arrays.write_npz),
    ".npy": Format(arrays.read_npy, arrays.write_npy, has_ids=False),
    ".parquet": Format(parquet.read, parquet.write),
    ".vec": Format(text.read, partial(text.write, has_header=True), is_text=True),
    ".txt": Format(text.read, partial(text.write, has_header=False), is_text=True),
}


def _by_suffix(path: str, advice: str = "") -> Format:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise ValueError(f"The name of {path} must end in one of {', '.join(_FORMATS)}.{advice}")
    return _FORMATS[suffix]


def format_to_read(path: str) -> Format:
    if gfile.isdir(path):
        return _FORMATS[".parquet"]
    if not gfile.exists(path):
        raise FileNotFoundError(f"There is no file or folder {path}.")
    advice = " Unpack a compressed file first, and have gensim save a binary one as text."
    return _by_suffix(path, advice)


@contextlib.contextmanager
def _naming_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(f"Could not {action} {path}: {error.message}") from None


@contextlib.contextmanager
def opened(reading: Reading) -> Iterator[Callable[[], Iterator[Part]]]:
    """Yields a function that reads the file from its start, though another may have replaced it."""
    path = reading.path
    with _naming_errors("read", path):
        stream = None if gfile.isdir(path) else disk.open_to_read(path)
    read = format_to_read(path).read

    def parts() -> Iterator[Part]:
        with _naming_errors("read", path):
            if stream is None:
                yield from parquet.read_folder(reading)
            else:
                stream.seek(0)
                yield from read(stream, reading)

    with stream or contextlib.nullcontext():
        yield parts


def write(path: str, rows: Rows, overwrite: bool) -> None:
    """Writes the file whole or not at all."""
    chosen = _by_suffix(path)
    if not (chosen.has_ids or rows.is_range):
        raise ValueError(
            f"The rows of '{rows.table}' need their keys, which {path} could not hold. Write an "
            ".npz file."
        )
    with _naming_errors("write", path):
        _check_free(path, overwrite)
        with disk.drafted(path, partial(chosen.write, rows), f"-{uuid.uuid4().hex}") as draft:
            _check_free(path, overwrite)
            gfile.rename(draft, path, overwrite)
    disk.flush(os.path.dirname(path) or ".")


def _check_free(path: str, overwrite: bool) -> None:
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    if gfile.exists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")
