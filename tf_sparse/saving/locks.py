"""Makes a save wait for other saves to its folder, and for loads from it.

A save deletes every other generation there, which would be the one that another is writing or
reading. Threads always wait for each other. Processes do where the file system can lock a folder.
"""

import contextlib
import fcntl
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager

from tf_sparse.tables import disk


class _FolderLock:
    """A folder's lock among threads. `is_held` shows a thread that it has come back in."""

    def __init__(self) -> None:
        self.lock, self.is_held = threading.RLock(), False


_locks: weakref.WeakValueDictionary[str, _FolderLock] = weakref.WeakValueDictionary()
_guard = threading.RLock()
os.register_at_fork(after_in_child=_locks.clear)  # the threads that held them are not there


def writing(directory: str) -> AbstractContextManager[None]:
    return _holding(directory, fcntl.LOCK_EX)


def reading(directory: str) -> AbstractContextManager[None]:
    return _holding(directory, fcntl.LOCK_SH)


@contextlib.contextmanager
def _holding(directory: str, mode: int) -> Iterator[None]:
    """Holds the folder's lock among threads, and an `flock` of this mode among processes."""
    is_local = disk.is_local(directory)
    name = os.path.realpath(directory) if is_local else directory.rstrip("/")
    with _guard:
        folder = _locks.setdefault(name, _FolderLock())
    with folder.lock, contextlib.ExitStack() as stack:
        if folder.is_held:
            raise RuntimeError(
                f"This thread is in the middle of saving to {directory} or loading from it. A "
                "signal's handler must use another folder, or only ask the program to save."
            )
        stack.callback(setattr, folder, "is_held", False)
        folder.is_held = True
        if is_local:
            with contextlib.suppress(OSError):  # the folder is missing, or cannot be locked
                descriptor = stack.enter_context(disk.descriptor_of(directory))
                fcntl.flock(descriptor, mode)
                # Closing is not enough, because a child that was forked meanwhile shares the lock.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
