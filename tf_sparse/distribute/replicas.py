"""What a strategy means for a table: which devices there are, and which process this is."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import tensorflow as tf

from tf_sparse.distribute import servers
from tf_sparse.distribute.strategy import is_mirroring, name_remedy_in_fit
from tf_sparse.distribute.workers import Workers

T = TypeVar("T")


@dataclass(frozen=True)
class Replicas:
    """The default is a plain process without a strategy."""

    strategy: tf.distribute.Strategy | None = None
    devices: tuple[str | None, ...] = (None,)  # that hold shards: this process's, or the servers
    workers: Workers | None = None  # if there are several processes

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy | None) -> "Replicas":
        if strategy is None:
            return cls()
        if isinstance(strategy, tf.distribute.TPUStrategy):
            raise ValueError("tf_sparse does not work under TPUStrategy.")
        if servers.has_servers(strategy):
            servers.check_cluster(strategy)
            return cls(strategy, servers.devices_of(strategy, "ps"))
        workers = Workers.of(strategy)
        if workers:
            name_remedy_in_fit(strategy)
        return cls(strategy, tuple(strategy.extended.parameter_devices), workers)

    @classmethod
    def current(cls) -> "Replicas":
        return cls.of(tf.distribute.get_strategy() if tf.distribute.has_strategy() else None)

    def on_host(self) -> "Replicas":
        """The same replicas, with each process's shards in its host memory."""
        if self.on_servers:
            return self
        return replace(self, devices=(self.workers.host if self.workers else "/device:CPU:0",))

    @property
    def count(self) -> int:
        return self.strategy.num_replicas_in_sync if self.strategy else 1

    @property
    def on_servers(self) -> bool:
        """Whether the variables are on parameter servers. Each worker is then a lone replica."""
        return servers.has_servers(self.strategy)

    @property
    def rows_travel(self) -> bool:
        """Whether a lookup may run elsewhere than its rows are, and beside other lookups."""
        return self.count > 1 or self.on_servers

    @property
    def mirrors(self) -> bool:
        return is_mirroring(self.strategy)

    @property
    def holders(self) -> int:
        """How many devices hold shards, in all processes. Shard i is on holder i % holders."""
        return len(self.devices) * (self.workers.count if self.workers else 1)

    @property
    def wraps_variables(self) -> bool:
        """Whether a variable made in the strategy's scope would be more than a plain one."""
        return not isinstance(self.strategy, tf.distribute.OneDeviceStrategy | None)

    def worker_of(self, shard: Any) -> Any:
        return shard % self.holders // len(self.devices)

    def own_shards(self, shards: int) -> list[int]:
        """Across workers, each device gets at least one, if need be an empty one past the end."""
        if not self.workers:
            return list(range(shards))
        numbers = range(max(shards, self.holders))
        return [shard for shard in numbers if self.worker_of(shard) == self.workers.index]

    def device_of(self, shard: int) -> str | None:
        return self.devices[shard % len(self.devices)]

    def local(self, value: Any) -> Sequence[Any]:
        """This process's replicas' own parts of a distributed value."""
        if self.strategy is None:
            return [value]
        parts = self.strategy.experimental_local_results(value)
        # There is only one if all gave the very same object.
        return parts * (len(self.strategy.extended.worker_devices) // len(parts))

    def distributed(self, copies: Sequence[Any]) -> Any:
        """The reverse of `local`."""
        assert self.strategy is not None
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: copies[context.replica_id_in_sync_group % len(copies)]
        )

    def scope(self) -> Any:
        """The strategy's scope, unless the caller is already inside it."""
        outside = self.strategy is not None and not tf.distribute.has_strategy()
        return self.strategy.scope() if outside and self.strategy else contextlib.nullcontext()

    def on_one_server(self, beside: tf.Variable | None = None) -> Any:
        """A scope for new variables, which the strategy would deal out to the servers in turn."""
        if self.strategy is None or not self.on_servers:
            return contextlib.nullcontext()
        return self.strategy.extended.colocate_vars_with(
            tf.Variable(0) if beside is None else beside
        )

    def create(self, make: Callable[[], T], device: str | None) -> T:
        """Runs `make` eagerly on a device, where no strategy mirrors the variables it creates."""

        def on_device() -> T:
            with tf.init_scope(), placed(device):
                return make()

        someone_elses_scope = self.strategy is None and tf.distribute.has_strategy()
        if not self.wraps_variables and not someone_elses_scope:
            return on_device()
        # A scope cannot be left from within, but belongs to its thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(on_device).result()


def placed(device: str | None) -> Any:
    """`tf.device`, except that None leaves the caller's choice in force."""
    return tf.device(device) if device else contextlib.nullcontext()
