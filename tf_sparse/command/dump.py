"""Writes one table of a checkpoint to a file."""

from collections.abc import Callable, Iterator

from tf_sparse.command import progress
from tf_sparse.saving.checkpoint_reader import read_checkpoint
from tf_sparse.tables.row_files.base import IdsAndRows, Rows
from tf_sparse.tables.row_files.formats import write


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
        write(path, Rows(name, shape, counted(on_progress), is_range, strings), overwrite)
    left_out = " Its learned row for unknown keys has no id, and is not among them."
    return (
        f"Wrote {saved.rows:,} rows of '{name}', of width {saved.width}, to {path}."
        f"{left_out * saved.has_unknown_row}"
    )
