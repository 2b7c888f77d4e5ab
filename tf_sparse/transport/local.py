"""The transport of one replica in one process, where nothing has to travel."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.wire import Wire
from tf_sparse.compat.tf.graphs import in_control_flow
from tf_sparse.ops import library
from tf_sparse.ops.mode import BackEnd
from tf_sparse.step.gradient import with_gradient
from tf_sparse.tables.stack import Request, Stack, stack_of
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import D, Delivery, DeliveryOptions, WeightGradient
from tf_sparse.transport.stack_gradient import unmoved_updates


class LocalTransport(Transport):
    """For no strategy at all, and for one with a single replica."""

    regularizes_at_owner = False  # this replica sees every row

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        devices = DeviceMap()
        if strategy is not None:
            wraps = not isinstance(strategy, tf.distribute.OneDeviceStrategy)
            holders = tuple(strategy.extended.parameter_devices)
            devices = DeviceMap(holders, beside_distributed_variables=wraps)
        super().__init__(strategy, devices)

    def update_device(self, variable: tf.Variable, stack: Stack | None) -> str | None:
        elsewhere = stack is not None and stack.storage.devices.devices != self.devices.devices
        return variable.device if elsewhere else None

    def ignores_compression(self) -> bool:
        return False

    def deliver(
        self,
        weights: Sequence[WeightGradient[D]],
        options: DeliveryOptions,
        write: Callable[[Delivery[D]], None],
    ) -> None:
        for stack in (stack_of(weight) for weight, _, _ in weights):
            if stack and stack.has_extra_occurrences and options.counts_occurrences:
                raise ValueError(
                    f"'{stack.storage.path}' has an `embeddings_regularizer` and is looked up in a "
                    'loop or a branch, which does not work with duplicates="mean". Look it up '
                    "outside, or use the optimizer's `l2`."
                )
        delivery = Delivery(unmoved_updates(weights))
        context = tf.distribute.get_replica_context()
        if self.strategy is None or context is None:
            write(delivery)
        else:  # where the step may branch, and write the strategy's variables
            context.merge_call(lambda _: write(delivery))

    def _pools_in_place(self, stack: Stack) -> bool:
        return not stack.storage.keys  # the shards are all on one device

    def _wire(self, stack: Stack) -> Wire:
        return Wire()

    def _look_up_rows(self, stack: Stack, request: Request, back_end: BackEnd) -> tf.Tensor:
        if stack.marks_rows(request.training):
            return super()._look_up_rows(stack, request, back_end)
        found = self._gather_here(stack, request, back_end)
        # TensorFlow's own gradient would be rounded to a half-precision table's dtype.
        is_stock = stack.storage.dtype == stack.compute_dtype and not stack.storage.keys
        if len(stack.shards) > 1 or request.present is not None:
            # That of a stitch would copy each part's positions from a GPU to the host.
            is_stock &= not (back_end.is_ordinary and library.sees_gpu())
        if is_stock and not in_control_flow():
            return found
        return with_gradient(stack, self._receiver(stack), request, [found])[0]

    def _look_up_mapped(self, stack: Stack, request: Request) -> tf.Tensor:
        array = stack.storage
        is_one_gather = array.is_one_variable and array.dtype == stack.compute_dtype
        if is_one_gather and request.present is None and not in_control_flow():
            return self._gather_here(stack, request, BackEnd.EXPORT)  # one stock gather
        return super()._look_up_mapped(stack, request)
