"""The interface of a transport, and the way of a lookup that all of them share."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.remainder import Remainder
from tf_sparse.cluster.wire import Wire
from tf_sparse.compat import call_stack
from tf_sparse.compat.tf import saved_models, tapes
from tf_sparse.ops import checks, keys, library
from tf_sparse.ops.autodiff import handle_for_reading
from tf_sparse.ops.host import HOST, on_host
from tf_sparse.ops.merge import unique
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import scales_input
from tf_sparse.ops.rounding import is_half
from tf_sparse.step.gradient import with_gradient, with_mapped_gradient
from tf_sparse.tables.span import TableSpan
from tf_sparse.tables.stack import Bags, Fetched, Lookup, Request, Stack, StackShard
from tf_sparse.transport import gather
from tf_sparse.transport.messages import D, Delivery, DeliveryOptions, WeightGradient

_NEEDS_THE_PLUGIN = (
    "It was traced before the save, and so looks '{}' up with tf_sparse's own ops, which a server "
    "lacks. Use tf_sparse.export, or pass the tf.function with an input signature and not its "
    "concrete function."
)


class Transport(abc.ABC):
    """Fetches rows from their owners, and delivers gradients to them, under one kind of strategy.

    A subclass must say how gradients travel. The defaults suit shards that this process can address
    on other devices.
    """

    # Whether a lookup is nearer to a copy of a small table than to its owner.
    allows_replicated_tables: ClassVar[bool] = True
    # Whether a bad id may raise where it is found. If not, the conditions travel with the ids.
    may_raise_alone: ClassVar[bool] = True
    # Whether `deliver` adds a regularizer's gradient. If not, that must come from the tape.
    regularizes_at_owner: ClassVar[bool] = True
    # Whether a step runs in the user's own process, and so can call its Python functions.
    steps_run_here: ClassVar[bool] = True

    def __init__(self, strategy: tf.distribute.Strategy | None, devices: DeviceMap) -> None:
        self.strategy = strategy
        self.devices = devices
        self.replica_count: int = strategy.num_replicas_in_sync if strategy else 1
        self.processes = Processes()

    # Making tables and optimizers.

    def host_devices(self) -> DeviceMap:
        """Returns the holders of a table that has `placement="host"`."""
        return dataclasses.replace(self.devices, devices=(HOST,))

    def host_lookup_device(self) -> str | None:
        """Returns where the lookups of such a table run, or None for the caller's device."""
        return self.host_devices().devices[0]

    def check_same_tables(self, layer: str, descriptions: Sequence[str]) -> None:  # noqa: B027
        """Raises in every process unless all are about to make the same tables."""

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Enters the strategy's scope, unless the caller is already inside it."""
        if self.strategy is None or tf.distribute.has_strategy():
            return contextlib.nullcontext()
        return self.strategy.scope()

    def colocated(self, variable: tf.Variable | None) -> contextlib.AbstractContextManager[object]:
        """Keeps new variables beside this one, or beside each other, if they would be dealt out."""
        return contextlib.nullcontext()

    def update_device(self, variable: tf.Variable, stack: Stack | None) -> str | None:
        """Returns where a variable's update must run, or None if there is no choice."""
        return variable.device

    def create_remainder(self, shape: Sequence[int], dtype: tf.DType, name: str) -> Remainder:
        return Remainder(shape, dtype, name, part_count=1, process=0)

    def ignores_compression(self) -> bool:
        """Whether dense gradients travel, but in a way that `compression` does not change."""
        return True

    def check_accumulation(self) -> None:  # noqa: B027
        """Raises if `gradient_accumulation_steps` cannot work."""

    # A step.

    def fetch_ahead(self, lookups: Sequence[Lookup]) -> list[Request]:
        """Takes all that one call of a layer will look up, and returns the requests to use."""
        return [lookup.request for lookup in lookups]

    def look_up(self, stack: Stack, request: Request, back_end: BackEnd) -> list[tf.Tensor]:
        """Returns the sums of each feature's bags, or without bags a matrix of the ids' rows.

        The results have the stack's `compute_dtype`, and a gradient.
        """
        if stack.storage.keys:
            _check_dynamic_lookup(stack, back_end)
        if request.bags is not None:
            return self._pool(stack, request, request.bags)
        if back_end is BackEnd.EXPORT:
            stack.shards[0].check_exportable()
            return [self._gather_here(stack, request, back_end)]
        if stack.has_stand_ins:
            if stack.storage.devices.spans_processes:
                raise ValueError(
                    f"'{stack.storage.path}' is sharded across workers, so `stateless_call` "
                    "cannot replace its values. Call the layer itself."
                )
            return [self._gather_here(stack, request, back_end)]
        if back_end is BackEnd.MAPPED:
            return [self._look_up_mapped(stack, request)]
        return [self._look_up_rows(stack, request, back_end)]

    @abc.abstractmethod
    def deliver(
        self,
        weights: Sequence[WeightGradient[D]],
        options: DeliveryOptions,
        write: Callable[[Delivery[D]], None],
    ) -> None:
        """Brings each replica's gradients to their variables, and has `write` apply them there."""

    # Between steps.

    def read_table(
        self, stack: Stack, table: TableSpan, ids: range, wanted: bool = True
    ) -> np.ndarray:
        """Returns a range of rows. Every process calls this, but not all need to want them."""
        return table.read(ids)

    def get_rows(self, stack: Stack, ids: tf.Tensor) -> np.ndarray:
        """Returns the rows of valid stack ids. Every process calls this, each with its own ids."""
        lookup = Lookup(stack, Request(ids, []), BackEnd.PORTABLE)
        return self._fetch_distinct([lookup], [Wire()])[0].rows.values().numpy()

    def finish_steps(self) -> None:  # noqa: B027
        """Waits for steps that run elsewhere, so that what is read next is of one version."""

    def save_options(self) -> tf.saved_model.SaveOptions:
        return tf.saved_model.SaveOptions()

    # What a subclass may change of a lookup.

    def _receiver(self, stack: Stack) -> StackShard | None:
        """Returns the shard that takes a lookup's whole gradient, if one does: see backward.py."""
        return stack.shards[0] if stack.storage.keys else None

    def _pools_in_place(self, stack: Stack) -> bool:
        """Whether the pooling op should read the variables themselves, and not fetched rows."""
        return stack.storage.is_one_variable and not stack.storage.keys

    def _wire(self, stack: Stack) -> Wire:
        return Wire() if is_half(stack.storage.dtype) else stack.wire

    def _fetch_distinct(self, lookups: Sequence[Lookup], wires: Sequence[Wire]) -> list[Fetched]:
        """Returns the encoded rows of each request's ids, which are distinct."""
        return [
            Fetched(gather.gather_at_owners(stack, _checked(request, back_end), wire, back_end))
            for (stack, request, back_end), wire in zip(lookups, wires, strict=True)
        ]

    def _look_up_rows(self, stack: Stack, request: Request, back_end: BackEnd) -> tf.Tensor:
        wanted, positions = self._wanted(Lookup(stack, request, back_end))
        wanted = self._with_rows(stack, wanted, back_end)
        assert wanted.fetched is not None
        found = wanted.fetched.rows.values()
        (found,) = with_gradient(stack, self._receiver(stack), wanted, [found])
        if positions is None:
            return found
        return tf.scatter_nd(positions, found, [tf.size(request.ids, tf.int64), *found.shape[1:]])

    def _look_up_mapped(self, stack: Stack, request: Request) -> tf.Tensor:
        if call_stack.vectorized_mapping() is call_stack.Mapping.NESTED_INSIDE:
            raise ValueError(
                f"Inside tf.vectorized_map, '{stack.storage.path}' cannot be looked up in a loop, "
                "a branch or a tf.function. Call the layer directly, or on the whole batch."
            )
        request = _checked(request, BackEnd.MAPPED)
        found = self._gather_here(stack, request, BackEnd.MAPPED)
        return with_mapped_gradient(stack, self._receiver(stack), request, found)

    # The parts of a lookup.

    def _gather_here(self, stack: Stack, request: Request, back_end: BackEnd) -> tf.Tensor:
        found = gather.gather(stack, _checked(request, back_end), back_end)
        return tf.cast(found, stack.compute_dtype)

    def _wanted(self, lookup: Lookup) -> tuple[Request, tf.Tensor | None]:
        """Returns a request for only the ids that are present, and their positions if not all."""
        stack, request, back_end = lookup
        if stack.storage.keys:
            _check_dynamic_lookup(stack, back_end)
        if request.bags is not None:
            return request, None
        ids, present = request.ids, request.present
        with on_host():
            positions = None if present is None else tf.where(present)
            ids = ids if positions is None else tf.gather_nd(ids, positions)
            if (
                not stack.storage.keys
            ):  # a bad id may be reported only later, by all workers at once
                ids = tf.maximum(ids, 0)
        return request._replace(ids=ids, present=None), positions

    def _with_rows(self, stack: Stack, request: Request, back_end: BackEnd) -> Request:
        fetched = request.fetched or self._fetch_all([Lookup(stack, request, back_end)])[0]
        return request._replace(fetched=fetched)

    def _fetch_all(self, lookups: Sequence[Lookup]) -> list[Fetched]:
        """Returns a row for each id, without a gradient. Each distinct one is fetched once."""
        once, places = [], []
        for stack, request, back_end in lookups:
            if back_end is BackEnd.KERNEL:
                _refuse_saving_for_serving(stack)
            ids = request.ids
            distinct, copies = keys.unique(ids) if stack.storage.keys else unique(ids, back_end)
            once.append(Lookup(stack, request._replace(ids=distinct, bags=None), back_end))
            places.append(copies)
        wires = [self._wire(lookup.stack) for lookup in lookups]
        fetched = []
        for (stack, request, _), wire, copies, (found, trip, _) in zip(
            lookups, wires, places, self._fetch_distinct(once, wires), strict=True
        ):
            dtype, has_row = stack.compute_dtype, None
            decoded = [wire.decode(tf.stop_gradient(matrix), dtype) for matrix in found.matrices]
            found = found.take(copies)
            if stack.marks_rows(request.training):
                marks = tf.concat([matrix[:, -1] for matrix in decoded], 0)
                with on_host():
                    has_row = tf.gather(tf.not_equal(marks, 0), found.picks)
                decoded = [matrix[:, :-1] for matrix in decoded]
            fetched.append(Fetched(found._replace(matrices=decoded), trip, has_row))
        return fetched

    def _pool(self, stack: Stack, request: Request, bags: Bags) -> list[tf.Tensor]:
        common = {
            "bags": bags.numbers,
            "scales": scales_input(bags.scales),
            "shapes": bags.shapes,
            "ranks": bags.ranks,
            "num_outputs": len(bags.ranks),
            "checked": True,
        }
        # The gradient of the weights gathers the rows again, which it can from one shard only.
        if not self._pools_in_place(stack) or (bags.weighted and len(stack.shards) > 1):
            request = self._with_rows(stack, request, BackEnd.KERNEL)
            assert request.fetched is not None
            found = request.fetched.rows
            sums = library.kernels.tf_sparse_pool(found.matrices, found.picks, **common)
            return with_gradient(stack, self._receiver(stack), request, sums, found.values)

        _refuse_saving_for_serving(stack)
        first, *others = (handle_for_reading(shard.variable) for shard in stack.shards)
        rows = stack.storage.layout.in_joined_shards(request.ids)
        sums = library.kernels.tf_sparse_pool_variable(first, others, rows, **common)

        def rows_found() -> tf.Tensor:
            found = tf.raw_ops.ResourceGather(
                resource=first, indices=rows, dtype=stack.storage.dtype
            )
            return tf.cast(found, tf.float32)

        return with_gradient(stack, self._receiver(stack), request, sums, rows_found)


def _checked(request: Request, back_end: BackEnd) -> Request:
    """Returns the request with ids that exist only once its conditions have held."""
    if not request.conditions:
        return request
    with on_host(back_end.is_ordinary), tf.control_dependencies(checks.enforce(request.conditions)):
        return request._replace(ids=tf.identity(request.ids), conditions=[])


def _check_dynamic_lookup(stack: Stack, back_end: BackEnd) -> None:
    stack.storage.require_no_xla()
    if back_end is BackEnd.EXPORT:
        stack.shards[0].check_exportable()
    if stack.has_stand_ins:
        stack.storage.require_fixed("`stateless_call`", "the layer's ordinary call")
    if back_end is BackEnd.MAPPED:
        raise ValueError(
            f"'{stack.storage.path}' is a dynamic table, so it cannot be looked up inside "
            "tf.vectorized_map. Call the layer on the whole batch: it takes ids of any rank."
        )
    if stack.shards[0].trainable and tapes.tape_is_recording() and call_stack.recomputing():
        raise ValueError(
            f"'{stack.storage.path}' is a dynamic table, whose gradient cannot pass through "
            "`keras.remat` or `tf.recompute_grad`. Look the rows up outside."
        )
    saved_models.refuse_saving(
        f"It looks up the dynamic table '{stack.storage.path}'. Use tf_sparse.export."
    )


def _refuse_saving_for_serving(stack: Stack) -> None:
    """A training step may be saved with our ops. Whoever loads that has tf_sparse."""
    if not tapes.tape_is_recording():
        saved_models.refuse_saving(_NEEDS_THE_PLUGIN.format(stack.storage.path))
