"""What one optimizer records about its variables, apart from what Keras tracks."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

import keras
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.cluster.remainder import Remainder
from tf_sparse.optimizers.row_state import StackState
from tf_sparse.step.plan import Target
from tf_sparse.tables import given_rows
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
    warnings: set[str] = field(default_factory=set)
    pending: weakref.WeakSet[PendingGradients] = field(default_factory=weakref.WeakSet)

    def of_stack(self, stack: Stack) -> StackState:
        state = self.stacks.setdefault(stack, StackState(stack.storage))
        given_rows.of(stack.storage).followers.add(state)
        return state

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
            if isinstance(variable, Remainder):
                variable.assign(tf.zeros(variable.shape, variable.dtype))
