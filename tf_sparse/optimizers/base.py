"""What the optimizers share: the way from gradients to the update rule."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.keras_private import calling_optimizers, compiling_with_xla
from tf_sparse.ops import checks, rows
from tf_sparse.ops.apply import Rule, Step, apply
from tf_sparse.ops.checks import Gradient
from tf_sparse.ops.merge import merge
from tf_sparse.optimizers import clipping
from tf_sparse.optimizers.constraints import acts_on_each_row, constrain
from tf_sparse.optimizers.loss_scale import LossScaleOptimizer
from tf_sparse.optimizers.state import StatefulOptimizer, Target, is_table, name_of


class Update(NamedTuple):
    target: Target
    gradient: Gradient

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.gradient, tf.IndexedSlices)


class SparseOptimizer(StatefulOptimizer):
    """A subclass names its state in `_slots` and its arithmetic in `_rule`."""

    trains_shards = True

    def __init__(self, learning_rate: Any, duplicates: str, l2: float, **kwargs: Any) -> None:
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

    def _rule(self, is_table: bool) -> Rule:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "duplicates": self.duplicates, "l2": self.l2}

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Updates the variables. Each gradient is a tensor, a `tf.IndexedSlices` or None."""
        if len(grads) == 0:
            return
        updates = self._pair(list(grads), trainable_variables)
        self._warn_of_whole_table_costs(updates)
        scale = 1.0 if self.loss_scale_factor is None else 1.0 / self.loss_scale_factor
        # A lone update is checked by its own op. Several must all pass before any is written.
        checked = [
            check
            for target, gradient in (
                updates if len(updates) > 1 or self._merges_first(updates) else []
            )
            for check in checks.check_gradient(gradient, target.variable.shape, target.name)
        ]
        with tf.control_dependencies(checked):
            if self.gradient_accumulation_steps:
                done = self._accumulate(updates, scale)
            else:
                done = self._update(updates, scale, self.duplicates)
        with tf.control_dependencies([done]):
            self._count_step()

    def _pair(self, grads: list[Any], variables: Sequence[Any] | None) -> list[Update]:
        if variables is None and not self.built:
            raise ValueError("Pass the variables to `apply`, or call `build(variables)` first.")
        variables = list(self.built_variables() if variables is None else variables)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)

        pairs = self.without_missing(grads, variables)
        if self.gradient_accumulation_steps:
            # Rows that earlier calls added are still due.
            missing = [v for g, v in zip(grads, variables, strict=True) if g is None and v.shape]
            pairs += [(rows.no_slices(variable), variable) for variable in missing]
        updates: dict[Target, Update] = {}
        for gradient, variable in pairs:
            target = self._own.targets.get(self.variable_key(variable))
            if target is None:
                raise ValueError(
                    f"Unknown variable '{name_of(variable)}'. An optimizer updates only the "
                    "variables that it was built with; make a new one for others."
                )
            if target in updates:
                raise ValueError(f"Variable '{target.name}' was passed twice. Add its gradients.")
            gradient = checks.standardize(gradient, target.variable.shape, target.name)
            values = tf.cast(rows.values_of(gradient), rows.compute_dtype(target.variable.dtype))
            updates[target] = Update(target, rows.with_values(gradient, values))
        return list(updates.values())

    def _accumulate(self, updates: list[Update], scale: float) -> Any:
        steps = self.gradient_accumulation_steps
        for update in updates:
            target, gradient = update
            assert target.accumulator is not None
            if update.is_sparse:
                gradient = merge(gradient, target.variable.shape[0], target.name)
            target.accumulator.add(gradient)

        def update_from_sums() -> tf.Tensor:
            sums = [
                Update(u.target, u.target.accumulator.take(not u.is_sparse, self.duplicates))
                for u in updates
                if u.target.accumulator
            ]
            with tf.control_dependencies([self._update(sums, scale / steps, None)]):
                return tf.constant(True)

        due = tf.equal((self.step_counter() + 1) % steps, 0)
        return tf.cond(due, update_from_sums, lambda: tf.constant(False))

    def _merges_first(self, updates: list[Update]) -> bool:
        """Whether an option needs distinct rows before the op, which would merge them itself."""
        constrained = any(update.target.constraint for update in updates)
        accumulates = bool(self.gradient_accumulation_steps)
        return constrained or accumulates or self.use_ema or clipping.clips(self)

    def _update(self, updates: list[Update], scale: float, duplicates: str | None) -> Any:
        """Merges, unscales, clips and applies. `duplicates=None` says that rows are distinct."""
        if duplicates and self._merges_first(updates):
            updates = [
                Update(t, merge(g, t.variable.shape[0], t.name).slices(duplicates))
                if isinstance(g, tf.IndexedSlices)
                else Update(t, g)
                for t, g in updates
            ]
        if clipping.clips(self):
            values = [rows.values_of(gradient) for _, gradient in updates]
            values = values if scale == 1 else [value * scale for value in values]
            values = clipping.clip(self, values, [target.weight for target, _ in updates])
            updates = [
                Update(t, rows.with_values(g, v)) for (t, g), v in zip(updates, values, strict=True)
            ]
            scale = 1.0

        learning_rate = self._current_learning_rate()
        rules = {kind: self._rule(kind) for kind in {target.is_table for target, _ in updates}}
        written = []
        for target, gradient in updates:
            if target.variable.shape.num_elements() == 0 and compiling_with_xla():
                continue
            if target.average:
                target.average.catch_up(rows.ids_of(gradient))
            step = Step(
                rules[target.is_table],
                learning_rate,
                gradient_scale=scale,
                weight_decay=self.weight_decay if target.decays else 0.0,
                l2=self.l2,
                duplicates=duplicates or "sum",
                table=target.name,
            )
            written.append(apply(step, target.variable, target.states, gradient))
            if target.constraint:
                constrain(target.variable, target.constraint, rows.ids_of(gradient))
        return tf.group(written)

    def _current_learning_rate(self) -> Any:
        rate = self.learning_rate
        if isinstance(rate, int | float):
            return float(rate)
        rate = tf.cast(rate, tf.float64)
        if rate.shape.rank not in (None, 0):
            raise ValueError(f"`learning_rate` must be a scalar, but has shape {rate.shape}.")
        return rate

    def _count_step(self) -> None:
        overwrites = self.use_ema and self.ema_overwrite_frequency
        due = tf.equal((self.iterations + 1) % overwrites, 0) if overwrites else None
        self.step_counter().assign_add(1, read_value=False)
        if due is not None:
            tf.cond(due, lambda: self.finalize_variable_values(None), lambda: None)

    def finalize_variable_values(self, var_list: Sequence[Any] | None) -> None:
        """With `use_ema`, overwrites the variables with their averages, as `fit` does last."""
        for target in self._own.targets.values():
            if target.average:
                target.average.overwrite_weights()

    def build(self, var_list: Sequence[Any]) -> None:
        super().build(var_list)
        tables = [variable for variable in var_list if is_table(variable)]
        wrappers = (
            o for o in calling_optimizers() if isinstance(o, keras.optimizers.LossScaleOptimizer)
        )
        if tables and any(not isinstance(wrapper, LossScaleOptimizer) for wrapper in wrappers):
            self._warn_once(
                "keras.optimizers.LossScaleOptimizer, which `compile` adds under mixed_float16, "
                "allocates a whole table at every step to check for inf. Compile with "
                f"tf_sparse.LossScaleOptimizer({type(self).__name__}(...)) instead."
            )
        for table in tables:
            if getattr(table, "regularizer", None):
                self._warn_once(
                    f"The regularizer of '{name_of(table)}' makes its gradient dense, so every "
                    "step costs the whole table. That of tf_sparse.DistEmbedding does not."
                )

    def _warn_of_whole_table_costs(self, updates: list[Update]) -> None:
        for target, _ in filter(lambda update: update.is_sparse, updates):
            if not acts_on_each_row(target.constraint, target.variable.shape.rank):
                self._warn_once(
                    f"The constraint of '{target.name}' may look across rows, so every step costs "
                    "the whole table. NonNeg() and the norm constraints with axis=1 do not."
                )
            if self.use_ema and self.ema_overwrite_frequency:
                self._warn_once(
                    "`ema_overwrite_frequency` searches each whole table for changed rows whenever "
                    "it is due. Without it, `use_ema` costs only the rows that a step touches."
                )
            if self.gradient_accumulation_steps and compiling_with_xla():
                self._warn_once(
                    "XLA needs fixed sizes, so with `gradient_accumulation_steps` each update "
                    "costs the whole table. With jit_compile=False it costs only the touched rows."
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._own.warnings:
            self._own.warnings.add(message)
            warnings.warn(message, stacklevel=2)
