"""Puts a SavedModel in place only once it is whole and on the disk.

The model is written into a work folder. A new local folder is then renamed into place. Anywhere
else the files move one by one, because an object store renames a folder in no useful order. The
old graph leaves first and the new one comes last, so no graph ever meets other variables.

    new/        the model, until it has moved
    old/        the files that it replaces
    arriving    the names of the model's files, written before anything moves

The export has happened once the graph has left `new/`. Until then the work folder says how to undo
it, also to the next process if this one is killed.
"""

import contextlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import tensorflow as tf

from tf_sparse.compat.tf.saved_models import parse_graphs
from tf_sparse.saving import files
from tf_sparse.tables import disk, turns

GRAPH_FILE = "saved_model.pb"
_STANDARD_NAMES = re.compile(
    r"saved_model\.pb|fingerprint\.pb|variables/variables\.(index|data-\d+-of-\d+)"
)
_WORK = ".tf_sparse-draft"
# Two exports to one folder would share its work folder.
_one_at_a_time = threading.RLock()

gfile = tf.io.gfile


def checked_directory(directory: str | os.PathLike[str], is_chief: bool) -> str:
    """Returns the path without `file://`. Refuses one where no loadable model could be written."""
    path = os.fsdecode(directory).removeprefix("file://")
    if not path:
        raise ValueError("`directory` must not be empty.")
    # As a pattern, a path with * or ? still matches itself.
    if re.search(r"[\[\\]", path):
        raise ValueError(
            f"TensorFlow could not load a model from {path}, because it takes the path for a "
            "pattern. Choose one without the characters [ and \\."
        )
    if is_chief and gfile.exists(path) and not gfile.isdir(path):
        raise NotADirectoryError(f"{path} is a file, so a SavedModel cannot go there.")
    return path


def publish(directory: str, write: Callable[[str], None], on_arrival: Callable[[], None]) -> None:
    """Has `write` fill a folder with a SavedModel, and moves that to `directory`.

    However this ends, `directory` has its old model or the new one, and `on_arrival` has been
    called if and only if it has the new one.
    """
    directory = directory.rstrip("/") or "/"
    parent, slash, name = directory.rpartition("/")
    inside = _Draft(directory, gfile.join(directory, _WORK))
    beside = _Draft(directory, f"{parent}{slash}.{name}{_WORK}")
    with _one_at_a_time:
        with turns.uninterrupted():  # after an export that was killed
            inside.clear()
            beside.clear()
        draft = inside if gfile.exists(directory) else beside
        try:
            draft.fill(write)
            with turns.uninterrupted():
                try:
                    draft.move_in()
                finally:
                    if draft.has_arrived():
                        on_arrival()
        finally:
            with turns.uninterrupted():
                draft.clear()


class _Draft:
    """One work folder, and the folder that its model is for."""

    def __init__(self, directory: str, work: str) -> None:
        self._directory, self._work = directory, work
        self._new, self._old, self._journal = (
            gfile.join(work, name) for name in ("new", "old", "arriving")
        )

    def fill(self, write: Callable[[str], None]) -> None:
        """Has `write` make the model in the work folder, and flushes it to the disk."""
        gfile.makedirs(self._new)
        write(self._new)
        names = _files_in(self._new)
        disk.flush(*(gfile.join(self._new, name) for name in names), *_folders(self._new, names))

    def has_arrived(self) -> bool:
        return not gfile.exists(gfile.join(self._new, GRAPH_FILE))

    def move_in(self) -> None:
        """Moves the model to its folder: by one rename if it can, or else file by file."""
        if os.path.isdir(self._new) and not gfile.exists(self._directory):  # so it is local
            os.rename(self._new, self._directory)
        else:
            self._move_files_in()
        disk.flush(self._directory, *_ancestors(self._directory))

    def _move_files_in(self) -> None:
        directory, names = self._directory, _graph_last(_files_in(self._new))
        replaced = _replaced_files(directory, self._new, names)
        with gfile.GFile(self._journal, "w") as file:
            file.write(json.dumps(names))
        disk.flush(self._journal, self._work)
        _move(directory, self._old, reversed(_graph_last(replaced)))
        _move(self._new, directory, names[:-1])
        disk.flush(*_folders(self._old, replaced), *_folders(directory, names))
        _move(self._new, directory, names[-1:])

    def clear(self) -> None:
        """Undoes a move that has not ended, and deletes the work folder."""
        if gfile.exists(self._journal):
            if not self.has_arrived():
                self._undo()
            gfile.remove(self._journal)  # first, since it would mislead once other files are gone
        if gfile.exists(self._work):
            gfile.rmtree(self._work)

    def _undo(self) -> None:
        """Moves the new files out of the model's folder, and the old ones back in."""
        names = []
        with contextlib.suppress(json.JSONDecodeError):  # if it is cut short, nothing has moved
            names = json.loads(_content(self._journal))
        moved = [name for name in names if not gfile.exists(gfile.join(self._new, name))]
        _move(self._directory, self._new, _existing(self._directory, moved))
        replaced = _graph_last(_files_in(self._old))
        _move(self._old, self._directory, replaced)
        disk.flush(*_folders(self._directory, replaced))
        if gfile.exists(self._directory) and not _files_in(self._directory):
            gfile.rmtree(self._directory)  # the export made it, or the work folder would be in it


def _replaced_files(directory: str, new: str, names: list[str]) -> set[str]:
    """Returns the files that must make way. Refuses to replace one that is no SavedModel's."""
    in_the_way, older = set(_existing(directory, names)), _files_of_model(directory)
    for name in sorted(in_the_way - older):
        path = gfile.join(directory, name)
        # The model may have been given its vocabulary from this very file.
        if not name.startswith("assets/") or _content(path) != _content(gfile.join(new, name)):
            raise FileExistsError(
                f"The export would overwrite {path}, which is not part of a SavedModel there. "
                "Export to another folder, or move that file away."
            )
    return in_the_way | {name for name in older if _STANDARD_NAMES.fullmatch(name)}


def _files_of_model(directory: str) -> set[str]:
    """Returns the files of the SavedModel in a folder, and none if it has no such model."""
    if (graphs := graphs_in(directory)) is None:
        return set()
    variables = (f"variables/{name}" for name in files.listing(gfile.join(directory, "variables")))
    found = filter(_STANDARD_NAMES.fullmatch, [*files.listing(directory), *variables])
    return {*found, *(f"assets/{a.filename}" for graph in graphs for a in graph.asset_file_def)}


def graphs_in(directory: str) -> list[tf.compat.v1.MetaGraphDef] | None:
    path = gfile.join(directory, GRAPH_FILE)
    return parse_graphs(_content(path)) if gfile.exists(path) else None


def nodes_in(directory: str) -> Iterator[tf.compat.v1.NodeDef]:
    """Yields the ops of the SavedModel in a folder, with those of its functions."""
    for graph in graphs_in(directory) or []:
        yield from graph.graph_def.node
        for function in graph.graph_def.library.function:
            yield from function.node_def


def _content(path: str) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return bytes(file.read())


def _graph_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == GRAPH_FILE, name))


def _existing(folder: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if gfile.exists(gfile.join(folder, name))]


def _files_in(folder: str) -> list[str]:
    found = []
    for name in files.listing(folder):
        path = gfile.join(folder, name)
        found += [f"{name}/{inner}" for inner in _files_in(path)] if gfile.isdir(path) else [name]
    return found


def _folders(root: str, names: Iterable[str]) -> set[str]:
    return {os.path.dirname(gfile.join(root, name)) for name in names}


def _ancestors(directory: str) -> list[str]:
    """Returns the local folders above this one, any of which the export may have made."""
    return list(map(str, Path(directory).absolute().parents)) if os.path.isdir(directory) else []


def _move(source: str, target: str, names: Iterable[str]) -> None:
    for name in names:
        path = gfile.join(target, name)
        gfile.makedirs(os.path.dirname(path))
        if gfile.exists(path):  # an object store's rename is a copy, which may have ended alone
            gfile.remove(path)
        gfile.rename(gfile.join(source, name), path)
