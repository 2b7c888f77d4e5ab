"""The tasks of a parameter-server cluster, as its chief sees them."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.keras_private import callers, cluster_of, partitions_variables
from tf_sparse.ops import library

USE_THE_TRAINER = (
    "Under ParameterServerStrategy, use the `fit`, `evaluate` and `push` of "
    "tf_sparse.distribute.ParameterServerTrainer. To predict, call the model on a batch."
)

_checked: Any = weakref.WeakSet()


def has_servers(strategy: tf.distribute.Strategy | None) -> bool:
    return isinstance(strategy, tf.distribute.ParameterServerStrategy)


def devices_of(strategy: tf.distribute.Strategy, job: str) -> tuple[str, ...]:
    """From the cluster's spec, because the strategy's `parameter_devices` names the chief."""
    tasks = cluster_of(strategy).task_indices(job)
    return tuple(f"/job:{job}/replica:0/task:{task}/device:CPU:0" for task in tasks)


def check_cluster(strategy: tf.distribute.Strategy) -> None:
    """The coordinator would take a worker without our ops for a lost one, and retry for ever."""
    if strategy in _checked:
        return
    if strategy.num_replicas_in_sync > 1:
        raise ValueError(
            "Under ParameterServerStrategy a worker may have one GPU at most, but these have "
            f"{strategy.num_replicas_in_sync}. Start a worker for each GPU."
        )
    if partitions_variables(strategy):
        raise ValueError(
            "Make the ParameterServerStrategy without a `variable_partitioner`, whose variables "
            "Keras 3 cannot hold. tf_sparse's tables shard themselves."
        )
    lacking = [
        device.removesuffix("/device:CPU:0")
        for job in ("ps", "worker")
        for device in devices_of(strategy, job)
        if _lacks_plugin(device)
    ]
    if lacking:
        raise RuntimeError(
            f"tf_sparse's ops are not loaded in {', '.join(lacking)}. Every server and worker must "
            "`import tf_sparse` before it starts its tf.distribute.Server."
        )
    _name_remedy_in_keras(strategy)
    _checked.add(strategy)


def _name_remedy_in_keras(strategy: tf.distribute.Strategy) -> None:
    """Keras's own loops fail on the dataset that this gives them, before anything of ours runs."""
    distribute = strategy.experimental_distribute_dataset

    def explained(*args: Any, **kwargs: Any) -> Any:
        if next(callers(keras.Model), None) is not None:
            raise ValueError(USE_THE_TRAINER)
        return distribute(*args, **kwargs)

    strategy.experimental_distribute_dataset = explained


def _lacks_plugin(device: str) -> bool:
    try:
        with tf.init_scope(), tf.device(device):
            library.kernels.tf_sparse_unique(tf.zeros([1], tf.int64))[0].numpy()
    except tf.errors.NotFoundError:
        return True
    except tf.errors.UnavailableError:
        return False  # a worker may be away, and a server will be missed soon enough
    return False


def finish_scheduled_steps(strategy: tf.distribute.Strategy) -> None:
    """So that what the chief reads next is of one version."""
    if has_servers(strategy):
        tf.distribute.coordinator.ClusterCoordinator(strategy).join()


@contextlib.contextmanager
def naming_lost_servers() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        server = re.search(r"from remote target (/job:ps/replica:0/task:\d+)", error.message)
        gone = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError)
        if server and (gone or "context_id" in error.message):
            raise tf.errors.UnavailableError(
                None,
                None,
                f"Lost the parameter server {server[1]}, and with it a part of the model. Start "
                "the server and this program again. With tf_sparse.callbacks.BackupAndRestore, "
                "`fit` then resumes from its last backup.",
            ) from error
        raise
