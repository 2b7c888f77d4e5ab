"""The transport of several processes that step together. Ids and rows go through collectives."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.collectives import Collectives
from tf_sparse.cluster.route import Route
from tf_sparse.cluster.wire import Wire
from tf_sparse.cluster.workers import Workers
from tf_sparse.internals import call_stack
from tf_sparse.ops import keys
from tf_sparse.ops.back_end import BackEnd
from tf_sparse.ops.checks import Check
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.picked import Picked
from tf_sparse.storage.devices import DeviceMap
from tf_sparse.storage.row_span import TableSpan, pieces
from tf_sparse.transport import gather
from tf_sparse.transport.mirrored import MirroredTransport
from tf_sparse.transport.stack import Request, Stack
from tf_sparse.transport.stack_gradient import Arrived

# What a route is for. With the stack's number, this shows workers that are out of step.
_LOOKUP, _GRADIENT = range(2)


def has_several_workers(strategy: tf.distribute.Strategy) -> bool:
    return strategy.num_replicas_in_sync not in (1, len(strategy.extended.worker_devices))


class MultiWorkerTransport(MirroredTransport):
    may_raise_alone = False

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._workers = Workers.of(strategy)
        super().__init__(strategy, self._workers)

    def host_devices(self) -> DeviceMap:
        return dataclasses.replace(self.devices, devices=(self._workers.host,))

    def check_same_tables(self, layer: str, descriptions: Sequence[str]) -> None:
        if entries := self._workers.first_difference(descriptions):
            other = next(index for index, entry in enumerate(entries) if entry != entries[0])
            raise ValueError(
                f"The workers' tables differ in layer '{layer}', so they would read each other's "
                f"wrong rows. Worker 0 has {entries[0]}, but worker {other} has {entries[other]}. "
                "Give every worker the same arguments, and the same vocabulary."
            )

    def read_table(self, stack: Stack, table: TableSpan, wanted: bool = True) -> np.ndarray:
        shape = (table.shape[0] if wanted else 0, *table.shape[1:])
        result = np.empty(shape, stack.array.dtype.as_numpy_dtype)
        for piece in pieces(*table.shape):
            ids = np.arange(piece.start, piece.stop if wanted else piece.start)
            result[piece.start : piece.stop] = self.get_rows(stack, table.ids_of(ids))
        return result

    def _look_up_mapped(self, stack: Stack, request: Request) -> tf.Tensor:
        raise ValueError(
            f"'{stack.array.path}' is sharded across workers, so it cannot be looked up inside "
            "tf.vectorized_map. Call the layer on the whole batch: it takes ids of any rank."
        )

    def _route(
        self,
        collectives: Collectives,
        stack: Stack,
        ids: tf.Tensor,
        conditions: Sequence[Check],
        purpose: int,
    ) -> Route:
        owners = stack.array.devices.process_of(stack.index.shard_of(ids, stack.shards[0].index))
        subject = 2 * stack.number + purpose
        return Route(collectives, self._workers.index, owners, conditions, subject)

    def _fetch_distinct(
        self, stack: Stack, request: Request, wire: Wire, back_end: BackEnd
    ) -> Picked:
        if not tf.executing_eagerly() and call_stack.in_parallel_dataset_function():
            raise ValueError(
                f"'{stack.array.path}' is sharded across workers, which must make their lookups in "
                "one order. So it cannot be looked up in a dataset's `map` or `interleave` with "
                "`num_parallel_calls`. Leave that out, or use `model.predict`."
            )
        array = stack.array
        runs = (run.rows for shard in stack.shards for run in array.layout.runs(shard.index))
        any_local_id = next((ids[0] for ids in runs if ids), None)

        def answer(ids: tf.Tensor) -> tf.Tensor:
            if any_local_id is None:
                return wire.encode(tf.zeros([tf.size(ids), *array.row_shape], array.dtype))
            return wire.encode(
                gather.gather(stack, Request(ids, [], training=request.training), back_end)
            )

        def ask(collectives: Collectives) -> Picked:
            route = self._route(collectives, stack, request.ids, request.conditions, _LOOKUP)
            return route.ask(request.ids, answer, filler=0 if array.keys else any_local_id or 0)

        return self._workers.exchange(ask)

    def _send_to_owners(
        self, stack: Stack, parts: list[Merged], conditions: list[Check], with_counts: bool
    ) -> Arrived:
        shape = stack.array.gradient_shape()
        ids, sums, counts = parts[0]
        if len(parts) > 1:  # so that the worker sends each id once
            joined = Arrived.join(parts)
            slices = joined.rows.slices(joined.ids, shape)
            ids, sums, counts = merge(slices, shape[0], "", joined.counts)
            sums = tf.ensure_shape(sums, [None, *shape[1:]])

        def send(collectives: Collectives) -> Arrived:
            route = self._route(collectives, stack, ids, conditions, _GRADIENT)
            words = keys.words(ids)
            labels = route.send(
                tf.concat([words, counts[:, None]], 1) if with_counts else words
            ).values()
            occurrences = labels[:, -1] if with_counts else tf.ones_like(labels[:, 0])
            arrived = keys.from_words(labels[:, : words.shape[1]])
            return Arrived(arrived, route.send(stack.wire.encode(sums)), occurrences)

        return self._workers.exchange(send)
