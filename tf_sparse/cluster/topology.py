"""What a strategy means for tables and optimizers, so that no caller checks the strategy's type."""

import contextlib
import dataclasses
import functools

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.processes import Processes
from tf_sparse.ops.host import HOST


@dataclasses.dataclass(frozen=True)
class Topology:
    """The replicas, devices and processes of a job. By default it has no strategy."""

    strategy: tf.distribute.Strategy | None = None
    devices: DeviceMap = dataclasses.field(default_factory=DeviceMap)
    processes: Processes = dataclasses.field(default_factory=Processes)
    host: str = HOST  # this process's CPU
    mirrors_variables: bool = False  # whether each replica has a copy of an ordinary variable

    @functools.cached_property
    def replica_count(self) -> int:
        return self.strategy.num_replicas_in_sync if self.strategy else 1

    @property
    def has_servers(self) -> bool:
        """Whether variables live on parameter servers, and steps run on other machines."""
        return self.devices.are_remote

    @property
    def is_local(self) -> bool:
        """Whether one replica has all the variables at hand, so that no rows need sending."""
        return self.replica_count == 1 and not self.has_servers

    def pinned_device(self, placement: str) -> str | None:
        """Returns the device to which a table's `placement` ties its rows and lookups, if any."""
        return self.host if placement == "host" and not self.has_servers else None

    def devices_for(self, placement: str) -> DeviceMap:
        pinned = self.pinned_device(placement)
        return dataclasses.replace(self.devices, devices=(pinned,)) if pinned else self.devices

    def scope(self) -> contextlib.AbstractContextManager[object]:
        if self.strategy is None or tf.distribute.has_strategy():
            return contextlib.nullcontext()
        return self.strategy.scope()

    def colocated(self, variable: tf.Variable | None) -> contextlib.AbstractContextManager[object]:
        """Puts new variables on the same server as `variable`, or, if None, all on one server."""
        if self.strategy is None or not self.has_servers:
            return contextlib.nullcontext()
        anchor = tf.Variable(0) if variable is None else variable
        return self.strategy.extended.colocate_vars_with(anchor)

    def save_options(self) -> tf.saved_model.SaveOptions:
        """Makes the chief write a SavedModel's variables, or each server would use its disk."""
        writer = "/job:chief" if self.has_servers else None
        return tf.saved_model.SaveOptions(experimental_io_device=writer)
