"""The transport of a parameter-server cluster, where each worker is a lone replica.

A step's gradients become a push, which only `ParameterServerTrainer` can judge and apply.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.leftovers import ShardList
from tf_sparse.compat import call_stack
from tf_sparse.compat.tf.strategies import cluster_of, partitions_variables
from tf_sparse.ops import library
from tf_sparse.tables.stack import Stack
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import D, Delivery, DeliveryOptions, Update, WeightGradient
from tf_sparse.transport.stack_gradient import unmoved_updates

_USE_THE_TRAINER = (
    "Under ParameterServerStrategy, use the `fit`, `evaluate` and `push` of "
    "tf_sparse.distribute.ParameterServerTrainer. To predict, call the model on a batch."
)

Receiver = Callable[[list[Update[Any]]], None]

_receiver: contextvars.ContextVar[Receiver | None] = contextvars.ContextVar(
    "receiver", default=None
)
_checked: weakref.WeakSet[tf.distribute.Strategy] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class _Servers(DeviceMap):
    """The parameter servers, which list this chief's shards for the next chief to free."""

    chief: str | None = None  # its address, unless the cluster leaves that to TensorFlow

    def note_allocation(self, variable: tf.Variable) -> None:
        if self.chief:
            ShardList.of(self.chief, variable.device).add(variable)


class ServerTransport(Transport):
    allows_replicated_tables = False  # a copy on another server would be no nearer to a worker
    steps_run_here = False

    def __init__(self, strategy: tf.distribute.ParameterServerStrategy) -> None:
        if strategy not in _checked:
            _check_cluster(strategy)
            _name_remedy_in_keras(strategy)
            _checked.add(strategy)
        cluster, devices = cluster_of(strategy), _devices_of(strategy, "ps")
        chief = cluster.task_address("chief", 0) if "chief" in cluster.jobs else None
        if chief:
            for device in devices:
                ShardList.of(chief, device)  # before this chief allocates anything
        servers = _Servers(devices, beside_distributed_variables=True, chief=chief)
        super().__init__(strategy, servers)
        self._strategy = strategy
        self.worker_count = len(_devices_of(strategy, "worker"))

    @staticmethod
    def serves(strategy: object) -> bool:
        return isinstance(strategy, tf.distribute.ParameterServerStrategy)

    def host_devices(self) -> DeviceMap:
        return self.devices

    def host_lookup_device(self) -> None:
        return None

    def colocated(self, variable: tf.Variable | None) -> contextlib.AbstractContextManager[object]:
        anchor = tf.Variable(0) if variable is None else variable
        return self._strategy.extended.colocate_vars_with(anchor)

    def check_accumulation(self) -> None:
        raise ValueError(
            "Under ParameterServerStrategy, use the `grads_to_wait` of ParameterServerTrainer "
            "in place of `gradient_accumulation_steps`."
        )

    def deliver(
        self,
        weights: Sequence[WeightGradient[D]],
        options: DeliveryOptions,
        write: Callable[[Delivery[D]], None],
    ) -> None:
        """Hands the updates to whoever is `receiving`, who decides whether they are written."""
        if (receiver := _receiver.get()) is None:
            raise ValueError(_USE_THE_TRAINER)
        receiver(unmoved_updates(weights))

    def finish_steps(self) -> None:
        tf.distribute.coordinator.ClusterCoordinator(self._strategy).join()

    def save_options(self) -> tf.saved_model.SaveOptions:
        """Otherwise each server would write its variables into a folder of its own machine."""
        return tf.saved_model.SaveOptions(experimental_io_device="/job:chief")

    def _pools_in_place(self, stack: Stack) -> bool:
        return False


@contextlib.contextmanager
def receiving(receiver: Receiver) -> Iterator[None]:
    """While this lasts, an optimizer's `apply` hands its updates to `receiver`."""
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


def _devices_of(strategy: tf.distribute.ParameterServerStrategy, job: str) -> tuple[str, ...]:
    """Reads the cluster's spec, because the strategy's `parameter_devices` names the chief."""
    tasks = cluster_of(strategy).task_indices(job)
    return tuple(f"/job:{job}/replica:0/task:{task}/device:CPU:0" for task in tasks)


def _check_cluster(strategy: tf.distribute.ParameterServerStrategy) -> None:
    """The coordinator would take a worker without our ops for a lost one, and retry for ever."""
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
        for device in _devices_of(strategy, job)
        if _lacks_plugin(device)
    ]
    if lacking:
        raise RuntimeError(
            f"tf_sparse's ops are not loaded in {', '.join(lacking)}. Every server and worker must "
            "`import tf_sparse` before it starts its tf.distribute.Server."
        )


def _name_remedy_in_keras(strategy: tf.distribute.ParameterServerStrategy) -> None:
    """Keras's own loops fail on the dataset that this gives them, before anything of ours runs."""
    distribute = strategy.experimental_distribute_dataset

    def explained(*args: Any, **kwargs: Any) -> Any:
        if call_stack.called_by_keras_loop():
            raise ValueError(_USE_THE_TRAINER)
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
