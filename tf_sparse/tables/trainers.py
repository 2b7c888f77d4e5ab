"""Which optimizers have trained an array, so that a checkpoint can find them."""

import weakref

import keras

from tf_sparse.compat.keras.models import compiled_with

# The models that were compiled with an optimizer when it began to train. A loop's has none.
_owners: weakref.WeakKeyDictionary[keras.Optimizer, weakref.WeakSet[keras.Model]] = (
    weakref.WeakKeyDictionary()
)


class Trainers(weakref.WeakKeyDictionary[keras.Optimizer, None]):
    """The optimizers that have updated an array, in the order of their first updates.

    It keeps the one that was entered last alive, unless a model is compiled with that: a training
    function may have dropped its optimizer by the time that the model is saved.
    """

    def __setitem__(self, optimizer: keras.Optimizer, value: None) -> None:
        if optimizer not in _owners or was_replaced(optimizer):
            _owners[optimizer] = weakref.WeakSet(compiled_with(optimizer))
        self._kept = None if _owners[optimizer] else optimizer
        super().__setitem__(optimizer, value)


def note_compiled(model: keras.Model) -> None:
    """Spares `Trainers` the search for the model that has this one's optimizer."""
    if isinstance(optimizer := getattr(model, "optimizer", None), keras.Optimizer):
        _owners.setdefault(optimizer, weakref.WeakSet()).add(model)


def was_replaced(optimizer: keras.Optimizer) -> bool:
    """Whether it trained as a compiled optimizer, and `compile` has since put another there."""
    owners = list(_owners.get(optimizer, []))
    return bool(owners) and all(model.optimizer is not optimizer for model in owners)
