"""Reads the private state of a running save or load: its entry, its writer, its end."""

import posixpath
import re
import weakref
from collections.abc import Callable
from typing import Any

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras.models import default_name


class Entry:
    """The entry, as "layers/dense_1", in which a weights file is asked for a layer of a class."""

    def __init__(self, store: Any, kind: type) -> None:
        self._store, self._kind = store, kind
        self._folder, name = posixpath.split(getattr(store, "_h5_entry_path", None) or "")
        self._number = re.fullmatch(rf"{default_name(kind)}(_\d+)?", name)

    def _path(self, kind: type, numbered: bool = True) -> str:
        number = self._number[1] if self._number and numbered else None
        return posixpath.join(self._folder, default_name(kind) + (number or ""))

    def is_missing_but_saved_as(self, other: type) -> bool:
        """Whether the file lacks this entry, but has a layer of class `other` in its folder."""
        if self._number is None or self._store.has_path(self._path(self._kind)):
            return False
        return self._store.has_path(self._path(other, numbered=False))

    def has_saved_siblings(self) -> bool:
        """Whether the file has any layer of this entry's class in the same folder."""
        return self._store.has_path(self._path(self._kind, numbered=False))

    def saved_as(self, other: type) -> Any:
        """Moves the store to the entry of class `other` with the same number, and returns it."""
        return self._store.get(self._path(other))


def saved_name(store: Any) -> str:
    """Returns the name of the layer or optimizer that wrote the entry, if the file has it."""
    return getattr(getattr(store, "_h5_entry_group", None), "attrs", {}).get("name", "")


def on_last_close(store: Any, then: Callable[[], None]) -> None:
    """Patches one store of Keras's, so that `then` is called once it has closed its last file."""
    close = weakref.WeakMethod(store.close)

    def close_and_tell() -> None:
        method: Any = close()
        try:
            method()
        finally:
            if not call_stack.called_by(method.__self__):
                then()

    store.close = close_and_tell


def read_without_copy(variable: Any) -> Any:
    """Returns a `tf.Variable`'s value for a file, without the copy that `read_value` may make."""
    return variable.read_value_no_copy()


def restore_number(variable: Any) -> int:
    """Returns a number that is the same for all that one `tf.train.Checkpoint.restore` writes."""
    return variable._update_uid
