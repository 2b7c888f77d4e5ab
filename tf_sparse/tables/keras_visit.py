"""Holds the tables still for as long as Keras reads or writes one file.

Keras comes to each layer and optimizer in a call of its own. A step between two of those would
leave the file with a table from one step and its state from another.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import stores
from tf_sparse.tables import turns
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.storage import Storage

_POLL_SECONDS = 0.1


class Visit:
    """One save or load of Keras's, from our first call until Keras closes the last file."""

    def __init__(self) -> None:
        self.held = contextlib.ExitStack()
        self.ended = threading.Event()
        # The writes of optimizer state so far, by table, for one whose loading would undo them.
        self.state_writes: dict[object, list[Callable[[], None]]] = {}

    def close(self) -> None:
        self.ended.set()
        self.state_writes.clear()
        self.held.close()

    def close_after(self, is_running: Callable[[], bool]) -> None:
        """Waits in a thread until Keras's call has ended, and then lets the tables go."""
        while not self.ended.wait(_POLL_SECONDS):
            if not is_running():
                self.close()


_visits: weakref.WeakKeyDictionary[Any, Visit] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def visiting(store: Any, tables: Sequence[Storage], loads: bool) -> Iterator[Visit]:
    """Takes the tables' turn. A load also holds Ctrl-C back, so that it is not left half done."""
    is_running = call_stack.running_file_operation()
    if is_running is None or not hasattr(store, "close"):  # a user's own call, with a dict
        with contextlib.closing(Visit()) as alone:
            _hold(alone.held, tables, loads)
            yield alone
        return
    if (visit := _visits.get(store)) is None:
        visit = _visits[store] = Visit()
        stores.on_last_close(store, visit.close)
        if not loads:  # `save_weights` does not close its file after an error
            threading.Thread(target=visit.close_after, args=[is_running], daemon=True).start()
        # All at once, because two threads that took them one by one could wait for each other.
        weights = (weight for model in call_stack.calling_models() for weight in model.weights)
        _hold(visit.held, [*tables, *(w.storage for w in weights if isinstance(w, Shard))], loads)
    else:
        _hold(visit.held, tables, loads=False)
    yield visit


def _hold(held: contextlib.ExitStack, tables: Sequence[Storage], loads: bool) -> None:
    """Takes the turn, and for a load holds Ctrl-C back, until `held` is closed."""
    held.enter_context(turns.between_steps(list(dict.fromkeys(tables))))
    if loads:
        held.enter_context(turns.uninterrupted())
