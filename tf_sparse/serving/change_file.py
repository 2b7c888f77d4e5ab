"""A change file: an `.npz` whose arrays are the inputs of an export's `update`.

export, number     which export it is for, and its place among that export's files, from 1 on
previous           the checksum of the file before, or 0
checksum           that of all the other arrays
tableN_rows        encoded rows of the Nth served array: all of them, unless it has
tableN_ids         their row numbers, or for a dynamic table their keys in ascending order
tableN_dropped     the keys that a dynamic table no longer holds
weightN            the Nth weight of the model, if it is not a table
"""

import io
import os
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.saving import files

HEADER = ("export", "number", "previous", "checksum")

gfile = tf.io.gfile


def table_entry(array: int, field: str) -> str:
    return f"table{array}_{field}"


def weight_entry(position: int) -> str:
    return f"weight{position}"


def stored_dtype(dtype: tf.DType) -> tf.DType:
    """NumPy's files have no bfloat16."""
    return tf.int16 if dtype == tf.bfloat16 else dtype


def checksum(entries: Mapping[str, tf.Tensor | np.ndarray]) -> tf.Tensor:
    hashes = [
        tf.fingerprint(tf.reshape(entries[name], [1, -1]))
        for name in sorted(entries)
        if name != "checksum"
    ]
    return tf.bitcast(tf.fingerprint(tf.concat(hashes, 1)), tf.int64)[0]


def check_free_to_write(path: str, export: int, number: int) -> None:
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. `export_changes` needs the path of a file.")
    if not gfile.exists(path) or not gfile.stat(path).length:
        return
    with gfile.GFile(path, "rb") as file:
        try:
            older: Mapping[str, np.ndarray] = np.lib.npyio.NpzFile(file)
        except (zipfile.BadZipFile, tf.errors.InvalidArgumentError):  # if it is very short
            older = {}
        if not older.keys() >= set(HEADER):
            raise FileExistsError(f"{path} exists and is not a change file. Choose another path.")
        if older["export"] == export and older["number"] < number:
            warnings.warn(
                f"{path} replaces an earlier change file of the same export, which a server needs "
                "when it starts again. Give each file a path of its own.",
                stacklevel=3,
            )


class _Stream(io.RawIOBase):
    """A GFile claims that it can seek while it writes, and `zipfile` would try to."""

    def __init__(self, file: tf.io.gfile.GFile) -> None:
        self._file = file

    def write(self, content: Any) -> int:
        self._file.write(content := bytes(content))
        return len(content)


def write(path: str, entries: Mapping[str, np.ndarray]) -> None:
    """The file appears all at once, so a server may watch for it."""
    folder, name = os.path.split(path)
    draft = gfile.join(folder, f".{name}.tf_sparse-draft")
    gfile.makedirs(folder or ".")
    try:
        with gfile.GFile(draft, "wb") as file:
            np.savez(_Stream(file), allow_pickle=False, **entries)
        files.flush(draft)
        gfile.rename(draft, path, overwrite=True)
    finally:
        if gfile.exists(draft):
            gfile.remove(draft)
    files.flush(folder or ".")
