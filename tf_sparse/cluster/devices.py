"""Which process and device holds each shard."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import tensorflow as tf

from tf_sparse.ops.host import placed

T = TypeVar("T")


@dataclass(frozen=True)
class DeviceMap:
    """Shards are dealt out in turn to the holders, which are all the devices of all processes.

    With two processes of two devices each, shards 0 and 4 are on the first device of process 0,
    shard 1 on its second, and shards 2 and 3 on those of process 1. The default is one process that
    leaves the choice of device to TensorFlow.
    """

    devices: tuple[str | None, ...] = (None,)  # the holders that this process can reach
    process: int = 0
    process_count: int = 1
    # Whether the model's other variables belong to a strategy. Stock code that relies on that
    # cannot handle the shards, which are plain variables.
    beside_distributed_variables: bool = False
    are_remote: bool = False  # whether they are servers, whose steps run on other machines

    @property
    def holder_count(self) -> int:
        return len(self.devices) * self.process_count

    @property
    def spans_processes(self) -> bool:
        return self.process_count > 1

    def process_of(self, shard: int | tf.Tensor) -> int | tf.Tensor:
        return shard % self.holder_count // len(self.devices)

    def local_shards(self, shard_count: int) -> list[int]:
        """Returns this process's shards. Across processes each device has one, even if empty."""
        count = max(shard_count, self.holder_count) if self.spans_processes else shard_count
        return [shard for shard in range(count) if self.process_of(shard) == self.process]

    def device_of(self, shard: int) -> str | None:
        return self.devices[shard % len(self.devices)]

    def note_allocation(self, variable: tf.Variable) -> None:
        """Lets a subclass keep track of a new shard, before anything is written to it."""


def create_plainly(make: Callable[[], T], device: str | None) -> T:
    """Runs `make` eagerly on a device, where no strategy mirrors or moves the new variables."""

    def on_device() -> T:
        with tf.init_scope(), placed(device):
            return make()

    if not tf.distribute.has_strategy():
        return on_device()
    # A strategy's scope cannot be left from within, but it belongs to its thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_device).result()
