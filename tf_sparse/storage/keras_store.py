"""Variables in Keras's files, with each sharded array as one entry in row order."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import keras

from tf_sparse.storage.shard import Shard, without_later_shards


class Store(Protocol):
    """What Keras hands to `save_own_variables` and `load_own_variables`."""

    def keys(self) -> Collection[str]: ...

    def __getitem__(self, key: str) -> Any: ...

    def __setitem__(self, key: str, value: Any) -> None: ...


def save_variables(variables: Sequence[keras.Variable], store: Store) -> None:
    """Keras's `save_own_variables`."""
    for i, variable in enumerate(without_later_shards(variables)):
        store[str(i)] = (
            variable.all_rows.read() if isinstance(variable, Shard) else variable.numpy()
        )


def load_variables(variables: Sequence[keras.Variable], store: Store, owner: str) -> None:
    """The reverse of `save_variables`. Writes nothing unless everything fits."""
    variables = without_later_shards(variables)
    if len(store.keys()) != len(variables):
        raise ValueError(
            f"'{owner}' has {len(variables)} arrays, but the file has {len(store.keys())} for it."
        )
    sources = [store[str(i)] for i in range(len(variables))]
    for variable, source in zip(variables, sources, strict=True):
        if isinstance(variable, Shard):
            variable.all_rows.check_shape(source.shape)
        elif variable.shape != source.shape:
            raise ValueError(
                f"'{variable.path}' has shape {variable.shape}, but the file has {source.shape}."
            )
    for variable, source in zip(variables, sources, strict=True):
        if isinstance(variable, Shard):
            variable.all_rows.write(source)
        else:
            variable.assign(source)


def load_optimizer_variables(variables: Sequence[keras.Variable], store: Store, owner: str) -> None:
    """As in Keras, a file from another optimizer, or from none, gives the model's weights alone."""
    expected = len(without_later_shards(variables))
    if len(store.keys()) == expected:
        load_variables(variables, store, owner)
    else:
        warnings.warn(
            f"Skipping variable loading for optimizer '{owner}', because it has {expected} arrays "
            f"whereas the file has {len(store.keys())}. To resume training, compile with the same "
            "optimizer and call `model.optimizer.build(model.trainable_weights)` before loading.",
            stacklevel=2,
        )
