"""A change file: an `.npz` whose arrays are the inputs of an export's `update`.

export, number     which export it is for, and its place among that export's files, from 1 on
previous           the checksum of the file before, or 0
checksum           that of all the other arrays
tableN_rows        encoded rows of the Nth served array: all of them, unless it has
tableN_ids         where those rows belong. The array's `change_specs` may name more entries,
                   such as the keys that were dropped, and the lengths and bytes of strings
weightN            the Nth weight of the model, if it is not a table
"""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.saving import files
from tf_sparse.saving.manifest import Shipment

HEADER = ("export", "number", "previous", "checksum")
# A file goes to a server in one protobuf message. That has less than 2 GiB, with names and shapes.
MOST_BYTES = 2**31 - 2**22

gfile = tf.io.gfile


def table_entry(array: int, field: str) -> str:
    return f"table{array}_{field}"


def weight_entry(position: int) -> str:
    return f"weight{position}"


def stored_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype that a weight has in a file. NumPy's files have no bfloat16."""
    return tf.int16 if dtype == tf.bfloat16 else dtype


def checksum(entries: Mapping[str, tf.Tensor | np.ndarray]) -> tf.Tensor:
    """Returns the hash of all entries but the checksum, in stock ops."""
    hashes = [
        tf.fingerprint(tf.reshape(entries[name], [1, -1]))
        for name in sorted(entries)
        if name != "checksum"
    ]
    return tf.bitcast(tf.fingerprint(tf.concat(hashes, 1)), tf.int64)[0]


def header_of(path: str) -> dict[str, int] | None:
    """Returns the header of the change file at a path, or None if no change file is there."""
    if not gfile.exists(path):
        return None
    with gfile.GFile(path, "rb") as file:
        try:
            entries: Mapping[str, np.ndarray] = np.lib.npyio.NpzFile(file)
        except (zipfile.BadZipFile, tf.errors.InvalidArgumentError):  # if it is very short
            return None
        if not entries.keys() >= set(HEADER):
            return None
        return {name: int(entries[name]) for name in HEADER}


def check_free_to_write(path: str, shipment: Shipment) -> None:
    """Raises unless the shipment's next file may replace whatever is at the path.

    A file may replace one of a series that its export has ended, and the last one of the same
    series if that has the same number: a job that died had not yet recorded it.
    """
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. `export_changes` needs the path of a file.")
    if not gfile.exists(path) or not gfile.stat(path).length:
        return
    if (older := header_of(path)) is None:
        raise FileExistsError(f"{path} exists and is not a change file. Choose another path.")
    if older["export"] in shipment.ended:
        return
    if older["export"] != shipment.export:
        whose, remedy = "another export", "Choose another path, or delete it if no server does."
    elif older["number"] != shipment.number + 1:
        whose, remedy = "this export", "Give each file a different path."
    elif later := _later_file(path, older):
        whose = "this export"
        remedy = (
            f"The series has gone on to {later}, so this model is from an older checkpoint. Load "
            "the latest one first, or begin a new series with tf_sparse.export."
        )
    else:
        return
    raise FileExistsError(
        f"{path} is change file {older['number']} of {whose}, which a server needs when it "
        f"starts again. {remedy} No change has been lost."
    )


def _later_file(path: str, header: Mapping[str, int]) -> str | None:
    """Returns a file beside this one that comes after it in its series."""
    folder, suffix = os.path.dirname(path) or ".", os.path.splitext(path)[1]
    for name in sorted(files.listing(folder)):
        other = gfile.join(folder, name)
        if name.endswith((suffix, ".npz")) and not name.startswith(".") and not gfile.isdir(other):
            found = header_of(other)
            if found and found["export"] == header["export"] and found["number"] > header["number"]:
                return other
    return None


class _Stream(io.RawIOBase):
    """Writes to a GFile, and hides its false claim that it can seek, which `zipfile` believes."""

    def __init__(self, file: tf.io.gfile.GFile) -> None:
        self._file = file

    def write(self, content: Any) -> int:
        self._file.write(content := bytes(content))
        return len(content)


@contextlib.contextmanager
def drafted(path: str, entries: Mapping[str, Any]) -> Iterator[str]:
    """Writes a draft beside the path, and yields its name. Deletes it unless the block moves it."""
    folder, name = os.path.split(path)
    draft = gfile.join(folder, f".{name}.tf_sparse-draft")
    gfile.makedirs(folder or ".")
    try:
        with gfile.GFile(draft, "wb") as file:
            np.savez(_Stream(file), **entries)
        files.flush(draft)
        yield draft
    finally:
        if gfile.exists(draft):
            gfile.remove(draft)
