"""Packs any number of features into one list of bags, with one op."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.pooling import Bags
from tf_sparse.layers import portable_bags
from tf_sparse.layers.features import Feature, form_of, layout_of, values_of
from tf_sparse.layers.ids import check_exact
from tf_sparse.ops import checks, library


def pack(features: Sequence[Feature], raises: bool) -> Bags:
    """Without `raises`, what is wrong with the input is left to the result's conditions."""
    ids, layouts, weights, conditions = [], [], [], []
    for feature in features:
        values = values_of(feature.ids)
        conditions += [*feature.conditions, *check_exact(values, feature.name)[1]]
        ids.append(values if values.dtype == tf.int32 else tf.cast(values, tf.int64))
        layouts += layout_of(feature.ids)
        if feature.weights is not None:
            layouts += layout_of(feature.weights)
            weights.append(tf.cast(values_of(feature.weights), tf.float32))
    with tf.control_dependencies(checks.enforce(conditions) if raises else []):
        rows, bags, scales, shapes, complaint = library.kernels.tf_sparse_pack_bags(
            ids,
            layouts,
            weights,
            labels=[checks.prefix(feature.name) for feature in features],
            forms=[form_of(feature.ids) for feature in features],
            combiners=[feature.combiner or "none" for feature in features],
            table_rows=[feature.table.input_dim for feature in features],
            first_rows=[feature.first_row for feature in features],
            weighted=[feature.weights is not None for feature in features],
            drops_zero=[feature.drops_zero for feature in features],
            drops_outside=[feature.table.out_of_range == "zeros" for feature in features],
            raises=raises,
        )
    if weights:
        scales = _with_gradient(features, weights, scales)
    elif all(feature.combiner in (None, "sum") for feature in features):
        scales = None
    later = [] if raises else [*conditions, checks.Check(complaint == "", lambda: [complaint])]
    ranks = [len(feature.bags_shape) for feature in features]
    return Bags(rows, bags, scales, shapes, ranks, bool(weights), later)


def _with_gradient(
    features: Sequence[Feature], weights: list[tf.Tensor], scales: tf.Tensor
) -> tf.Tensor:
    """That of the portable form, which a tape asks for only if it watches some weights."""

    def gradient(upstream: tf.Tensor) -> list[Any]:
        parts, given = [], iter(weights)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            for feature in features:
                if feature.weights is not None:
                    feature = feature._replace(weights=next(given))
                rows = portable_bags.rows_of(feature._replace(weights=None))
                own = portable_bags.scales_of(feature, rows, tf.float32)
                own = tf.ones_like(rows.numbers, tf.float32) if own is None else own
                parts.append(own if rows.present is None else tf.boolean_mask(own, rows.present))
            again = tf.concat(parts, 0)
        return [None, *tape.gradient(again, weights, upstream)]

    return tf.custom_gradient(lambda scales, *_: (scales, gradient))(scales, *weights)
