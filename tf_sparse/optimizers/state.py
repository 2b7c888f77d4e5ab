"""Creates, saves and loads an optimizer's state."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.allocator import keep_freed_memory
from tf_sparse.cluster.compression import Compression, Residual, keeps_residuals
from tf_sparse.cluster.devices import create_plainly
from tf_sparse.compat.keras.hooks import OptimizerHooks
from tf_sparse.compat.keras.stores import saved_name
from tf_sparse.compat.tf.variables import outside_tracing
from tf_sparse.ops import library
from tf_sparse.ops.host import placed
from tf_sparse.ops.rows import Candidates, compute_dtype
from tf_sparse.optimizers.records import State
from tf_sparse.optimizers.row_state import Slot
from tf_sparse.step.options.accumulation import Accumulator
from tf_sparse.step.options.averaging import CurrentAverages, MovingAverage
from tf_sparse.step.plan import Target
from tf_sparse.tables import keras_store, table_patterns
from tf_sparse.tables.owners import owner_of, owners_of
from tf_sparse.tables.plain_state import state_for_variable
from tf_sparse.tables.shard import (
    Shard,
    Weight,
    backing,
    create_shards,
    name_of,
    shards_of,
    stack_of,
    without_later_shards,
)
from tf_sparse.transport.choice import current_transport


class StatefulOptimizer(OptimizerHooks):
    """The part of our optimizers that makes their state, and a `Target` for each variable.

    Keras's base class sees one variable for each stack and each array of state, however sharded.
    """

    stock_name: ClassVar[str]  # what Keras calls its optimizer of the same rule, in lower case
    compression: Compression | None
    duplicates: str
    l2: float

    def __init__(self, **kwargs: Any) -> None:
        transport = current_transport()
        # On parameter servers, an update reads the step and the learning rate under one lock.
        with transport.topology.colocated(None):
            super().__init__(**kwargs)
        self._state = State(transport)

    def _slots(self, is_table: bool) -> list[Slot]:
        """Returns the rule's state, in the order that the rule reads it."""
        raise NotImplementedError

    def build(self, var_list: Sequence[Weight]) -> None:
        if self.built:
            return
        own = self._state.owner
        variables = list(own.weights if own else var_list)
        _check_all_shards_given(variables)
        handed_on = {self.variable_key(v): v for v in variables if owner_of(v) and not own}
        for owner in owners_of(list(handed_on.values())):
            owner.admit(self)
            owner.require_all(self, variables)
            build_once(owner.optimizer, owner.weights)
        self._state.handed_on = handed_on
        if not self._state.transport.topology.has_servers:
            keep_freed_memory()
        weights = [w for w in without_later_shards(variables) if owner_of(w) is own]
        for shard in (weight for weight in weights if isinstance(weight, Shard)):
            table_patterns.check_optimizer_map(self, shard.storage, shard.path)
        with outside_tracing(), self._state.transport.topology.scope():
            super().build(weights)
            for index, weight in enumerate(weights):
                if not getattr(weight, "overwrite_with_gradient", False):
                    self._add_targets(index, weight)
        # Assigned, because that is when a checkpoint restored before this call fills them in.
        self._arrays = list(self._state.arrays)
        self.expose(variables, self._current_averages(variables) if self.use_ema else None)

    def _current_averages(self, variables: Sequence[Weight]) -> CurrentAverages:
        """Returns the list of averages that Keras's `SwapEMAWeights` reads."""
        entries = []
        for variable in variables:
            targets = self._state.targets.get(self.variable_key(variable), [])
            stored = None
            if targets:
                position = [id(shard) for shard in shards_of(variable)].index(id(variable))
                stored = shards_of(self.moving_averages()[targets[0].weight_index])[position]
            entries.append((variable, stored, [t.average for t in targets if t.average]))
        return CurrentAverages(entries)

    def _add_targets(self, index: int, weight: Weight) -> None:
        """Makes all the state of a weight, and a target for each of its local shards or copies."""
        table, stack, topology = is_table(weight), stack_of(weight), self._state.transport.topology
        if stack and stack.topology.replica_count != topology.replica_count:
            raise ValueError(
                f"Make the layer of '{name_of(weight)}' and its optimizer in the same "
                "strategy's scope."
            )
        states = [_plain_variables(self._add_slot(weight, slot)) for slot in self._slots(table)]
        accumulators = self._accumulators(index, weight)
        averages = self._averages(index, weight)
        residuals = self._residuals(weight)
        if stack:
            self._state.of_stack(stack).averages += averages
            self._state.of_stack(stack).start_from_earlier_rows()
        is_elsewhere = stack and stack.storage.devices.devices != topology.devices.devices
        for i, variable in enumerate(_plain_variables(weight)):
            if table and not stack:
                library.use_huge_pages(variable)
            target = Target(
                variable=variable,
                name=name_of(weight),
                shard=stack.shards[i] if stack else None,
                copy=0 if stack else i,
                device=variable.device if is_elsewhere or not topology.is_local else None,
                residual=residuals[i] if residuals else None,
                weight_index=index,
                is_table=table,
                states=[state[i] for state in states],
                decays=self._decays_by_table(weight),
                learning_rate_scale=getattr(weight, "learning_rate_scale", 1.0),
                constraint=weight.constraint,
                accumulator=accumulators[i] if accumulators else None,
                average=averages[i] if averages else None,
            )
            key = self.variable_key(stack.shards[i] if stack else weight)
            self._state.targets.setdefault(key, []).append(target)

    def _decays_by_table(self, weight: Weight) -> tuple[bool, ...]:
        if not (isinstance(weight, Shard) and self.decays(weight)):
            return (self.decays(weight),)
        return table_patterns.decaying_tables(self, weight.storage)

    def _accumulators(self, index: int, weight: Weight) -> list[Accumulator]:
        if not self.gradient_accumulation_steps:
            return []
        if self._state.transport.topology.has_servers:
            raise ValueError(
                "Under ParameterServerStrategy, use the `grads_to_wait` of ParameterServerTrainer "
                "in place of `gradient_accumulation_steps`."
            )
        counts = self._add_slot(weight, Slot.of_counts("gradient_count"))
        self._state.only_ours.append(counts)
        # A list of touched rows is safe only if loading the counts can say that it is out of date.
        listed = isinstance(counts, Shard)
        arrays = map(_plain_variables, (self.gradient_sums()[index], counts))
        accumulators = [
            create_plainly(partial(Accumulator, sums, count, listed, used), sums.device)
            for sums, count, used in zip(*arrays, _rows_in_use(weight), strict=True)
        ]
        if listed:
            counts.storage.on_write += [a.forget_touched_rows for a in accumulators]
        return accumulators

    def _averages(self, index: int, weight: Weight) -> list[MovingAverage]:
        if not self.use_ema:
            return []
        dates = self._add_slot(weight, Slot.of_counts("average_date"))
        self._state.only_ours.append(dates)
        arrays = map(_plain_variables, (weight, self.moving_averages()[index], dates))
        clock = (self.step_counter(), self.ema_momentum, self.gradient_accumulation_steps or 1)
        return [
            MovingAverage(w, average, d, *clock, used)
            for w, average, d, used in zip(*arrays, _rows_in_use(weight), strict=True)
        ]

    def _residuals(self, weight: Weight) -> list[tf.Variable]:
        """Makes what compression has not sent. Without a strategy, it keeps a checkpoint's."""
        if isinstance(weight, Shard) or not keeps_residuals(self.compression):
            return []
        topology, name = self._state.transport.topology, _state_name(weight, "remainder")
        parts = topology.replica_count if topology.mirrors_variables else 1
        dtype = compute_dtype(weight.dtype)
        variable = Residual(weight.shape, dtype, name, parts, topology.processes.index)
        self.track(variable)
        self._state.arrays.append(variable)
        self._state.only_ours.append(variable)
        return _plain_variables(variable)

    def _add_slot(self, weight: Weight, slot: Slot) -> keras.Variable:
        """Makes one array of state for a weight. Returns its variable, or its first shard."""
        name, topology = _state_name(weight, slot.name), self._state.transport.topology
        dtype, value = tf.int64 if slot.counts else compute_dtype(weight.dtype), slot.initial_value
        shape, storage = tuple(weight.shape[:1] if slot.by_row else weight.shape), None
        wrapped, device = topology.devices.beside_distributed_variables, backing(weight).device
        if isinstance(weight, Shard):
            # Without a strategy, the table may have been built under a `tf.device` of its own.
            with placed(None if topology.strategy else device):
                storage = weight.storage.new_state(name, shape[1:], dtype, value)
            if weight.stack:
                self._state.of_stack(weight.stack).slots.append((storage, slot))
        elif not wrapped and (is_table(weight) or (slot.by_row and shape)):
            storage = state_for_variable(name, shape, dtype, value, device)
        if storage:
            self.track(variable := create_shards(storage)[0])
        else:
            with placed(None if wrapped else device), topology.colocated(backing(weight)):
                initial = tf.fill(shape, tf.cast(tf.constant(value, tf.float64), dtype))
                variable = self.add_variable(shape, lambda *_, **__: initial, dtype.name, name=name)
        self._state.arrays.append(variable)
        return variable

    def add_variable_from_reference(
        self, reference_variable: Weight, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Makes Keras's gradient sums and moving averages as we make the rule's state."""
        if initializer != "zeros":
            return super().add_variable_from_reference(reference_variable, name, initializer)
        return self._add_slot(reference_variable, Slot(name or "var"))

    @property
    def variables(self) -> list[keras.Variable]:
        return [shard for variable in super().variables for shard in shards_of(variable)]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        variables = self.variables
        if [v.shape for v in variables] != [w.shape for w in weights]:
            raise ValueError(
                f"Optimizer '{self.name}' has variables of shapes {[v.shape for v in variables]}, "
                f"but received {[w.shape for w in weights]}. Call `build` first if you have not."
            )
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)

    def save_own_variables(self, store: keras_store.Store) -> None:
        keras_store.save(keras_store.numbered(self.variables), store, self._state.tables())

    def load_own_variables(self, store: keras_store.Store) -> None:
        """Loads our state, or that of Keras's optimizer of the same rule and options."""
        if self._state.owner and _has_stepped(store):  # nobody else would build it in time
            build_once(self, self._state.owner.weights)
        state, variables = self._state, self.variables
        only_ours = {id(shard) for variable in state.only_ours for shard in shards_of(variable)}
        in_keras = keras_store.numbered([v for v in variables if id(v) not in only_ours])
        from_keras = (
            only_ours
            and saved_name(store).lower().startswith(self.stock_name)
            and keras_store.are_in(in_keras, store)
        )
        wanted = in_keras if from_keras else keras_store.numbered(variables)
        keras_store.load_optimizer(wanted, store, self.name, state.tables())
        if from_keras:
            state.complete_stock_state()


def state_of(optimizer: StatefulOptimizer) -> State:
    """Returns an optimizer's records. As a function, it stays out of the public API."""
    return optimizer._state


def build_once(optimizer: StatefulOptimizer, variables: Sequence[Weight]) -> None:
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)


def with_owners(optimizer: StatefulOptimizer) -> list[Any]:
    """Returns the optimizer, and after it those of the tables whose gradients it hands on."""
    owners = owners_of(list(optimizer._state.handed_on.values()))
    return [optimizer, *(owner.optimizer for owner in owners)]


def _has_stepped(store: keras_store.Store) -> bool:
    """Whether a file has more than a new optimizer's step counter and learning rate."""
    names = set(store.keys())
    if not names <= {"0", "1"}:
        return True
    return any(store[name].shape for name in names) or ("0" in names and store["0"][()] > 0)


def is_table(weight: Weight) -> bool:
    """Whether it is one of our tables, a stock `Embedding`'s, or a matrix that is in no layer."""
    if isinstance(weight, Shard):
        return True
    is_loose = not isinstance(weight, keras.Variable) or weight.path == weight.name
    return len(weight.shape) == 2 and (is_loose or weight.name == "embeddings")


def _check_all_shards_given(variables: Sequence[Weight]) -> None:
    given = {id(variable) for variable in variables}
    for variable in variables:
        if any(id(shard) not in given for shard in shards_of(variable)):
            raise ValueError(
                f"'{name_of(variable)}' has several shards, and one optimizer "
                "must train them all. In an OptimizerMap, end the pattern with 'embeddings.*'."
            )


def _plain_variables(weight: Weight) -> list[tf.Variable]:
    """Returns this process's shards of an array, or its copies of any other variable."""
    if isinstance(weight, Shard):
        return list(weight.storage.variables.values())
    value = backing(weight)
    if isinstance(value, tf.distribute.DistributedValues):
        return list(value.values)
    return [value.get() if hasattr(value, "get") else value]  # a central variable's wrapper


def _rows_in_use(weight: Weight) -> Sequence[Candidates | None]:
    """Returns what lists the used rows of each of `_plain_variables`, or None where all are."""
    if isinstance(weight, Shard):
        return list(map(weight.storage.rows_in_use, weight.storage.variables))
    return [None] * len(_plain_variables(weight))


def _state_name(weight: Weight, kind: str) -> str:
    return f"{name_of(weight).replace('/', '_')}_{kind}"
