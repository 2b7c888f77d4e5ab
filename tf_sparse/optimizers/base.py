"""What the optimizers share: the way from gradients to the update rule."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.distribute import compression as compressions
from tf_sparse.distribute import servers
from tf_sparse.distribute.dense import Share, sum_over_replicas
from tf_sparse.distribute.gradients import TableGradient, by_table, deliver
from tf_sparse.distribute.push_rules import PushRules
from tf_sparse.distribute.replicas import placed
from tf_sparse.distribute.sharded_array import Shard
from tf_sparse.distribute.strategy import refuse_steps_per_execution
from tf_sparse.keras_private import callers, compiling_with_xla
from tf_sparse.ops import checks, rows
from tf_sparse.ops.apply import Rule, Step, apply
from tf_sparse.ops.rounding import is_half
from tf_sparse.optimizers import clipping
from tf_sparse.optimizers.constraints import acts_on_each_row, constrain
from tf_sparse.optimizers.loss_scale import LossScaleOptimizer
from tf_sparse.optimizers.pushes import Pushes
from tf_sparse.optimizers.state import StatefulOptimizer, Target, backing, is_table, name_of
from tf_sparse.optimizers.update import Update

Writes = Sequence[tuple[tf.Variable, tf.Tensor]]


class SparseOptimizer(StatefulOptimizer):
    """A subclass names its state in `_slots` and its arithmetic in `_rule`."""

    trains_shards = True

    def __init__(
        self, learning_rate: Any, duplicates: str, l2: float, compression: Any, **kwargs: Any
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
        if compression and self._own.replicas.rows_travel and not self._own.replicas.mirrors:
            self._warn_once(
                "`compression` has an effect only under the mirrored and multi-worker strategies."
            )

    def _rule(self, is_table: bool) -> Rule:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "duplicates": self.duplicates,
            "l2": self.l2,
            "compression": keras.saving.serialize_keras_object(self.compression),
        }

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        """Updates the variables. Each gradient is a tensor, a `tf.IndexedSlices` or None."""
        if len(grads) == 0:
            return
        context = tf.distribute.get_replica_context()
        replicas = self._own.replicas
        if (context.num_replicas_in_sync if context else 1) != replicas.count:
            raise ValueError(
                "Under a strategy, make the optimizer in `strategy.scope()` and call `apply` in "
                "`strategy.run`."
            )
        refuse_steps_per_execution(replicas.strategy)
        if replicas.on_servers:
            if self._own.receiver is None:
                raise ValueError(servers.USE_THE_TRAINER)
            self._own.receiver(self._local_updates(grads, trainable_variables))
        elif replicas.strategy and context:
            pairs = self._pair(list(grads), trainable_variables)
            # One thread then does the step for all devices, and is free to branch.
            variables = [variable for _, variable in pairs]
            context.merge_call(
                lambda _, gradients: self._step(*self._across_replicas(gradients, variables)),
                args=([gradient for gradient, _ in pairs],),
            )
        else:
            self._step(self._local_updates(grads, trainable_variables))

    def _local_updates(self, grads: Sequence[Any], variables: Sequence[Any] | None) -> list[Update]:
        pairs = self._pair(list(grads), variables)
        return [Update(target, g) for g, variable in pairs for target in self._targets(variable)]

    def _open_to_pushes(self, variables: Sequence[Any], rules: PushRules) -> Pushes:
        """For `ParameterServerTrainer`."""

        def write(updates: list[Update], slowdown: Any) -> None:
            self._write([u.regularized(self.loss_scale_factor or 1.0) for u in updates], slowdown)

        self._build_once(variables)
        targets = list(itertools.chain(*self._own.targets.values()))
        pushes = Pushes(self, self._own.replicas, targets, rules, write)
        self._own.pushes.add(pushes)
        return pushes

    @contextlib.contextmanager
    def _handing_updates_to(self, receiver: Callable[[list[Update]], None]) -> Iterator[None]:
        """For `ParameterServerTrainer`, while it traces the model's `train_step`."""
        self._own.receiver = receiver
        try:
            yield
        finally:
            self._own.receiver = None

    def _build_once(self, variables: Sequence[Any]) -> None:
        if not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)

    def _pair(self, grads: list[Any], variables: Sequence[Any] | None) -> list[tuple[Any, Any]]:
        """Checked gradients with their variables. Among several replicas a table is one pair."""
        if variables is None and not self.built:
            raise ValueError("Pass the variables to `apply`, or call `build(variables)` first.")
        variables = list(self.built_variables() if variables is None else variables)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        self._build_once(variables)
        if len({self.variable_key(variable) for variable in variables}) < len(variables):
            raise ValueError("A variable was passed twice. Add its gradients.")
        replicated = self._own.replicas.count > 1
        if replicated:
            grads, variables = by_table(grads, variables)

        pairs = self.without_missing(grads, variables)
        if self.gradient_accumulation_steps:
            # Rows that earlier calls added are still due.
            missing = [v for g, v in zip(grads, variables, strict=True) if g is None]
            pairs += [(rows.no_slices(v), v) for v in missing if v.shape.rank > 0]
        checked = []
        for gradient, variable in pairs:
            target = self._targets(variable)[0]
            if replicated and isinstance(variable, Shard):
                gradient = TableGradient.of(variable.array, gradient)
            else:
                gradient = checks.standardize(gradient, target.variable.shape, target.name)
                dtype = rows.compute_dtype(target.variable.dtype)
                gradient = rows.with_values(gradient, tf.cast(rows.values_of(gradient), dtype))
            checked.append((gradient, variable))
        return checked

    def _across_replicas(
        self, gradients: list[Any], variables: list[Any]
    ) -> tuple[list[Update], Writes]:
        """The updates, and the remainders that compression leaves."""
        replicas = self._own.replicas
        pairs = list(zip(gradients, variables, strict=True))
        if replicas.count == 1:
            return [Update(t, *replicas.local(g)) for g, v in pairs for t in self._targets(v)], []
        shares = [
            Share(
                backing(v),
                replicas.local(g),
                [t.remainder for t in self._targets(v) if t.remainder is not None],
            )
            for g, v in pairs
            if not isinstance(v, Shard)
        ]
        compression = self.compression if replicas.mirrors else None
        sums = sum_over_replicas(replicas, shares, compression, self.loss_scale_factor or 1.0)
        updates: list[Update] = []
        remainders: list[tuple[tf.Variable, tf.Tensor]] = []
        for share, summed in zip(shares, sums, strict=True):
            updates += [Update(t, summed.gradients[t.copy]) for t in self._targets(share.variable)]
            remainders += zip(share.remainders, summed.remainders, strict=False)
        for gradient, variable in pairs:
            if isinstance(variable, Shard):
                parts = deliver(variable.array, replicas.local(gradient), self.duplicates == "mean")
                for shard, part in zip(variable.array.shards, parts, strict=True):
                    update = Update(self._targets(shard)[0], *part)
                    updates.append(update.regularized(self.loss_scale_factor or 1.0))
        return updates, remainders

    def _step(self, updates: list[Update], remainders: Writes = ()) -> None:
        # A lone update is checked by its own op. Several must all pass before any is written.
        unchecked = len(updates) > 1 or self._merges_first(updates)
        conditions, arrived = [], []
        for target, gradient, _ in updates:
            if target.routed:
                arrived.append(rows.ids_of(gradient))
            elif unchecked:
                conditions += checks.check_gradient(gradient, target.variable.shape, target.name)
        with tf.control_dependencies([*arrived, *checks.enforce(conditions)]):
            for variable, values in remainders:
                with placed(variable.device):
                    rows.write(variable, None, values)
            self._write(updates)

    def _write(self, updates: list[Update], slowdown: Any = 1) -> None:
        """Applies the updates with the learning rate divided by `slowdown`, and counts the step."""
        self._warn_of_whole_table_costs(updates)
        scale = 1.0 if self.loss_scale_factor is None else 1.0 / self.loss_scale_factor
        if self.gradient_accumulation_steps:
            done = self._accumulate(updates, scale)
        elif self._merges_first(updates):
            done = self._update([u.distinct(self.duplicates) for u in updates], scale, slowdown)
        else:
            done = self._update(updates, scale, slowdown)
        with tf.control_dependencies([done]):
            self._count_step()

    def _merges_first(self, updates: list[Update]) -> bool:
        """Whether something needs distinct rows before the op, which would merge them itself."""
        needs = (self.gradient_accumulation_steps, self.use_ema, clipping.clips(self))
        return any(needs) or any(u.target.constraint or u.occurrences is not None for u in updates)

    def _accumulate(self, updates: list[Update], scale: float) -> Any:
        steps = self.gradient_accumulation_steps
        pending = [(u, u.target.accumulator) for u in updates if u.target.accumulator]
        for update, accumulator in pending:
            with placed(update.target.device):
                accumulator.add(update.merged() if update.is_sparse else update.gradient)

        def update_from_sums() -> tf.Tensor:
            sums = []
            for update, accumulator in pending:
                with placed(update.target.device):
                    sums.append(
                        update.with_rows(accumulator.take(not update.is_sparse, self.duplicates))
                    )
            with tf.control_dependencies([self._update(sums, scale / steps)]):
                return tf.constant(True)

        due = tf.equal((self.step_counter() + 1) % steps, 0)
        return tf.cond(due, update_from_sums, lambda: tf.constant(False))

    def _update(self, updates: list[Update], scale: float, slowdown: Any = 1) -> Any:
        """Unscales, clips and applies. Rows are distinct already if `_merges_first` says so."""
        targets, gradients = [u.target for u in updates], [u.gradient for u in updates]
        if updates and clipping.clips(self):
            if scale != 1:
                gradients = [update.scaled(scale).gradient for update in updates]
            gradients = clipping.clip(self, gradients, targets, self._own.replicas.workers)
            scale = 1.0

        learning_rate = self._current_learning_rate()
        if tf.is_tensor(slowdown):
            learning_rate /= tf.cast(slowdown, tf.float64)
        rules = {kind: self._rule(kind) for kind in sorted({t.is_table for t in targets})}
        written = []
        for target, gradient in zip(targets, gradients, strict=True):
            if target.variable.shape.num_elements() == 0 and compiling_with_xla():
                continue
            step = Step(
                rules[target.is_table],
                learning_rate,
                gradient_scale=scale,
                weight_decay=self.weight_decay if target.decays else 0.0,
                l2=self.l2,
                duplicates=self.duplicates,
                table=target.name,
                rounding=self._rounding_key(target),
            )
            with placed(target.device):
                if target.average:
                    target.average.catch_up(rows.ids_of(gradient))
                written.append(apply(step, target.variable, target.states, gradient))
                if target.constraint:
                    constrain(target.variable, target.constraint, rows.ids_of(gradient))
        return tf.group(written)

    def _rounding_key(self, target: Target) -> tf.Tensor | None:
        """It needs no state of its own, so a resumed run rounds as an uninterrupted one does."""
        if not is_half(target.variable.dtype):
            return None
        # A stack goes by its shards' own numbers, which are the same for all copies of a row.
        held = None if target.shard is None else target.shard.held
        first, stride = (held.start, held.step) if isinstance(held, range) else (0, 1)
        return tf.stack([target.weight, tf.cast(self.iterations, tf.int64), first, stride])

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
        for target in itertools.chain(*self._own.targets.values()):
            if target.average:
                with placed(target.device):
                    target.average.overwrite_weights()

    def build(self, var_list: Sequence[Any]) -> None:
        tables = [variable for variable in var_list if is_table(variable)]
        wrappers = callers(keras.optimizers.LossScaleOptimizer)
        if any(not isinstance(wrapper, LossScaleOptimizer) for wrapper in wrappers):
            start = "keras.optimizers.LossScaleOptimizer, which `compile` adds under mixed_float16,"
            remedy = (
                f"Compile with tf_sparse.LossScaleOptimizer({type(self).__name__}(...)) instead."
            )
            if self._own.replicas.count > 1:
                raise ValueError(f"{start} cannot make all replicas skip a step together. {remedy}")
            if tables:
                self._warn_once(f"{start} allocates a whole table at every step. {remedy}")
        super().build(var_list)
        for table in tables:
            if getattr(table, "regularizer", None):
                self._warn_once(
                    f"The regularizer of '{name_of(table)}' makes its gradient dense, so every "
                    "step costs the whole table. That of tf_sparse.DistEmbedding does not."
                )

    def _warn_of_whole_table_costs(self, updates: list[Update]) -> None:
        for target, *_ in filter(lambda update: update.is_sparse, updates):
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
