"""Keeps an optimizer that is given a table's `tf.Variable` from taking it for a plain matrix.

A loop gets such variables from `weight.value` and from `tape.watched_variables()`.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from tf_sparse.tables import trainers
from tf_sparse.tables.owners import owners_of
from tf_sparse.tables.shard import Shard, Weight, backing

_OWNED = "has its own optimizer. Pass `model.trainable_weights` as they are."
_KEYED = "is a dynamic table. Use an optimizer of tf_sparse."
# By the `id` of a variable, which its shard keeps alive.
_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _NotForStockOptimizers:
    """A value for `overwrite_with_gradient`, which every optimizer tests before it writes."""

    path: str
    reason: str

    def __bool__(self) -> bool:
        if caller := trainers.stock_caller():
            raise ValueError(
                f"{type(caller).__name__} cannot update the tf.Variable behind '{self.path}', "
                f"which {self.reason}"
            )
        return False


def register(shard: Shard) -> None:
    """Makes the variables of a table's shard known. Any owner must have taken the shard."""
    reason = _OWNED if shard.owner else None if shard.storage.has_stable_rows else _KEYED
    for variable in (shard.variable, shard.shown):
        _shards[id(variable)] = shard
        if reason:
            variable.overwrite_with_gradient = _NotForStockOptimizers(shard.storage.path, reason)


def as_weights(variables: Sequence[Weight]) -> list[Weight]:
    """Replaces the `tf.Variable`s of tables with their layers' weights."""
    found = [_shards.get(id(variable), variable) for variable in variables]
    # This finds an owner's unknown rows, whose variables Keras may make after their layer is built.
    owned = {id(backing(w)): w for owner in owners_of(found) for w in owner.weights}
    return [owned.get(id(variable), variable) for variable in found]
