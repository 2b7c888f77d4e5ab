"""Writes a single file under another name first, so that nobody sees a part of it."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse.saving import files

gfile = tf.io.gfile


class _Stream(io.RawIOBase):
    """Writes to a GFile, and hides its false claim that it can seek, which `zipfile` believes."""

    def __init__(self, file: tf.io.gfile.GFile) -> None:
        self._file = file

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
        files.flush(draft)
        yield draft
    finally:
        if gfile.exists(draft):
            gfile.remove(draft)
