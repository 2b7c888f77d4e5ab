"""Reads what Keras and TensorFlow keep to themselves about a file that is in use."""

import posixpath
import re
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from keras.src.saving import saving_lib

from tf_sparse.compat.keras.models import default_name


class Entry:
    """The place where Keras looks for a layer of some class."""

    def __init__(self, store: Any, kind: type) -> None:
        self._store, self._kind = store, kind
        self._folder, name = posixpath.split(getattr(store, "_h5_entry_path", None) or "")
        self._number = re.fullmatch(rf"{default_name(kind)}(_\d+)?", name)

    def _path(self, kind: type, numbered: bool = True) -> str:
        number = self._number[1] if self._number and numbered else None
        return posixpath.join(self._folder, default_name(kind) + (number or ""))

    def is_missing_but_saved_as(self, other: type) -> bool:
        if self._number is None or self._store.has_path(self._path(self._kind)):
            return False
        return self._store.has_path(self._path(other, numbered=False))

    def has_saved_siblings(self) -> bool:
        return self._store.has_path(self._path(self._kind, numbered=False))

    def saved_as(self, other: type) -> Any:
        return self._store.get(self._path(other))


def saved_name(store: Any) -> str:
    """Returns the name of the layer or optimizer that wrote the entry, if the file has it."""
    return getattr(getattr(store, "_h5_entry_group", None), "attrs", {}).get("name", "")


def restore_number(variable: Any) -> int:
    """Returns a number that is the same for all that one `tf.train.Checkpoint.restore` writes."""
    return variable._update_uid


def running_file_operation() -> Callable[[], bool] | None:
    """Returns a function by which any thread can ask if the calling save or load still runs.

    It returns None unless the caller is inside Keras's saving or loading of a file.
    """
    thread = threading.get_ident()

    def frames() -> list[FrameType]:
        innermost = sys._current_frames().get(thread)
        return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []

    of_keras = [f for f in frames() if f.f_globals.get("__name__") == saving_lib.__name__]
    return (lambda: of_keras[-1] in frames()) if of_keras else None
