"""Marks the weights of a table that has its own optimizer, and gets their gradients to that one.

Such weights are trainable like any other, so the model's optimizer is given their gradients. One of
ours hands them on in `apply`. A stock one is told that the weights are overwritten with their
gradients. It then keeps no state for them, and passes each gradient to the weight's `assign`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import keras

from tf_sparse.compat import call_stack
from tf_sparse.tables import trainers

_OURS = "tf_sparse.SparseAdam, SparseAdagrad, SparseFtrl or SparseSGD"
# These concern a whole step, or dense gradients.
_OF_THE_MODEL = ("loss_scale_factor", "skip_non_finite", "global_clipnorm", "compression")


class Owner(Protocol):
    """The optimizer of some tables of one layer. optimizers/own.py implements it."""

    optimizer: Any
    weights: Sequence[keras.Variable]

    def admit(self, caller: keras.Optimizer) -> None:
        """Raises if an option of the model's optimizer cannot work beside this one."""

    def require_all(self, caller: keras.Optimizer, variables: Sequence[Any]) -> None:
        """Raises if the model's optimizer is built for only some of the `weights`."""

    def step_for(self, caller: keras.Optimizer, gradients: Sequence[tuple[Any, Any]]) -> None:
        """Takes a step of every owner among the weights that a stock optimizer has been given."""


def owner_of(weight: object) -> Owner | None:
    return weight.owner if isinstance(weight, MayBeOwned) else None


def owners_of(weights: Sequence[object]) -> list[Owner]:
    return list(dict.fromkeys(filter(None, map(owner_of, weights))))


class MayBeOwned(keras.Variable):
    """A weight of a table, which may have its own optimizer."""

    owner: Owner | None = None

    @property
    def overwrite_with_gradient(self) -> bool:
        """Whether it has an owner, and a stock optimizer is asking.

        A wrapper is told False, or it would not unscale the gradient.
        """
        caller = trainers.stock_caller() if self.owner else None
        if self.owner and caller:
            self.owner.admit(caller)
        return caller is not None

    def assign(self, value: Any) -> Any:
        return None if self.hands_on_gradient() else super().assign(value)

    def hands_on_gradient(self) -> bool:
        """Whether `assign` has been given a gradient. The first weight to get one applies all."""
        if self.owner is None or (found := call_stack.overwriting_with_gradients(self)) is None:
            return False
        caller, gradients = found
        owned = [(gradient, weight) for gradient, weight in gradients if owner_of(weight)]
        if owned[-1][1] is self:  # Keras goes through them backwards
            self.owner.step_for(caller, owned)
        return True


def checked_optimizer(optimizer: Any) -> keras.Optimizer | None:
    """Returns a table's `optimizer` argument, which may have come as a config, if it is valid."""
    if isinstance(optimizer, dict):
        optimizer = keras.saving.deserialize_keras_object(optimizer)
    if optimizer is None:
        return None
    if not (isinstance(optimizer, keras.Optimizer) and hasattr(optimizer, "trains_shards")):
        raise TypeError(
            f"A table's `optimizer` must be an instance of {_OURS}, without a wrapper. Loss "
            f"scaling belongs to the model's optimizer. Received: optimizer={optimizer!r}"
        )
    for option in _OF_THE_MODEL:
        if getattr(optimizer, option):
            raise ValueError(
                f"A table's `optimizer` cannot have `{option}`, which concerns the model as a "
                "whole. Give it to the optimizer that the model is compiled with."
            )
    return optimizer
