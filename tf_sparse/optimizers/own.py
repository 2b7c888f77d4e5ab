"""The optimizers that a layer has for those of its tables that were given one."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_sparse.cluster.topology import Topology
from tf_sparse.compat.keras.models import trained_by
from tf_sparse.optimizers import base
from tf_sparse.optimizers.copies import copy_of, likeness_of
from tf_sparse.optimizers.state import state_of
from tf_sparse.step import update
from tf_sparse.tables.owners import MayBeOwned, owners_of
from tf_sparse.tables.table import TableOptions

T = TypeVar("T")

_USE_OURS = (
    "Compile with an optimizer of tf_sparse, such as SparseAdam, which trains dense weights too."
)


class OwnOptimizer:
    """One layer's copy of the equal optimizers of some tables. It is a `tables.owners.Owner`."""

    def __init__(self, tables: Mapping[str, TableOptions], topology: Topology) -> None:
        given = list(dict.fromkeys(table.optimizer for table in tables.values()))
        self.tables = list(tables)
        self.weights: Sequence[keras.Variable] = []
        self.optimizer = _apart(lambda: copy_of(given[0]), topology)
        for original in given:
            state_of(original).copies[self.optimizer] = len(given) > 1
        # The layer's config must give the same stacks again, whatever becomes of learning rates.
        settled = _apart(lambda: copy_of(given[0]), Topology())
        for table in tables.values():
            table.optimizer = settled

    def take(self, weights: Sequence[MayBeOwned]) -> None:
        """Becomes the owner of the tables' weights. Their state is made at the first step."""
        self.weights = weights
        for weight in weights:
            weight.owner = self
        state_of(self.optimizer).owner = self
        self.optimizer.expose(weights, None)

    def admit(self, caller: keras.Optimizer) -> None:
        """Raises if an option of the model's optimizer cannot work beside this one."""
        name, steps = type(caller).__name__, caller.gradient_accumulation_steps
        start = f"The tables {self.tables} have their own optimizer, so"
        if not isinstance(caller, base.SparseOptimizer):
            # Keras would keep a sum of each table's size, and fails on a weight without an average.
            for option in ("gradient_accumulation_steps", "use_ema"):
                if getattr(caller, option):
                    raise ValueError(f"{start} {name} cannot have `{option}`. {_USE_OURS}")
            if self.optimizer.use_ema:
                raise ValueError(
                    f"The optimizer of the tables {self.tables} has `use_ema`, but {name} would "
                    f"never give them their averages. {_USE_OURS}"
                )
        if steps and steps != self.optimizer.gradient_accumulation_steps:
            raise ValueError(
                f"{start} the `gradient_accumulation_steps={steps}` of {name} would not apply to "
                "them. Give their optimizer the same number."
            )
        base.check_stock_loss_scaling(self.optimizer, name, self.weights)

    def require_all(self, caller: keras.Optimizer, variables: Sequence[Any]) -> None:
        """Raises if the caller has only some of the weights, or a step could count twice."""
        given = set(map(id, variables))
        if any(weight.trainable and id(weight) not in given for weight in self.weights):
            raise ValueError(
                f"The tables {self.tables} share their own optimizer, but {type(caller).__name__} "
                "is given only some of their weights. Pass all of them to one optimizer, or keep "
                "the tables' optimizers apart by giving each a `name`."
            )

    @tf.autograph.experimental.do_not_convert
    def step_for(self, caller: keras.Optimizer, gradients: Sequence[tuple[Any, Any]]) -> None:
        """Takes a step of every owner among the weights that a stock optimizer has been given."""
        by_weight, works = {id(weight): gradient for gradient, weight in gradients}, []
        for owner in owners_of([weight for _, weight in gradients]):
            owner.require_all(caller, trained_by(caller))
            weights = [weight for weight in owner.weights if weight.trainable]
            found = [by_weight.get(id(weight)) for weight in weights]
            base.check_context(owner.optimizer)
            works += base.works_of(owner.optimizer, found, weights, caller)
        base.require_no_servers(self.optimizer)
        update.run(works)


def for_tables(tables: Mapping[str, TableOptions], topology: Topology) -> list[OwnOptimizer]:
    """Makes one optimizer for all the tables whose optimizers are equal.

    Afterwards, such tables have the very same object as their `optimizer`.
    """
    groups: list[tuple[object, dict[str, TableOptions]]] = []
    for name, table in sorted(tables.items()):
        if table.optimizer is not None and table.trainable:
            likeness = _apart(lambda table=table: likeness_of(table.optimizer), Topology())
            if not (equal := [group for other, group in groups if other == likeness]):
                groups.append((likeness, {name: table}))
            else:
                equal[0][name] = table
    return [OwnOptimizer(group, topology) for _, group in groups]


def _apart(make: Callable[..., T], topology: Topology) -> T:
    """Runs `make` eagerly in the topology's scope, and in no other.

    A layer may be built in a trace or a `keras.StatelessScope`, where no optimizer can be made.
    Those belong to their thread.
    """

    def in_scope() -> T:
        with topology.scope():
            return make()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_scope).result()
