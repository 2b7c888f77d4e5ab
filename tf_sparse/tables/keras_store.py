"""Variables in Keras's files, with each sharded array as one entry in row order."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol, TypeAlias

import keras

from tf_sparse.tables import turns
from tf_sparse.tables.keras_visit import Visit, visiting
from tf_sparse.tables.keyed import keyed_entries
from tf_sparse.tables.keyed.span import KeyedSpan, spans_of
from tf_sparse.tables.shard import Shard, without_later_shards
from tf_sparse.tables.span import RowSpan
from tf_sparse.tables.storage import Storage

# What is stored, by the name of its entry.
Holders: TypeAlias = Mapping[str, keras.Variable | RowSpan]


class Store(Protocol):
    """What Keras hands to `save_own_variables` and `load_own_variables`."""

    def keys(self) -> Collection[str]: ...

    def __getitem__(self, key: str) -> Any: ...

    def __setitem__(self, key: str, value: Any) -> None: ...


def _numbered(variables: Sequence[keras.Variable]) -> Holders:
    holders: dict[str, keras.Variable | RowSpan] = {}
    for i, variable in enumerate(without_later_shards(variables)):
        if not isinstance(variable, Shard):
            holders[str(i)] = variable
        elif variable.storage.keys:
            holders |= {f"{i} {j}": span for j, span in enumerate(spans_of(variable.storage))}
        else:
            holders[str(i)] = variable.all_rows
    return holders


def entry_names(holders: Holders) -> set[str]:
    return {
        entry
        for name, holder in holders.items()
        for entry in (
            keyed_entries.names(holder, name) if isinstance(holder, KeyedSpan) else [name]
        )
    }


def _arrays(holders: Holders) -> list[Storage]:
    return list(dict.fromkeys(h.storage for h in holders.values() if isinstance(h, RowSpan)))


def save(holders: Holders, store: Store, state_of: Sequence[Storage] = ()) -> None:
    """Writes whole tables, or with `state_of` an optimizer's state for those tables."""
    tables = state_of or _arrays(holders)
    with visiting(store, tables, loads=False):
        turns.require_whole(tables, "saved")
        for name, holder in holders.items():
            if isinstance(holder, KeyedSpan):
                for entry, values in keyed_entries.read(holder, name):
                    store[entry] = values
            else:
                store[name] = holder.read() if isinstance(holder, RowSpan) else holder.numpy()


def load(holders: Holders, store: Store, state_of: Sequence[Storage] = ()) -> None:
    """Reads what `save` wrote. It writes nothing unless everything fits."""
    tables = state_of or _arrays(holders)
    with visiting(store, tables, loads=True) as visit:
        writes = [_checked(holder, store, name, visit) for name, holder in holders.items()]
        with turns.overwriting(tables, "load_weights", whole=not state_of):
            for holder, write in zip(holders.values(), writes, strict=True):
                with holder.given(visit) if isinstance(holder, RowSpan) else nullcontext():
                    write()


def _checked(
    holder: keras.Variable | RowSpan, store: Store, name: str, visit: Visit
) -> Callable[[], object]:
    if isinstance(holder, KeyedSpan):
        return keyed_entries.checked(holder, store, name, visit)
    source = store[name]
    if isinstance(holder, RowSpan):
        holder.check_shape(source.shape)
        holder.check_range(source)
        return partial(holder.write, source)
    if holder.shape != source.shape:
        raise ValueError(
            f"'{holder.path}' has shape {holder.shape}, but the file has {source.shape}."
        )
    return partial(holder.assign, source)


def save_variables(
    variables: Sequence[keras.Variable], store: Store, state_of: Sequence[Storage] = ()
) -> None:
    """Does the work of Keras's `save_own_variables`."""
    save(_numbered(variables), store, state_of)


def has_entries_for(variables: Sequence[keras.Variable], store: Store) -> bool:
    return set(store.keys()) == entry_names(_numbered(variables))


def load_variables(variables: Sequence[keras.Variable], store: Store, owner: str) -> None:
    holders = _numbered(variables)
    if set(store.keys()) != (expected := entry_names(holders)):
        raise ValueError(
            f"'{owner}' has {len(expected)} arrays, but the file has {len(store.keys())} for it."
        )
    load(holders, store)


def load_optimizer_variables(
    variables: Sequence[keras.Variable],
    store: Store,
    owner: str,
    state_of: Sequence[Storage] = (),
) -> None:
    """Loads an optimizer's state. As in Keras, that of another optimizer is skipped."""
    holders = _numbered(variables)
    if has_entries_for(variables, store):
        load(holders, store, state_of)
    else:
        warnings.warn(
            f"Skipping variable loading for optimizer '{owner}', because it has "
            f"{len(entry_names(holders))} arrays whereas the file has {len(store.keys())}. To "
            "resume training, compile with the same optimizer and options, use_ema and "
            "gradient_accumulation_steps among them, and call "
            "`model.optimizer.build(model.trainable_weights)` before loading.",
            stacklevel=2,
        )
