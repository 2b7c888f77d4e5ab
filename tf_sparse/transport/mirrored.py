"""The transport of several replicas that step together: mirrored, or with central storage.

A lookup's gradient does not travel in the backward pass. The tape hands it to the optimizer as it
is, and it travels in `send`. So a layer that is used twice sends once, and the number of times that
each id occurred can travel too.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.dense import Share, sum_over_replicas
from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.topology import Topology
from tf_sparse.compat.keras import keras_loops
from tf_sparse.ops import checks, finite
from tf_sparse.ops.host import HOST, on_host, placed
from tf_sparse.ops.rows import values_of
from tf_sparse.tables.shard import backing, stack_of
from tf_sparse.transport import arrivals
from tf_sparse.transport.arrivals import Arrived, StackGradients
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import ByReplica, D, Delivery, Outgoing, SendOptions, Update


class MirroredTransport(Transport):
    def __init__(
        self, strategy: tf.distribute.Strategy, processes: Processes | None = None, host: str = HOST
    ) -> None:
        processes = processes or Processes()
        holders = tuple(strategy.extended.parameter_devices)
        devices = DeviceMap(holders, processes.index, processes.count, True)
        mirrors = keras_loops.is_mirroring(strategy)  # central storage has one copy of a variable
        super().__init__(Topology(strategy, devices, processes, host, mirrors))

    def send(self, outgoing: Sequence[ByReplica[D]], options: SendOptions) -> Delivery[D]:
        """Sends the tables' rows first, so that other gradients are computed while those travel.

        Replicated tables are summed in the same collective as the dense gradients.
        """
        others = [parts for parts in outgoing if not stack_of(parts[0].weight)]
        tables = []
        for parts in outgoing:
            if stack := stack_of(parts[0].weight):
                is_counted = parts[0].destinations[0].needs_occurrences(options.for_means)
                tables.append(StackGradients(stack, parts, is_counted))
        merged = [part.gradient.values for table in tables for part in table.parts]
        is_sound = finite.are_sound(merged) if options.judges else None
        arrived, is_sound = self._send_to_owners(tables, is_sound) if tables else ([], is_sound)
        copied = [table for table in tables if table.stack.storage.layout.copied_rows]
        shares = list(map(_share_of, others))
        shares += [Share(None, arrivals.replicated_rows(table), []) for table in copied]
        compression = options.compression if self.topology.mirrors_variables else None
        sums = sum_over_replicas(self.topology, shares, compression, options.loss_scale)

        updates, residuals = [], []
        for parts, share, summed in zip(others, shares, sums, strict=False):
            updates += [Update(d, summed.gradients[d.copy]) for d in parts[0].destinations]
            residuals += list(zip(share.residuals, summed.residuals, strict=False))
        totals = {t.stack: s.gradients[0] for t, s in zip(copied, sums[len(others) :], strict=True)}
        for table, rows in zip(tables, arrived, strict=True):
            updates += arrivals.updates_of(table, rows, totals.get(table.stack))
        if options.judges:  # every process has the same sums, and so needs no word about them
            are_sums_sound = finite.are_sound([values_of(s.gradients[0]) for s in sums])
            with on_host():
                is_sound &= are_sums_sound
        return Delivery(updates, residuals, is_sound)

    def _send_to_owners(
        self, tables: Sequence[StackGradients], is_sound: tf.Tensor | None
    ) -> tuple[list[Arrived], tf.Tensor | None]:
        """Returns the rows that this process's shards are due, once the conditions have held.

        If it is given `is_sound`, it also returns whether that is true in every process.
        """
        arrived = []
        for table in tables:
            ids, rows, counts = Arrived.join(table.parts)
            encoded = []
            for matrix in rows.matrices:
                with placed(matrix.device):
                    encoded.append(table.stack.gradient_wire.encode(matrix))
            ids = checks.once_held(table.conditions, ids)
            arrived.append(Arrived(ids, rows._replace(matrices=encoded), counts))
        return arrived, is_sound


def _share_of(parts: Sequence[Outgoing[D]]) -> Share:
    """Returns what the local replicas bring to the sum of one weight that is not a stack."""
    residuals = [d.residual for d in parts[0].destinations if d.residual is not None]
    return Share(backing(parts[0].weight), [part.gradient for part in parts], residuals)
