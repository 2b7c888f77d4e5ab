"""Writes weights into Keras's files and reads them back, with each table whole and unsharded.

Keras comes to each layer and optimizer in a separate call. A step between two of those would leave
the file with a table from one step and its state from another, so a `Visit` holds the tables still.
"""

import abc
import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import keras
import numpy as np

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import stores
from tf_sparse.tables import turns
from tf_sparse.tables.shard import Shard, without_later_shards
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Storage

_POLL_SECONDS = 0.1


class Store(Protocol):
    """What Keras hands to `save_own_variables` and `load_own_variables`."""

    def keys(self) -> Collection[str]: ...
    def __getitem__(self, key: str) -> Any: ...
    def __setitem__(self, key: str, value: Any) -> None: ...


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


class Entries(abc.ABC):
    """The arrays that stand in a Keras file for one variable, or for some tables."""

    def __init__(self, names: list[str], spans: Sequence[Span]) -> None:
        self.names, self.spans = names, spans

    def check_names(self, stored: Collection[str]) -> None:  # noqa: B027
        """Raises if it can tell the cause why a file has other names than these."""

    @abc.abstractmethod
    def read(self) -> list[np.ndarray]:
        """Returns the array to store under each name."""

    @abc.abstractmethod
    def checked(self, arrays: Sequence[Any], visit: Visit) -> Callable[[], object]:
        """Raises unless a file's arrays fit. Returns the function that then writes them."""


class _OfVariable(Entries):
    """An ordinary variable, which is one array."""

    def __init__(self, name: str, variable: keras.Variable) -> None:
        super().__init__([name], [])
        self._variable = variable

    def read(self) -> list[np.ndarray]:
        return [self._variable.numpy()]

    def checked(self, arrays: Sequence[Any], visit: Visit) -> Callable[[], object]:
        variable, (source,) = self._variable, arrays
        if variable.shape != source.shape:
            raise ValueError(
                f"'{variable.path}' has shape {variable.shape}, but the file has {source.shape}."
            )
        return partial(variable.assign, source)


def numbered(variables: Sequence[keras.Variable]) -> list[Entries]:
    """Returns the entries of variables that go by their numbers, as Keras's layers' do."""
    entries: list[Entries] = []
    for number, variable in enumerate(without_later_shards(variables)):
        if isinstance(variable, Shard):
            entries += variable.storage.entries(str(number))
        else:
            entries.append(_OfVariable(str(number), variable))
    return entries


def names_of(entries: Iterable[Entries]) -> set[str]:
    return {name for group in entries for name in group.names}


def are_in(entries: Sequence[Entries], store: Store) -> bool:
    return set(store.keys()) == names_of(entries)


def _storages(entries: Sequence[Entries]) -> list[Storage]:
    return list(dict.fromkeys(span.storage for group in entries for span in group.spans))


def save(entries: Sequence[Entries], store: Store, state_of: Sequence[Storage] = ()) -> None:
    """Writes whole tables, or with `state_of` an optimizer's state for those tables."""
    tables = state_of or _storages(entries)
    with visiting(store, tables, loads=False):
        turns.require_whole(tables, "saved")
        for storage in _storages(entries):
            storage.require_local("a Keras file", "save_checkpoint")
        for group in entries:
            for name, values in zip(group.names, group.read(), strict=True):
                store[name] = values


def load(entries: Sequence[Entries], store: Store, state_of: Sequence[Storage] = ()) -> None:
    """Reads what `save` wrote. It writes nothing unless everything fits."""
    tables = state_of or _storages(entries)
    with visiting(store, tables, loads=True) as visit:
        writes = [group.checked([store[name] for name in group.names], visit) for group in entries]
        with turns.overwriting(tables, "load_weights", whole=not state_of):
            for group, write in zip(entries, writes, strict=True):
                with contextlib.ExitStack() as given:
                    for span in group.spans:
                        given.enter_context(span.given(visit))
                    write()


def load_optimizer(
    entries: Sequence[Entries], store: Store, owner: str, state_of: Sequence[Storage] = ()
) -> None:
    """Loads an optimizer's state. As in Keras, that of another optimizer is skipped."""
    if are_in(entries, store):
        load(entries, store, state_of)
    else:
        warnings.warn(
            f"Skipping variable loading for optimizer '{owner}', because it has "
            f"{len(names_of(entries))} arrays whereas the file has {len(store.keys())}. To "
            "resume training, compile with the same optimizer and options, use_ema and "
            "gradient_accumulation_steps among them, and call "
            "`model.optimizer.build(model.trainable_weights)` before loading.",
            stacklevel=2,
        )
