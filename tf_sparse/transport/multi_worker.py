"""The transport of several processes that step together. Ids and rows go through collectives."""

import dataclasses
import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.announcement import Announcement, digest
from tf_sparse.cluster.collectives import Collectives
from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.route import Route, agree, swap
from tf_sparse.cluster.wire import Wire
from tf_sparse.cluster.workers import Workers
from tf_sparse.compat import call_stack
from tf_sparse.ops import keys
from tf_sparse.ops.checks import Check
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import Picked
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.span import TableSpan
from tf_sparse.tables.stack import Fetched, Lookup, Request, Stack
from tf_sparse.transport import gather
from tf_sparse.transport.mirrored import MirroredTransport
from tf_sparse.transport.stack_gradient import Arrived, Parcel

# What a route is for. With the stacks' numbers, this shows workers that are out of step.
_LOOKUP, _GRADIENT = range(2)
# How many times each graph has sent gradients so far in its trace.
_sends: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class _Trip:
    """The way that a lookup's distinct ids took, and those that came to this worker."""

    route: Route
    ids: Picked
    announcement: Announcement  # of the lookup, which must tell of every use of the route
    earlier_sends: int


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

    def read_table(
        self, stack: Stack, table: TableSpan, ids: range, wanted: bool = True
    ) -> np.ndarray:
        shape = (len(ids) if wanted else 0, *table.shape[1:])
        result = np.empty(shape, stack.storage.dtype.as_numpy_dtype)
        for piece in pieces(len(ids), *table.shape[1:]):
            part = slice(piece.start, piece.stop if wanted else piece.start)
            own = np.arange(ids[part].start, ids[part].stop, ids.step)
            result[part] = self.get_rows(stack, table.ids_of(own))
        return result

    def _look_up_mapped(self, stack: Stack, request: Request) -> tf.Tensor:
        raise ValueError(
            f"'{stack.storage.path}' is sharded across workers, so it cannot be looked up inside "
            "tf.vectorized_map. Call the layer on the whole batch: it takes ids of any rank."
        )

    def fetch_ahead(self, lookups: Sequence[Lookup]) -> list[Request]:
        """The rows of all the stacks travel together."""
        if not all(own.back_end.is_ordinary and not own.stack.has_stand_ins for own in lookups):
            return super().fetch_ahead(lookups)
        wanted = [own._replace(request=self._wanted(own)[0]) for own in lookups]
        fetched = self._fetch_all(wanted)
        return [own.request._replace(fetched=f) for own, f in zip(lookups, fetched, strict=True)]

    def _agree(
        self,
        collectives: Collectives,
        ids: Sequence[tuple[Stack, tf.Tensor]],
        conditions: Sequence[Check],
        purpose: object,
        announced: int | tf.Tensor = 0,
    ) -> list[Route]:
        owners = [
            stack.storage.devices.process_of(stack.index.shard_of(own, stack.shards[0].index))
            for stack, own in ids
        ]
        subject = digest([purpose, *(stack.number for stack, _ in ids)])
        return agree(collectives, self._workers.index, owners, conditions, subject, announced)

    def _fetch_distinct(self, lookups: Sequence[Lookup], wires: Sequence[Wire]) -> list[Fetched]:
        if not tf.executing_eagerly() and call_stack.in_parallel_dataset_function():
            raise ValueError(
                f"'{lookups[0].stack.storage.path}' is sharded across workers, which must make "
                "their lookups in one order. So it cannot be looked up in a dataset's `map` or "
                "`interleave` with `num_parallel_calls`. Leave that out, or use `model.predict`."
            )
        ids = [(stack, request.ids) for stack, request, _ in lookups]
        conditions = [condition for own in lookups for condition in own.request.conditions]
        words = [keys.words(own) for _, own in ids]
        # An owner answers as its own lookup would read, which for a new key depends on `training`.
        modes = [
            tf.is_tensor(request.training) or repr(request.training)
            for stack, request, _ in lookups
            if stack.storage.keys
        ]
        trips: list[_Trip | None] = []
        announcement = Announcement(self._workers.host)
        sends = _sends.get(tf.compat.v1.get_default_graph(), 0)

        def ask(collectives: Collectives) -> list[Picked]:
            routes = self._agree(
                collectives, ids, conditions, (_LOOKUP, modes), announcement.read()
            )
            asked = swap(collectives, list(map(Route.grid, routes, words)))
            grids, for_overflow = [], []
            for lookup, wire, route, own, grid in zip(
                lookups, wires, routes, words, asked, strict=True
            ):
                trips.append(
                    _Trip(route, route.arrived(grid, own), announcement, sends)
                    if _may_go_again(lookup)
                    else None
                )
                padded = route.with_filler(grid, _any_local_id(lookup.stack) or 0)
                grids.append(wire.encode(_read(lookup, padded)))
                for_overflow.append(wire.encode(_read(lookup, tf.gather(own, route.overflow))))
            return list(map(Route.answers, routes, swap(collectives, grids), for_overflow))

        return list(map(Fetched, self._workers.exchange(ask), trips))

    def _send_to_owners(self, parcels: Sequence[Parcel]) -> list[Arrived]:
        """A gradient that comes straight from a lookup goes the way of its ids, without them."""
        merged = [_once_each(parcel) for parcel in parcels]
        known = [p.gradients[0].trip if len(p.gradients) == 1 else None for p in parcels]
        new = [i for i, trip in enumerate(known) if trip is None]
        conditions = [condition for i in new for condition in parcels[i].conditions]
        contents = [(p.stack.number, p.is_counted, i in new) for i, p in enumerate(parcels)]
        _announce(known, contents)

        def send(collectives: Collectives) -> list[Arrived]:
            routes = {i: trip.route for i, trip in enumerate(known) if isinstance(trip, _Trip)}
            if new:
                ids = [(parcels[i].stack, merged[i].ids) for i in new]
                agreed = self._agree(collectives, ids, conditions, (_GRADIENT, contents))
                routes.update(zip(new, agreed, strict=True))
            items = {(i, "ids"): keys.words(merged[i].ids) for i in new}
            for i, (parcel, own) in enumerate(zip(parcels, merged, strict=True)):
                items[i, "rows"] = parcel.stack.wire.encode(own.sums)
                if parcel.is_counted:
                    items[i, "counts"] = own.counts[:, None]
            swapped = swap(collectives, [routes[i].grid(own) for (i, _), own in items.items()])
            come = {
                name: routes[name[0]].arrived(grid, own)
                for (name, own), grid in zip(items.items(), swapped, strict=True)
            }
            arrived = []
            for i, trip in enumerate(known):
                words = (trip.ids if isinstance(trip, _Trip) else come[i, "ids"]).values()
                counts = (
                    come[i, "counts"].values() if parcels[i].is_counted else tf.ones_like(words)
                )
                arrived.append(Arrived(keys.from_words(words), come[i, "rows"], counts[:, 0]))
            return arrived

        return self._workers.exchange(send)


def _announce(trips: Sequence[object], contents: object) -> None:
    """Tells each lookup which of the following sends takes its route, and what else that holds."""
    graph = tf.compat.v1.get_default_graph()
    _sends[graph] = _sends.get(graph, 0) + 1
    for position, trip in enumerate(trips):
        if isinstance(trip, _Trip):
            trip.announcement.add((_sends[graph] - trip.earlier_sends, position, contents))


def _may_go_again(lookup: Lookup) -> bool:
    """Whether the gradient may take the lookup's route. Every worker must give the same answer.

    Only our kernels list distinct ids in the order in which they merge a gradient. And a worker
    with a shard more than the others could be given one gradient more, if only of zeros.
    """
    array = lookup.stack.storage
    shards, holders = array.layout.shards, array.devices.holder_count
    return lookup.back_end is BackEnd.KERNEL and max(shards, holders) % holders == 0


def _any_local_id(stack: Stack) -> int | None:
    if stack.storage.keys:
        return 0 if any(shard.shape[0] for shard in stack.shards) else None
    runs = (run.rows for shard in stack.shards for run in stack.storage.layout.runs(shard.index))
    return next((ids[0] for ids in runs if ids), None)


def _read(lookup: Lookup, words: tf.Tensor) -> tf.Tensor:
    """Returns the rows of ids that this worker owns. If it owns none, these are only padding."""
    stack, request, back_end = lookup
    if _any_local_id(stack) is None:
        return tf.zeros(
            [tf.shape(words)[0], stack.fetched_width(request.training)], stack.storage.dtype
        )
    asked = Request(keys.from_words(words), [], training=request.training)
    return gather.gather(stack, asked, back_end)


def _once_each(parcel: Parcel) -> Merged:
    """Merges the gradients of this worker's replicas."""
    parts, shape = [own.merged for own in parcel.gradients], parcel.stack.storage.gradient_shape()
    if len(parts) == 1:
        return parts[0]
    joined = Arrived.join(parts)
    merged = merge(joined.rows.slices(joined.ids, shape), shape[0], "", joined.counts)
    return merged._replace(sums=tf.ensure_shape(merged.sums, [None, *shape[1:]]))
