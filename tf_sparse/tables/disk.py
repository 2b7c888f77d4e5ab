"""Single files on any file system: reading one, and writing one so that nobody sees a part."""

import contextlib
import errno
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import tensorflow as tf

gfile = tf.io.gfile

# How a file system says that it has no such thing as `fsync`, as some do for folders.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


def is_local(path: str) -> bool:
    return not re.match(r"[a-zA-Z][a-zA-Z0-9.]*://", path)


def flush(*paths: str) -> None:
    """Waits until the disk has these files or folders, where the file system can tell.

    Without that, a power cut could keep a manifest and lose its data. A disk's error is raised.
    """
    for path in paths:
        if is_local(path) and os.access(path, os.R_OK):  # an object store has it once it is closed
            with descriptor_of(path) as descriptor:
                try:
                    os.fsync(descriptor)
                except OSError as error:
                    if error.errno not in _CANNOT_SYNC:
                        raise


@contextlib.contextmanager
def descriptor_of(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class _Source(io.RawIOBase):
    """Reads from a GFile, which has only some of the methods of Python's files."""

    def __init__(self, path: str) -> None:
        self._file, self._size = gfile.GFile(path, "rb"), gfile.stat(path).length

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._file.tell(), self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "The file is too short.")
        self._file.seek(min(position, self._size))
        return self._file.tell()


def open_to_read(path: str) -> IO[bytes]:
    return open(path, "rb") if is_local(path) else io.BufferedReader(_Source(path))


class _Stream(io.RawIOBase):
    """Writes to a GFile, and hides its false claim that it can seek, which `zipfile` believes."""

    def __init__(self, file: tf.io.gfile.GFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._file.write(content := bytes(content))
        return len(content)


@contextlib.contextmanager
def drafted(path: str, write: Callable[[Any], object], suffix: str = "") -> Iterator[str]:
    """Has `write` fill a draft beside the path, and yields the draft's name.

    The draft is deleted unless the block moves it. A `suffix` keeps apart those of two writers.
    """
    folder, name = os.path.split(path)
    draft = gfile.join(folder, f".{name}.tf_sparse-draft{suffix}")
    gfile.makedirs(folder or ".")
    try:
        with gfile.GFile(draft, "wb") as file:
            write(_Stream(file))
        flush(draft)
        yield draft
    finally:
        if gfile.exists(draft):
            gfile.remove(draft)
