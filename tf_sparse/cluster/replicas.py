"""The replicas of a synchronous strategy, as one process sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse.cluster.processes import Processes


@dataclass(frozen=True)
class Replicas:
    strategy: tf.distribute.Strategy
    processes: Processes

    @property
    def devices(self) -> tuple[str, ...]:
        """One for each replica of this process."""
        return tuple(self.strategy.extended.worker_devices)

    def local(self, value: Any) -> Sequence[Any]:
        """Returns the parts of a distributed value, one for each replica of this process."""
        parts = self.strategy.experimental_local_results(value)
        # There is only one if all gave the very same object.
        return parts * (len(self.devices) // len(parts))

    def distributed(self, copies: Sequence[Any]) -> tf.distribute.DistributedValues:
        """The reverse of `local`."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: copies[context.replica_id_in_sync_group % len(copies)]
        )
