"""Records which optimizers, ours or Keras's, have trained a storage."""

import weakref
from typing import TYPE_CHECKING

import keras

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras.models import compiled_with
from tf_sparse.tables import given_rows

if TYPE_CHECKING:
    from tf_sparse.tables.storage import Storage

# The models that were compiled with an optimizer when it began to train. A loop's has none.
_owners: weakref.WeakKeyDictionary[keras.Optimizer, weakref.WeakSet[keras.Model]] = (
    weakref.WeakKeyDictionary()
)


class Trainers(weakref.WeakKeyDictionary[keras.Optimizer, None]):
    """The optimizers that have updated a storage, in the order of their first updates.

    It keeps the one that was entered last alive, unless a model is compiled with that: a training
    function may have dropped its optimizer by the time that the model is saved.
    """

    def __setitem__(self, optimizer: keras.Optimizer, value: None) -> None:
        if optimizer not in _owners or was_replaced(optimizer):
            _owners[optimizer] = weakref.WeakSet(compiled_with(optimizer))
        self._kept = None if _owners[optimizer] else optimizer
        super().__setitem__(optimizer, value)


def note_compiled(model: keras.Model) -> None:
    """Records that the model is compiled with its optimizer, which spares a search for it."""
    if isinstance(optimizer := getattr(model, "optimizer", None), keras.Optimizer):
        _owners.setdefault(optimizer, weakref.WeakSet()).add(model)


def was_replaced(optimizer: keras.Optimizer) -> bool:
    """Whether it trained as a compiled optimizer, and `compile` has since put another there."""
    owners = list(_owners.get(optimizer, []))
    return bool(owners) and all(model.optimizer is not optimizer for model in owners)


def wrapped_by(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that this one hands its work to, if it is a wrapper."""
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", []))


def stock_caller() -> keras.Optimizer | None:
    """Returns the innermost optimizer that is running, unless it is ours or a wrapper."""
    caller = next(call_stack.calling_optimizers(), None)
    is_stock = caller and not (wrapped_by(caller) or hasattr(caller, "trains_shards"))
    return caller if is_stock else None


def note_trainer(
    storage: "Storage", optimizer: keras.Optimizer, state: given_rows.Follower | None = None
) -> None:
    """Records that the optimizer applies gradients to the storage. `state` is what it keeps for it.

    A checkpoint can then find the optimizer, and to any other one its work counts as given rows.
    """
    record = given_rows.of(storage)
    if optimizer in record.trainers:
        return
    *_, outermost = optimizer, *call_stack.calling_optimizers()
    storage.optimizers[outermost] = None
    for follower in record.followers:
        if follower is not state:
            follower.give_way()
    record.trainers.add(optimizer)
    record.trained = True
