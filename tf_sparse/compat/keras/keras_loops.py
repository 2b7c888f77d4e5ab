"""Mends what Keras 3's `fit`, `evaluate` and `predict` ask of a strategy with several replicas."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import idle_replicas
from tf_sparse.compat.tf import graphs, strategies

T = TypeVar("T")


class MendsKerasLoops:
    """Marks a strategy whose class calls the functions below, so that `prepare` skips it."""


def is_mirroring(strategy: tf.distribute.Strategy) -> bool:
    """Whether there are several replicas, each with a copy of every ordinary variable."""
    kinds = tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy
    return isinstance(strategy, kinds) and strategy.num_replicas_in_sync > 1


def run_step(
    strategy: tf.distribute.Strategy,
    run: Callable[..., Any],
    fn: Callable[..., Any],
    args: Any,
    *others: Any,
) -> Any:
    """Calls a strategy's stock `run`, and in a Keras loop guards against empty batches."""
    if not call_stack.called_by_keras_loop():
        return run(fn, args, *others)
    args = _with_empty_batches_hidden(args)
    if isinstance(getattr(fn, "__self__", None), keras.Model):  # `predict` passes no method
        result = idle_replicas.run_step(strategy, lambda step: run(step, args, *others), fn, *args)
    else:
        result = run(fn, args, *others)
    return for_any_steps_per_execution(result)


def for_any_steps_per_execution(result: T) -> T:
    """Returns `result`, and lets Keras call the step being traced from a `tf.while_loop`."""
    if call_stack.called_by_keras_loop():
        graphs.allow_calls_in_control_flow()
    return result


def _with_empty_batches_hidden(arguments: Any) -> Any:
    """Hides from a step that is being traced that some replica has no examples.

    Keras does not reduce a loss that is known to be empty, and then logs NaN.
    """
    if tf.executing_eagerly():
        return arguments
    parts = tf.nest.flatten(arguments, expand_composites=True)
    if not any(_has_rows(part) and part.shape[0] == 0 for part in parts):
        return arguments

    def hide(part: Any) -> Any:
        if not _has_rows(part) or part.shape[0] not in (0, 1):  # 1: the splits of no ragged rows
            return part
        with tf.device(part.device):
            return tf.raw_ops.PlaceholderWithDefault(input=part, shape=[None, *part.shape[1:]])

    return tf.nest.map_structure(hide, arguments, expand_composites=True)


def _has_rows(part: object) -> bool:
    return isinstance(part, tf.Tensor) and bool(part.shape.rank)


def prepare(strategy: tf.distribute.Strategy) -> None:
    """Patches `run` and `reduce` on one stock strategy, so that Keras takes uneven batches.

    Keras fails in those before it calls any layer or optimizer, so no layer could mend it.
    """
    if isinstance(strategy, MendsKerasLoops) or "reduce" in vars(strategy):
        return
    stock_reduce, stock_run = strategy.reduce, strategy.run
    across_workers = strategies.has_several_workers(strategy)

    def reduce(reduce_op: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if across_workers and call_stack.called_by_keras_loop():
            raise RuntimeError(
                "Keras 3's `fit` and `evaluate` do not work under "
                "tf.distribute.MultiWorkerMirroredStrategy. Use "
                "tf_sparse.distribute.MultiWorkerMirroredStrategy, which takes the same arguments."
            )
        if call_stack.keras_is_peeking_at_a_batch():
            return strategy.experimental_local_results(value)[0]  # Keras needs only its shapes
        return stock_reduce(reduce_op, value, *args, **kwargs)

    def run(fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        return run_step(strategy, stock_run, fn, args, kwargs, options)

    strategy.reduce = tf.autograph.experimental.do_not_convert(reduce)
    strategy.run = run


def refuse_under(strategy: tf.distribute.Strategy, remedy: str) -> None:
    """Patches one strategy, so that Keras's loops raise `remedy` when they hand it their data.

    Under parameter servers they would fail on what comes back, before anything of ours runs.
    """
    if "experimental_distribute_dataset" in vars(strategy):
        return
    distribute = strategy.experimental_distribute_dataset

    def refusing(*args: Any, **kwargs: Any) -> Any:
        if call_stack.called_by_keras_loop():
            raise ValueError(remedy)
        return distribute(*args, **kwargs)

    strategy.experimental_distribute_dataset = refusing
