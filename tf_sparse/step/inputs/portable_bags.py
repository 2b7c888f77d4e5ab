"""Pooling in stock ops, a feature at a time: for exports, XLA, and wherever there is no kernel."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.ops.mode import Mode
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import FeatureInput, form_of, layout_of, values_of
from tf_sparse.tables.storage import FlatIds

# A longer bag is summed in blocks of this many rows, as in cc/core, so that it stays exact.
_BLOCK = 256
_SMALLEST_FLOAT32 = 2.0**-126


def stack_ids_of(feature: FeatureInput, mode: Mode) -> FlatIds:
    """Returns a feature's stack ids. Bad input fails no op here, but the result's conditions."""
    storage, table = feature.stack.storage, feature.table
    flat = storage.flatten(values_of(feature.ids), table.size, table, feature.name, mode)
    ids = storage.stack_ids(flat.ids, feature.span.table_index)
    return flat._replace(ids=ids, conditions=[*layout_conditions(feature), *flat.conditions])


def joined(parts: Sequence[FlatIds]) -> tuple[tf.Tensor, list[checks.Check], tf.Tensor | None]:
    """Returns some features' ids end to end, all their conditions, and which ids are present."""
    if len(parts) == 1:
        return parts[0].ids, parts[0].conditions, parts[0].present
    present = None
    if any(part.present is not None for part in parts):
        masks = [tf.ones_like(p.ids, tf.bool) if p.present is None else p.present for p in parts]
        present = tf.concat(masks, 0)
    conditions = [condition for part in parts for condition in part.conditions]
    return tf.concat([part.ids for part in parts], 0), conditions, present


def pool(feature: FeatureInput, flat: FlatIds, rows: tf.Tensor, serving: bool = False) -> tf.Tensor:
    """Sums a row for each id, which is zeros for an absent one, into a row for each bag.

    A feature with queries gets its scores instead. For `serving` it avoids float64, which LiteRT
    lacks, and sums dense bags in one op.
    """
    if feature.queries is not None:
        return _score(feature, flat, rows)
    ids, width = values_of(feature.ids), feature.table.output_dim
    if feature.combiner is None:
        return _shaped_like(ids, rows, width)
    if (scales := scales_of(feature, flat, rows.dtype, in_float64=not serving)) is not None:
        rows *= scales[:, None]
    longest = feature.ids.shape[-1] if feature.ids.shape.rank > 1 else 1
    if serving and form_of(feature.ids) == "dense":
        by_id = _shaped_like(ids, rows, width)
        return tf.reduce_sum(by_id, -2) if ids.shape.rank > 1 else by_id
    bags, shape = bags_of(feature)
    if longest is None or longest > _BLOCK:
        rows, bags = _sums_of_blocks(rows, bags, tf.reduce_prod(shape))
    sums = tf.math.unsorted_segment_sum(rows, bags, tf.reduce_prod(shape))
    return tf.reshape(sums, tf.concat([shape, [width]], 0))


def _score(feature: FeatureInput, flat: FlatIds, rows: tf.Tensor) -> tf.Tensor:
    """Returns the product of each id's row with its query. An absent id scores 0."""
    queries = tf.reshape(feature.queries, [-1, width := feature.table.output_dim])
    if form_of(feature.ids) == "dense":
        shape = tf.shape(feature.ids)
        by_query = tf.reshape(rows, [tf.reduce_prod(shape[:-1]), shape[-1], width])
        scores = tf.reshape(tf.matmul(by_query, tf.expand_dims(queries, 2)), [-1])
    else:
        scores = tf.reduce_sum(rows * tf.gather(queries, bags_of(feature)[0]), 1)
    if flat.present is None:
        return scores
    is_kept = flat.present if flat.refused is None else flat.present | flat.refused
    return tf.where(is_kept, scores, tf.zeros([], scores.dtype))


def _shaped_like(ids: tf.Tensor, rows: tf.Tensor, width: int) -> tf.Tensor:
    return rows if ids.shape.rank == 1 else tf.reshape(rows, tf.concat([tf.shape(ids), [width]], 0))


def run_numbers(ends: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns the run of each of `count` positions. Runs that end at 2, 2 and 3 give 0, 0, 2.

    A search would be shorter, but no converter has that op.
    """
    ending = tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, count + 1)
    return tf.cumsum(ending)[:-1]


def _sums_of_blocks(
    rows: tf.Tensor, bags: tf.Tensor, count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the sum of each block, and its bag. An unused block is zeros.

    Blocks are counted from each bag's start, so that its sum does not depend on the other bags.
    With blocks of 2, bags of 3 and 2 rows get the blocks 0, 0, 1 and 2, 2.
    """
    positions = tf.range(tf.size(bags))
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(bags), bags, count)
    starts = tf.cumsum(lengths, exclusive=True)
    first_blocks = tf.range(count) + starts // _BLOCK
    blocks = tf.gather(first_blocks, bags) + (positions - tf.gather(starts, bags)) // _BLOCK
    block_count = tf.where(count > 0, count + tf.size(bags) // _BLOCK, 0)
    owners = run_numbers(first_blocks[1:], block_count)
    return tf.math.unsorted_segment_sum(rows, blocks, block_count), owners


def layout_conditions(feature: FeatureInput) -> list[checks.Check]:
    """Returns the checks that a feature's splits, indices and weights fit its ids."""
    name, ids, conditions = feature.name, feature.ids, list(feature.conditions)
    if feature.weights is not None:
        of_ids, of_weights = (
            [tf.shape(values_of(t)), *layout_of(t)] for t in (ids, feature.weights)
        )
        conditions.append(forms.check_same_layout(name, of_ids, of_weights))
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


def bags_of(feature: FeatureInput) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the number of each id's bag, and the shape of the bags."""
    ids, rank = feature.ids, len(feature.bags_shape)
    positions = tf.range(tf.size(values_of(ids)))
    if form_of(ids) == "dense":
        length = tf.reduce_prod(tf.shape(ids)[rank:])
        return positions // tf.maximum(length, 1), tf.shape(ids)[:rank]
    if form_of(ids) == "ragged":
        splits = tf.cast(ids.row_splits, tf.int32)
        return run_numbers(splits[1:], tf.size(positions)), tf.shape(splits) - 1
    shape = tf.cast(ids.dense_shape[:rank], tf.int32)
    strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
    return tf.reduce_sum(tf.cast(ids.indices[:, :rank], tf.int32) * strides, 1), shape


def scales_of(
    feature: FeatureInput, flat: FlatIds, dtype: tf.DType, in_float64: bool = True
) -> tf.Tensor | None:
    """Returns each id's weight over its bag's divisor, or None if all are 1."""
    if feature.weights is None and feature.combiner in (None, "sum"):
        return None
    weights = tf.ones_like(flat.ids, dtype)
    if feature.weights is not None:
        weights = tf.cast(tf.reshape(values_of(feature.weights), [-1]), dtype)
    if flat.present is not None:
        weights = tf.where(flat.present, weights, 0)
    if feature.combiner == "sum":
        return weights
    bags, shape = bags_of(feature)
    if in_float64:  # as in the kernel: no float32's square overflows or vanishes there
        weights = tf.cast(weights, tf.float64)
    elif feature.combiner == "sqrtn" and feature.weights is not None:  # nor once it is scaled
        largest = tf.math.unsorted_segment_max(tf.abs(weights), bags, tf.reduce_prod(shape))
        weights /= tf.maximum(tf.gather(largest, bags), _SMALLEST_FLOAT32)
    terms = weights if feature.combiner == "mean" else weights * weights
    totals = tf.gather(tf.math.unsorted_segment_sum(terms, bags, tf.reduce_prod(shape)), bags)
    divisors = tf.where(totals == 0, tf.ones_like(totals), totals)  # a root has no gradient at 0
    divisors = divisors if feature.combiner == "mean" else tf.sqrt(divisors)
    return tf.cast(tf.where(totals == 0, tf.zeros_like(weights), weights / divisors), dtype)
