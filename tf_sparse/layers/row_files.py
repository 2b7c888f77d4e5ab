"""Moves the rows of a layer's table from and to a file, for its public methods.

Every worker calls each function, and an error on one is raised on all.
"""

import os
import warnings
from functools import partial
from typing import Any

import tensorflow as tf

from tf_sparse.layers.table_set import TableSet
from tf_sparse.tables.row_files import exporting, importing


def import_rows(
    tables: TableSet, table: str, path: Any, vocabulary: Any, strings: bool | None
) -> int:
    span, path = tables.find(table)[1], _checked("import_rows", path, strings)
    with tables.transport.between_steps([span.storage]):
        count, warning = importing.import_rows(
            span, tables.options[table], tables.processes, path, vocabulary, strings
        )
    if warning:  # only now, since a filter may turn it into an error
        warnings.warn(warning, stacklevel=3)
    return count


def export_rows(tables: TableSet, table: str, path: Any, strings: bool | None) -> int:
    (stack, span), path = tables.find(table), _checked("export_rows", path, strings)
    are_kept = tables.options[table].keep_strings
    if strings and not are_kept:
        raise ValueError(f"'{span.path}' has no strings: it needs keep_strings=True.")
    read_rows = partial(tables.transport.read_rows, stack, span)
    with tables.transport.between_steps([span.storage]):
        return exporting.export_rows(
            span, read_rows, tables.processes, path, are_kept and strings is not False
        )


def _checked(method: str, path: Any, strings: object) -> str:
    """Checks a call, and returns its path as a plain one."""
    if not tf.executing_eagerly():
        raise ValueError(
            f"`{method}` cannot be part of a tf.function, which would run it only once, while it "
            "is traced. Call it between steps."
        )
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"`{method}` needs the path of a file. Received: {type(path).__name__}")
    if not isinstance(strings, bool | None):
        raise TypeError(f"`strings` must be True, False or None. Received: {strings!r}")
    return os.fsdecode(path).removeprefix("file://")
