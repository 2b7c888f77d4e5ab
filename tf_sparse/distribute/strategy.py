"""The multi-worker strategy, mended for Keras 3."""

from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.distribute.workers import DEFAULT_TIMEOUT, Workers
from tf_sparse.keras_private import callers, keras_is_averaging_logs, keras_is_peeking_at_a_batch


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, under which Keras 3's `fit`, `evaluate` and `predict` work.

    Args:
        cluster_resolver: As in TensorFlow. The default reads `TF_CONFIG`.
        communication_options: As in TensorFlow. Leave its `timeout_seconds` alone: it costs a
            sleeping thread for every collective.
        timeout: How many seconds a worker waits for the others in a step before it raises. Allow
            for whatever one of them does alone between steps.
    """

    def __init__(
        self,
        cluster_resolver: Any = None,
        communication_options: Any = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if arguments.number("timeout", timeout) == 0:
            raise ValueError("`timeout` must be a number of seconds above 0.")
        super().__init__(cluster_resolver, communication_options)
        self.timeout = float(timeout)
        self._workers = Workers.of(self)

    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        if keras_is_peeking_at_a_batch():
            refuse_steps_per_execution(self)
            # It asks for the mean of a nest of uneven batches, and wants only their shapes.
            return self.experimental_local_results(value)[0]
        if keras_is_averaging_logs() and self.experimental_local_results(value)[0].shape.rank == 0:
            axis = None  # it asks for axis 0 of a scalar
        reduce = super().reduce
        if self._workers is None:
            return reduce(reduce_op, value, axis)
        return self._workers.watchdog.run(lambda: reduce(reduce_op, value, axis))

    def gather(self, value: Any, axis: int) -> Any:
        gather = super().gather
        if self._workers is None:
            return gather(value, axis)
        return self._workers.watchdog.run(lambda: gather(value, axis))


def is_mirroring(strategy: tf.distribute.Strategy | None) -> bool:
    """Whether there are several replicas, each with its own copy of an ordinary variable."""
    kinds = tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy
    return isinstance(strategy, kinds) and strategy.num_replicas_in_sync > 1


def refuse_steps_per_execution(strategy: tf.distribute.Strategy | None) -> None:
    """Keras's loop of steps would fail later, on a placeholder that it says nothing of."""
    if is_mirroring(strategy):
        for model in callers(keras.Model):
            if getattr(model, "steps_per_execution", 1) > 1:
                raise ValueError(
                    "`steps_per_execution` must be 1 with several replicas: TensorFlow cannot run "
                    "its all-reduce inside the loop that Keras builds for more."
                )


def name_remedy_in_fit(strategy: tf.distribute.Strategy) -> None:
    """Gives one instance of TensorFlow's class a clear error where Keras would fail in it.

    `fit` fails there before it calls any layer or optimizer, so nothing else of ours could speak.
    """
    if isinstance(strategy, MultiWorkerMirroredStrategy) or "reduce" in vars(strategy):
        return
    reduce = strategy.reduce

    def explained(*args: Any, **kwargs: Any) -> Any:
        if keras_is_peeking_at_a_batch() or keras_is_averaging_logs():
            raise RuntimeError(
                "Keras 3's `fit` and `evaluate` do not work under "
                "tf.distribute.MultiWorkerMirroredStrategy. Use "
                "tf_sparse.distribute.MultiWorkerMirroredStrategy, which takes the same arguments."
            )
        return reduce(*args, **kwargs)

    strategy.reduce = explained
