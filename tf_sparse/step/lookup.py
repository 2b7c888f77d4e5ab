"""The one way from a layer's features to the transport, pooled or not."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.compat.tf import graphs, tapes
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd
from tf_sparse.step.inputs import kernel_bags, portable_bags
from tf_sparse.step.inputs.features import Feature
from tf_sparse.step.inputs.ids import FlatIds
from tf_sparse.step.penalty import RowPenalty
from tf_sparse.tables.stack import Lookup, Request, Stack
from tf_sparse.transport.base import Transport


class StackLookup:
    """One call's features of one stack: first as requests, and then as rows.

    Our kernels take all the features in one request. In stock ops each has its own, so that a
    feature which the loss does not use brings no rows into the gradient. A regularizer uses every
    feature's rows, so there they are joined.
    """

    def __init__(
        self,
        transport: Transport,
        stack: Stack,
        features: Sequence[Feature],
        training: bool | tf.Tensor | None,
    ) -> None:
        self._transport, self._features = transport, features
        self._flat: list[FlatIds] = []  # of each feature, unless they are fused
        back_end = BackEnd.of_lookup(stack.compute_dtype, stack.shards[0].variable.device)
        needs_rows = stack.regularizer is not None or stack.has_stand_ins
        with on_host(back_end.is_ordinary):
            if back_end is BackEnd.KERNEL and not needs_rows and _may_fuse(features, stack):
                requests = [kernel_bags.request_for(features, transport.may_raise_alone)]
            else:
                self._flat = [portable_bags.stack_ids_of(feature, back_end) for feature in features]
                groups = [self._flat] if stack.regularizer else [[flat] for flat in self._flat]
                requests = list(map(portable_bags.joined_request, groups))
        training = _is_being_trained(stack, training)
        self.lookups = [Lookup(stack, r._replace(training=training), back_end) for r in requests]

    def rows(self, requests: Sequence[Request], penalty: RowPenalty | None) -> list[tf.Tensor]:
        """Returns a row for each bag of each feature. Without a combiner, each id is a bag."""
        stack, _, back_end = self.lookups[0]
        with placed(None if back_end is BackEnd.EXPORT else stack.lookup_device):
            outputs = [self._transport.look_up(stack, request, back_end) for request in requests]
        if not self._flat:
            return outputs[0]
        found = [rows for (rows,) in outputs]
        if penalty:
            penalty.add(requests[0], found[0], back_end)
        if len(found) < len(self._flat):
            found = tf.split(found[0], tf.stack([tf.size(flat.ids) for flat in self._flat]))
        return list(map(_pooled, self._features, self._flat, found))


def _pooled(feature: Feature, flat: FlatIds, found: tf.Tensor) -> tf.Tensor:
    if flat.refused is not None:
        found = tf.where(flat.refused[:, None], tf.constant(np.nan, found.dtype), found)
    with tf.control_dependencies([found]):  # and so for the conditions
        return portable_bags.pool(feature, flat, found)


def _is_being_trained(stack: Stack, training: bool | tf.Tensor | None) -> bool | tf.Tensor:
    """Decides what a new key reads. Under a tape the call's `training` does not matter.

    It is often forgotten there, or is False only to hold batch normalisation still.
    """
    if not stack.shards[0].trainable:
        return False
    if tapes.tape_is_recording():
        return True
    return training if tf.is_tensor(training) else bool(training)


def _may_fuse(features: Sequence[Feature], stack: Stack) -> bool:
    """The fused ops need known ranks.

    One feature without bags is otherwise a stock gather, which users may save for a server without
    our ops, or differentiate in any way. So it is fused only in a step of Keras's own loops.
    """
    if any(feature.ids.shape.rank is None for feature in features):
        return False
    if len(features) > 1 or features[0].table.combiner is not None:
        return True
    if tf.executing_eagerly() or not graphs.directly_in_strategy_run():
        return False
    return not tapes.has_tangents([shard.variable.handle for shard in stack.shards])
