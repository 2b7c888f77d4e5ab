"""A change file: an `.npz` whose arrays are the inputs of an export's `update`.

export, number     which export it is for, and its place among that export's files, from 1 on
previous           the checksum of the file before, or 0
checksum           that of all the other arrays
tableN_rows        encoded rows of the Nth served array: all of them, unless it has
tableN_ids         where those rows belong. The array's `change_specs` may name more entries,
                   such as the keys that were dropped, and the lengths and bytes of strings
weightN            the Nth weight of the model, if it is not a table

A merged file stands for several files. It has the same entries, since a signature's inputs are
fixed. Its `number` is the last file's, and its `previous` is a list: the checksum of the file
before the first, and then that of each. For files 3 and 4 it holds the checksums of 2, 3 and 4.
"""

import contextlib
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.saving import files
from tf_sparse.saving.manifest import Shipment
from tf_sparse.tables import disk

HEADER = ("export", "number", "previous", "checksum")
# A file goes to a server in one protobuf message. That has less than 2 GiB, with names and shapes.
MOST_BYTES = 2**31 - 2**22
# What reading raises if the bytes are wrong. A GFile refuses to seek outside the file.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, SyntaxError, TokenError),
    *(tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError),
)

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


class Form(NamedTuple):
    """The shape and the dtype of one entry."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ChangeFile(Mapping[str, np.ndarray]):
    """A stored change file, whose entries are read each time that they are asked for.

    Making one reads only the header. A file that is damaged or of another kind gets a ValueError
    that names it, and one that cannot be read gets an OSError.

    Attributes:
        export: The id of the export that it is for, which names its series.
        numbers: Those of the files that it stands for. There is one, unless it `is_merged`.
        checksums: By number, the checksum of each of those files and of the one before them.
        checksum: Its own, which for a merged file is none of those.
        forms: The form of each entry, by name.
        tables: For each served array, the forms of its entries by field, such as "rows" and "ids".
    """

    def __init__(self, path: str) -> None:
        self.path = path
        if gfile.isdir(path):
            raise IsADirectoryError(f"{path} is a folder, and not a change file.")
        if not gfile.exists(path):
            raise FileNotFoundError(f"There is no change file at {path}.")
        with self._opened() as archive:
            self.forms = {n.removesuffix(".npy"): _form_of(archive, n) for n in archive.namelist()}
            self.forms.pop("allow_pickle", None)  # which NumPy before 2.2 took for an array
            if not self.forms.keys() >= set(HEADER):
                raise ValueError(f"it lacks {sorted(set(HEADER) - self.forms.keys())}")
            header = export, number, previous, own = [_entry_of(archive, name) for name in HEADER]
            self.is_merged = previous.ndim == 1 and previous.size > 1
            scalars = [export, number, own, *([] if self.is_merged else [previous])]
            if any(a.ndim for a in scalars) or any(a.dtype != np.int64 for a in header):
                raise ValueError("its header has arrays of the wrong shape or dtype")
            chain = previous.tolist() if self.is_merged else [int(previous), int(own)]
            if number < len(chain) - 1:
                raise ValueError(f"its number is {number}")
        self.export, self.checksum = int(export), int(own)
        self.checksums: dict[int, int] = dict(enumerate(chain, int(number) + 1 - len(chain)))
        self.numbers = range(min(self.checksums) + 1, int(number) + 1)
        self.tables: dict[int, dict[str, Form]] = {}
        for name, form in self.forms.items():
            if found := re.fullmatch(r"table(\d+)_(.+)", name):
                self.tables.setdefault(int(found[1]), {})[found[2]] = form

    def __getitem__(self, name: str) -> np.ndarray:
        with self._opened() as archive:
            return _entry_of(archive, name)

    def __contains__(self, name: object) -> bool:
        return name in self.forms

    def __iter__(self) -> Iterator[str]:
        return iter(self.forms)

    def __len__(self) -> int:
        return len(self.forms)

    def check(self, entries: Mapping[str, np.ndarray] | None = None) -> None:
        """Raises unless the file is whole. It reads one entry at a time, unless it is given all."""
        with tf.device(HOST):
            if int(checksum(self if entries is None else entries)) != self.checksum:
                raise self.damaged("its arrays do not match its checksum")

    def damaged(self, reason: object) -> ValueError:
        return ValueError(f"{self.path} is damaged, or is not a change file: {reason}.")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        with files.naming_io_errors(self.path), gfile.GFile(self.path, "rb") as file:
            try:
                yield zipfile.ZipFile(file)
            except (KeyError, *_DAMAGE) as error:
                raise self.damaged(str(error).rstrip(".") or "it is cut short") from None


def _form_of(archive: zipfile.ZipFile, member: str) -> Form:
    with archive.open(member) as stream:
        np.lib.format.read_magic(stream)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        form, size = Form(shape, dtype), archive.getinfo(member).file_size - stream.tell()
    if dtype.kind not in "biufc" or form.bytes != size:
        raise ValueError(f"{member} does not hold numbers of shape {shape}")
    return form


def _entry_of(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        return np.lib.format.read_array(stream)


def found_at(path: str) -> ChangeFile | None:
    """Returns the change file at a path, or None if no change file is there."""
    try:
        return ChangeFile(path)
    except (FileNotFoundError, IsADirectoryError, ValueError):
        return None


def seems_to_be_at(path: str) -> bool:
    """Whether a file is a change file, even a damaged one. Without an index, its suffix decides."""
    with gfile.GFile(path, "rb") as file:
        try:
            names = zipfile.ZipFile(file).namelist()
        except _DAMAGE:
            return path.endswith(".npz")
    return any(f"{name}.npy" in names for name in HEADER)


def in_the_way(path: str) -> ChangeFile | None:
    """Returns the change file that writing to a path would replace. Refuses any other file."""
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. A change file needs the path of a file.")
    if not gfile.exists(path) or not gfile.stat(path).length:
        return None
    if (older := found_at(path)) is None:
        raise FileExistsError(f"{path} exists and is not a change file. Choose another path.")
    return older


def disagreements(given: Iterable[ChangeFile]) -> Iterator[tuple[ChangeFile, ChangeFile, int]]:
    """Yields two files of one export, and a number for which they have different checksums."""
    witnesses: dict[tuple[int, int], ChangeFile] = {}
    for file in given:
        for number, checksum in file.checksums.items():
            other = witnesses.setdefault((file.export, number), file)
            if other.checksums[number] != checksum:
                yield other, file, number


def named(numbers: range) -> str:
    """Returns "change file 3" or "change files 3 to 5"."""
    first, last = numbers[0], numbers[-1]
    return f"change file {first}" if first == last else f"change files {first} to {last}"


def check_free_to_write(path: str, shipment: Shipment) -> None:
    """Raises unless the shipment's next file may replace whatever is at the path.

    A file may replace one of a series that its export has ended, and the last one of the same
    series if that has the same number: a job that died had not yet recorded it.
    """
    if (older := in_the_way(path)) is None or older.export in shipment.ended:
        return
    if older.export != shipment.export:
        whose, remedy = "another export", "Choose another path, or delete it if no server does."
    elif older.is_merged or older.numbers[0] != shipment.number + 1:
        whose, remedy = "this export", "Give each file a different path."
    elif later := _later_file(older):
        whose = "this export"
        remedy = (
            f"The series has gone on to {later}, so this model is from an older checkpoint. Load "
            "the latest one first, or begin a new series with tf_sparse.export."
        )
    else:
        return
    raise FileExistsError(
        f"{path} is {named(older.numbers)} of {whose}, which a server needs when it "
        f"starts again. {remedy} No change has been lost."
    )


def _later_file(file: ChangeFile) -> str | None:
    """Returns a file beside this one that comes after it in its series."""
    folder, suffix = os.path.dirname(file.path) or ".", os.path.splitext(file.path)[1]
    for name in sorted(files.listing(folder)):
        other = gfile.join(folder, name)
        if name.endswith((suffix, ".npz")) and not name.startswith("."):
            found = found_at(other)
            if found and found.export == file.export and found.numbers[-1] > file.numbers[-1]:
                return other
    return None


def drafted(path: str, entries: Mapping[str, Any], suffix: str = "") -> AbstractContextManager[str]:
    """Writes a draft beside the path, and yields its name. Deletes it unless the block moves it."""
    return disk.drafted(path, lambda stream: np.savez(stream, **entries), suffix)
