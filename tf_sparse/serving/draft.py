"""Puts a SavedModel in place only once it is whole."""

import contextlib
import os
import re
from collections.abc import Iterator

import tensorflow as tf

GRAPH_FILE = "saved_model.pb"
_VARIABLES = re.compile(r"variables/variables\.(index|data-\d+-of-\d+)")
_DRAFT = ".tf_sparse-draft"

gfile = tf.io.gfile


def check_directory(directory: str) -> None:
    if not directory:
        raise ValueError("`directory` must not be empty.")
    if gfile.exists(directory) and not gfile.isdir(directory):
        raise NotADirectoryError(f"{directory} is a file, so a SavedModel cannot go there.")


@contextlib.contextmanager
def draft_of(directory: str) -> Iterator[str]:
    """Yields a folder to write in. If the block succeeds, its files move to `directory`.

    A new folder appears all at once. An existing one keeps any files that are not the model's.
    """
    exists = gfile.exists(directory)
    parent, name = os.path.split(directory.rstrip("/"))
    work = gfile.join(directory, _DRAFT) if exists else gfile.join(parent, f".{name}{_DRAFT}")
    draft = gfile.join(work, "new")
    _remove(work)  # which a killed export has left
    gfile.makedirs(draft)
    try:
        yield draft
        if exists:
            _replace_files(directory, draft, gfile.join(work, "old"))
        else:
            gfile.rename(draft, directory)
    finally:
        _remove(work)


def _replace_files(directory: str, draft: str, aside: str) -> None:
    """The old graph leaves first and the new one comes last, so no graph meets other variables."""
    new = _files_in(draft)
    variables = [f"variables/{name}" for name in _files_in(gfile.join(directory, "variables"))]
    old = {name for name in variables if _VARIABLES.fullmatch(name)}
    old |= {name for name in new if gfile.exists(gfile.join(directory, name))}
    moves = [(directory, aside, name) for name in sorted(old, key=lambda n: n != GRAPH_FILE)]
    moves += [(draft, directory, name) for name in sorted(new, key=lambda n: n == GRAPH_FILE)]
    with contextlib.ExitStack() as undo:
        for source, target, name in moves:
            _move(source, target, name)
            undo.callback(_move, target, source, name)
        undo.pop_all()


def _files_in(folder: str) -> list[str]:
    """Returns their paths from the folder on."""
    start = len(gfile.join(folder, ""))
    return [
        gfile.join(path, name)[start:] for path, _, names in gfile.walk(folder) for name in names
    ]


def _move(source: str, target: str, name: str) -> None:
    gfile.makedirs(os.path.dirname(gfile.join(target, name)))
    gfile.rename(gfile.join(source, name), gfile.join(target, name))


def _remove(folder: str) -> None:
    if gfile.exists(folder):
        gfile.rmtree(folder)
