"""Writes one table of a checkpoint to a file."""

import uuid
from collections.abc import Callable, Iterator

import tensorflow as tf

from tf_sparse.command import progress
from tf_sparse.saving.checkpoint_reader import read_checkpoint
from tf_sparse.saving.drafts import drafted
from tf_sparse.tables.row_files import IdsAndRows, Rows, writer_for

gfile = tf.io.gfile


def dump(checkpoint: str, table: str, path: str, keys: bool, overwrite: bool) -> str:
    """Writes the file whole or not at all, and returns a sentence that says what it holds."""
    reader = read_checkpoint(checkpoint)
    name = reader.full_name(table)
    saved = reader.tables[name]
    strings = saved.has_strings and not keys

    def counted(on_progress: Callable[[int, int], None]) -> Iterator[IdsAndRows]:
        done = 0
        for ids, rows in reader.rows(name, strings=strings):
            yield ids, rows
            on_progress(done := done + len(ids), saved.rows)

    with progress.shown(f"Writing {path}") as on_progress:
        shape, is_range = (saved.rows, saved.width), saved.capacity is None
        write = writer_for(path, Rows(name, shape, counted(on_progress), is_range, strings))
        _check_free(path, overwrite)
        try:
            with drafted(path, write, f"-{uuid.uuid4().hex}") as draft:
                _check_free(path, overwrite)
                gfile.rename(draft, path, overwrite)
        except tf.errors.OpError as error:
            raise OSError(f"Could not write {path}: {error.message}") from None
    left_out = " Its learned row for unknown keys has no id, and is not among them."
    return (
        f"Wrote {saved.rows:,} rows of '{name}', of width {saved.width}, to {path}."
        f"{left_out * saved.has_unknown_row}"
    )


def _check_free(path: str, overwrite: bool) -> None:
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    if gfile.exists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")
