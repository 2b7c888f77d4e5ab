"""What the optimizers share: their common arguments, and `apply`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster import compression as compressions
from tf_sparse.compat import call_stack
from tf_sparse.ops.apply import Rule
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Gradient, no_slices
from tf_sparse.optimizers.copies import CopiedOptimizer
from tf_sparse.optimizers.loss_scale import LossScaleOptimizer
from tf_sparse.optimizers.records import State
from tf_sparse.optimizers.state import build_once, is_table, state_of, with_owners
from tf_sparse.step import update
from tf_sparse.step.options.averaging import check_swappable
from tf_sparse.step.options.overwriting import overwrite_with_averages
from tf_sparse.step.options.skipping import Skipping
from tf_sparse.step.plan import UpdatePlan, WeightGradient, Work
from tf_sparse.tables import raw_variables, trainers, turns
from tf_sparse.tables.owners import owner_of
from tf_sparse.tables.shard import Shard, Weight, name_of, shards_of, stack_of
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Use
from tf_sparse.tables.table import acts_on_each_row
from tf_sparse.transport.servers import USE_THE_TRAINER

_DENSE_GRADIENT = (
    "'{}' has a gradient for every row, so each step updates the whole table. That happens when "
    "`layer.embeddings` is used as a whole, under `keras.remat`, when a loop calls a tf.function "
    "that looks it up, and in a loop or a branch under XLA or a persistent tape."
)
_TIED = (
    "'{}' is called with `reverse=True`, so its gradient has no number of occurrences for "
    'duplicates="mean" to divide by. Use duplicates="sum".'
)
_READ_AGAIN = (
    "'{}' has an `embeddings_regularizer` and is looked up in a loop or a branch, which does not "
    'work with duplicates="mean". Look it up outside, or use the optimizer\'s `l2`.'
)
_OVERWRITTEN = (
    "Keras overwrites '{}' with its gradient, as for float8, before `skip_non_finite` can judge "
    "the step. Leave that option out, and wrap the optimizer in tf_sparse.LossScaleOptimizer."
)

Receiver: TypeAlias = Callable[[list[Work]], None]
_receiver: contextvars.ContextVar[Receiver | None] = contextvars.ContextVar("pushes", default=None)
LearningRate: TypeAlias = (
    float | keras.optimizers.schedules.LearningRateSchedule | Callable[[], float | tf.Tensor]
)


class SparseOptimizer(CopiedOptimizer):
    """The base class of our four optimizers, which is a `keras.Optimizer`. You do not import it.

    Example:
        >>> import keras, tf_sparse
        >>> isinstance(tf_sparse.SparseSGD(), keras.Optimizer)
        True
    """

    # A subclass has its state in `_slots`, and its arithmetic in `_rule`.
    trains_shards = True
    rule_options: ClassVar[Sequence[str]]  # the names of a subclass's arguments, for its config

    def __init__(
        self,
        learning_rate: LearningRate,
        duplicates: str,
        l2: float,
        compression: compressions.Compression | None,
        skip_non_finite: bool,
        **kwargs: Any,
    ) -> None:
        if not callable(learning_rate):
            learning_rate = arguments.number("learning_rate", learning_rate)
        for name in ("weight_decay", "clipnorm", "clipvalue", "global_clipnorm"):
            if kwargs.get(name) is not None:
                kwargs[name] = arguments.number(name, kwargs[name])
        factor = kwargs.get("loss_scale_factor")
        if factor is not None and arguments.number("loss_scale_factor", factor) == 0:
            raise ValueError("`loss_scale_factor` must be above 0, or None.")
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.duplicates = arguments.one_of("duplicates", duplicates, ("sum", "mean"))
        self.l2 = arguments.number("l2", l2)
        self.compression = compressions.get(compression)
        topology = self._state.transport.topology
        if compression and not (topology.is_local or topology.mirrors_variables):
            self._state.warn_once(
                "`compression` has an effect only under the mirrored and multi-worker strategies.",
            )
        if skip_non_finite:
            device, warn = self.step_counter().device, self._state.warn_once
            self._state.skipping = Skipping(self.name, device, topology.has_servers, warn)

    @property
    def skip_non_finite(self) -> bool:
        """Whether the optimizer was made with `skip_non_finite=True`. It cannot be changed.

        Example:
            >>> import tf_sparse
            >>> tf_sparse.SparseAdam().skip_non_finite
            False
        """
        return self._state.skipping is not None

    @property
    def skipped_steps(self) -> int | tf.Tensor:
        """How many steps `skip_non_finite` has skipped: an `int`, or in a `tf.function` a tensor.

        It counts from when this object was made. No file holds it, and loading leaves it as it is.

        Example:
            >>> import tensorflow as tf, tf_sparse
            >>> optimizer = tf_sparse.SparseSGD(skip_non_finite=True)
            >>> optimizer.apply([tf.constant([float("nan")])], [tf.Variable([1.0])])
            >>> optimizer.skipped_steps
            1
        """
        if self._state.skipping is None:
            return 0
        count = self._state.skipping.count.read_value()
        return int(count) if tf.executing_eagerly() else count

    def _rule(self, is_table: bool, step: tf.Tensor) -> Rule:
        """Returns the arithmetic of a step, whose number is a float64 scalar that starts at 1."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in ("duplicates", "l2", *self.rule_options)},
            "compression": keras.saving.serialize_keras_object(self.compression),
            **({"skip_non_finite": True} if self.skip_non_finite else {}),
        }

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Sequence[Gradient | None], trainable_variables: Sequence[Weight] | None = None
    ) -> None:
        """Takes one step. It checks every gradient before it writes anything.

        Keras's `fit` and `apply_gradients` call this.

        Args:
            grads: A tensor, a `tf.IndexedSlices` or None for each variable.
            trainable_variables: The variables, with all the shards of each table. By default they
                are those that the optimizer was built with.

        Raises:
            ValueError: The gradients do not fit the variables, or under a strategy the optimizer
                was made outside its scope or is applied outside its `run`.
            tf.errors.InvalidArgumentError: An id is out of range.

        Example:
            >>> import tensorflow as tf, tf_sparse
            >>> layer = tf_sparse.DistEmbedding(3, 1, "zeros")
            >>> with tf.GradientTape() as tape:
            ...     loss = tf.reduce_sum(layer([2, 2]))
            >>> tf_sparse.SparseSGD(0.5).apply(tape.gradient(loss, layer.weights), layer.weights)
            >>> layer.get_table().tolist()
            [[0.0], [0.0], [-1.0]]
        """
        if len(grads) == 0:
            return
        check_context(self)
        if trainable_variables is None and not self.built:
            raise ValueError("Pass the variables to `apply`, or call `build(variables)` first.")
        variables = self.built_variables() if trainable_variables is None else trainable_variables
        works = works_of(self, list(grads), list(variables))
        if self._state.transport.topology.has_servers and (push := _receiver.get()):
            push(works)
        else:
            require_no_servers(self)
            update.run(works)

    def finalize_variable_values(self, var_list: Sequence[Weight] | None) -> None:
        """With `use_ema`, overwrites the variables with their averages, as `fit` does last."""
        for optimizer in with_owners(self)[1:]:
            optimizer.finalize_variable_values(var_list)
        if not self.use_ema:
            return
        if not tf.executing_eagerly():
            overwrite_with_averages(plan_of(self))
            return
        with self._state.transport.between_steps(self._state.tables()), turns.uninterrupted():
            overwrite_with_averages(plan_of(self))

    def build(self, var_list: Sequence[Weight]) -> None:
        """Makes the state, and refuses or warns of Keras's options that do not suit the tables."""
        var_list = raw_variables.as_weights(var_list)
        tables = [variable for variable in var_list if is_table(variable)]
        check_stock_loss_scaling(self, type(self).__name__, [t for t in tables if not owner_of(t)])
        callbacks = call_stack.callbacks_of_fit() if self.use_ema else []
        if any(isinstance(callback, keras.callbacks.SwapEMAWeights) for callback in callbacks):
            for variable in var_list:
                check_swappable(variable)  # or it would fail only after an epoch
        for variable in var_list if self.skip_non_finite else []:
            if getattr(variable, "overwrite_with_gradient", False):
                raise ValueError(_OVERWRITTEN.format(name_of(variable)))
        super().build(var_list)
        for table in tables:
            if getattr(table, "regularizer", None):
                self._state.warn_once(
                    f"The regularizer of '{name_of(table)}' makes its gradient dense, so every "
                    "step costs the whole table. That of tf_sparse.DistEmbedding does not."
                )


def check_context(optimizer: SparseOptimizer) -> None:
    """Raises unless the step runs on as many replicas as the optimizer was made for."""
    replicas, context = (
        optimizer._state.transport.topology.replica_count,
        tf.distribute.get_replica_context(),
    )
    if (context.num_replicas_in_sync if context else 1) != replicas:
        raise ValueError(
            "Under a strategy, make the optimizer in `strategy.scope()` and call `apply` in "
            "`strategy.run`."
        )


def require_no_servers(optimizer: SparseOptimizer) -> None:
    if optimizer._state.transport.topology.has_servers:
        raise ValueError(USE_THE_TRAINER)


def check_stock_loss_scaling(
    optimizer: SparseOptimizer, wrapped: str, tables: Sequence[Weight]
) -> None:
    """If Keras's loss scaling is calling, raises if it would be wrong, and warns if only slow."""
    if not any(map(_is_stock_loss_scaler, call_stack.calling_optimizers())):
        return
    start = "keras.optimizers.LossScaleOptimizer, which `compile` adds under mixed_float16,"
    remedy = f"Compile with tf_sparse.LossScaleOptimizer({wrapped}(...)) instead."
    if optimizer._state.transport.topology.replica_count > 1:
        raise ValueError(f"{start} cannot make all replicas skip a step together. {remedy}")
    for storage in (table.storage for table in tables if isinstance(table, Shard)):
        if refusal := storage.refusal(Use.STOCK_LOSS_SCALING, storage.path, start):
            raise ValueError(f"{refusal} {remedy}")
    if tables:
        optimizer._state.warn_once(f"{start} allocates a whole table at every step. {remedy}")


@contextlib.contextmanager
def handing_gradients_to(receiver: Receiver) -> Iterator[None]:
    """Makes `apply` under parameter servers hand over its gradients, while the block lasts.

    That is how the trainer gets them out of a model's `train_step`, to push them.
    """
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


def plan_of(optimizer: SparseOptimizer, caller: keras.Optimizer | None = None) -> UpdatePlan:
    """Returns the settings for the next update. It is not a method, to keep it private.

    A table's own optimizer takes the loss scale and the skipping from the model's, its `caller`.
    """
    caller = caller or optimizer
    return UpdatePlan(
        transport=optimizer._state.transport,
        mode=Mode.of_update(),
        targets=optimizer._state.all_targets(),
        rule=optimizer._rule,
        read_learning_rate=lambda: optimizer.learning_rate,
        step_counter=optimizer.step_counter(),
        duplicates=optimizer.duplicates,
        l2=optimizer.l2,
        weight_decay=optimizer.weight_decay,
        loss_scale=caller.loss_scale_factor or 1.0,
        accumulation_steps=optimizer.gradient_accumulation_steps,
        clipvalue=optimizer.clipvalue,
        clipnorm=optimizer.clipnorm,
        global_clipnorm=optimizer.global_clipnorm,
        use_ema=optimizer.use_ema,
        ema_overwrite_frequency=optimizer.ema_overwrite_frequency if optimizer.use_ema else None,
        compression=optimizer.compression,
        skipping=caller._state.skipping if isinstance(caller, SparseOptimizer) else None,
    )


def _is_stock_loss_scaler(optimizer: keras.Optimizer) -> bool:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaler and not isinstance(optimizer, LossScaleOptimizer)


def works_of(
    optimizer: SparseOptimizer,
    grads: Sequence[Gradient | None],
    variables: Sequence[Weight],
    caller: keras.Optimizer | None = None,
) -> list[Work]:
    """Returns the optimizer's part of a step, and then those of the tables' own optimizers."""
    works = []
    for trainer, weights in _by_weight(optimizer, grads, variables).items():
        works.append(Work(plan_of(trainer, caller or optimizer), weights))
        _warn_of_whole_tables(state_of(trainer), *works[-1])
    return works


def _by_weight(
    optimizer: SparseOptimizer, grads: Sequence[Gradient | None], variables: Sequence[Weight]
) -> dict[SparseOptimizer, list[WeightGradient]]:
    """Puts the gradients of a stack's shards together, and leaves out weights that have none.

    Each is listed under the optimizer that updates it, which from then on counts as its trainer.
    """
    if len(grads) != len(variables):
        raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
    build_once(optimizer, variables)
    key, state = optimizer.variable_key, state_of(optimizer)
    given = dict(zip(map(key, variables), grads, strict=True))
    if len(given) < len(variables):
        raise ValueError("A variable was passed twice. Add its gradients.")
    weights = {}
    for variable in variables:  # each may be a shard's underlying `tf.Variable`
        known = (t.shard for t in state.targets.get(key(variable), []) if t.shard is not None)
        weight = shards_of(next(known, state.handed_on.get(key(variable), variable)))[0]
        weights[key(weight)] = weight
    by_shard = {name: [given.get(key(s)) for s in shards_of(w)] for name, w in weights.items()}
    # Keras may copy an ordinary variable's gradient into it. For a stack, True stands for any.
    firsts = {
        name: next((True if stack_of(w) else g for g in by_shard[name] if g is not None), None)
        for name, w in weights.items()
    }
    present = optimizer.with_gradients(list(firsts.values()), list(weights.values()))
    owners = {name: owner_of(state.handed_on.get(name)) for name in weights}
    trainer_of = {name: owner.optimizer if owner else optimizer for name, owner in owners.items()}
    for name, weight in weights.items():  # the rows that earlier calls added are still due
        if (
            trainer_of[name].gradient_accumulation_steps
            and firsts[name] is None
            and len(weight.shape)
        ):
            present.append(weight)
    result: dict[SparseOptimizer, list[WeightGradient]] = {optimizer: []}
    for weight in present:
        trainer, shards, gradients = (
            trainer_of[key(weight)],
            shards_of(weight),
            by_shard[key(weight)],
        )
        if trainer.gradient_accumulation_steps:
            pairs = zip(gradients, shards, strict=True)
            gradients = [no_slices(s) if g is None and key(s) in given else g for g, s in pairs]
        targets = [t for shard in shards for t in state_of(trainer).targets_of(key(shard), shard)]
        result.setdefault(trainer, []).append(WeightGradient(weight, gradients, targets))
        if stack := stack_of(weight):
            _note_step(trainer, stack)
    return result


def _note_step(optimizer: SparseOptimizer, stack: Stack) -> None:
    """Records that the optimizer trains the stack, unless it cannot take this step's gradient."""
    is_tied, stack.tied_in = bool(stack.tied_in), []
    if optimizer.duplicates == "mean" and (is_tied or stack.was_read_again):
        raise ValueError((_TIED if is_tied else _READ_AGAIN).format(stack.storage.path))
    state = state_of(optimizer).stacks[stack]
    trainers.note_trainer(stack.storage, optimizer, state)
    state.take_over()


def _warn_of_whole_tables(
    state: State, plan: UpdatePlan, weights: Sequence[WeightGradient]
) -> None:
    """Warns, once, of each thing that makes this update cost more than the touched rows."""
    for weight, gradients, (target, *_) in weights:
        stack = stack_of(weight)
        is_dense = any(isinstance(gradient, tf.Tensor) for gradient in gradients)
        if is_dense and stack and stack.storage.has_stable_rows:  # other storages raise
            state.warn_once(_DENSE_GRADIENT.format(name_of(weight)))
        if not any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
            continue
        if not acts_on_each_row(target.constraint, target.variable.shape.rank):
            state.warn_once(
                f"The constraint of '{target.name}' may look across rows, so every step costs "
                "the whole table. NonNeg() and the norm constraints with axis=1 do not."
            )
        if plan.ema_overwrite_frequency:
            state.warn_once(
                "`ema_overwrite_frequency` searches each whole table for changed rows whenever "
                "it is due. Without it, `use_ema` costs only the rows that a step touches."
            )
        if plan.accumulation_steps and plan.mode.is_xla:
            state.warn_once(
                "XLA needs fixed sizes, so with `gradient_accumulation_steps` each update "
                "costs the whole table. With jit_compile=False it costs only the touched rows."
            )
