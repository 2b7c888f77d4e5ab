"""The transport of a parameter-server cluster, where each worker is a lone replica."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.leftovers import ShardList
from tf_sparse.cluster.topology import Topology
from tf_sparse.cluster.wire import Wire
from tf_sparse.compat.tf.strategies import cluster_of, partitions_variables
from tf_sparse.ops import finite, library, rows
from tf_sparse.tables.shard import stack_of
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import ByReplica, D, Delivery, SendOptions, Update

USE_THE_TRAINER = (
    "Under ParameterServerStrategy, use the `fit`, `evaluate` and `push` of "
    "tf_sparse.distribute.ParameterServerTrainer. To predict, call the model on a batch."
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
    def __init__(self, strategy: tf.distribute.ParameterServerStrategy) -> None:
        if strategy not in _checked:
            _check_cluster(strategy)
            _checked.add(strategy)
        cluster, devices = cluster_of(strategy), devices_of(strategy, "ps")
        chief = cluster.task_address("chief", 0) if "chief" in cluster.jobs else None
        if chief:
            for device in devices:
                ShardList.of(chief, device)  # before this chief allocates anything
        servers = _Servers(devices, beside_distributed_variables=True, are_remote=True, chief=chief)
        super().__init__(Topology(strategy, servers))

    def send(self, outgoing: Sequence[ByReplica[D]], options: SendOptions) -> Delivery[D]:
        """Moves each gradient to its server. The trainer decides whether it is applied."""
        updates = []
        for (part,) in outgoing:
            (target,), gradient = part.destinations, part.gradient
            counts = part.occurrences if target.needs_occurrences(options.for_means) else None
            wire = stack.gradient_wire if (stack := stack_of(part.weight)) else Wire()
            encoded = wire.encode(rows.values_of(gradient))
            with tf.device(target.device):
                gradient = rows.with_values(gradient, wire.decode(encoded, gradient.dtype))
                gradient = tf.nest.map_structure(tf.identity, gradient, expand_composites=True)
                counts = None if counts is None else tf.identity(counts)
            updates.append(Update(target, gradient, counts, part.checked))
        given = [rows.values_of(part.gradient) for (part,) in outgoing]
        return Delivery(updates, is_sound=finite.are_sound(given) if options.judges else None)

    @contextlib.contextmanager
    def between_steps(self, storages: Iterable[Storage]) -> Iterator[None]:
        """Takes the turn, and waits for the steps that have been scheduled, which take none."""
        with super().between_steps(storages):
            tf.distribute.coordinator.ClusterCoordinator(self.topology.strategy).join()
            yield


def devices_of(strategy: tf.distribute.ParameterServerStrategy, job: str) -> tuple[str, ...]:
    """Returns the CPU of each task of a job. The strategy's `parameter_devices` names the chief."""
    tasks = cluster_of(strategy).task_indices(job)
    return tuple(f"/job:{job}/replica:0/task:{task}/device:CPU:0" for task in tasks)


def _check_cluster(strategy: tf.distribute.ParameterServerStrategy) -> None:
    """Raises if the strategy cannot hold our tables, or if some task has not loaded our ops."""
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
    # The coordinator would take a worker without our ops for a lost one, and retry for ever.
    lacking = [
        device.removesuffix("/device:CPU:0")
        for job in ("ps", "worker")
        for device in devices_of(strategy, job)
        if _lacks_our_ops(device)
    ]
    if lacking:
        raise RuntimeError(
            f"tf_sparse's ops are not loaded in {', '.join(lacking)}. Every server and worker must "
            "`import tf_sparse` before it starts its tf.distribute.Server."
        )


def _lacks_our_ops(device: str) -> bool:
    try:
        with tf.init_scope(), tf.device(device):
            library.kernels.tf_sparse_unique(tf.zeros([1], tf.int64))[0].numpy()
    except tf.errors.NotFoundError:
        return True
    except tf.errors.UnavailableError:
        return False  # a worker may be away, and a server will be missed soon enough
    return False
