"""The transport of one replica in one process, where nothing has to travel."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.topology import Topology
from tf_sparse.ops import finite
from tf_sparse.ops.picked import Picked
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import ByReplica, D, Delivery, SendOptions, Update


class LocalTransport(Transport):
    """Serves a program without a strategy, or one whose strategy has a single replica."""

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        devices = DeviceMap()
        if strategy is not None:
            wraps = not isinstance(strategy, tf.distribute.OneDeviceStrategy)
            holders = tuple(strategy.extended.parameter_devices)
            devices = DeviceMap(holders, beside_distributed_variables=wraps)
        super().__init__(Topology(strategy, devices))

    def send(self, outgoing: Sequence[ByReplica[D]], options: SendOptions) -> Delivery[D]:
        updates = [
            Update(o.destinations[0], o.gradient, o.occurrences, o.checked) for (o,) in outgoing
        ]
        is_sound = finite.are_sound(list(map(_values, updates))) if options.judges else None
        return Delivery(updates, is_sound=is_sound)


def _values(update: Update[D]) -> finite.Values:
    """Returns the numbers of an update, without forcing a copy of picked rows."""
    if not isinstance(update.gradient, tf.IndexedSlices):
        return update.gradient
    return Picked.behind(update.gradient, update.target.gradient_shape[0]) or update.gradient.values
