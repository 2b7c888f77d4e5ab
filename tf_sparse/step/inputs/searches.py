"""Checks the queries, labels and exclusions of a search, and lays them out flat."""

import copy
import itertools
from collections.abc import Sized
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.ops import checks, search
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import AnyTensor, form_of
from tf_sparse.step.inputs.portable_bags import run_numbers
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import FlatIds
from tf_sparse.tables.table import TableOptions


class SearchInputs:
    """The arguments of one call on one table, and the `conditions` that they must still meet."""

    def __init__(self, call: str, name: str, table: TableOptions, span: Span) -> None:
        self._call, self._name, self._span = call, name, span
        self._table = table.with_combiner("sum")  # under which padding is absent
        self._start = checks.prefix(name)
        self.conditions: list[checks.Check] = []

    def ids(self, given: Any, argument: str) -> AnyTensor:
        """Returns ids in any container as a tensor of a dtype that the table takes."""
        self._refuse_symbolic(given, argument)
        ids = forms.as_ids(given, self._name, self._table)
        if not hasattr(ids, "dtype"):
            raise TypeError(f"{self._start}`{argument}` must be ids. Received: {given!r}")
        self._table.check_id_dtype(ids.dtype, self._name)
        return tf.convert_to_tensor(ids) if form_of(ids) == "dense" else ids

    def flat(self, ids: tf.Tensor, may_be_outside: bool = True) -> FlatIds:
        """Returns dense ids as int64. Padding, and any id that is out of range, is not present."""
        table = copy.copy(self._table)
        if may_be_outside:
            table.out_of_range = "zeros"
        with on_host():
            flat = self._span.storage.flatten(
                ids, table.size, table, self._name, Mode(BackEnd.PORTABLE)
            )
            present = tf.ones_like(flat.ids, tf.bool) if flat.present is None else flat.present
        self.conditions += flat.conditions
        return flat._replace(present=present)

    def queries(self, given: Any) -> tf.Tensor:
        """Returns queries of shape [..., width], in the dtype of the table's arithmetic."""
        self._refuse_symbolic(given, "queries")
        self._require_dense(given, "queries")
        queries, width = forms.as_floats(given, self._name, "queries"), self._table.output_dim
        rule = f"{self._start}`queries` must be floats of shape [..., {width}]. Received: "
        if not (tf.is_tensor(queries) or hasattr(queries, "__array__")):
            raise TypeError(rule + type(given).__name__)
        queries = tf.convert_to_tensor(queries)
        shape = queries.shape
        if not (queries.dtype.is_floating and shape.rank and shape[-1] in (None, width)):
            raise ValueError(f"{rule}{queries.dtype.name} of shape {shape}")
        if shape[-1] is None:
            self._require_same(tf.shape(queries)[-1:], [width], rule + "the width ")
        return tf.cast(queries, compute_dtype(self._span.storage.dtype))

    def labels(self, given: Any, queries: tf.Tensor) -> tf.Tensor:
        """Returns dense ids, one for each query."""
        labels = self.ids(given, "labels")
        self._require_dense(labels, "labels")
        rule = f"{self._start}`labels` must have one id for each query. Received: "
        if not labels.shape.is_compatible_with(queries.shape[:-1]):
            raise ValueError(f"{rule}shape {labels.shape}, for queries of shape {queries.shape}")
        if not (labels.shape.is_fully_defined() and queries.shape.is_fully_defined()):
            self._require_same(tf.shape(labels), tf.shape(queries)[:-1], rule + "shape ")
        labels.set_shape([None] * (queries.shape.rank - 1))
        return labels

    def search(self, queries: tf.Tensor, exclude: Any, metric: object) -> search.Search:
        """Takes what `queries` has returned."""
        metric = arguments.one_of("metric", metric, search.METRICS)
        count = tf.reduce_prod(tf.shape(queries)[:-1])
        matrix = tf.stop_gradient(tf.reshape(queries, [count, tf.shape(queries)[-1]]))
        if metric == "cosine":
            wide = tf.cast(matrix, tf.float64)
            unit = tf.math.divide_no_nan(wide, tf.norm(wide, axis=1, keepdims=True))
            matrix = tf.cast(unit, matrix.dtype)
        if exclude is None:
            return search.Search(matrix, tf.zeros([0, 2], tf.int64), metric)
        with on_host():
            return search.Search(matrix, self._pairs(self._exclude(exclude), queries), metric)

    def k(self, given: Any) -> tf.Tensor:
        """Returns `k`, which may be a scalar tensor, as int32."""
        if not tf.is_tensor(given):
            return tf.constant(arguments.positive_integer("k", given, tf.int32.max))
        rule = "`k` must be a positive integer. Received: "
        if not given.dtype.is_integer or not given.shape.is_compatible_with([]):
            raise ValueError(f"{rule}{given.dtype.name} of shape {given.shape}")
        k = tf.reshape(tf.cast(given, tf.int64), [])
        self.conditions.append(checks.Check((k > 0) & (k <= tf.int32.max), lambda: [rule, k]))
        return tf.cast(k, tf.int32)

    def _exclude(self, given: Any) -> AnyTensor:
        """Returns the excluded ids as a dense or ragged tensor. Lists may differ in length."""
        has_objects = getattr(given, "dtype", None) is np.dtype(object)  # as a pandas column has
        rows = given if isinstance(given, list | tuple) else []
        rows = np.asarray(given).tolist() if has_objects and given.ndim else rows
        if rows and all(
            isinstance(row, Sized) and not isinstance(row, str | bytes) for row in rows
        ):
            values = self.ids(list(itertools.chain.from_iterable(rows)), "exclude")
            if values.shape.rank == 1:
                return tf.RaggedTensor.from_row_lengths(values, list(map(len, rows)))
        ids = self.ids(given, "exclude")
        return tf.RaggedTensor.from_sparse(ids) if form_of(ids) == "sparse" else ids

    def _pairs(self, exclude: AnyTensor, queries: tf.Tensor) -> tf.Tensor:
        """Returns a query's number and an id for each id that it excludes."""
        rule = f"{self._start}`exclude` must have a list of ids for each query. Received: "
        lists, outer = exclude.shape[:-1], queries.shape[:-1]
        if exclude.shape.rank != queries.shape.rank or not lists.is_compatible_with(outer):
            raise ValueError(f"{rule}shape {exclude.shape}, for queries of shape {queries.shape}")
        wanted = tf.shape(queries)[:-1]
        if form_of(exclude) == "ragged" and exclude.shape.rank > 2:
            exclude, wanted = exclude.merge_dims(0, -2), tf.reduce_prod(wanted, keepdims=True)
        ids = self.flat(forms.values_of(exclude)).ids
        if form_of(exclude) == "ragged":
            self.conditions.append(forms.check_splits(self._name, exclude))
            splits = tf.clip_by_value(tf.cast(exclude.row_splits, tf.int32), 0, tf.size(ids))
            given, numbers = tf.shape(splits) - 1, run_numbers(splits[1:], tf.size(ids))
        else:
            given, length = tf.shape(exclude)[:-1], tf.maximum(tf.shape(exclude)[-1], 1)
            numbers = tf.range(tf.size(ids)) // length
        self._require_same(given, wanted, rule + "lists in the shape ")
        return tf.stack([tf.cast(numbers, tf.int64), ids], 1)

    def _require_same(self, given: tf.Tensor, wanted: Any, message: str) -> None:
        with on_host():
            wanted = tf.convert_to_tensor(wanted)
            same = forms.check_same_layout(self._name, [given], [wanted])
        self.conditions.append(
            same._replace(message=lambda: [message, given, ", and not ", wanted])
        )

    def _require_dense(self, given: Any, argument: str) -> None:
        if form_of(given) != "dense":
            raise TypeError(
                f"{self._start}`{self._call}` needs dense `{argument}`. Pad them, or pass their "
                "`flat_values`."
            )

    def _refuse_symbolic(self, given: Any, argument: str) -> None:
        if isinstance(given, keras.KerasTensor):
            raise TypeError(
                f"{self._start}`{self._call}` cannot take a symbolic Keras tensor as `{argument}`. "
                "Call it in the `call` of a layer or a model that holds the table."
            )
