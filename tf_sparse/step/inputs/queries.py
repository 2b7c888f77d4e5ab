"""A feature whose rows are multiplied by queries, and so give one score for each id."""

import keras
import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.ops.host import on_host
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import AnyTensor, FeatureInput, form_of, layout_of, values_of
from tf_sparse.tables.table import TableOptions

_ONE_EACH = "ids of shape [..., K] need queries of shape [..., {}], one for every K ids"


def check_queries(name: str, table: TableOptions, ids: AnyTensor, queries: AnyTensor) -> None:
    """Checks what can be known without the values. It takes Keras's symbolic tensors too."""
    start = checks.prefix(name)
    if table.combiner is not None:
        raise ValueError(
            f"{start}`queries` gives a score for each id, so it cannot be used with a `combiner`. "
            "Multiply the pooled rows yourself, or give a collection a Feature with combiner=None."
        )
    if not hasattr(queries, "dtype") or not tf.as_dtype(queries.dtype).is_floating:
        received = tf.as_dtype(queries.dtype).name if hasattr(queries, "dtype") else type(queries)
        raise TypeError(f"{start}the queries must be a tensor of floats. Received: {received}")
    of_ids, of_queries = (tf.TensorShape(tensor.shape) for tensor in (ids, queries))
    if of_ids.rank is None:
        raise ValueError(f"{start}with `queries`, the rank of the ids must be known.")
    form = "ragged" if form_of(ids) == "ragged" and of_ids.rank > 2 else "dense"
    fits = of_queries.is_compatible_with([*of_ids[:-1], table.output_dim])
    if of_ids.rank == 0 or not fits or form_of(queries) != form:
        raise ValueError(
            f"{start}{_ONE_EACH.format(table.output_dim)}. Received: {form_of(ids)} ids of shape "
            f"{of_ids}, and {form_of(queries)} queries of shape {of_queries}."
            + _advice(of_ids, of_queries)
        )


def _advice(of_ids: tf.TensorShape, of_queries: tf.TensorShape) -> str:
    if of_queries.rank != of_ids.rank + 1:
        return ""
    if of_ids.rank > 1 and of_queries[-2] == 1:
        return " Drop the queries' axis of length 1."
    return " For one id each, pass ids[..., None]. For ids that all share, multiply by layer(ids)."


def output_spec(
    name: str,
    table: TableOptions,
    ids: AnyTensor,
    weights: AnyTensor | None,
    queries: AnyTensor | None,
    dtype: str,
) -> keras.KerasTensor:
    """Returns the symbolic output of one feature: rows, or with queries its scores."""
    rows = forms.output_spec(name, table, ids, weights, dtype)
    if queries is None:
        return rows
    check_queries(name, table, ids, queries)
    return keras.KerasTensor(ids.shape, dtype, ragged=rows.ragged)


class ScoredInput(FeatureInput):
    """A feature with `queries`.

    Once it is standardized, the ids of each query are a bag. So they are packed as for a sum, which
    leaves the padding out, and the gradient of the queries is a weighted sum of those bags.
    """

    def standardized(self) -> FeatureInput:
        feature, queries = super().standardized(), self.queries
        check_queries(self.name, self.table, self.ids, queries)
        conditions, ids = list(feature.conditions), feature.ids
        for level in feature.outer:
            same = forms.check_same_layout(self.name, layout_of(level), layout_of(queries))
            conditions.append(
                same._replace(message=lambda: [self._rule(), ". Their splits differ."])
            )
            queries = queries.values
            check_queries(self.name, self.table, level.values, queries)
        shape = tf.TensorShape([*ids.shape[:-1], self.table.output_dim])
        if not (shape.is_fully_defined() and queries.shape.is_fully_defined()):
            conditions.append(self._check_shapes(ids, queries))
        return feature._replace(
            table=self.table.with_combiner("sum"),
            ids=ids[None] if ids.shape.rank == 1 else ids,
            queries=tf.cast(tf.convert_to_tensor(queries), self.stack.compute_dtype),
            conditions=conditions,
        )

    def _rule(self) -> str:
        return checks.prefix(self.name) + _ONE_EACH.format(self.table.output_dim)

    def _check_shapes(self, ids: AnyTensor, queries: tf.Tensor) -> checks.Check:
        """Returns the check that there is one query, of the rows' width, for each bag of ids."""
        given, is_dense = tf.shape(queries), form_of(ids) == "dense"
        of_ids = tf.shape(ids if is_dense else ids.row_splits)
        with on_host():
            wanted = tf.concat(
                [of_ids[:-1] if is_dense else of_ids - 1, [self.table.output_dim]], 0
            )
            same = forms.check_same_layout(self.name, [wanted], [given])
        parts = [self._rule(), ". The queries have shape ", given, ", but need ", wanted]
        return same._replace(message=lambda: parts)

    def output(self, sums: tf.Tensor, dtype: str) -> AnyTensor:
        """Turns a vector with a score for each id into the layer's output, of the ids' shape."""
        ids = values_of(self.ids)
        scores = tf.reshape(tf.cast(sums, dtype), tf.shape(ids))
        scores.set_shape(ids.shape)
        if form_of(self.ids) == "ragged":
            scores = self.ids.with_values(scores)
        elif self.queries.shape.rank == 1:
            scores = scores[0]
        for level in reversed(self.outer):
            scores = level.with_values(scores)
        return scores
