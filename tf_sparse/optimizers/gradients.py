"""Groups the gradients of `apply` by weight, and warns of those that cost a whole table."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.ops.rows import Gradient, no_slices
from tf_sparse.optimizers.state import StatefulOptimizer, build_once, state_of
from tf_sparse.step.plan import UpdatePlan, WeightGradient
from tf_sparse.tables import trainers
from tf_sparse.tables.shard import Weight, name_of, shards_of, stack_of
from tf_sparse.tables.table import acts_on_each_row

_DENSE_GRADIENT = (
    "'{}' has a gradient for every row, so each step updates the whole table. That happens when "
    "`layer.embeddings` is used as a whole, under `keras.remat`, when a loop calls a tf.function "
    "that looks it up, and in a loop or a branch under XLA or a persistent tape."
)


def by_weight(
    optimizer: StatefulOptimizer, grads: Sequence[Gradient | None], variables: Sequence[Weight]
) -> list[WeightGradient]:
    """Puts the gradients of a stack's shards together, and leaves out weights that have none.

    From then on, the tables that have one count as trained by the optimizer.
    """
    if len(grads) != len(variables):
        raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
    build_once(optimizer, variables)
    key, state = optimizer.variable_key, state_of(optimizer)
    given = dict(zip(map(key, variables), grads, strict=True))
    if len(given) < len(variables):
        raise ValueError("A variable was passed twice. Add its gradients.")
    weights = {}
    for variable in variables:  # of which any may be the `tf.Variable` behind a shard
        known = (t.shard for t in state.targets.get(key(variable), []) if t.shard is not None)
        weight = shards_of(next(known, variable))[0]
        weights[key(weight)] = weight
    by_shard = {name: [given.get(key(s)) for s in shards_of(w)] for name, w in weights.items()}
    firsts = {name: next((g for g in by_shard[name] if g is not None), None) for name in weights}
    present = optimizer.with_gradients(list(firsts.values()), list(weights.values()))
    if optimizer.gradient_accumulation_steps:  # the rows that earlier calls added are still due
        present += [w for name, w in weights.items() if firsts[name] is None and len(w.shape) > 0]
    result = []
    for weight in present:
        shards, gradients = shards_of(weight), by_shard[key(weight)]
        if optimizer.gradient_accumulation_steps:
            pairs = zip(gradients, shards, strict=True)
            gradients = [no_slices(s) if g is None and key(s) in given else g for g, s in pairs]
        targets = [target for shard in shards for target in state.targets_of(key(shard), shard)]
        result.append(WeightGradient(weight, gradients, targets))
        if stack := stack_of(weight):
            uncounted, stack.uncounted = stack.uncounted, None
            if uncounted and optimizer.duplicates == "mean":
                raise ValueError(uncounted.refusal)
            trainers.note_trainer(stack.storage, optimizer, state.stacks[stack])
            state.stacks[stack].take_over()
    return result


def costs_of_whole_tables(plan: UpdatePlan, weights: Sequence[WeightGradient]) -> list[str]:
    """Returns a warning for each thing that makes this update cost more than the touched rows."""
    messages = []
    for weight, gradients, (target, *_) in weights:
        stack = stack_of(weight)
        is_dense = any(isinstance(gradient, tf.Tensor) for gradient in gradients)
        if is_dense and stack and stack.storage.has_stable_rows:  # any other will refuse it
            messages.append(_DENSE_GRADIENT.format(name_of(weight)))
        if not any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
            continue
        if not acts_on_each_row(target.constraint, target.variable.shape.rank):
            messages.append(
                f"The constraint of '{target.name}' may look across rows, so every step costs "
                "the whole table. NonNeg() and the norm constraints with axis=1 do not."
            )
        if plan.ema_overwrite_frequency:
            messages.append(
                "`ema_overwrite_frequency` searches each whole table for changed rows whenever "
                "it is due. Without it, `use_ema` costs only the rows that a step touches."
            )
        if plan.accumulation_steps and plan.mode.is_xla:
            messages.append(
                "XLA needs fixed sizes, so with `gradient_accumulation_steps` each update "
                "costs the whole table. With jit_compile=False it costs only the touched rows."
            )
    return messages
