"""Pooling in stock ops, a feature at a time: for exports, XLA, and wherever there is no kernel."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse.keras_private import compiling_with_xla
from tf_sparse.layers import features as forms
from tf_sparse.layers.features import Feature, form_of, layout_of, values_of
from tf_sparse.layers.ids import Rows, to_rows
from tf_sparse.ops import checks


def pool(features: Sequence[Feature], look_up: Callable[[Rows], tf.Tensor]) -> list[tf.Tensor]:
    """`look_up` must enforce the conditions. Until then nothing here can fail."""
    rows = [rows_of(feature) for feature in features]
    found = look_up(_joined(rows))
    sums = []
    with tf.control_dependencies([found]):
        parts = tf.split(found, tf.stack([tf.size(own.numbers) for own in rows]))
        for feature, own, part in zip(features, rows, parts, strict=True):
            bags, shape = bags_of(feature)
            if feature.combiner is not None:
                if (scales := scales_of(feature, own, part.dtype)) is not None:
                    part *= scales[:, None]
                part = tf.math.unsorted_segment_sum(part, bags, tf.reduce_prod(shape))
            sums.append(tf.reshape(part, tf.concat([shape, [feature.table.output_dim]], 0)))
    return sums


def rows_of(feature: Feature) -> Rows:
    table, ids = feature.table, values_of(feature.ids)
    rows = to_rows(ids, table.input_dim, table.out_of_range, feature.name)
    present = rows.present
    if feature.drops_zero:
        present = (rows.numbers != 0) & (True if present is None else present)
    conditions = [*feature.conditions, *_conditions(feature), *rows.conditions]
    return Rows(rows.numbers + feature.first_row, present, rows.refused, conditions)


def _joined(rows: Sequence[Rows]) -> Rows:
    def all_present(own: Rows) -> tf.Tensor:
        return tf.ones_like(own.numbers, tf.bool) if own.present is None else own.present

    some_absent = any(own.present is not None for own in rows)
    return Rows(
        tf.concat([own.numbers for own in rows], 0),
        tf.concat([all_present(own) for own in rows], 0) if some_absent else None,
        tf.concat([own.refused for own in rows], 0) if compiling_with_xla() else None,
        [condition for own in rows for condition in own.conditions],
    )


def _conditions(feature: Feature) -> list[checks.Check]:
    name, ids, conditions = feature.name, feature.ids, []
    if feature.weights is not None:
        own, other = ([tf.shape(values_of(t)), *layout_of(t)] for t in (ids, feature.weights))
        conditions.append(forms.check_same_layout(name, own, other))
    if form_of(ids) == "ragged":
        conditions.append(forms.check_splits(name, ids))
    if form_of(ids) == "sparse":
        outer, bags = len(feature.bags_shape), bags_of(feature)[0]
        indices = ids.indices[:, :outer]
        good = tf.reduce_all((indices >= 0) & (indices < ids.dense_shape[:outer]))
        good &= tf.reduce_all(bags[1:] >= bags[:-1])
        good &= tf.equal(tf.size(bags), tf.size(ids.values))
        text = (
            f"{checks.prefix(name)}the sparse indices must lie within the dense shape and be in "
            "order. tf.sparse.reorder sorts them."
        )
        conditions.append(checks.Check(good, lambda: [text]))
    return conditions


def bags_of(feature: Feature) -> tuple[tf.Tensor, tf.Tensor]:
    """The number of each id's bag, and the shape of the bags."""
    ids, rank = feature.ids, len(feature.bags_shape)
    positions = tf.range(tf.size(values_of(ids)))
    if feature.combiner is None:
        return positions, tf.shape(values_of(ids))
    if form_of(ids) == "dense":
        length = tf.reduce_prod(tf.shape(ids)[rank:])
        return positions // tf.maximum(length, 1), tf.shape(ids)[:rank]
    if form_of(ids) == "ragged":
        splits = tf.cast(ids.row_splits, tf.int32)
        return tf.searchsorted(splits, positions, side="right") - 1, tf.shape(splits) - 1
    shape = tf.cast(ids.dense_shape[:rank], tf.int32)
    strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
    return tf.reduce_sum(tf.cast(ids.indices[:, :rank], tf.int32) * strides, 1), shape


def scales_of(feature: Feature, rows: Rows, dtype: tf.DType) -> tf.Tensor | None:
    """Each id's weight over its bag's divisor, or None if all are 1."""
    if feature.weights is None and feature.combiner in (None, "sum"):
        return None
    weights = tf.ones_like(rows.numbers, dtype)
    if feature.weights is not None:
        weights = tf.cast(tf.reshape(values_of(feature.weights), [-1]), dtype)
    if rows.present is not None:
        weights = tf.where(rows.present, weights, 0)
    if feature.combiner == "sum":
        return weights
    # As in the kernel: no float32's square overflows or vanishes in float64.
    weights, (bags, shape) = tf.cast(weights, tf.float64), bags_of(feature)
    terms = weights if feature.combiner == "mean" else weights * weights
    totals = tf.gather(tf.math.unsorted_segment_sum(terms, bags, tf.reduce_prod(shape)), bags)
    divisors = tf.where(totals == 0, tf.ones_like(totals), totals)  # a root has no gradient at 0
    divisors = divisors if feature.combiner == "mean" else tf.sqrt(divisors)
    return tf.cast(tf.where(totals == 0, tf.zeros_like(weights), weights / divisors), dtype)
