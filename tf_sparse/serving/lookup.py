"""Looks features up in a served array, in stock ops that LiteRT and ONNX have too.

Features that are alike are laid end to end, and looked up as one. So the graph, the time to export
it and the time to run it hardly grow with their number.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.step.inputs import portable_bags
from tf_sparse.step.inputs.features import BAD_SPLITS, FeatureInput, form_of, values_of
from tf_sparse.step.inputs.portable_bags import run_numbers
from tf_sparse.tables.pieces import piece_length
from tf_sparse.tables.served import ServedArray
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import FlatIds

# The blocks of `logits` are written out in the graph, because the converters are poor at loops.
_MOST_BLOCKS = 64


def look_up(arrays: Sequence[ServedArray], features: Sequence[FeatureInput]) -> list[tf.Tensor]:
    """Returns a row for each bag of each feature, from the array at the feature's position."""
    groups: dict[tuple[ServedArray, Hashable], list[int]] = defaultdict(list)
    for place, (array, feature) in enumerate(zip(arrays, features, strict=True)):
        groups[array, _likeness(feature) or place].append(place)
    results: dict[int, tf.Tensor] = {}
    for (array, _), places in groups.items():
        joined = _Joined([features[place] for place in places])
        results |= dict(zip(places, joined.look_up(array), strict=True))
    return [results[place] for place in range(len(features))]


def logits(array: ServedArray, span: Span, hidden: tf.Tensor) -> tf.Tensor:
    """Multiplies `hidden` by a table's transpose, for tied weights, in blocks of rows.

    A product with the variable itself would copy the table for each request: TensorFlow copies on
    every read once anything has gathered from a variable. Encoded rows need decoding in any case.
    """
    (count, width), first = span.shape, array.starts[span]
    vectors = tf.reshape(hidden, [-1, width])
    length = max(piece_length(width), math.ceil(count / _MOST_BLOCKS))
    # From constant row numbers, TensorFlow would work out every block's in advance, and keep them.
    zero = tf.minimum(tf.size(vectors, tf.int64), 0)
    products: list[tf.Tensor] = []
    for start in range(first, first + count, length):
        with tf.control_dependencies(products[-1:]):  # so that one block is in memory at a time
            rows = tf.range(zero + start, min(start + length, first + count))
        block = tf.cast(array.read(rows), hidden.dtype)
        products.append(tf.matmul(vectors, block, transpose_b=True))
    result = tf.reshape(tf.concat(products, 1), tf.concat([tf.shape(hidden)[:-1], [count]], 0))
    result.set_shape(hidden.shape[:-1].concatenate([count]))
    return result


def _likeness(feature: FeatureInput) -> Hashable:
    """Returns what features must share to be joined, or None for one that stays alone."""
    ids, form, table = feature.ids, form_of(feature.ids), feature.table
    has_more = feature.weights is not None or feature.queries is not None
    if has_more or ids.dtype.is_floating or form == "sparse":
        return None
    if form == "dense" and not (ids.shape.rank and ids.shape[1:].is_fully_defined()):
        return None
    shape = tuple(ids.shape[1:]) if form == "dense" else ids.row_splits.dtype
    return form, shape, ids.dtype, feature.combiner, table.drops_zero, table.out_of_range


def _with_spare_bag(feature: FeatureInput, flat: FlatIds) -> tuple[FeatureInput, FlatIds]:
    """Adds a last bag of one id. In ONNX a sum by segments fails if it has nothing to add."""

    def longer(vector: tf.Tensor | None) -> tf.Tensor | None:
        return None if vector is None else tf.concat([vector, tf.zeros([1], vector.dtype)], 0)

    flat = flat._replace(ids=longer(flat.ids), present=longer(flat.present))
    splits = feature.ids.row_splits
    splits = tf.concat([splits, splits[-1:] + 1], 0)
    weights = None if feature.weights is None else longer(values_of(feature.weights))
    ids = tf.RaggedTensor.from_row_splits(flat.ids, splits, validate=False)
    queries = None if feature.queries is None else tf.pad(feature.queries, [[0, 1], [0, 0]])
    return feature._replace(ids=ids, weights=weights, queries=queries), flat


class _Runs:
    """Tensors of one rank, laid end to end along their first axis."""

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        self.joined = tf.concat(tensors, 0)
        shapes = tf.concat([tf.shape(tensor) for tensor in tensors], 0)
        self.lengths = tf.reshape(shapes, [len(tensors), -1])[:, 0]
        self.sizes = self.lengths * self.joined.shape[1:].num_elements()
        self.ends = tf.cumsum(self.sizes)
        self.starts = self.ends - self.sizes
        self.owners = run_numbers(self.ends, tf.size(self.joined))  # of each element


class _Joined:
    """Features that are alike, as one feature. A failed check still names the one at fault."""

    def __init__(self, features: Sequence[FeatureInput]) -> None:
        self._features, self._feature = features, features[0]
        self._has_gaps = False
        if len(features) == 1:
            self._conditions = portable_bags.layout_conditions(features[0])
            return
        self._conditions = [condition for feature in features for condition in feature.conditions]
        self._values = _Runs([values_of(feature.ids) for feature in features])
        ids, self._output_lengths = self._values.joined, self._values.lengths
        if form_of(self._feature.ids) == "ragged":
            ids = tf.RaggedTensor.from_row_splits(ids, self._joined_splits(), validate=False)
        self._feature = self._feature._replace(ids=ids)

    def _joined_splits(self) -> tf.Tensor:
        """Returns the row splits of the joined ids, and adds the check of each feature's.

        An empty bag comes between two features: [0, 2] and [0, 1, 3] give [0, 2, 2, 3, 5].
        """
        values, splits = self._values, _Runs([f.ids.row_splits for f in self._features])
        given = tf.cast(splits.joined, tf.int64)
        joined = given + tf.cast(tf.gather(values.starts, splits.owners), tf.int64)
        descents = tf.cast(joined < tf.concat([[0], joined[:-1]], 0), tf.int32)
        padded = tf.concat([[-1], given, [-1]], 0)
        good = (splits.sizes > 0) & tf.equal(tf.gather(padded, splits.starts + 1), 0)
        good &= tf.equal(tf.gather(padded, splits.ends), tf.cast(values.sizes, tf.int64))
        good &= tf.math.unsorted_segment_sum(descents, splits.owners, len(self._features)) == 0

        def message() -> list[checks.Part]:
            bad = tf.argmin(good)
            wrong = given[splits.starts[bad] : splits.ends[bad]]
            return [self._prefix(bad), BAD_SPLITS, values.sizes[bad], ", but are ", wrong]

        self._conditions.append(checks.Check(tf.reduce_all(good), message))
        if self._feature.combiner is not None:
            with_gaps = tf.stack([splits.sizes - 1, tf.ones_like(splits.sizes)], 1)
            self._output_lengths, self._has_gaps = tf.reshape(with_gaps, [-1])[:-1], True
        return joined

    def _prefix(self, feature: tf.Tensor) -> tf.Tensor:
        return tf.gather([checks.prefix(f.name) for f in self._features], feature)

    def _for_each_id(self, numbers: Sequence[int]) -> int | tf.Tensor:
        """Repeats each feature's number for its ids, or returns the one that they all have."""
        if len(set(numbers)) == 1:
            return numbers[0]
        return tf.gather(tf.constant(numbers, tf.int64), self._values.owners)

    def _rows(self, array: ServedArray) -> FlatIds:
        """Returns what the array's `read` takes for each id.

        Converters drop the conditions. A bad id then asks for the row beyond the last, which
        their runtimes refuse, and never for a row of another table.
        """
        table, ids = self._feature.table, values_of(self._feature.ids)
        flatten = partial(self._feature.span.storage.flatten, mode=Mode(BackEnd.EXPORT))
        sizes = [feature.table.size for feature in self._features]
        limits = self._for_each_id(sizes)
        flat = flatten(ids, limits, table, self._feature.name)
        if not array.may_be_shared:
            return flat
        inside = checks.in_range(flat.ids, limits)

        def message() -> list[checks.Part]:
            # This also runs when another condition has failed, and there may be no id at all.
            owners = tf.concat([self._values.owners, [0]], 0)
            bad = owners[tf.argmin(tf.concat([inside, [True]], 0))]
            bad_ids = tf.reshape(ids, [-1])[self._values.starts[bad] : self._values.ends[bad]]
            alone = flatten(bad_ids, tf.constant(sizes, tf.int64)[bad], table, "")
            return [self._prefix(bad), *alone.conditions[0].message()]

        if len(sizes) > 1 and flat.conditions:
            flat.conditions[0] = flat.conditions[0]._replace(message=message)
        starts = [array.starts[feature.span] for feature in self._features]
        rows = flat.ids + self._for_each_id(starts) if any(starts) else flat.ids
        for_bad_ids = array.size if table.out_of_range == "error" else 0
        return flat._replace(ids=tf.where(inside, rows, tf.constant(for_bad_ids, tf.int64)))

    def look_up(self, array: ServedArray) -> list[tf.Tensor]:
        """Returns a row for each bag of each feature."""
        feature, flat = self._feature, self._rows(array)
        has_spare = feature.combiner is not None and form_of(feature.ids) == "ragged"
        if has_spare:
            feature, flat = _with_spare_bag(feature, flat)
        with tf.control_dependencies(checks.enforce([*self._conditions, *flat.conditions])):
            found = array.read(flat.ids)
        found = tf.cast(found, compute_dtype(feature.span.storage.dtype))
        if feature.unknown is not None:
            found = tf.where(array.contains(flat.ids)[:, None], found, feature.unknown.value)
        if flat.present is not None:
            found = tf.where(flat.present[:, None], found, tf.zeros([], found.dtype))
        with tf.control_dependencies([found]):  # and so for the conditions
            pooled = portable_bags.pool(feature, flat, found, serving=True)
        pooled = pooled[:-1] if has_spare else pooled
        if len(self._features) == 1:
            return [pooled]
        step = 2 if self._has_gaps else 1
        count = step * (len(self._features) - 1) + 1
        return tf.split(pooled, self._output_lengths, num=count)[::step]
