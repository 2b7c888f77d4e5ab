"""Keeps a replica that has no examples from spoiling a step of Keras's `fit` or `evaluate`.

A mean over an empty batch is NaN. It would reach the metrics, the logs, statistics such as those of
`BatchNormalization`, and the gradient of any weight that is multiplied with it. Nothing is added to
a replica's step if its batch is known not to be empty.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.compat.tf.strategies import has_several_workers

# Whether the batch of the replica that runs in this thread is empty, or None if it cannot be.
_idle: contextvars.ContextVar[tf.Tensor | None] = contextvars.ContextVar("idle", default=None)


@dataclass(frozen=True)
class Averaged:
    """A log that is already the mean over the workers, though Keras will ask for that again."""

    value: tf.Tensor


def run_step(
    strategy: tf.distribute.Strategy, run: Callable[..., Any], step: Any, batch: Any
) -> Any:
    """Has `run` call a model's `train_step` or `test_step` on each replica, and returns the logs.

    Scalar logs are averaged over the replicas that have examples, in one collective.
    """
    across_workers = has_several_workers(strategy)
    may_be_idle = any(map(_may_be_empty, strategy.experimental_local_results(batch)))
    if not may_be_idle and not across_workers:
        return run(step)

    def on_replica(data: Any) -> tuple[Any, tf.Tensor]:
        token = _idle.set(idle := _is_empty(data) if _may_be_empty(data) else None)
        try:
            logs = step(data)
        finally:
            _idle.reset(token)
        scalars = [tf.cast(log, tf.float64) for log in tf.nest.flatten(logs) if _is_averaged(log)]
        share = tf.stack([*scalars, tf.constant(1, tf.float64)])
        return logs, share if idle is None else tf.where(idle, tf.zeros_like(share), share)

    with _guarded(step.__self__) if may_be_idle else contextlib.nullcontext():
        logs, shares = run(on_replica)
    totals = strategy.reduce("SUM", shares, None)
    means = iter(tf.unstack(totals / tf.maximum(totals[-1], 1)))

    def averaged(log: Any) -> Any:
        if not _is_averaged(first := strategy.experimental_local_results(log)[0]):
            return log
        mean = tf.cast(next(means), first.dtype)
        return Averaged(mean) if across_workers else mean

    return tf.nest.map_structure(averaged, logs)


def finite_if_idle(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Replaces NaN and inf by zeros on an idle replica. Its share of a regularizer stays."""
    idle, given = _idle.get(), list(tensors)
    if idle is None or not given:
        return given

    def finite() -> list[tf.Tensor]:
        return [tf.where(tf.math.is_finite(one), one, tf.zeros_like(one)) for one in given]

    return tf.nest.flatten(tf.cond(idle, finite, lambda: given))


@contextlib.contextmanager
def _guarded(model: keras.Model) -> Iterator[None]:
    """Patches a model's variables and optimizers, so that an idle replica writes no NaN."""
    overrides: dict[int, tuple[Any, str, Callable[..., Any]]] = {}
    for variable in model.non_trainable_weights:
        if keras.backend.is_float_dtype(variable.dtype):
            overrides[id(variable)] = variable, "assign", partial(_assign, variable, False)
    for variable in model.metrics_variables:
        overrides[id(variable)] = variable, "assign", partial(_assign, variable, True)
    for optimizer in vars(model).values():
        if isinstance(optimizer, keras.Optimizer):
            overrides[id(optimizer)] = optimizer, "apply", _apply
    with contextlib.ExitStack() as undo:
        for owner, name, override in overrides.values():
            if name in vars(owner):
                undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
            else:
                undo.callback(vars(owner).pop, name)
            vars(owner)[name] = partial(override, getattr(owner, name))
        yield


def _assign(variable: keras.Variable, is_metric: bool, assign: Any, value: Any) -> Any:
    """Assigns a value, but an idle replica changes no metric, and writes only finite statistics.

    It does write those, because a statistic may be a count that all replicas must share.
    """
    if (idle := _idle.get()) is None:
        return assign(value)
    value = keras.ops.convert_to_tensor(value, variable.dtype)
    stays = idle if is_metric else idle & ~tf.math.is_finite(value)
    return assign(tf.where(stays, tf.cast(variable.value, value.dtype), value))


def _apply(apply: Callable[..., Any], grads: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """Applies gradients, with the dense ones made finite. Slices are made so after merging."""
    grads = list(grads)
    dense = iter(finite_if_idle([one for one in grads if isinstance(one, tf.Tensor)]))
    grads = [next(dense) if isinstance(one, tf.Tensor) else one for one in grads]
    return apply(grads, *args, **kwargs)


def _is_averaged(log: object) -> bool:
    return isinstance(log, tf.Tensor) and log.shape.rank == 0 and log.dtype.is_floating


def _with_rows(batch: Any) -> list[Any]:
    kinds = tf.Tensor | tf.RaggedTensor | tf.SparseTensor
    return [part for part in tf.nest.flatten(batch) if isinstance(part, kinds) and part.shape.rank]


def _may_be_empty(batch: Any) -> bool:
    parts = _with_rows(batch)
    return bool(parts) and not any(part.shape[0] for part in parts)


def _is_empty(batch: Any) -> tf.Tensor:
    """Whether a batch has no examples. To save time, only its first and last tensor count."""
    parts = _with_rows(batch)
    first, last = (
        part.nrows(tf.int32) if isinstance(part, tf.RaggedTensor) else tf.shape(part)[0]
        for part in (parts[0], parts[-1])
    )
    return tf.equal(first + last, 0)
