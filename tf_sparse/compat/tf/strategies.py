"""Asks and changes what `tf.distribute` does not make public."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context

from tf_sparse.compat.call_stack import calling_epoch_iterator


def is_default(strategy: tf.distribute.Strategy) -> bool:
    """Whether a strategy is the one that TensorFlow uses outside any scope."""
    return strategy is distribute_lib._get_default_strategy()


def has_several_workers(strategy: tf.distribute.Strategy) -> bool:
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def abort_collectives(message: str) -> None:
    """Makes every waiting and later collective of this process raise `DeadlineExceededError`."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def cluster_of(strategy: tf.distribute.ParameterServerStrategy) -> tf.train.ClusterSpec:
    """Returns the strategy's cluster. Its public `cluster_resolver` is None."""
    return strategy._cluster_resolver.cluster_spec()


def partitions_variables(strategy: tf.distribute.ParameterServerStrategy) -> bool:
    return strategy.extended._variable_partitioner is not None


def schedule_within(coordinator: Any, guard: Callable[[], AbstractContextManager[None]]) -> None:
    """Patches one `ClusterCoordinator`, once, so that it schedules each call inside `guard()`."""
    stock = coordinator.schedule

    def schedule(*args: Any, **kwargs: Any) -> Any:
        with guard():
            return stock(*args, **kwargs)

    vars(coordinator).setdefault("schedule", schedule)


def set_length(dataset: tf.distribute.DistributedDataset, batches: int) -> None:
    """Changes what the dataset says of its length, and not what it yields."""
    dataset._cardinality = batches


def set_length_in_keras_loop(batches: int) -> None:
    """Sets the length of the data that a Keras loop is distributing. Negative means unknown."""
    if loop := calling_epoch_iterator():
        loop._num_batches = batches if batches >= 0 else None
        kind = type(loop.data_adapter)  # whose `num_batches` is a property
        overridden = {"num_batches": loop._num_batches}
        loop.data_adapter.__class__ = type(kind.__name__, (kind,), overridden)
