"""Creates, saves and loads an optimizer's state."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.allocator import keep_freed_memory
from tf_sparse.cluster.compression import Compression, keeps_remainders
from tf_sparse.cluster.devices import DeviceMap, create_plainly, placed
from tf_sparse.compat.keras.hooks import OptimizerHooks
from tf_sparse.compat.keras.stores import saved_name
from tf_sparse.compat.tf.building import outside_tracing
from tf_sparse.ops import library
from tf_sparse.ops.rows import Candidates, compute_dtype
from tf_sparse.optimizers.records import State
from tf_sparse.step.options.accumulation import Accumulator
from tf_sparse.step.options.averaging import CurrentAverages, MovingAverage
from tf_sparse.step.plan import Slot, Target, is_table
from tf_sparse.tables import keras_store, table_patterns
from tf_sparse.tables.layout import Layout
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.shard import Shard, Weight, backing, name_of, shards_of, without_later_shards
from tf_sparse.tables.span import RowSpan
from tf_sparse.tables.stack import stack_of
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.choice import current_transport


class StatefulOptimizer(OptimizerHooks):
    """Keras sees one variable for each stack and each state array, whatever the sharding."""

    stock_name: ClassVar[str]  # what Keras calls its optimizer of the same rule, in lower case
    compression: Compression | None
    duplicates: str
    l2: float

    def __init__(self, **kwargs: Any) -> None:
        transport = current_transport()
        # An update reads the step and the learning rate in turn.
        with transport.colocated(None):
            super().__init__(**kwargs)
        self._state = State(transport)

    def _slots(self, is_table: bool) -> list[Slot]:
        """Returns the rule's state, in the order that the rule reads it."""
        raise NotImplementedError

    def build(self, var_list: Sequence[Weight]) -> None:
        if self.built:
            return
        variables = list(var_list)
        _check_all_shards_given(variables)
        if self._state.transport.steps_run_here:
            keep_freed_memory()
        weights = without_later_shards(variables)
        for shard in (weight for weight in weights if isinstance(weight, Shard)):
            table_patterns.check_optimizer_map(self, shard.storage, shard.path)
        with outside_tracing(), self._state.transport.scope():
            super().build(weights)
            for index, weight in enumerate(weights):
                if not getattr(weight, "overwrite_with_gradient", False):
                    self._add_targets(index, weight)
        # Assigned, because that is when a checkpoint restored before this call fills them in.
        self._arrays = list(self._state.arrays)
        self.expose(variables, self._current_averages(variables) if self.use_ema else None)

    def _targets(self, variable: Weight) -> list[Target]:
        """Returns one for a shard, and otherwise one for each of this process's copies."""
        try:
            return self._state.targets[self.variable_key(variable)]
        except KeyError:
            raise ValueError(
                f"Unknown variable '{name_of(variable)}'. An optimizer updates only the variables "
                "that it was built with; make a new one for others."
            ) from None

    def _current_averages(self, variables: Sequence[Weight]) -> CurrentAverages:
        entries = []
        for variable in variables:
            targets = self._state.targets.get(self.variable_key(variable), [])
            stored = None
            if targets:
                position = [id(shard) for shard in shards_of(variable)].index(id(variable))
                stored = shards_of(self.moving_averages()[targets[0].weight_index])[position]
            entries.append(
                (variable, stored, [target.average for target in targets if target.average])
            )
        return CurrentAverages(entries)

    def _add_targets(self, index: int, weight: Weight) -> None:
        table, stack, transport = is_table(weight), stack_of(weight), self._state.transport
        if stack and stack.replica_count != transport.replica_count:
            raise ValueError(
                f"Make the layer of '{name_of(weight)}' and its optimizer in the same "
                "strategy's scope."
            )
        states = [_plain_variables(self._add_slot(weight, slot)) for slot in self._slots(table)]
        accumulators = self._accumulators(index, weight)
        averages = self._averages(index, weight)
        remainders = self._remainders(weight)
        if stack:
            self._state.of_stack(stack).averages += averages
            self._state.of_stack(stack).start_from_earlier_rows()
        for i, variable in enumerate(_plain_variables(weight)):
            if table and not stack:
                library.use_huge_pages(variable)
            target = Target(
                variable=variable,
                name=name_of(weight),
                shard=stack.shards[i] if stack else None,
                copy=0 if stack else i,
                device=transport.update_device(variable, stack),
                remainder=remainders[i] if remainders else None,
                weight_index=index,
                is_table=table,
                states=[state[i] for state in states],
                decays=self._decays_by_table(weight),
                constraint=weight.constraint,
                accumulator=accumulators[i] if accumulators else None,
                average=averages[i] if averages else None,
            )
            key = self.variable_key(stack.shards[i] if stack else weight)
            self._state.targets.setdefault(key, []).append(target)

    def _decays_by_table(self, weight: Weight) -> tuple[bool, ...]:
        if not (isinstance(weight, Shard) and self.decays(weight)):
            return (self.decays(weight),)
        return tuple(
            not named for named in table_patterns.excluded_from_decay(self, weight.storage)
        )

    def _accumulators(self, index: int, weight: Weight) -> list[Accumulator]:
        if not self.gradient_accumulation_steps:
            return []
        self._state.transport.check_accumulation()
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

    def _remainders(self, weight: Weight) -> list[tf.Variable]:
        """They exist without a strategy too, so that a checkpoint's can pass through."""
        if isinstance(weight, Shard) or not keeps_remainders(self.compression):
            return []
        variable = self._state.transport.create_remainder(
            weight.shape, compute_dtype(weight.dtype), _state_name(weight, "remainder")
        )
        self.track(variable)
        self._state.arrays.append(variable)
        self._state.only_ours.append(variable)
        return _plain_variables(variable)

    def _add_slot(self, weight: Weight, slot: Slot) -> keras.Variable:
        """Returns the new variable, or the first of its shards."""
        name, transport = _state_name(weight, slot.name), self._state.transport
        dtype = tf.int64 if slot.counts else compute_dtype(weight.dtype)
        shape = tuple(weight.shape[:1] if slot.by_row else weight.shape)
        wrapped, device = transport.devices.beside_distributed_variables, backing(weight).device
        if isinstance(weight, Shard):
            like = weight.storage
            array = Storage(name, like.layout, shape[1:], dtype, like.devices, keys=like.keys)
            variable = self._add_array(array, slot)
            if stack := stack_of(weight):
                self._state.of_stack(stack).arrays.append((array, slot))
        elif not wrapped and (is_table(weight) or (slot.by_row and shape)):
            layout = Layout.of(Partition(shape[0]))
            array = Storage(name, layout, shape[1:], dtype, DeviceMap((device,)))
            variable = self._add_array(array, slot)
        else:
            with placed(None if wrapped else device), transport.colocated(backing(weight)):
                value = tf.cast(tf.constant(slot.initial_value, tf.float64), dtype)
                initial = tf.fill(shape, value)
                variable = self.add_variable(shape, lambda *_, **__: initial, dtype.name, name=name)
        self._state.arrays.append(variable)
        return variable

    def _add_array(self, array: Storage, slot: Slot) -> Shard:
        if array.keys:
            array.keys.attach(array.variables, slot.initial_value)
        else:
            RowSpan(array).fill(slot.initial_value)
        first = Shard.create_all(array)[0]
        self.track(first)
        return first

    def add_variable_from_reference(
        self, reference_variable: Weight, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Keras calls this for its gradient sums and moving averages."""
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
        keras_store.save_variables(self.variables, store, self._state.tables())

    def load_own_variables(self, store: keras_store.Store) -> None:
        """Also takes the state of Keras's optimizer of the same rule and options."""
        state, variables = self._state, self.variables
        only_ours = {id(shard) for variable in state.only_ours for shard in shards_of(variable)}
        in_keras = [variable for variable in variables if id(variable) not in only_ours]
        from_keras = (
            only_ours
            and saved_name(store).lower().startswith(self.stock_name)
            and keras_store.has_entries_for(in_keras, store)
        )
        wanted = in_keras if from_keras else variables
        keras_store.load_optimizer_variables(wanted, store, self.name, state.tables())
        if from_keras:
            state.complete_stock_state()


def state_of(optimizer: StatefulOptimizer) -> State:
    """This is no method, because users are handed the optimizer."""
    return optimizer._state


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
    """Returns an entry for each plain variable. None stands for all the rows."""
    if isinstance(weight, Shard) and (keys := weight.storage.keys):
        return [partial(keys.held_rows, shard) for shard in keys.variables]
    return [None] * len(_plain_variables(weight))


def _state_name(weight: Weight, kind: str) -> str:
    return f"{name_of(weight).replace('/', '_')}_{kind}"
