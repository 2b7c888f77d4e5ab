"""One input of a lookup, brought into one of three forms: dense, ragged once, or sparse."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops import checks, dense_xla
from tf_sparse.step.inputs import conversion
from tf_sparse.tables.span import Span
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.table import TableOptions

AnyTensor: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor | keras.KerasTensor

BAD_SPLITS = "the row splits must ascend from 0 to the number of ids, "
_OTHER_SHAPE = "the weights have another shape than the ids"


def form_of(tensor: AnyTensor) -> str:
    if isinstance(tensor, tf.RaggedTensor) or getattr(tensor, "ragged", False):
        return "ragged"
    sparse = isinstance(tensor, tf.SparseTensor) or getattr(tensor, "sparse", False)
    return "sparse" if sparse else "dense"


def values_of(tensor: AnyTensor) -> tf.Tensor:
    return tensor if form_of(tensor) == "dense" else tensor.values


def layout_of(tensor: AnyTensor) -> list[tf.Tensor]:
    """Returns the tensors that say where the values lie."""
    if isinstance(tensor, tf.RaggedTensor):
        return [tf.cast(tensor.row_splits, tf.int64)]
    return [tensor.indices, tensor.dense_shape] if isinstance(tensor, tf.SparseTensor) else []


def as_ids(ids: Any, name: str, table: TableOptions) -> Any:
    """Returns ids in any container as a tensor, before Keras could narrow them to 32 bits."""
    is_tensor = tf.is_tensor(ids) or isinstance(ids, keras.KerasTensor)
    return ids if is_tensor else conversion.to_tensor(ids, name, table)


def mark_as_drawn(ids: tf.Tensor) -> tf.Tensor:
    """Marks what `sample` returns. As with a Keras mask, any op on the tensor loses the mark."""
    ids.tf_sparse_is_drawn = True
    return ids


def is_drawn(ids: Any) -> bool:
    return hasattr(ids, "tf_sparse_is_drawn")


def as_floats(values: Any, name: str, argument: str) -> Any:
    """Returns weights or queries that are Python's numbers or lists as a float64 tensor."""
    if not isinstance(values, list | tuple | int | float):
        return values
    try:
        return tf.convert_to_tensor(np.asarray(values, np.float64))
    except ValueError:
        raise ValueError(
            f"{checks.prefix(name)}the {argument} must be numbers, in lists of one length."
        ) from None


def check_inputs(name: str, table: TableOptions, ids: AnyTensor, weights: AnyTensor | None) -> None:
    """Checks what can be known without the values. It takes Keras's symbolic tensors too."""
    start = checks.prefix(name)
    if not hasattr(ids, "dtype"):
        raise TypeError(f"{start}ids must be a tensor. Received: {type(ids).__name__}")
    table.check_id_dtype(ids.dtype, name)
    if form_of(ids) == "sparse" and table.combiner is None:
        raise TypeError(
            f"{start}without a `combiner`, ids cannot be a tf.SparseTensor. Convert them with "
            "tf.RaggedTensor.from_sparse."
        )
    if weights is None:
        return
    if table.combiner is None:
        raise ValueError(
            f"{start}weights need a table with a `combiner`, or a feature with one. For scores, "
            "pass the vectors as `queries=`."
        )
    dtype = tf.as_dtype(weights.dtype)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise TypeError(f"{start}the weights must be real numbers, but have dtype {dtype.name}.")
    of_ids, of_weights = (tf.TensorShape(tensor.shape) for tensor in (ids, weights))
    if form_of(weights) != form_of(ids) or not of_ids.is_compatible_with(of_weights):
        raise ValueError(
            f"{start}{_OTHER_SHAPE}: they are {form_of(weights)} of shape {of_weights}, and the "
            f"ids {form_of(ids)} of shape {of_ids}."
        )


def output_shape(table: TableOptions, shape: Sequence[int | None]) -> tuple[int | None, ...]:
    pooled = table.combiner is not None and len(shape) > 1
    return (*(shape[:-1] if pooled else shape), table.output_dim)


def output_spec(
    name: str, table: TableOptions, ids: AnyTensor, weights: AnyTensor | None, dtype: str
) -> keras.KerasTensor:
    check_inputs(name, table, ids, weights)
    ragged = form_of(ids) == "ragged" and (table.combiner is None or len(ids.shape) > 2)
    return keras.KerasTensor(output_shape(table, ids.shape), dtype, ragged=ragged)


def check_splits(name: str, ids: tf.RaggedTensor) -> checks.Check:
    """Returns the check that the row splits ascend from 0 to the number of values."""
    (splits,) = layout_of(ids)
    count = tf.cast(_outer_size(ids.values), tf.int64)
    # With the ends that it should have repeated outside it, a good vector never descends.
    fits = tf.reduce_all(tf.concat([splits, [count]], 0) >= tf.concat([[0], splits], 0))
    fits &= tf.equal(tf.reduce_sum(splits[:1]), 0) & tf.equal(tf.reduce_sum(splits[-1:]), count)
    text = f"{checks.prefix(name)}{BAD_SPLITS}"
    return checks.Check(fits & (tf.size(splits) > 0), lambda: [text, count, ", but are ", splits])


def _outer_size(tensor: AnyTensor) -> tf.Tensor:
    return tensor.nrows() if isinstance(tensor, tf.RaggedTensor) else tf.shape(tensor)[0]


def check_same_layout(
    name: str, of_ids: list[tf.Tensor], of_weights: list[tf.Tensor]
) -> checks.Check:
    """Returns the check that the tensors which say where ids and weights lie are equal."""
    mine, theirs = (
        tf.concat([tf.reshape(tf.cast(part, tf.int64), [-1]) for part in parts], 0)
        for parts in (of_ids, of_weights)
    )
    common = tf.minimum(tf.size(mine), tf.size(theirs))
    same = tf.equal(tf.size(mine), tf.size(theirs))
    same &= tf.reduce_all(mine[:common] == theirs[:common])
    return checks.Check(same, lambda: [f"{checks.prefix(name)}{_OTHER_SHAPE}."])


class FeatureInput(NamedTuple):
    """What one call gives for one table."""

    name: str  # for messages
    table: TableOptions
    stack: Stack
    span: Span
    ids: AnyTensor
    weights: AnyTensor | None  # of the same form
    queries: AnyTensor = None  # see queries.py
    column: tuple[tf.Tensor, int] | None = None  # a matrix, and the column of it that the ids are
    unknown: keras.Variable | None = None  # a matrix of the one row that ids without a row read
    is_drawn: bool = False  # whether the ids are negatives, as `sample` gave them
    joins: bool = False  # whether its rows may share an output with those of the feature before it
    outer: Sequence[tf.RaggedTensor] = ()  # ragged levels around the bags, the outermost first
    conditions: Sequence[checks.Check] = ()  # on those

    def standardized(self) -> "FeatureInput":
        """Checks the input, and takes off all ragged levels but the innermost."""
        name, table, _, _, ids, weights, *_ = self
        check_inputs(name, table, ids, weights)
        if ids.shape.rank is None and table.combiner is not None:
            raise ValueError(f"{checks.prefix(name)}the rank of the ids must be known.")
        outer, conditions = [], []
        while form_of(ids) == "ragged" and ids.shape.rank != 2:
            outer.append(ids)
            conditions.append(check_splits(name, ids))
            if weights is not None:
                conditions.append(check_same_layout(name, layout_of(ids), layout_of(weights)))
                check_inputs(name, table, ids.values, weights := weights.values)
            ids = ids.values
        return self._replace(ids=ids, weights=weights, outer=outer, conditions=conditions)

    @property
    def combiner(self) -> str | None:
        """The table's combiner, or a cheaper one that gives the same."""
        shape, combiner = self.ids.shape, self.table.combiner
        if combiner is None or self.weights is not None or form_of(self.ids) != "dense":
            return combiner
        return "sum" if shape.rank < 2 or shape[-1] == 1 else combiner

    @property
    def bags_shape(self) -> tuple[int | None, ...]:
        """The shape of the output without its rows' width, and without ragged levels."""
        tensor = self.ids if self.table.combiner else values_of(self.ids)
        return output_shape(self.table, tensor.shape)[:-1]

    def output(self, sums: tf.Tensor, dtype: str) -> AnyTensor:
        """Turns a row for each bag into the layer's output, with the ids' ragged levels."""
        if self.ids.shape.rank is not None:
            sums.set_shape([*self.bags_shape, self.table.output_dim])
        result = tf.cast(sums, dtype)
        keeps_rows = form_of(self.ids) == "ragged" and self.table.combiner is None
        for level in reversed([*self.outer, self.ids] if keeps_rows else self.outer):
            result = level.with_values(result)
        dense_xla.note_ragged(result)
        return result
