"""Notes which optimizers train an array, be they ours or Keras's."""

import keras

from tf_sparse.compat import call_stack
from tf_sparse.tables import given_rows
from tf_sparse.tables.storage import Storage


def wrapped_by(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that this one hands its work to, if it is a wrapper."""
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", []))


def note_trainer(
    array: Storage, optimizer: keras.Optimizer, state: given_rows.Follower | None = None
) -> None:
    """Records that the optimizer applies gradients to the array. `state` is what it keeps for it.

    A checkpoint can then find the optimizer, and to any other one its work counts as given rows.
    """
    record = given_rows.of(array)
    if optimizer in record.trainers:
        return
    *_, outermost = optimizer, *call_stack.calling_optimizers()
    array.optimizers[outermost] = None
    for follower in record.followers:
        if follower is not state:
            follower.give_way()
    record.trainers.add(optimizer)
    record.trained = True
