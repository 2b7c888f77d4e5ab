"""Takes gradients that have arrived at their variables through the options and the rule.

The order is: check, admit keys, accumulate, unscale, clip, average, apply the rule, constrain, and
count the step.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import checks, host, rows
from tf_sparse.ops.apply import Rule, Step, apply
from tf_sparse.optimizers.clock import Clock, Writing, divides, rounding_key
from tf_sparse.optimizers.state import StatefulOptimizer, state_of
from tf_sparse.step.options import clipping, decay
from tf_sparse.step.options.constraints import acts_on_each_row, constrain
from tf_sparse.step.plan import Target
from tf_sparse.tables import turns
from tf_sparse.tables.keyed import storage
from tf_sparse.transport.messages import Delivery, Update

Updates = Sequence[Update[Target]]


class Writer:
    def __init__(
        self, optimizer: StatefulOptimizer, rule: Callable[[bool, tf.Tensor], Rule]
    ) -> None:
        """`rule` gives one step's arithmetic for tables, or with False for other weights."""
        self._optimizer = optimizer
        self._rule = rule
        self._transport = state_of(optimizer).transport

    def check_and_write(self, delivery: Delivery[Target]) -> None:
        updates = delivery.updates
        # A lone update is checked by its own op. Several must all pass before any is written.
        checks_first = len(updates) > 1 or self._merges_first(updates)
        conditions = []
        for update in updates:
            if checks_first and not update.checked and not update.by_key:
                conditions += update.conditions()
        # A gradient that needs no check here exists only once an earlier one has passed.
        arrived = [part for update in updates if update.is_sparse for part in update.parts()]
        stacks = dict.fromkeys(
            u.target.shard.storage for u in updates if u.target.shard is not None
        )
        with turns.of_update(list(stacks), after=arrived):
            updates, has_room = self.survey(updates)
            with host.on_host():
                passed = checks.enforce([*conditions, *has_room])
            with tf.control_dependencies([tf.group(arrived, passed)]):
                for variable, values in delivery.remainders:
                    with placed(variable.device):
                        rows.write(variable, None, values)
                self.write(updates, checked=checks_first)

    def survey(self, updates: Updates) -> tuple[list[Update[Target]], list[checks.Check]]:
        """Must come before `write` if there are dynamic tables, whose keys it looks over."""
        return storage.survey(updates, self._transport)

    def write(
        self, updates: Updates, slowdown: tf.Tensor | None = None, checked: bool = True
    ) -> None:
        """Applies the updates as one step, with the learning rate divided by `slowdown`."""
        clock = Clock.read(self._optimizer, slowdown)
        with tf.control_dependencies([self.write_at(clock, updates, checked)]):
            self._count_step(clock)

    def write_at(self, clock: Clock, updates: Updates, checked: bool = True) -> tf.Operation | None:
        """`write` for a caller that has read the clock, and counts the step, itself."""
        optimizer = self._optimizer
        _warn_of_whole_table_costs(optimizer, updates)
        scale = 1.0 / (optimizer.loss_scale_factor or 1.0)
        steps = optimizer.gradient_accumulation_steps
        due = divides(steps, clock.calls) if steps else True
        means = optimizer.duplicates == "mean"
        updates = [storage.admit(update, due, means, self._transport) for update in updates]
        if steps:
            return self._accumulate(updates, scale, clock, due)
        if self._merges_first(updates):
            updates = [update.distinct(optimizer.duplicates) for update in updates]
        return self._clip_and_apply(updates, scale, clock, checked)

    def _merges_first(self, updates: Updates) -> bool:
        """Whether something needs distinct rows before the op, which would merge them itself."""
        optimizer = self._optimizer
        if optimizer.gradient_accumulation_steps or optimizer.use_ema or clipping.clips(optimizer):
            return True
        return any(
            u.target.constraint or u.occurrences is not None or decay.is_mixed(u.target)
            for u in updates
        )

    def _accumulate(
        self, updates: Updates, scale: float, clock: Clock, due: tf.Tensor
    ) -> tf.Tensor:
        optimizer = self._optimizer
        steps = optimizer.gradient_accumulation_steps
        pending = [(u, u.target.accumulator) for u in updates if u.target.accumulator]
        for update, accumulator in pending:
            with placed(update.target.device):
                accumulator.add(update.merged() if update.is_sparse else update.gradient)

        def apply_sums() -> tf.Tensor:
            sums = []
            for update, accumulator in pending:
                with placed(update.target.device):
                    total = accumulator.take(not update.is_sparse, optimizer.duplicates)
                sums.append(Update(update.target, total))
            with tf.control_dependencies([self._clip_and_apply(sums, scale / steps, clock)]):
                return tf.constant(True)

        return tf.cond(due, apply_sums, lambda: tf.constant(False))

    def _clip_and_apply(
        self, updates: Updates, scale: float, clock: Clock, checked: bool = True
    ) -> tf.Operation | None:
        """The rows are distinct already if `_merges_first` says so."""
        optimizer = self._optimizer
        if updates and clipping.clips(optimizer):
            if scale != 1:
                updates, scale = [update.scaled(scale) for update in updates], 1.0
            updates = clipping.clip(optimizer, updates, self._transport.processes)

        rules = {
            kind: self._rule(kind, clock.step) for kind in {u.target.is_table for u in updates}
        }
        written = []
        for target, gradient, *_ in updates:
            if target.variable.shape.num_elements() == 0 and compiling_with_xla():
                continue
            step = Step(
                rules[target.is_table],
                clock.learning_rate_of(target),
                gradient_scale=scale,
                l2=optimizer.l2,
                duplicates=optimizer.duplicates,
                table=target.name,
                rounding=rounding_key(target, clock.step, Writing.RULE),
                checked=checked,
            )
            with placed(target.device):
                # The next update may give these rows to other keys, and waits only for the rule.
                by_row = acts_on_each_row(target.constraint, target.variable.shape.rank)
                changing = rows.ids_of(gradient) if by_row else None
                averaged = [target.average.catch_up(changing)] if target.average else []
                with tf.control_dependencies(averaged):
                    for decays, part in decay.split(target, gradient):
                        step = replace(step, weight_decay=optimizer.weight_decay if decays else 0.0)
                        written.append(apply(step, target.variable, target.states, part))
                if target.constraint:
                    rounding = rounding_key(target, clock.step, Writing.CONSTRAINT)
                    constrain(target.variable, target.constraint, rows.ids_of(gradient), rounding)
        return tf.group(written)

    def _count_step(self, clock: Clock) -> None:
        optimizer = self._optimizer
        overwrites = optimizer.use_ema and optimizer.ema_overwrite_frequency
        due = divides(overwrites, clock.step) if overwrites else None
        optimizer.step_counter().assign_add(1, read_value=False)
        if due is not None:
            tf.cond(due, lambda: overwrite_with_averages(optimizer), lambda: None)


def overwrite_with_averages(optimizer: StatefulOptimizer) -> None:
    """Gives every weight its moving average, except for tables that have been frozen."""
    for target in state_of(optimizer).all_targets():
        if target.average and (target.shard is None or target.shard.trainable):
            calls = tf.convert_to_tensor(optimizer.step_counter())
            rounding = rounding_key(target, calls, Writing.AVERAGE)
            with placed(target.device):
                target.average.overwrite_weights(rounding)


def warn_once(optimizer: StatefulOptimizer, message: str) -> None:
    given = state_of(optimizer).warnings
    if message not in given:
        given.add(message)
        warnings.warn(message, stacklevel=2)


def _warn_of_whole_table_costs(optimizer: StatefulOptimizer, updates: Updates) -> None:
    for target in (update.target for update in updates if update.is_sparse):
        if not acts_on_each_row(target.constraint, target.variable.shape.rank):
            warn_once(
                optimizer,
                f"The constraint of '{target.name}' may look across rows, so every step costs "
                "the whole table. NonNeg() and the norm constraints with axis=1 do not.",
            )
        if optimizer.use_ema and optimizer.ema_overwrite_frequency:
            warn_once(
                optimizer,
                "`ema_overwrite_frequency` searches each whole table for changed rows whenever "
                "it is due. Without it, `use_ema` costs only the rows that a step touches.",
            )
        if optimizer.gradient_accumulation_steps and compiling_with_xla():
            warn_once(
                optimizer,
                "XLA needs fixed sizes, so with `gradient_accumulation_steps` each update "
                "costs the whole table. With jit_compile=False it costs only the touched rows.",
            )
