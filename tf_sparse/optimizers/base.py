"""What the optimizers share: their common arguments, and `apply`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster import compression as compressions
from tf_sparse.compat import call_stack
from tf_sparse.ops.apply import Rule
from tf_sparse.ops.rows import Gradient, no_slices
from tf_sparse.optimizers.loss_scale import LossScaleOptimizer
from tf_sparse.optimizers.state import StatefulOptimizer
from tf_sparse.step.options.averaging import check_swappable
from tf_sparse.step.plan import Target, is_table
from tf_sparse.step.update import Writer, overwrite_with_averages, warn_once
from tf_sparse.tables import training, turns
from tf_sparse.tables.shard import Weight, name_of, shards_of
from tf_sparse.tables.stack import stack_of
from tf_sparse.transport.messages import DeliveryOptions, WeightGradient

_DENSE_GRADIENT = (
    "'{}' has a gradient for every row, so each step updates the whole table. That happens when "
    "`layer.embeddings` is used as a whole, under `keras.remat`, when a loop calls a tf.function "
    "that looks it up, and in a loop or a branch under XLA or a persistent tape."
)

LearningRate: TypeAlias = (
    float | keras.optimizers.schedules.LearningRateSchedule | Callable[[], float | tf.Tensor]
)


class SparseOptimizer(StatefulOptimizer):
    """A subclass names its state in `_slots` and its arithmetic in `_rule`."""

    trains_shards = True

    def __init__(
        self,
        learning_rate: LearningRate,
        duplicates: str,
        l2: float,
        compression: compressions.Compression | None,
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
        if compression and self._state.transport.ignores_compression():
            warn_once(
                self,
                "`compression` has an effect only under the mirrored and multi-worker strategies.",
            )

    def _rule(self, is_table: bool, step: tf.Tensor) -> Rule:
        """`step` is a float64 scalar, and 1 at the first update."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "duplicates": self.duplicates,
            "l2": self.l2,
            "compression": keras.saving.serialize_keras_object(self.compression),
        }

    @tf.autograph.experimental.do_not_convert
    def apply(
        self, grads: Sequence[Gradient | None], trainable_variables: Sequence[Weight] | None = None
    ) -> None:
        """Updates the variables. Each gradient is a tensor, a `tf.IndexedSlices` or None."""
        if len(grads) == 0:
            return
        transport, context = self._state.transport, tf.distribute.get_replica_context()
        if (context.num_replicas_in_sync if context else 1) != transport.replica_count:
            raise ValueError(
                "Under a strategy, make the optimizer in `strategy.scope()` and call `apply` in "
                "`strategy.run`."
            )
        if trainable_variables is None and not self.built:
            raise ValueError("Pass the variables to `apply`, or call `build(variables)` first.")
        variables = self.built_variables() if trainable_variables is None else trainable_variables
        weights = gradients_by_weight(self, list(grads), list(variables))
        options = DeliveryOptions(
            self.duplicates == "mean", self.compression, self.loss_scale_factor or 1.0
        )
        transport.deliver(weights, options, writer_of(self).check_and_write)

    def finalize_variable_values(self, var_list: Sequence[Weight] | None) -> None:
        """With `use_ema`, overwrites the variables with their averages, as `fit` does last."""
        if not self.use_ema:
            return
        if not tf.executing_eagerly():
            overwrite_with_averages(self)
            return
        with turns.between_steps(self._state.tables()):
            self._state.transport.finish_steps()
            with turns.uninterrupted():
                overwrite_with_averages(self)

    def build(self, var_list: Sequence[Weight]) -> None:
        tables = [variable for variable in var_list if is_table(variable)]
        if any(map(_is_stock_loss_scaler, call_stack.calling_optimizers())):
            start = "keras.optimizers.LossScaleOptimizer, which `compile` adds under mixed_float16,"
            remedy = (
                f"Compile with tf_sparse.LossScaleOptimizer({type(self).__name__}(...)) instead."
            )
            if self._state.transport.replica_count > 1:
                raise ValueError(f"{start} cannot make all replicas skip a step together. {remedy}")
            if any(stack and stack.storage.keys for stack in map(stack_of, tables)):
                raise ValueError(f"{start} cannot check a dynamic table's gradient. {remedy}")
            if tables:
                warn_once(self, f"{start} allocates a whole table at every step. {remedy}")
        if self.use_ema and _fit_swaps_averages():  # which would fail only after an epoch
            for variable in var_list:
                check_swappable(variable)
        super().build(var_list)
        for table in tables:
            if getattr(table, "regularizer", None):
                warn_once(
                    self,
                    f"The regularizer of '{name_of(table)}' makes its gradient dense, so every "
                    "step costs the whole table. That of tf_sparse.DistEmbedding does not.",
                )


# These are no methods, because users are handed the optimizer.


def writer_of(optimizer: SparseOptimizer) -> Writer:
    return Writer(optimizer, optimizer._rule)


def build_once(optimizer: SparseOptimizer, variables: Sequence[Weight]) -> None:
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)


def gradients_by_weight(
    optimizer: SparseOptimizer, grads: list[Gradient | None], variables: list[Weight]
) -> list[WeightGradient[Target]]:
    """Puts the gradients of a stack's shards together, and leaves out weights that have none.

    From then on, the tables that have one count as trained by the optimizer.
    """
    if len(grads) != len(variables):
        raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
    build_once(optimizer, variables)
    key, state = optimizer.variable_key, optimizer._state
    given = dict(zip(map(key, variables), grads, strict=True))
    if len(given) < len(variables):
        raise ValueError("A variable was passed twice. Add its gradients.")

    weights = {}
    for variable in variables:  # of which any may be the `tf.Variable` behind a shard
        known = (t.shard for t in state.targets.get(key(variable), []) if t.shard is not None)
        weight = shards_of(next(known, variable))[0]
        weights[key(weight)] = weight
    gradients = {name: [given.get(key(s)) for s in shards_of(w)] for name, w in weights.items()}
    present = optimizer.with_gradients(
        [next((g for g in own if g is not None), None) for own in gradients.values()],
        list(weights.values()),
    )
    if optimizer.gradient_accumulation_steps:  # the rows that earlier calls added are still due
        idle = {name for name, own in gradients.items() if all(g is None for g in own)}
        present += [w for name, w in weights.items() if name in idle and len(w.shape) > 0]

    result = []
    for weight in present:
        shards, own = shards_of(weight), gradients[key(weight)]
        if optimizer.gradient_accumulation_steps:
            pairs = zip(own, shards, strict=True)
            own = [no_slices(s) if g is None and key(s) in given else g for g, s in pairs]
        stack = stack_of(weight)
        if stack and not stack.storage.keys and any(isinstance(g, tf.Tensor) for g in own):
            warn_once(optimizer, _DENSE_GRADIENT.format(name_of(weight)))
        if stack and stack.is_tied:
            stack.is_tied = False  # the next backward pass through the logits sets it again
            if optimizer.duplicates == "mean":
                raise ValueError(
                    f"'{name_of(weight)}' is called with `reverse=True`, so its gradient has no "
                    'number of occurrences for duplicates="mean" to divide by. Use '
                    'duplicates="sum".'
                )
        targets = [target for shard in shards for target in optimizer._targets(shard)]
        result.append(WeightGradient(weight, own, targets))
        if stack:
            training.note_trainer(stack.storage, optimizer, state.stacks[stack])
            state.stacks[stack].take_over()
    return result


def _is_stock_loss_scaler(optimizer: keras.Optimizer) -> bool:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaler and not isinstance(optimizer, LossScaleOptimizer)


def _fit_swaps_averages() -> bool:
    given = call_stack.variable_of_fit("callbacks")
    callbacks = keras.tree.flatten(getattr(given, "callbacks", given))
    return any(isinstance(callback, keras.callbacks.SwapEMAWeights) for callback in callbacks)
