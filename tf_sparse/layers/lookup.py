"""The one way from a layer's features to the transport, pooled or not."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.internals import call_stack, graphs
from tf_sparse.layers.inputs import kernel_bags, portable_bags
from tf_sparse.layers.inputs.features import Feature
from tf_sparse.layers.penalty import RowPenalty
from tf_sparse.ops.back_end import BackEnd
from tf_sparse.ops.host import on_host
from tf_sparse.storage.devices import placed
from tf_sparse.transport.base import Transport
from tf_sparse.transport.stack import Lookup, Request, Stack


class StackLookup:
    """One call's features of one stack: first as a request, and then as rows."""

    def __init__(
        self,
        transport: Transport,
        stack: Stack,
        features: Sequence[Feature],
        training: bool | tf.Tensor | None,
    ) -> None:
        self._transport, self._flat = transport, None
        back_end = BackEnd.of_lookup(stack.compute_dtype, stack.shards[0].variable.device)
        needs_rows = stack.regularizer is not None or stack.has_stand_ins
        with on_host(back_end.is_ordinary):
            if back_end is BackEnd.KERNEL and not needs_rows and _may_fuse(features, stack):
                request = kernel_bags.request_for(features, transport.may_raise_alone)
            else:
                self._flat = portable_bags.FlatFeatures(features, back_end)
                request = self._flat.request
        training = training if tf.is_tensor(training) else bool(training)
        self.lookup = Lookup(stack, request._replace(training=training), back_end)

    def rows(self, request: Request, penalty: RowPenalty | None) -> list[tf.Tensor]:
        """Returns a row for each bag of each feature. Without a combiner, each id is a bag."""
        (stack, _, back_end), flat = self.lookup, self._flat
        with placed(None if back_end is BackEnd.EXPORT else stack.lookup_device):
            outputs = self._transport.look_up(stack, request, back_end)
        if flat is None:
            return outputs
        (found,) = outputs
        if penalty:
            penalty.add(request, found, back_end)
        if flat.refused is not None:
            found = tf.where(flat.refused[:, None], tf.constant(np.nan, found.dtype), found)
        return flat.pool(found)


def _may_fuse(features: Sequence[Feature], stack: Stack) -> bool:
    """The fused ops need known ranks.

    One feature without bags is otherwise a stock gather, which users may save for a server without
    our ops, or differentiate in any way. So it is fused only in a step of Keras's own loops.
    """
    if any(feature.ids.shape.rank is None for feature in features):
        return False
    if len(features) > 1 or features[0].table.combiner is not None:
        return True
    if tf.executing_eagerly() or not call_stack.directly_in_keras_step():
        return False
    return not graphs.has_tangents([shard.variable.handle for shard in stack.shards])
