"""Packs any number of features into one list of bags, with one op."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.wire import from_words
from tf_sparse.ops import checks, library
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.step.inputs import portable_bags
from tf_sparse.step.inputs.features import FeatureInput, form_of, layout_of, values_of
from tf_sparse.step.records import Bags


def pack(features: Sequence[FeatureInput]) -> tuple[tf.Tensor, list[checks.Check], Bags]:
    """Returns the stack ids of one stack's features, the checks that remain, and their bags.

    In one process the op raises on bad input. Workers must raise together, and so get checks.
    """
    storage, raises = features[0].stack.storage, features[0].stack.topology.processes.count == 1
    ids, layouts, weights, conditions = [], [], [], []
    for feature in features:
        values = values_of(feature.ids)
        conditions += [*feature.conditions, *checks.check_exact(values, feature.name)[1]]
        ids.append(values if values.dtype in (tf.int32, tf.string) else tf.cast(values, tf.int64))
        layouts += layout_of(feature.ids)
        if feature.weights is not None:
            layouts += layout_of(feature.weights)
            weights.append(tf.cast(tf.convert_to_tensor(values_of(feature.weights)), tf.float32))
    with tf.control_dependencies(checks.enforce(conditions) if raises else []):
        stack_ids, bags, scales, shapes, message = library.kernels.tf_sparse_pack_bags(
            ids,
            layouts,
            weights,
            labels=[checks.prefix(feature.name) for feature in features],
            forms=[form_of(feature.ids) for feature in features],
            combiners=[feature.combiner or "none" for feature in features],
            table_rows=[feature.table.size for feature in features],
            weighted=[feature.weights is not None for feature in features],
            drops_zero=[feature.table.drops_zero for feature in features],
            drops_outside=[feature.table.out_of_range == "zeros" for feature in features],
            raises=raises,
            **storage.packing([feature.span.table_index for feature in features]) or {},
        )
    if (words := storage.id_dtype.size // tf.int64.size) > 1:
        stack_ids = from_words(tf.reshape(stack_ids, [-1, words]))
    if weights:
        scales = _with_gradient(features, weights, scales)
    elif all(feature.combiner in (None, "sum") for feature in features):
        scales = None
    later = [] if raises else [*conditions, checks.Check(message == "", lambda: [message])]
    ranks = [len(feature.bags_shape) for feature in features]
    return stack_ids, later, Bags(bags, scales, shapes, ranks, bool(weights))


def _with_gradient(
    features: Sequence[FeatureInput], weights: list[tf.Tensor], scales: tf.Tensor
) -> tf.Tensor:
    """Gives the scales the gradient of the portable form, for a tape that watches the weights."""

    def backward(upstream: list[tf.Tensor]) -> list[tf.Tensor | None]:
        watched = tf.identity_n(weights)  # this may be another graph than the lookup's
        parts, given = [], iter(watched)
        with tf.GradientTape() as tape:
            tape.watch(watched)
            for feature in features:
                if feature.weights is not None:
                    feature = feature._replace(weights=next(given))
                unweighted = feature._replace(weights=None)
                flat = portable_bags.stack_ids_of(unweighted, Mode(BackEnd.PORTABLE))
                part = portable_bags.scales_of(feature, flat, tf.float32)
                part = tf.ones_like(flat.ids, tf.float32) if part is None else part
                parts.append(part if flat.present is None else tf.boolean_mask(part, flat.present))
            again = tf.concat(parts, 0)
        return tape.gradient(again, watched, upstream[0])

    return attach_gradient([scales], weights, backward)[0]
