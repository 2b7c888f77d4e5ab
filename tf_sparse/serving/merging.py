"""Merges consecutive change files into one."""

import math
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.serving import change_file
from tf_sparse.serving.change_file import ChangeFile, named, table_entry
from tf_sparse.tables import disk, merged_changes
from tf_sparse.tables.merged_changes import MergedChanges


def merge_changes(paths: Iterable[str | os.PathLike[str]], path: str | os.PathLike[str]) -> int:
    """Writes one change file that a server accepts in place of several, and needs no model.

    The file holds each changed row once, as it last was, and no row or string of a key that was
    dropped. A server may have applied some of the files already. Afterwards it takes the file that
    follows the last of them. :doc:`/docs/change-files` shows how to catch a server up.

    Args:
        paths: Change files of one export, in any order, whose numbers leave no gap. They may be
            merged files themselves, and may overlap.
        path: The file to write, which appears all at once; any path that `tf.io.gfile` takes. It
            may replace only an earlier merged file, of some or all of the same files.

    Returns:
        The number that a server reaches with the file.

    Raises:
        ValueError: A file is missing from the run, damaged, or of another export; two files
            disagree; or the result would be too large for a server. Nothing is written then.
        FileExistsError: `path` is one of `paths`, or holds another file that may still be needed.
        FileNotFoundError: One of `paths` does not exist.
        TypeError: `paths` is a single path.

    Example:
        >>> import keras, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 2, track_changes=True)
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> report = tf_sparse.export(model, "serving/1", updatable=True)
        >>> for day in (1, 2):
        ...     items.set_rows([7], [[day, day]])
        ...     number = tf_sparse.export_changes(model, f"{day}.npz")
        >>> tf_sparse.merge_changes(["1.npz", "2.npz"], "catch-up.npz")
        2
    """
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(f"`paths` must be a list of the files' paths. Received: {paths!r}")
    path, given = os.fsdecode(path), [ChangeFile(os.fsdecode(each)) for each in paths]
    if not given or not path:
        raise ValueError(f"`{'path' if given else 'paths'}` must not be empty.")
    run, spare = _in_order(given)
    checksums = _joined_checksums(given)
    _check_free_to_write(path, given, checksums)
    with tf.device(HOST):
        tracked = _plan(run)
        for file in spare:
            file.check()
        entries = _entries(run, tracked)
        previous = [checksums[number] for number in sorted(checksums)]
        header = {"export": run[0].export, "number": max(checksums), "previous": previous}
        entries |= {name: np.array(value, np.int64) for name, value in header.items()}
        entries["checksum"] = change_file.checksum(entries).numpy()
    # Servers that restart together may merge to one path, so each needs a draft of its own.
    with change_file.drafted(path, entries, f"-{uuid.uuid4().hex}") as draft:
        _check_free_to_write(path, given, checksums)  # again, since merging takes a while
        tf.io.gfile.rename(draft, path, overwrite=True)
    disk.flush(os.path.dirname(path) or ".")
    return max(checksums)


def _in_order(given: Sequence[ChangeFile]) -> tuple[list[ChangeFile], list[ChangeFile]]:
    """Returns the files to merge, oldest first, and those that one of them already stands for."""
    for file in given:
        if file.export != given[0].export:
            raise _misfit(given[0], file, "were made for different exports.")
    first, *others = sorted(given, key=lambda file: (file.numbers.start, -file.numbers.stop))
    run = [first]
    spare: list[ChangeFile] = []
    for file in others:
        if missing := range(run[-1].numbers.stop, file.numbers.start):
            raise _misfit(
                run[-1],
                file,
                f"leave a gap: `paths` lacks {named(missing)}. If that is lost, "
                "write a new export.",
            )
        (run if file.numbers.stop > run[-1].numbers.stop else spare).append(file)
    return run, spare


def _joined_checksums(given: Sequence[ChangeFile]) -> dict[int, int]:
    """Returns the files' `checksums` together. Raises if two have different ones for a number."""
    for one, other, number in change_file.disagreements(given):
        raise _misfit(
            one,
            other,
            f"disagree about change file {number}. It was written twice, by a job that resumed "
            "from an earlier checkpoint. Leave out the stale files.",
        )
    return {number: checksum for file in given for number, checksum in file.checksums.items()}


def _misfit(one: ChangeFile, other: ChangeFile, reason: str) -> ValueError:
    """Returns the error for two files that do not go together, or raises if damage is the cause."""
    one.check()
    other.check()
    return ValueError(f"{one.path} and {other.path} {reason}")


def _check_free_to_write(
    path: str, given: Sequence[ChangeFile], checksums: Mapping[int, int]
) -> None:
    """Raises unless the merged file can do all that the file at the path can."""
    if (older := change_file.in_the_way(path)) is None:
        return
    if any(file.checksum == older.checksum for file in given):
        raise FileExistsError(f"{path} is one of the files to merge. Choose another path.")
    is_ours = older.export == given[0].export
    if not (is_ours and older.is_merged and older.checksums.items() <= checksums.items()):
        raise FileExistsError(
            f"{path} is {named(older.numbers)} of {'this' if is_ours else 'another'} export, which "
            "a server may need. Choose another path, or delete it if no server does."
        )


def _plan(run: Sequence[ChangeFile]) -> dict[int, MergedChanges]:
    """Finds the file that has the last row of each id. Refuses too large a result, without rows."""
    last, tracked = run[-1], {}
    for file in run:
        if _layout(file) != _layout(last):
            raise _misfit(file, last, "hold different arrays.")
    for index, forms in last.tables.items():
        if "ids" in forms and (rows := forms.get("rows")):
            row_bytes = math.prod(rows.shape[1:]) * rows.dtype.itemsize
            tracked[index] = MergedChanges((_lists(file, index) for file in run), row_bytes)
    whole, sizes = sum(last.forms[name].bytes for name in _whole_entries(last)), []
    for source, file in enumerate(run):
        for index, merged in tracked.items():
            merged.note(source, _lists(file, index))
        sizes.append(whole + sum(merged.size for merged in tracked.values()))
    if sizes[-1] > change_file.MOST_BYTES:
        raise _too_large(run, sizes)
    return tracked


def _whole_entries(file: ChangeFile) -> list[str]:
    """Returns the entries that every file has in full, so that the last one's are enough."""
    tracked = {index: forms for index, forms in file.tables.items() if "ids" in forms}
    partial = {table_entry(index, field) for index, forms in tracked.items() for field in forms}
    return [name for name in file if name not in partial and name not in change_file.HEADER]


def _layout(file: ChangeFile) -> dict[str, tuple[object, ...]]:
    """Returns what all files of one export have in common."""
    whole = set(_whole_entries(file))
    return {
        name: (dtype, shape if name in whole else shape[1:])
        for name, (shape, dtype) in file.forms.items()
        if name not in change_file.HEADER
    }


def _lists(file: ChangeFile, index: int) -> dict[str, np.ndarray]:
    """Reads what a file says about the ids of one tracked array."""
    shapes = {field: form.shape for field, form in file.tables[index].items()}
    lists = {f: file[table_entry(index, f)] for f in merged_changes.LISTS if f in shapes}
    if not merged_changes.fit(shapes, lists):
        raise file.damaged(f"its arrays {table_entry(index, '*')} do not fit each other")
    return lists


def _too_large(run: Sequence[ChangeFile], sizes: Sequence[int]) -> ValueError:
    """Returns the error for a run whose first files, merged, have these sizes."""
    fitting = [
        file for file, size in zip(run, sizes, strict=True) if size <= change_file.MOST_BYTES
    ]
    first, remedy = run[0].numbers.start, "Write a new export."
    if fitting:
        remedy = (
            f"There is room for {named(range(first, fitting[-1].numbers.stop))}, which ends with "
            f"{fitting[-1].path}. Merge up to there, and then the rest, or write a new export."
        )
    return ValueError(
        f"Merged, {named(range(first, run[-1].numbers.stop))} would have {sizes[-1] / 2**30:.2f} "
        f"GiB, and a server takes less than 2 GiB in one request. {remedy}"
    )


def _entries(
    run: Sequence[ChangeFile], tracked: Mapping[int, MergedChanges]
) -> dict[str, np.ndarray]:
    """Returns all entries but the header. It reads and checks one file at a time."""
    last = run[-1]
    entries: dict[str, np.ndarray] = {}
    for index, merged in tracked.items():
        rows = last.tables[index]["rows"]
        merged.allocate(last.tables[index].keys(), rows.shape[1], rows.dtype)
        entries |= {table_entry(index, field): array for field, array in merged.entries.items()}
    for source, file in enumerate(run):
        stored = dict(file)
        file.check(stored)
        for index, merged in tracked.items():
            merged.take(source, {f: stored[table_entry(index, f)] for f in file.tables[index]})
        if file is last:
            entries |= {name: stored[name] for name in _whole_entries(file)}
        del stored  # or it would stay while the next is read
    return entries
