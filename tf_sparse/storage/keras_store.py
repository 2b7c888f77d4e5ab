"""Variables in Keras's files, with each sharded array as one entry in row order."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import keras

from tf_sparse.storage import keyed_entries
from tf_sparse.storage.keyed_span import KeyedSpan, spans_of
from tf_sparse.storage.row_span import RowSpan
from tf_sparse.storage.shard import Shard, without_later_shards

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
        elif variable.array.keys:
            holders |= {f"{i} {j}": span for j, span in enumerate(spans_of(variable.array))}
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


def save(holders: Holders, store: Store) -> None:
    for name, holder in holders.items():
        if isinstance(holder, KeyedSpan):
            for entry, values in keyed_entries.read(holder, name):
                store[entry] = values
        else:
            store[name] = holder.read() if isinstance(holder, RowSpan) else holder.numpy()


def load(holders: Holders, store: Store) -> None:
    """The reverse of `save`. Writes nothing unless everything fits."""
    for write in [_checked(holder, store, name) for name, holder in holders.items()]:
        write()


def _checked(holder: keras.Variable | RowSpan, store: Store, name: str) -> Callable[[], object]:
    if isinstance(holder, KeyedSpan):
        return keyed_entries.checked(holder, store, name)
    source = store[name]
    if isinstance(holder, RowSpan):
        holder.check_shape(source.shape)
        return partial(holder.write, source)
    if holder.shape != source.shape:
        raise ValueError(
            f"'{holder.path}' has shape {holder.shape}, but the file has {source.shape}."
        )
    return partial(holder.assign, source)


def save_variables(variables: Sequence[keras.Variable], store: Store) -> None:
    """Keras's `save_own_variables`."""
    save(_numbered(variables), store)


def load_variables(variables: Sequence[keras.Variable], store: Store, owner: str) -> None:
    holders = _numbered(variables)
    if set(store.keys()) != (expected := entry_names(holders)):
        raise ValueError(
            f"'{owner}' has {len(expected)} arrays, but the file has {len(store.keys())} for it."
        )
    load(holders, store)


def load_optimizer_variables(variables: Sequence[keras.Variable], store: Store, owner: str) -> None:
    """As in Keras, a file from another optimizer, or from none, gives the model's weights alone."""
    holders = _numbered(variables)
    if set(store.keys()) == (expected := entry_names(holders)):
        load(holders, store)
    else:
        warnings.warn(
            f"Skipping variable loading for optimizer '{owner}', because it has {len(expected)} "
            f"arrays whereas the file has {len(store.keys())}. To resume training, compile with "
            "the same optimizer and call `model.optimizer.build(model.trainable_weights)` before "
            "loading.",
            stacklevel=2,
        )
