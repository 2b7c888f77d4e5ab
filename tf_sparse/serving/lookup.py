"""Looks features up in a served array, in stock ops that LiteRT and ONNX have too.

Features that are alike are laid end to end, and looked up as one. So the graph, the time to export
it and the time to run it hardly grow with their number.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.serving.arrays import ServedArray
from tf_sparse.step.inputs import portable_bags
from tf_sparse.step.inputs.features import BAD_SPLITS, FeatureInput, form_of, values_of
from tf_sparse.step.inputs.portable_bags import run_numbers
from tf_sparse.tables.fixed.storage import flatten
from tf_sparse.tables.keyed.storage import KeyedStorage
from tf_sparse.tables.storage import FlatIds


def look_up(features: Sequence[tuple[ServedArray, str, FeatureInput]]) -> list[tf.Tensor]:
    """Takes each feature with its array and its table's name, and returns its bags' rows."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for place, (array, _, feature) in enumerate(features):
        groups[array, _likeness(feature) or place].append(place)
    results: dict[int, tf.Tensor] = {}
    for places in groups.values():
        arrays, tables, own = zip(*(features[place] for place in places), strict=True)
        joined = _Joined(own, [arrays[0].starts[table] for table in tables])
        results |= dict(zip(places, joined.look_up(arrays[0]), strict=True))
    return [results[place] for place in range(len(features))]


def _likeness(feature: FeatureInput) -> Hashable:
    """Returns what features must share to be joined, or None for one that stays alone."""
    ids, form = feature.ids, form_of(feature.ids)
    if feature.weights is not None or ids.dtype.is_floating or form == "sparse":
        return None
    if form == "dense" and not (ids.shape.rank and ids.shape[1:].is_fully_defined()):
        return None
    shape = tuple(ids.shape[1:]) if form == "dense" else ids.row_splits.dtype
    return (
        form,
        shape,
        ids.dtype,
        feature.combiner,
        feature.table.drops_zero,
        feature.table.out_of_range,
    )


def _with_spare_bag(feature: FeatureInput, flat: FlatIds) -> tuple[FeatureInput, FlatIds]:
    """Adds a last bag of one id. In ONNX a sum by segments fails if it has nothing to add."""

    def longer(vector: tf.Tensor | None) -> tf.Tensor | None:
        return None if vector is None else tf.concat([vector, tf.zeros([1], vector.dtype)], 0)

    flat = flat._replace(ids=longer(flat.ids), present=longer(flat.present))
    splits = feature.ids.row_splits
    splits = tf.concat([splits, splits[-1:] + 1], 0)
    weights = None if feature.weights is None else longer(values_of(feature.weights))
    ids = tf.RaggedTensor.from_row_splits(flat.ids, splits, validate=False)
    return feature._replace(ids=ids, weights=weights), flat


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
    def __init__(self, features: Sequence[FeatureInput], starts: Sequence[int]) -> None:
        self._features, self._starts, self._feature = features, starts, features[0]
        self._has_gaps = False
        if len(features) == 1:
            self._conditions = portable_bags.layout_conditions(features[0])
            return
        self._conditions = [condition for own in features for condition in own.conditions]
        self._values = _Runs([values_of(own.ids) for own in features])
        ids, self._output_lengths = self._values.joined, self._values.lengths
        if form_of(self._feature.ids) == "ragged":
            ids = tf.RaggedTensor.from_row_splits(ids, self._joined_splits(), validate=False)
        self._feature = self._feature._replace(ids=ids)

    def _joined_splits(self) -> tf.Tensor:
        """An empty bag comes between two features: [0, 2] and [0, 1, 3] give [0, 2, 2, 3, 5]."""
        values, splits = self._values, _Runs([own.ids.row_splits for own in self._features])
        own = tf.cast(splits.joined, tf.int64)
        joined = own + tf.cast(tf.gather(values.starts, splits.owners), tf.int64)
        descents = tf.cast(joined < tf.concat([[0], joined[:-1]], 0), tf.int32)
        padded = tf.concat([[-1], own, [-1]], 0)
        good = (splits.sizes > 0) & tf.equal(tf.gather(padded, splits.starts + 1), 0)
        good &= tf.equal(tf.gather(padded, splits.ends), tf.cast(values.sizes, tf.int64))
        good &= tf.math.unsorted_segment_sum(descents, splits.owners, len(self._features)) == 0

        def message() -> list[checks.Part]:
            bad = tf.argmin(good)
            given = own[splits.starts[bad] : splits.ends[bad]]
            return [self._prefix(bad), BAD_SPLITS, values.sizes[bad], ", but are ", given]

        self._conditions.append(checks.Check(tf.reduce_all(good), message))
        if self._feature.combiner is not None:
            with_gaps = tf.stack([splits.sizes - 1, tf.ones_like(splits.sizes)], 1)
            self._output_lengths, self._has_gaps = tf.reshape(with_gaps, [-1])[:-1], True
        return joined

    def _prefix(self, feature: tf.Tensor) -> tf.Tensor:
        return tf.gather([checks.prefix(own.name) for own in self._features], feature)

    def _for_each_id(self, numbers: Sequence[int]) -> int | tf.Tensor:
        """Takes a number for each feature."""
        if len(set(numbers)) == 1:
            return numbers[0]
        return tf.gather(tf.constant(numbers, tf.int64), self._values.owners)

    def _rows(self, beyond: int) -> FlatIds:
        """Returns the array's row for each id.

        Converters drop the conditions. A bad id then asks for the row `beyond` the last, which
        their runtimes refuse, and never for a row of another table.
        """
        feature, ids = self._feature, values_of(self._feature.ids)
        counts = [own.table.size for own in self._features]
        limits, rule = self._for_each_id(counts), feature.table.out_of_range
        flat = flatten(ids, limits, feature.table, feature.name, Mode(BackEnd.EXPORT))
        numbers, _, _, conditions = flat
        inside = checks.in_range(numbers, limits)

        def message() -> list[checks.Part]:
            # This also runs when another condition has failed, and there may be no id at all.
            bad = tf.concat([self._values.owners, [0]], 0)[
                tf.argmin(tf.concat([inside, [True]], 0))
            ]
            own = tf.reshape(ids, [-1])[self._values.starts[bad] : self._values.ends[bad]]
            alone = flatten(
                own, tf.constant(counts, tf.int64)[bad], feature.table, "", Mode(BackEnd.EXPORT)
            )
            return [self._prefix(bad), *alone.conditions[0].message()]

        if len(counts) > 1 and rule == "error":
            conditions = [conditions[0]._replace(message=message)]
        rows = numbers + self._for_each_id(self._starts) if any(self._starts) else numbers
        rows = tf.where(inside, rows, tf.constant(beyond if rule == "error" else 0, tf.int64))
        return flat._replace(ids=rows, conditions=conditions)

    def look_up(self, array: ServedArray) -> list[tf.Tensor]:
        feature = self._feature
        if isinstance(feature.stack.storage, KeyedStorage):
            flat = KeyedStorage.encode_keys(values_of(feature.ids), feature.table, feature.name)
        else:
            flat = self._rows(array.size)
        has_spare = feature.combiner is not None and form_of(feature.ids) == "ragged"
        if has_spare:
            feature, flat = _with_spare_bag(feature, flat)
        with tf.control_dependencies(checks.enforce([*self._conditions, *flat.conditions])):
            found, held = array.read(flat.ids)
        found = tf.cast(found, compute_dtype(feature.span.storage.dtype))
        if masks := [mask for mask in (flat.present, held) if mask is not None]:
            found = tf.where((masks[0] & masks[-1])[:, None], found, tf.zeros([], found.dtype))
        with tf.control_dependencies([found]):  # and so for the conditions
            pooled = portable_bags.pool(feature, flat, found, serving=True)
        pooled = pooled[:-1] if has_spare else pooled
        if len(self._features) == 1:
            return [pooled]
        step = 2 if self._has_gaps else 1
        count = step * (len(self._features) - 1) + 1
        return tf.split(pooled, self._output_lengths, num=count)[::step]
