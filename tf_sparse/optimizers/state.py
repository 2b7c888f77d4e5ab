"""What an optimizer keeps for each variable: how it is created, saved and loaded."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.distribute import keras_store
from tf_sparse.distribute.compression import Compression, keeps_remainders
from tf_sparse.distribute.layout import Layout
from tf_sparse.distribute.partition import Partition
from tf_sparse.distribute.remainder import Remainder
from tf_sparse.distribute.replicas import Replicas, placed
from tf_sparse.distribute.sharded_array import Shard, ShardedArray, shards_of, without_later_shards
from tf_sparse.keras_private import OptimizerHooks
from tf_sparse.ops import library
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.optimizers.accumulation import Accumulator
from tf_sparse.optimizers.averaging import CurrentAverages, MovingAverage


@dataclass(frozen=True)
class Slot:
    """An array of the variable's shape, or with `by_row` one value for each of its rows."""

    name: str
    initial_value: float = 0.0
    by_row: bool = False
    counts: bool = False  # int64, not floats

    @classmethod
    def of_counts(cls, name: str) -> "Slot":
        return cls(name, by_row=True, counts=True)


@dataclass(frozen=True, eq=False)
class Target:
    """One variable, shard or mirrored copy, with all that its update needs."""

    variable: tf.Variable
    name: str
    weight: int  # the same for the shards of one table
    shard: Shard | None
    copy: int  # among this process's copies of a mirrored variable
    routed: bool  # a shard that gets its gradient from several replicas, checked on the way
    device: str | None  # set only where there is a choice
    is_table: bool
    states: list[tf.Variable]
    decays: bool
    constraint: Any
    accumulator: Accumulator | None
    average: MovingAverage | None
    remainder: tf.Variable | None  # of this replica's gradients, what compression has not sent


@dataclass
class _Untracked:
    """Keeps containers from Keras and TensorFlow, which would search them for things to save."""

    replicas: Replicas
    targets: dict[Any, list[Target]] = field(default_factory=dict)
    arrays: list[keras.Variable] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)
    pushes: Any = field(default_factory=weakref.WeakSet)  # those of each ParameterServerTrainer
    receiver: Callable[[Any], None] | None = None  # on parameter servers, of `apply`'s updates


def backing(variable: Any) -> Any:
    if isinstance(variable, Shard):
        return variable.variable
    return variable.value if isinstance(variable, keras.Variable) else variable


def _pieces(variable: Any) -> list[tf.Variable]:
    """The plain variables of this process behind a table, a mirrored variable or a plain one."""
    if isinstance(variable, Shard):
        return [shard.variable for shard in variable.array.shards]
    value = backing(variable)
    if isinstance(value, tf.distribute.DistributedValues):
        return list(value.values)
    return [value.get() if hasattr(value, "get") else value]  # a central variable's wrapper


def name_of(variable: Any) -> str:
    if isinstance(variable, Shard):
        return variable.array.path
    return variable.path if isinstance(variable, keras.Variable) else variable.name.split(":")[0]


def _state_name(weight: Any, kind: str) -> str:
    return f"{name_of(weight).replace('/', '_')}_{kind}"


def is_table(variable: Any) -> bool:
    """Our tables, those of `keras.layers.Embedding`, and matrices that no layer owns."""
    if isinstance(variable, Shard):
        return True
    unowned = not isinstance(variable, keras.Variable) or variable.path == variable.name
    return len(variable.shape) == 2 and (unowned or variable.name == "embeddings")


class StatefulOptimizer(OptimizerHooks):
    """Keras sees one variable for each table and each state array, whatever the sharding."""

    compression: Compression | None

    def __init__(self, **kwargs: Any) -> None:
        replicas = Replicas.current()
        # For the step and the learning rate, which an update reads in turn.
        with replicas.on_one_server():
            super().__init__(**kwargs)
        self._own = _Untracked(replicas)

    def _slots(self, is_table: bool) -> list[Slot]:
        """The rule's state, in the order that the rule reads it."""
        raise NotImplementedError

    def build(self, var_list: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(var_list)
        self._check_whole_tables(variables)
        weights = without_later_shards(variables)
        with tf.init_scope(), self._own.replicas.scope():
            super().build(weights)
            for index, weight in enumerate(weights):
                if not getattr(weight, "overwrite_with_gradient", False):
                    self._add_targets(index, weight)
        # Assigned, because that is when a checkpoint restored before this call fills them in.
        self._arrays = list(self._own.arrays)
        self.expose(variables, self._current_averages(variables) if self.use_ema else None)

    def _targets(self, variable: Any) -> list[Target]:
        try:
            return self._own.targets[self.variable_key(variable)]
        except KeyError:
            raise ValueError(
                f"Unknown variable '{name_of(variable)}'. An optimizer updates only the variables "
                "that it was built with; make a new one for others."
            ) from None

    def _current_averages(self, variables: Sequence[Any]) -> CurrentAverages:
        entries = []
        for variable in variables:
            targets = self._own.targets.get(self.variable_key(variable), [])
            stored = shards_of(self.moving_averages()[targets[0].weight]) if targets else [None]
            place = next(i for i, shard in enumerate(shards_of(variable)) if shard is variable)
            entries.append(
                (stored[place], [target.average for target in targets if target.average])
            )
        return CurrentAverages(entries)

    def _check_whole_tables(self, variables: Sequence[Any]) -> None:
        given = {id(variable) for variable in variables}
        for variable in variables:
            if any(id(shard) not in given for shard in shards_of(variable)):
                raise ValueError(
                    f"'{name_of(variable)}' has several shards, and one optimizer "
                    "must train them all. In an OptimizerMap, end the pattern with 'embeddings.*'."
                )

    def _add_targets(self, index: int, weight: Any) -> None:
        table, sharded, replicas = is_table(weight), isinstance(weight, Shard), self._own.replicas
        if sharded and weight.array.replicas.count != replicas.count:
            raise ValueError(
                f"Make the layer of '{name_of(weight)}' and its optimizer in the same "
                "strategy's scope."
            )
        pinned = sharded and weight.array.replicas.devices != replicas.devices
        states = [_pieces(self._add_slot(weight, slot)) for slot in self._slots(table)]
        accumulators = self._accumulators(index, weight)
        averages = self._averages(index, weight)
        remainders = self._remainders(weight)
        for i, variable in enumerate(_pieces(weight)):
            if table and not sharded:
                library.use_huge_pages(variable)
            key = self.variable_key(shards_of(weight)[i if sharded else 0])
            target = Target(
                variable=variable,
                name=name_of(weight),
                weight=index,
                shard=weight.array.shards[i] if sharded else None,
                copy=0 if sharded else i,
                routed=sharded and replicas.count > 1,
                device=variable.device if replicas.rows_travel or pinned else None,
                is_table=table,
                states=[state[i] for state in states],
                decays=self.decays(weight),
                constraint=weight.constraint,
                accumulator=accumulators[i] if accumulators else None,
                average=averages[i] if averages else None,
                remainder=remainders[i] if remainders else None,
            )
            self._own.targets.setdefault(key, []).append(target)

    def _accumulators(self, index: int, weight: Any) -> list[Accumulator]:
        if not self.gradient_accumulation_steps:
            return []
        if self._own.replicas.on_servers:
            raise ValueError(
                "Under ParameterServerStrategy, use the `grads_to_wait` of ParameterServerTrainer "
                "in place of `gradient_accumulation_steps`."
            )
        counts = self._add_slot(weight, Slot.of_counts("gradient_count"))
        # A list of touched rows is safe only if loading the counts can say that it is out of date.
        listed = isinstance(counts, Shard)
        accumulators = [
            self._own.replicas.create(partial(Accumulator, sums, count, listed), sums.device)
            for sums, count in zip(
                _pieces(self.gradient_sums()[index]), _pieces(counts), strict=True
            )
        ]
        if listed:
            counts.array.on_write += [a.forget_touched_rows for a in accumulators]
        return accumulators

    def _averages(self, index: int, weight: Any) -> list[MovingAverage]:
        if not self.use_ema:
            return []
        dates = self._add_slot(weight, Slot.of_counts("average_date"))
        arrays = map(_pieces, (weight, self.moving_averages()[index], dates))
        clock = (self.step_counter(), self.ema_momentum, self.gradient_accumulation_steps or 1)
        return [MovingAverage(w, average, d, *clock) for w, average, d in zip(*arrays, strict=True)]

    def _remainders(self, weight: Any) -> list[tf.Variable]:
        """They exist without a strategy too, so that a checkpoint's can pass through."""
        if isinstance(weight, Shard) or not keeps_remainders(self.compression):
            return []
        name = _state_name(weight, "remainder")
        variable = Remainder(weight.shape, compute_dtype(weight.dtype), name, self._own.replicas)
        self.track(variable)
        self._own.arrays.append(variable)
        return _pieces(variable)

    def _add_slot(self, weight: Any, slot: Slot) -> keras.Variable:
        """Returns the new variable, or the first of its shards."""
        name = _state_name(weight, slot.name)
        dtype = tf.int64 if slot.counts else compute_dtype(weight.dtype)
        shape = tuple(weight.shape[:1] if slot.by_row else weight.shape)
        mirrored, device = self._own.replicas.wraps_variables, backing(weight).device
        if isinstance(weight, Shard):
            layout = weight.array.layout, weight.array.replicas
        elif not mirrored and (is_table(weight) or (slot.by_row and shape)):
            layout = Layout.of(Partition(shape[0])), Replicas(devices=(device,))
        else:
            layout = None
        if layout:
            array = ShardedArray(name, layout[0], shape[1:], dtype, layout[1])
            array.fill(slot.initial_value)
            variable = array.shards[0]
            self.track(variable)
        else:
            with (
                placed(None if mirrored else device),
                self._own.replicas.on_one_server(backing(weight)),
            ):
                initial = tf.fill(
                    shape, tf.cast(tf.constant(slot.initial_value, tf.float64), dtype)
                )
                variable = self.add_variable(shape, lambda *_, **__: initial, dtype.name, name=name)
        self._own.arrays.append(variable)
        return variable

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Keras calls this for its gradient sums and moving averages."""
        if initializer != "zeros":
            return super().add_variable_from_reference(reference_variable, name, initializer)
        return self._add_slot(reference_variable, Slot(name or "var"))

    @property
    def variables(self) -> list[keras.Variable]:
        return [shard for variable in super().variables for shard in shards_of(variable)]

    def set_weights(self, weights: Sequence[Any]) -> None:
        variables = self.variables
        if [v.shape for v in variables] != [w.shape for w in weights]:
            raise ValueError(
                f"Optimizer '{self.name}' has variables of shapes {[v.shape for v in variables]}, "
                f"but received {[w.shape for w in weights]}. Call `build` first if you have not."
            )
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)

    def _forget_unsaved(self, remainders: bool) -> None:
        """For `load_checkpoint`: drops gradients of the weights that it has replaced."""
        for pushes in self._own.pushes:
            pushes.forget()
        for variable in self._own.arrays if remainders else []:
            if isinstance(variable, Remainder):
                variable.assign(tf.zeros(variable.shape, variable.dtype))

    def save_own_variables(self, store: Any) -> None:
        keras_store.save_variables(self.variables, store)

    def load_own_variables(self, store: Any) -> None:
        keras_store.load_optimizer_variables(self.variables, store, self.name)
