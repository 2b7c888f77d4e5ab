"""Takes a step's gradients to their rows. `run` lists the stages, and pushes call the same ones.

merge     sums the gradient rows of equal ids, if they have to travel
send      brings them to their variables, and for `skip_non_finite` judges them: see transport/
check     makes sure that every update is valid before any is written
resolve   lets each storage turn its ids into rows
options   accumulates, unscales and clips
rule      applies the rule, with the moving average before it and the constraint after it
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse.compat.keras import idle_replicas
from tf_sparse.ops import checks, library, rows
from tf_sparse.ops.apply import Step, apply
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Gradient
from tf_sparse.step.clock import Clock, Writing, divides, rounding_key
from tf_sparse.step.options import clipping, decay
from tf_sparse.step.options.constraints import constrain
from tf_sparse.step.options.overwriting import overwrite_with_averages
from tf_sparse.step.options.skipping import step_if
from tf_sparse.step.plan import Target, UpdatePlan, WeightGradient, Work
from tf_sparse.tables import turns
from tf_sparse.tables.shard import stack_of
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Counted, Storage, Use
from tf_sparse.tables.table import acts_on_each_row
from tf_sparse.transport.messages import ByReplica, Outgoing, Update

Updates: TypeAlias = Sequence[Update[Target]]
Part: TypeAlias = tuple[UpdatePlan, Updates]  # what has arrived for one optimizer
Residuals: TypeAlias = Sequence[tuple[tf.Variable, tf.Tensor]]


def run(works: Sequence[Work]) -> None:
    """Applies one replica's gradients, together with those of all the others.

    The optimizers take the step as one: all of them write, or none does.
    """
    plans, outgoing = [work.plan for work in works], [merge_gradients(*work) for work in works]

    def for_all_replicas(strategy: tf.distribute.Strategy | None, gathered: Sequence[Any]) -> None:
        by_replica = strategy.experimental_local_results if strategy else lambda part: [part]
        parts, residuals, is_sound = send(plans, [list(map(by_replica, g)) for g in gathered])
        updates = [update for _, updates in parts for update in updates]
        storages = list({u.target.storage: None for u in updates if u.target.storage})
        # A gradient that needs no check here exists only once an earlier one has passed.
        arrived = tf.group([tensor for update in updates for tensor in _sparse_tensors(update)])
        with turns.of_update(storages, after=arrived), tf.control_dependencies([arrived]):
            step_if(is_sound, plans[0].skipping, lambda: check_and_write(parts, residuals))

    context = tf.distribute.get_replica_context()
    if plans[0].transport.topology.strategy is None or context is None:
        for_all_replicas(None, outgoing)
    else:  # only there may a step branch, and write the strategy's variables
        context.merge_call(for_all_replicas, args=(outgoing,))


def check_and_write(
    parts: Sequence[Part], residuals: Residuals = (), slowdown: tf.Tensor | None = None
) -> None:
    """Takes one step with updates that have arrived, at the learning rate over `slowdown`."""
    checked = [(plan, *check(plan, updates, len(parts) == 1)) for plan, updates in parts]
    with tf.control_dependencies([condition for *_, passed in checked for condition in passed]):
        for variable, values in residuals:
            with placed(variable.device):
                rows.write(variable, None, values)
        for plan, updates, _ in checked:
            clock = Clock.read(plan, slowdown)
            with tf.control_dependencies([write(plan, updates, clock)]):
                _count_step(plan, updates, clock)


def write(plan: UpdatePlan, updates: Updates, clock: Clock) -> tf.Operation | tf.Tensor | None:
    """Takes checked updates through the last three stages. Returns what finishes when they have."""
    steps, scale = plan.accumulation_steps, 1.0 / plan.loss_scale
    due = divides(steps, clock.calls) if steps else True
    updates = [_resolve(plan, update, due) for update in updates]
    if steps:
        return _accumulate(plan, updates, scale / steps, clock, due)
    if _needs_distinct_rows(plan, updates):
        updates = [_with_distinct_rows(update, plan.duplicates) for update in updates]
    return _clip_and_apply(plan, updates, scale, clock)


# Merge.


def merge_gradients(plan: UpdatePlan, weights: Sequence[WeightGradient]) -> list[Outgoing[Target]]:
    """Makes one replica's gradients ready to send. If nothing travels, the rule's op will merge."""
    outgoing = standardized(plan, weights)
    return _merged_for_servers(outgoing) if plan.transport.topology.has_servers else outgoing


def standardized(plan: UpdatePlan, weights: Sequence[WeightGradient]) -> list[Outgoing[Target]]:
    """Brings each gradient into the form that `Outgoing` describes, or raises if it cannot fit."""
    topology, outgoing = plan.transport.topology, []
    for weight in weights:
        stack = stack_of(weight.weight)
        if stack and plan.mode.is_xla:
            stack.storage.require(Use.XLA)
        if stack and topology.replica_count > 1:
            outgoing.append(_of_whole_stack(plan, stack, weight))
        elif stack and not stack.gets_gradients_by_row:
            outgoing += _dealt_to_shards(plan, stack, weight)
        else:
            groups = [[target] for target in weight.targets] if stack else [weight.targets]
            pairs = zip(weight.gradients, groups, strict=True)
            outgoing += [_as_given(weight, g, targets) for g, targets in pairs if g is not None]
    return outgoing


def _as_given(
    weight: WeightGradient, gradient: Gradient, targets: Sequence[Target]
) -> Outgoing[Target]:
    """Takes a gradient that is numbered by its variable's rows, and refuses one that cannot fit."""
    shape, dtype = targets[0].variable.shape, rows.compute_dtype(targets[0].variable.dtype)
    gradient = checks.standardize(gradient, shape, targets[0].name, dtype)
    return Outgoing(weight.weight, targets, gradient)


def _dealt_to_shards(
    plan: UpdatePlan, stack: Stack, weight: WeightGradient
) -> list[Outgoing[Target]]:
    """Gives every shard checked slices, even empty ones, so that all of them count the update."""
    slices, conditions = stack.join(weight.gradients)
    ids = checks.once_held(conditions, slices.indices)
    parts = [tf.IndexedSlices(slices.values, ids)]
    counts = [stack.storage.occurrences(ids, plan.duplicates)] * len(stack.shards)
    if len(stack.shards) > 1:
        picked = Picked.behind(slices, stack.storage.gradient_shape()[0])
        with on_host():
            picked = picked or Picked([slices.values], tf.range(tf.size(ids)))
            parts = stack.split(ids, None, picked, plan.mode.is_xla)
            if counts[0] is not None:
                counts = [tf.gather(counts[0], places) for places in stack.split_by_shard(ids)[:-1]]
    by_shard = zip(weight.targets, parts, counts, strict=True)
    return [Outgoing(weight.weight, [t], part, count, checked=True) for t, part, count in by_shard]


def _of_whole_stack(plan: UpdatePlan, stack: Stack, weight: WeightGradient) -> Outgoing[Target]:
    """Merges what one of several replicas has for a stack, by stack id."""
    storage, (slices, conditions) = stack.storage, stack.join(weight.gradients)
    with placed(stack.lookup_device):
        ids, sums, counts = storage.merge(
            slices, None, storage.occurrences(slices.indices, plan.duplicates)
        )
        (sums,) = idle_replicas.finite_if_idle([tf.ensure_shape(sums, [None, *storage.row_shape])])
    variable = stack.shards[0].variable
    if library.is_on_gpu(variable) and library.has_kernel(sums.dtype):
        # The host routes the rows, and need not wait for the GPU to learn which they are.
        with on_host():
            ids, _ = storage.unique(tf.cast(slices.indices, storage.id_dtype), plan.mode)
    gradient = tf.IndexedSlices(sums, ids)
    return Outgoing(weight.weight, weight.targets, gradient, counts, conditions)


def _merged_for_servers(outgoing: Sequence[Outgoing[Target]]) -> list[Outgoing[Target]]:
    """Checks a worker's gradients, and merges each variable's, so that a server gets good ones."""
    unchecked = [part for part in outgoing if not part.checked]
    conditions = [c for part in unchecked for c in _conditions(part.destinations[0], part.gradient)]
    merged = []
    with tf.control_dependencies(checks.enforce(conditions)):
        for part in outgoing:
            (target,), gradient, counts = part.destinations, part.gradient, None
            if target.shard is not None or isinstance(gradient, tf.IndexedSlices):
                if not isinstance(gradient, tf.IndexedSlices):
                    gradient = tf.IndexedSlices(gradient, tf.range(target.variable.shape[0]))
                ids, sums, counts = _merge_by_id(target, gradient, part.occurrences)
                gradient = tf.IndexedSlices(sums, tf.cast(ids, target.id_dtype))
            else:
                gradient = tf.identity(gradient)
            merged.append(replace(part, gradient=gradient, occurrences=counts, checked=True))
    return merged


def _merge_by_id(target: Target, slices: tf.IndexedSlices, occurrences: tf.Tensor | None) -> Merged:
    """Sums the rows of equal ids, which have not been resolved yet."""
    if target.shard is None:
        return merge(slices, target.variable.shape[0], target.name, occurrences)
    return target.shard.storage.merge(slices, target.shard.index, occurrences)


# Send.


def send(
    plans: Sequence[UpdatePlan], outgoing: Sequence[Sequence[ByReplica[Target]]]
) -> tuple[list[Part], Residuals, tf.Tensor | None]:
    """Sends each optimizer's gradients. Returns the fields of a `Delivery`, for all of them."""
    sent = [p.transport.send(g, p.send_options) for p, g in zip(plans, outgoing, strict=True)]
    verdicts = [delivery.is_sound for delivery in sent if delivery.is_sound is not None]
    with on_host():
        is_sound = functools.reduce(tf.logical_and, verdicts) if verdicts else None
    parts: list[Part] = list(zip(plans, (delivery.updates for delivery in sent), strict=True))
    return parts, [pair for delivery in sent for pair in delivery.residuals], is_sound


def _sparse_tensors(update: Update[Target]) -> list[tf.Tensor]:
    """Returns the tensors of an update's slices, without forcing a copy of picked rows."""
    slices = update.gradient
    if not isinstance(slices, tf.IndexedSlices):
        return []
    picked = Picked.behind(slices, update.target.gradient_shape[0])
    return [slices.indices, *(picked.matrices if picked else [slices.values])]


# Check.


def check(plan: UpdatePlan, updates: Updates, is_alone: bool) -> tuple[Updates, list[tf.Tensor]]:
    """Returns the updates with their storages' demands, and what every write must wait for.

    If the optimizer `is_alone` in the step, a lone update is left to its rule's op, which checks
    before it writes.
    """
    conditions = []
    if len(updates) > 1 or not is_alone or _needs_distinct_rows(plan, updates):
        unchecked = [update for update in updates if not update.checked]
        conditions = [c for u in unchecked for c in _conditions(u.target, u.gradient)]
        updates = [update._replace(checked=True) for update in updates]
    demands = _demands(plan, updates)
    with on_host():
        conditions += [c for storage in demands for c in storage.check_demand(demands[storage])]
        passed = checks.enforce(conditions)
    return [u._replace(demand=demands.get(u.target.storage)) for u in updates], passed


def _conditions(target: Target, gradient: Gradient) -> list[checks.Check]:
    return checks.check_gradient(gradient, tf.TensorShape(target.gradient_shape), target.name)


def _demands(plan: UpdatePlan, updates: Updates) -> dict[Any, tf.Tensor]:
    """Returns the demand on each storage that has one, summed over the processes."""
    asked: dict[Storage, dict[int, Counted]] = {}
    for target, gradient, occurrences, *_ in updates:
        if target.shard is not None and isinstance(gradient, tf.IndexedSlices):
            asked.setdefault(target.shard.storage, {})[target.shard.index] = gradient, occurrences
    local = {storage: d for storage in asked if (d := storage.demand(asked[storage])) is not None}
    processes = plan.transport.topology.processes
    if not local or processes.count == 1:
        return local
    with on_host():
        totals = processes.add_up(tf.concat(list(local.values()), 0))
        return dict(zip(local, tf.split(totals, [d.shape[0] for d in local.values()]), strict=True))


# Resolve.


def _resolve(plan: UpdatePlan, update: Update[Target], ends: bool | tf.Tensor) -> Update[Target]:
    """Returns the update numbered by its variable's rows, with occurrences only for a mean."""
    target, gradient, occurrences, *_ = update
    if (shard := target.shard) is not None:
        stack, counted = shard.stack, (gradient, occurrences)
        with placed(target.device):
            if stack and stack.regularizer is not None and not stack.topology.is_local:
                counted = _with_penalty(plan, stack, update)
            gradient, occurrences = shard.storage.resolve(shard.index, counted, update.demand, ends)
    occurrences = occurrences if plan.duplicates == "mean" else None
    return update._replace(gradient=gradient, occurrences=occurrences)


def _with_penalty(plan: UpdatePlan, stack: Stack, update: Update[Target]) -> Counted:
    """Adds the regularizer's gradient once to each touched row, which no replica alone could do."""
    target = update.target
    assert target.shard is not None
    ids, sums, counts = _merge_by_id(target, update.gradient, update.occurrences)
    found = stack.storage.read(target.shard, ids, True, False, plan.mode)
    weights = tf.cast(tf.ensure_shape(found, [None, *stack.storage.row_shape]), sums.dtype)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        penalty = plan.loss_scale * stack.penalty(weights)
    sums += tape.gradient(penalty, weights, unconnected_gradients="zero")
    return tf.IndexedSlices(sums, ids), counts


# Options.


def _needs_distinct_rows(plan: UpdatePlan, updates: Updates) -> bool:
    """Whether an option needs the rows merged before the rule's op, which would merge them."""
    if plan.accumulation_steps or plan.use_ema or plan.clip_limit:
        return True
    return any(
        u.target.constraint or u.occurrences is not None or u.target.decays_in_part for u in updates
    )


def _merged_rows(update: Update[Target]) -> Merged:
    target = update.target
    return merge(update.gradient, target.variable.shape[0], target.name, update.occurrences)


def _with_distinct_rows(update: Update[Target], duplicates: str) -> Update[Target]:
    if not isinstance(update.gradient, tf.IndexedSlices):
        return update
    with placed(update.target.device):
        return Update(update.target, _merged_rows(update).slices(duplicates), checked=True)


def _accumulate(
    plan: UpdatePlan, updates: Updates, scale: float, clock: Clock, due: tf.Tensor
) -> tf.Tensor:
    """Adds the updates to their accumulators, and applies the sums if a whole step is `due`."""
    pending = [
        (update, update.target.accumulator, isinstance(update.gradient, tf.IndexedSlices))
        for update in updates
        if update.target.accumulator
    ]
    for update, accumulator, is_sparse in pending:
        with placed(update.target.device):
            accumulator.add(_merged_rows(update) if is_sparse else update.gradient, plan.mode)

    def apply_sums() -> tf.Tensor:
        sums = []
        for update, accumulator, is_sparse in pending:
            with placed(update.target.device):
                total = accumulator.take(not is_sparse, plan.duplicates, plan.mode)
            sums.append(Update(update.target, total, checked=True))
        with tf.control_dependencies([_clip_and_apply(plan, sums, scale, clock)]):
            return tf.constant(True)

    return tf.cond(due, apply_sums, lambda: tf.constant(False))


# Rule.


def _clip_and_apply(
    plan: UpdatePlan, updates: Updates, scale: float, clock: Clock
) -> tf.Operation | None:
    """Applies the rule to each gradient times `scale`, after clipping them if that is wanted."""
    if updates and plan.clip_limit:
        updates, scale = clipping.clip(plan, updates, scale), 1.0
    rules = {kind: plan.rule(kind, clock.step) for kind in {u.target.is_table for u in updates}}
    written = []
    for target, gradient, _, checked, _ in updates:
        if target.variable.shape.num_elements() == 0 and plan.mode.is_xla:
            continue
        step = Step(
            rules[target.is_table],
            clock.learning_rate_of(target),
            gradient_scale=scale,
            l2=plan.l2,
            duplicates=plan.duplicates,
            table=target.name,
            mode=plan.mode.at(target.variable),
            rounding=rounding_key(target, clock.step, Writing.RULE),
            checked=checked,
        )
        with placed(target.device):
            written += _apply_rule(plan, step, target, gradient, clock)
    return tf.group(written)


def _apply_rule(
    plan: UpdatePlan, step: Step, target: Target, gradient: Gradient, clock: Clock
) -> list[tf.Operation | None]:
    """Brings the rows' averages up to date, applies the rule to them, and constrains them."""
    variable, averaged, written = target.variable, [], []
    if target.average:  # before the rule, for which alone the next update waits
        by_row = acts_on_each_row(target.constraint, variable.shape.rank)
        ids = rows.ids_of(gradient) if by_row else None
        averaged.append(target.average.catch_up(ids, clock.earlier_calls))
    with tf.control_dependencies(averaged):
        parts = [(target.decays[0], gradient)]
        if target.decays_in_part:
            parts = decay.split(target, gradient, plan.mode)
        for decays, part in parts:
            rate = (plan.weight_decay or 0.0) if decays else 0.0
            step = replace(step, weight_decay=rate, counted_rows=target.counted_rows(decays))
            written.append(apply(step, variable, target.states, part))
    if target.constraint:
        rounding = rounding_key(target, clock.step, Writing.CONSTRAINT)
        constrain(variable, target.constraint, rows.ids_of(gradient), rounding)
    return written


def _count_step(plan: UpdatePlan, updates: Updates, clock: Clock) -> None:
    """Raises the step counter, and overwrites the weights with their averages if that is due."""
    period = plan.ema_overwrite_frequency
    due = divides(period, clock.step) if period else None
    plan.step_counter.assign_add(1, read_value=False)
    if due is not None:
        dense = {update.target for update in updates if rows.ids_of(update.gradient) is None}
        tf.cond(due, lambda: overwrite_with_averages(plan, dense, clock.calls), lambda: None)
