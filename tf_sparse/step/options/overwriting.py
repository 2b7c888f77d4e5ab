"""Overwrites the weights with their moving averages, for `use_ema`."""

from collections.abc import Container

import tensorflow as tf

from tf_sparse.ops.host import placed
from tf_sparse.step.clock import Writing, rounding_key
from tf_sparse.step.plan import Target, UpdatePlan


def overwrite_with_averages(
    plan: UpdatePlan, dense: Container[Target] = (), calls: tf.Tensor | None = None
) -> None:
    """Gives every weight its moving average, except for tables that have been frozen.

    A search for changed rows waits for the GPU, so a step names the targets whose gradient was
    `dense`, which need none. It also gives the number of `calls`, which it has on the host.
    """
    step = tf.convert_to_tensor(plan.step_counter) if calls is None else calls
    for target in plan.targets:
        if target.average and (target.shard is None or target.shard.trainable):
            rounding = rounding_key(target, step, Writing.AVERAGE)
            whole = target in dense or plan.mode.is_xla
            with placed(target.device):
                target.average.overwrite_weights(rounding, whole, calls)
