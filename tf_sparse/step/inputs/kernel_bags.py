"""Packs any number of features into one list of bags, with one op."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.wire import from_words
from tf_sparse.ops import checks, library
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.host import on_host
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
    columns: list[int] = []
    for feature in features:
        values = values_of(feature.ids)
        conditions += [*feature.conditions, *checks.check_exact(values, feature.name)[1]]
        if feature.column is not None:
            ids, columns = [feature.column[0]], [*columns, feature.column[1]]
        else:
            ids.append(values)
        layouts += layout_of(feature.ids)
        if feature.weights is not None:
            layouts += layout_of(feature.weights)
            weights.append(tf.cast(tf.convert_to_tensor(values_of(feature.weights)), tf.float32))
    with tf.control_dependencies(checks.enforce(conditions) if raises else []):
        stack_ids, bags, scales, shapes, message = library.kernels.tf_sparse_pack_bags(
            [
                part if part.dtype in (tf.int32, tf.string) else tf.cast(part, tf.int64)
                for part in ids
            ],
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
            columns=columns,
            joins=[feature.joins for feature in features],
            **storage.packing([feature.span.table_index for feature in features]) or {},
        )
    if (words := storage.id_dtype.size // tf.int64.size) > 1:
        stack_ids = from_words(tf.reshape(stack_ids, [-1, words]))
    if weights:
        scales = _with_gradient(features, weights, scales)
    elif all(feature.combiner in (None, "sum") for feature in features):
        scales = None
    later = [] if raises else [*conditions, checks.Check(message == "", lambda: [message])]
    ranks = [len(group[0].bags_shape) if len(group) == 1 else 2 for group in by_output(features)]
    return stack_ids, later, Bags(bags, scales, shapes, ranks, bool(weights))


def by_output(features: Sequence[FeatureInput]) -> list[list[FeatureInput]]:
    """Groups the features that share an output. That of several is [examples, features, width]."""
    groups: list[list[FeatureInput]] = []
    for feature in features:
        if feature.joins:
            groups[-1].append(feature)
        else:
            groups.append([feature])
    return groups


def with_zeros_for_dropped(feature: FeatureInput, values: tf.Tensor) -> tf.Tensor:
    """Takes a value for each id that `pack` has kept, and returns one for each id that it got."""
    if not feature.table.drops_zero and feature.table.out_of_range == "error":
        return values
    with on_host():
        present = portable_bags.stack_ids_of(feature, Mode(BackEnd.PORTABLE)).present
        positions, shape = tf.where(present), tf.shape(present, tf.int64)
    return tf.scatter_nd(positions, values, shape)


def _with_gradient(
    features: Sequence[FeatureInput], weights: list[tf.Tensor], scales: tf.Tensor
) -> tf.Tensor:
    """Gives the scales the gradient of the portable form, for a tape that watches the weights."""

    def backward(upstream: list[tf.Tensor]) -> list[tf.Tensor | None]:
        watched = tf.identity_n(weights)  # this may be another graph than the lookup's
        given = iter(watched)
        again = [f if f.weights is None else f._replace(weights=next(given)) for f in features]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            packed = tf.concat(list(map(_scales_as_packed, by_output(again))), 0)
        return tape.gradient(packed, watched, upstream[0])

    return attach_gradient([scales], weights, backward)[0]


def _scales_as_packed(group: Sequence[FeatureInput]) -> tf.Tensor:
    """Computes the scales of one output's features in stock ops, in the order of the op's."""
    scales: list[tf.Tensor] = []
    examples: list[tf.Tensor] = []
    for feature in group:
        flat = portable_bags.stack_ids_of(feature._replace(weights=None), Mode(BackEnd.PORTABLE))
        part = portable_bags.scales_of(feature, flat, tf.float32)
        part = tf.ones_like(flat.ids, tf.float32) if part is None else part
        for parts, values in ((scales, part), (examples, portable_bags.bags_of(feature)[0])):
            parts.append(values if flat.present is None else tf.boolean_mask(values, flat.present))
    if len(group) == 1:
        return scales[0]
    return tf.gather(tf.concat(scales, 0), tf.argsort(tf.concat(examples, 0), stable=True))
