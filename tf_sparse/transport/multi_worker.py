"""The transport of several processes that step together. Ids and rows go through collectives."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.collectives import Collectives
from tf_sparse.cluster.processes import digest
from tf_sparse.cluster.route import Route, agree, swap
from tf_sparse.cluster.wire import from_words, to_words
from tf_sparse.cluster.workers import Workers
from tf_sparse.compat import call_stack
from tf_sparse.ops.checks import Check
from tf_sparse.ops.merge import Merged
from tf_sparse.ops.picked import Picked
from tf_sparse.tables.stack import Stack
from tf_sparse.transport.arrivals import Arrived, StackGradients
from tf_sparse.transport.messages import Request
from tf_sparse.transport.mirrored import MirroredTransport


class MultiWorkerTransport(MirroredTransport):
    """All the stacks of one call travel together, on routes that the workers first agree on."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._workers = Workers.of(strategy)
        super().__init__(strategy, self._workers, self._workers.host)

    def fetch(self, requests: Sequence[Request]) -> list[Picked]:
        if not tf.executing_eagerly() and call_stack.in_parallel_dataset_function():
            raise ValueError(
                f"'{requests[0].stack.storage.path}' is sharded across workers, which must make "
                "their lookups in one order. So it cannot be looked up in a dataset's `map` or "
                "`interleave` with `num_parallel_calls`. Leave that out, or use `model.predict`."
            )
        ids = [(request.stack, request.ids) for request in requests]
        conditions = [condition for request in requests for condition in request.conditions]
        words = [to_words(request.ids) for request in requests]
        # An owner answers as it would read for itself, so all must agree on `training`.
        flags = [tf.is_tensor(request.training) or repr(request.training) for request in requests]

        def ask(collectives: Collectives) -> list[Picked]:
            routes, _ = self._agree(collectives, ids, conditions, ("lookup", flags))
            asked = swap(collectives, list(map(Route.grid, routes, words)))
            grids, for_overflow = [], []
            for request, route, sent, received in zip(requests, routes, words, asked, strict=True):
                filler = request.stack.storage.any_local_id() or 0
                grids.append(_answer(request, route.with_filler(received, filler)))
                for_overflow.append(_answer(request, tf.gather(sent, route.overflow)))
            return list(map(Route.answers, routes, swap(collectives, grids), for_overflow))

        return self._workers.exchange(ask)

    def _send_to_owners(
        self, tables: Sequence[StackGradients], is_sound: tf.Tensor | None
    ) -> tuple[list[Arrived], tf.Tensor | None]:
        merged = list(map(_of_all_local_replicas, tables))
        ids = [(table.stack, part.ids) for table, part in zip(tables, merged, strict=True)]
        conditions = [condition for table in tables for condition in table.conditions]
        columns = []  # for each stack its ids, its rows and perhaps their counts
        for table, part in zip(tables, merged, strict=True):
            counts = [part.counts[:, None]] if table.is_counted else []
            encoded = table.stack.gradient_wire.encode(part.sums)
            columns.append([to_words(part.ids), encoded, *counts])

        def send(collectives: Collectives) -> tuple[list[Arrived], tf.Tensor | None]:
            purpose = "gradient", is_sound is None, *map(len, columns)
            routes, are_all_sound = self._agree(collectives, ids, conditions, purpose, is_sound)
            pairs = list(zip(routes, columns, strict=True))
            grids = iter(swap(collectives, [route.grid(c) for route, sent in pairs for c in sent]))
            arrived = []
            for route, sent in pairs:
                words, rows, *counts = (route.arrived(next(grids), column) for column in sent)
                matrix = words.values()
                occurrences = counts[0].values() if counts else tf.ones_like(matrix)
                arrived.append(Arrived(from_words(matrix), rows, occurrences[:, 0]))
            return arrived, are_all_sound

        return self._workers.exchange(send)

    def _agree(
        self,
        collectives: Collectives,
        ids: Sequence[tuple[Stack, tf.Tensor]],
        conditions: Sequence[Check],
        purpose: object,
        vote: tf.Tensor | None = None,
    ) -> tuple[list[Route], tf.Tensor | None]:
        """Does `agree` for the way of each stack's ids to their owners."""
        owners = [
            stack.storage.devices.process_of(stack.storage.shard_of(wanted, stack.shards[0].index))
            for stack, wanted in ids
        ]
        subject = digest([purpose, *(stack.number for stack, _ in ids)])
        return agree(collectives, self._workers.index, owners, conditions, subject, vote)


def _answer(request: Request, words: tf.Tensor) -> tf.Tensor:
    """Returns the encoded rows of ids that this worker holds. If it has none, they are padding."""
    stack, training = request.stack, request.training
    if stack.storage.any_local_id() is None:
        found = tf.zeros([tf.shape(words)[0], stack.width_read(training)], stack.storage.dtype)
    else:
        found = stack.gather(from_words(words), None, training, request.mode)
    return request.wire.encode(found)


def _of_all_local_replicas(table: StackGradients) -> Merged:
    """Merges the gradients of this worker's replicas, so that each id is sent once."""
    storage, (first, *others) = table.stack.storage, table.parts
    if not others:
        return Merged(first.gradient.indices, first.gradient.values, first.occurrences)
    ids, rows, counts = Arrived.join(table.parts)
    merged = storage.merge(rows.slices(ids, storage.gradient_shape()), None, counts)
    return merged._replace(sums=tf.ensure_shape(merged.sums, [None, *storage.row_shape]))
