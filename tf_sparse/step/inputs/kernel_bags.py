"""Packs any number of features into one list of bags, with one op."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.ops import checks, keys, library
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.mode import BackEnd
from tf_sparse.step.inputs import portable_bags
from tf_sparse.step.inputs.features import Feature, form_of, layout_of, values_of
from tf_sparse.step.inputs.ids import check_exact
from tf_sparse.tables.stack import Bags, Request


def request_for(features: Sequence[Feature], raises: bool) -> Request:
    """Without `raises`, what is wrong with the input is left to the request's conditions."""
    ids, layouts, weights, conditions = [], [], [], []
    for feature in features:
        values = values_of(feature.ids)
        conditions += [*feature.conditions, *check_exact(values, feature.name)[1]]
        ids.append(values if values.dtype in (tf.int32, tf.string) else tf.cast(values, tf.int64))
        layouts += layout_of(feature.ids)
        if feature.weights is not None:
            layouts += layout_of(feature.weights)
            weights.append(tf.cast(tf.convert_to_tensor(values_of(feature.weights)), tf.float32))
    spans = [feature.span for feature in features]
    key_words = 0 if not features[0].has_keys else 1 if spans[0].number_in_ids is None else 2
    with tf.control_dependencies(checks.enforce(conditions) if raises else []):
        stack_ids, bags, scales, shapes, complaint = library.kernels.tf_sparse_pack_bags(
            ids,
            layouts,
            weights,
            labels=[checks.prefix(feature.name) for feature in features],
            forms=[form_of(feature.ids) for feature in features],
            combiners=[feature.combiner or "none" for feature in features],
            table_rows=[feature.table.input_dim for feature in features],
            first_rows=[span.table_index if key_words else span.first for span in spans],
            weighted=[feature.weights is not None for feature in features],
            drops_zero=[feature.drops_zero for feature in features],
            drops_outside=[feature.table.out_of_range == "zeros" for feature in features],
            raises=raises,
            key_words=key_words,
        )
    if key_words == 2:
        stack_ids = keys.from_words(tf.reshape(stack_ids, [-1, 2]))
    if weights:
        scales = _with_gradient(features, weights, scales)
    elif all(feature.combiner in (None, "sum") for feature in features):
        scales = None
    later = [] if raises else [*conditions, checks.Check(complaint == "", lambda: [complaint])]
    ranks = [len(feature.bags_shape) for feature in features]
    one_each = raises and all(
        feature.combiner is None
        and not feature.drops_zero
        and feature.table.out_of_range == "error"
        for feature in features
    )
    return Request(
        stack_ids, later, bags=Bags(bags, scales, shapes, ranks, bool(weights), one_each)
    )


def _with_gradient(
    features: Sequence[Feature], weights: list[tf.Tensor], scales: tf.Tensor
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
                flat = portable_bags.stack_ids_of(feature._replace(weights=None), BackEnd.PORTABLE)
                part = portable_bags.scales_of(feature, flat, tf.float32)
                part = tf.ones_like(flat.ids, tf.float32) if part is None else part
                parts.append(part if flat.present is None else tf.boolean_mask(part, flat.present))
            again = tf.concat(parts, 0)
        return tape.gradient(again, watched, upstream[0])

    return attach_gradient([scales], weights, backward)[0]
