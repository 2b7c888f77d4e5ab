"""What one optimizer records about its variables, apart from what Keras tracks."""

import warnings
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import tensorflow as tf

from tf_sparse.cluster.compression import Residual
from tf_sparse.ops.host import placed
from tf_sparse.optimizers.row_state import StackState
from tf_sparse.step.options.skipping import Skipping
from tf_sparse.step.plan import Target
from tf_sparse.tables import given_rows
from tf_sparse.tables.owners import Owner
from tf_sparse.tables.shard import Weight, name_of
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.base import Transport


class PendingGradients(Protocol):
    """Gradients that wait outside the optimizer, and that no checkpoint holds."""

    def forget(self) -> None: ...


@dataclass
class State:
    """One optimizer's records. Keras and TensorFlow would search plain containers for variables."""

    transport: Transport
    targets: dict[Hashable, list[Target]] = field(default_factory=dict)  # by `variable_key`
    arrays: list[keras.Variable] = field(default_factory=list)
    only_ours: list[keras.Variable] = field(default_factory=list)  # arrays that Keras's lack
    stacks: dict[Stack, StackState] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    pending: weakref.WeakSet[PendingGradients] = field(default_factory=weakref.WeakSet)
    skipping: Skipping | None = None
    # By `variable_key`, the weights whose gradients it hands to their tables' own optimizers.
    handed_on: dict[Hashable, Weight] = field(default_factory=dict)
    owner: Owner | None = None  # if it is such an optimizer itself
    # If tables were given it: their layers' copies, and whether each stands for another one too.
    copies: weakref.WeakKeyDictionary[Any, bool] = field(default_factory=weakref.WeakKeyDictionary)

    def of_stack(self, stack: Stack) -> StackState:
        """Returns the optimizer's state for a stack, which from now on hears of given rows."""
        state = self.stacks.setdefault(stack, StackState(stack.storage))
        given_rows.of(stack.storage).followers.add(state)
        return state

    def targets_of(self, key: Hashable, variable: Weight) -> list[Target]:
        """Returns one target for a shard, and for any other variable one for each local copy."""
        if key not in self.targets:
            raise ValueError(
                f"Unknown variable '{name_of(variable)}'. An optimizer updates only the variables "
                "that it was built with; make a new one for others."
            )
        return self.targets[key]

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def tables(self) -> list[Storage]:
        return [stack.storage for stack in self.stacks]

    def complete_stock_state(self) -> None:
        """Works out the arrays that Keras's optimizers lack from those that they have."""
        for target in self.all_targets():
            with placed(target.device):
                if target.average:
                    target.average.mark_current()
                if target.accumulator:
                    target.accumulator.count_rows_with_sums()
        self.forget_unsent()

    def all_targets(self) -> list[Target]:
        return [target for targets in self.targets.values() for target in targets]

    def forget_unsent(self) -> None:
        """Drops gradients of weights that a checkpoint is about to replace."""
        for gradients in self.pending:
            gradients.forget()
        for variable in self.arrays:
            if isinstance(variable, Residual):
                variable.assign(tf.zeros(variable.shape, variable.dtype))
