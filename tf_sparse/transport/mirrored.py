"""The transport of several replicas that step together: mirrored, or with central storage.

A lookup's gradient does not travel in the backward pass. The tape hands it to the optimizer as it
is, and it travels in `deliver`. So a layer that is used twice sends once, and the number of times
that each id occurred can travel too.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from tf_sparse.cluster.dense import Copies, Share, sum_over_replicas
from tf_sparse.cluster.devices import DeviceMap, placed
from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.remainder import Remainder
from tf_sparse.cluster.replicas import Replicas
from tf_sparse.compat.keras import keras_loops
from tf_sparse.ops import checks
from tf_sparse.ops.host import on_host
from tf_sparse.ops.picked import Picked
from tf_sparse.tables.shard import backing
from tf_sparse.tables.stack import Stack, StackShard, stack_of
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import D, Delivery, DeliveryOptions, Update, WeightGradient
from tf_sparse.transport.stack_gradient import (
    Arrived,
    Parcel,
    StackGradient,
    replicated_rows,
    touched_rows,
    update_for_shard,
)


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
            write(self._deliver_all(by_replica, options))

        tf.distribute.get_replica_context().merge_call(across_replicas, args=(prepared,))

    def _deliver_all(
        self, weights: Sequence[WeightGradient[D]], options: DeliveryOptions
    ) -> Delivery[D]:
        """Each weight has a gradient from each local replica.

        The tables' go first. They need only the gradient of the first layer's input, so that
        layer's own can be computed while they travel.
        """
        tables = [(stack, weight) for weight in weights if (stack := stack_of(weight.weight))]
        parcels = [
            Parcel(
                stack,
                cast(Any, weight.gradients),
                options.counts_occurrences or bool(stack.storage.keys),
            )
            for stack, weight in tables
        ]
        arrivals = self._send_to_owners(parcels) if parcels else []
        copied = {
            stack: [replicated_rows(stack, gradient.merged) for gradient in gradients]
            for stack, gradients, _ in parcels
            if stack.storage.layout.copied_rows
        }
        others = [weight for weight in weights if not stack_of(weight.weight)]
        delivery, totals = self._sum_dense(others, list(copied.values()), options)
        replicated = dict(zip(copied, map(touched_rows, totals), strict=True))
        for (stack, weight), parcel, arrived in zip(tables, parcels, arrivals, strict=True):
            for shard, destination, own in zip(
                stack.shards, weight.destinations, _by_shard(stack, arrived), strict=True
            ):
                slices, counts = update_for_shard(shard, own, replicated.get(stack))
                occurrences = counts if parcel.is_counted else None
                update = Update(destination, slices, occurrences, True, bool(stack.storage.keys))
                delivery.updates.append(update.regularized(options.loss_scale))
        return delivery

    def _sum_dense(
        self,
        weights: Sequence[WeightGradient[D]],
        matrices: Sequence[Copies],
        options: DeliveryOptions,
    ) -> tuple[Delivery[D], list[tf.Tensor]]:
        """Returns the updates of weights that are not our tables, and the sums of the matrices."""
        shares = [
            Share(backing(weight), gradients, [d.remainder for d in own if d.remainder is not None])
            for weight, gradients, own in weights
        ]
        shares += [Share(None, copies, []) for copies in matrices]
        compression = options.compression if self._mirrors else None
        sums = sum_over_replicas(self._replicas, shares, compression, options.loss_scale)
        updates: list[Update[D]] = []
        remainders: list[tuple[tf.Variable, tf.Tensor]] = []
        for weight, share, summed in zip(weights, shares, sums, strict=False):
            updates += [Update(d, summed.gradients[d.copy]) for d in weight.destinations]
            remainders += zip(share.remainders, summed.remainders, strict=False)
        return Delivery(updates, remainders), [own.gradients[0] for own in sums[len(weights) :]]

    def _send_to_owners(self, parcels: Sequence[Parcel]) -> list[Arrived]:
        """Returns the rows that this process's shards are due, once the conditions have held."""
        arrivals = []
        for parcel in parcels:
            joined = Arrived.join([gradient.merged for gradient in parcel.gradients])
            encoded = []
            for matrix in joined.rows.matrices:
                with placed(matrix.device):
                    encoded.append(parcel.stack.wire.encode(matrix))
            ids = checks.once_held(parcel.conditions, joined.ids)
            arrivals.append(Arrived(ids, Picked(encoded, joined.rows.picks), joined.counts))
        return arrivals


def _by_shard(stack: Stack, arrived: Arrived) -> list[Arrived]:
    """It leaves out the rows of replicated tables, which are summed apart."""
    layout = stack.storage.layout
    if len(stack.shards) == 1 and not layout.copied_rows:
        return [arrived]
    with on_host():
        kept = ~layout.is_copied(arrived.ids) if layout.copied_rows else None
        positions = stack.split_by_shard(arrived.ids, kept)
    return [arrived.take(own) for own in positions[:-1]]
