"""Keeps tables whole while `get_weights` or `set_weights` goes through their shards one by one."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from tf_sparse.compat import call_stack
from tf_sparse.tables import given_rows, turns
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.storage import Storage

S = TypeVar("S", bound=Shard)

# A call of `get_weights`, and by their variables' `id` the values that it has yet to ask for.
_read_ahead: contextvars.ContextVar[tuple[object, dict[int, np.ndarray]] | None] = (
    contextvars.ContextVar("read_ahead", default=None)
)


def read_in_turn(shard: S, read: Callable[[S], np.ndarray]) -> np.ndarray:
    """Reads a shard between two steps. All those of one `get_weights` are read between the same."""
    call, layer = call_stack.running_get_weights() or (None, None)
    earlier, values = _read_ahead.get() or (None, {})
    if call is not earlier or id(shard) not in values:
        weights = [] if layer is None else layer.weights
        shards = [shard, *(w for w in weights if isinstance(w, Shard) and w is not shard)]
        for each in shards:  # or a later refusal would leave the others' copies behind
            each.check_readable()
        storages = list(dict.fromkeys(each.storage for each in shards))
        with turns.between_steps(storages):
            turns.require_whole(storages, "read")
            values = {id(each): read(each) for each in shards if isinstance(each, type(shard))}
    found = values.pop(id(shard))
    _read_ahead.set((call, values) if values else None)
    return found


@contextlib.contextmanager
def writing(shards: Sequence[Shard]) -> Iterator[None]:
    """Takes the turn for a block that overwrites these shards, and records their rows as given."""
    written: dict[Storage, set[int]] = {}
    for shard in shards:
        written.setdefault(shard.storage, set()).add(shard.index)
    replaced = [storage for storage in written if len(written[storage]) == len(storage.variables)]
    with turns.between_steps(list(written)), turns.rewriting(replaced, "set_weights"):
        for storage in written:
            for follower in given_rows.of(storage).followers:
                for table_index in range(len(storage.layout.sections)):
                    follower.before_rows_change(table_index, None)
        yield
        for storage, indices in written.items():
            given_rows.note_shards(storage, indices)
