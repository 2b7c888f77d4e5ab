"""The transport of several replicas that step together: mirrored, or with central storage.

A lookup's gradient does not travel in the backward pass. The tape hands it to the optimizer as it
is, and it travels in `deliver`. So a layer that is used twice sends once, and the number of times
that each id occurred can travel too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.cluster.dense import Share, sum_over_replicas
from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.remainder import Remainder
from tf_sparse.cluster.replicas import Replicas
from tf_sparse.ops import checks
from tf_sparse.ops.host import on_host
from tf_sparse.ops.merge import Merged
from tf_sparse.ops.picked import Picked
from tf_sparse.storage.devices import DeviceMap, placed
from tf_sparse.storage.shard import backing
from tf_sparse.transport import keras_loops
from tf_sparse.transport.base import Transport
from tf_sparse.transport.stack import Stack, StackShard, stack_of
from tf_sparse.transport.stack_gradient import (
    Arrived,
    StackGradient,
    split_off_replicated,
    update_for_shard,
)
from tf_sparse.transport.update import D, Delivery, DeliveryOptions, Update, WeightGradient


class MirroredTransport(Transport):
    def __init__(
        self, strategy: tf.distribute.Strategy, processes: Processes | None = None
    ) -> None:
        processes = processes or Processes()
        holders = tuple(strategy.extended.parameter_devices)
        super().__init__(strategy, DeviceMap(holders, processes.index, processes.count, True))
        self.processes = processes
        self._replicas = Replicas(strategy, processes)
        # Under central storage, the other variables have one copy.
        self._mirrors = keras_loops.is_mirroring(strategy)
        keras_loops.prepare(strategy)

    def create_remainder(self, shape: Sequence[int], dtype: tf.DType, name: str) -> Remainder:
        if not self._mirrors:
            return super().create_remainder(shape, dtype, name)
        return Remainder(shape, dtype, name, self.replica_count, self.processes.index)

    def ignores_compression(self) -> bool:
        return not self._mirrors

    def _receiver(self, stack: Stack) -> StackShard:
        return stack.nearest_shard()

    def deliver(
        self,
        weights: Sequence[WeightGradient[D]],
        options: DeliveryOptions,
        write: Callable[[Delivery[D]], None],
    ) -> None:
        """Each replica merges its own gradients. One thread then does the rest for all of them."""
        prepared = [
            StackGradient.of(stack, gradients)
            if (stack := stack_of(weight))
            else destinations[0].standardize(gradients[0])
            for weight, gradients, destinations in weights
        ]

        def across_replicas(_: tf.distribute.Strategy, gathered: list[Any]) -> None:
            by_replica = [
                weight._replace(gradients=self._replicas.local(gradients))
                for weight, gradients in zip(weights, gathered, strict=True)
            ]
            delivery = self._sum_dense([w for w in by_replica if not stack_of(w.weight)], options)
            for weight in by_replica:
                if stack := stack_of(weight.weight):
                    delivery.updates.extend(self._deliver_stack(stack, weight, options))
            write(delivery)

        tf.distribute.get_replica_context().merge_call(across_replicas, args=(prepared,))

    def _sum_dense(
        self, weights: Sequence[WeightGradient[D]], options: DeliveryOptions
    ) -> Delivery[D]:
        """For the weights that are not our tables, with a gradient from each local replica."""
        shares = [
            Share(backing(weight), gradients, [d.remainder for d in own if d.remainder is not None])
            for weight, gradients, own in weights
        ]
        compression = options.compression if self._mirrors else None
        sums = sum_over_replicas(self._replicas, shares, compression, options.loss_scale)
        updates: list[Update[D]] = []
        remainders: list[tuple[tf.Variable, tf.Tensor]] = []
        for weight, share, summed in zip(weights, shares, sums, strict=True):
            updates += [Update(d, summed.gradients[d.copy]) for d in weight.destinations]
            remainders += zip(share.remainders, summed.remainders, strict=False)
        return Delivery(updates, remainders)

    def _deliver_stack(
        self, stack: Stack, weight: WeightGradient[D], options: DeliveryOptions
    ) -> list[Update[D]]:
        gradients: Sequence[Any] = weight.gradients
        conditions = [condition for gradient in gradients for condition in gradient.conditions]
        parts = [gradient.merged for gradient in gradients]
        replicated, parts = split_off_replicated(stack, parts, self.processes)
        by_key = stack.array.keys is not None
        counted = options.counts_occurrences or by_key
        arrived = self._send_to_owners(stack, parts, conditions, counted)
        with on_host():
            positions = stack.split_by_shard(arrived.ids) if len(stack.shards) > 1 else [None]
        updates = []
        for shard, destination, own in zip(
            stack.shards, weight.destinations, positions, strict=False
        ):
            slices, counts = update_for_shard(shard, arrived.take(own), replicated)
            update = Update(destination, slices, counts if counted else None, True, by_key)
            updates.append(update.regularized(options.loss_scale))
        return updates

    def _send_to_owners(
        self, stack: Stack, parts: list[Merged], conditions: list[checks.Check], with_counts: bool
    ) -> Arrived:
        """Returns the rows that this process's shards are due, once the conditions have held."""
        joined = Arrived.join(parts)
        encoded = []
        for matrix in joined.rows.matrices:
            with placed(matrix.device):
                encoded.append(stack.wire.encode(matrix))
        ids = checks.once_held(conditions, joined.ids)
        return Arrived(ids, Picked(encoded, joined.rows.picks), joined.counts)
