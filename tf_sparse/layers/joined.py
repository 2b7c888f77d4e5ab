"""A collection's features side by side: one matrix of ids coming in, and one tensor going out."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import AnyTensor, FeatureInput
from tf_sparse.tables.table import TableOptions

OUTPUTS = ("dict", "concat", "stack")


def as_matrix(ids: Any, layer: str, tables: Mapping[str, TableOptions]) -> AnyTensor:
    """Returns ids as a tensor, and raises unless it has a column for each feature in `tables`."""
    names = list(tables)
    needs = (
        f"Layer '{layer}' needs `features` as a dict by the features' names, or as one dense "
        f"matrix with a column for each of {names}, in that order. Received: "
    )
    if list(getattr(ids, "columns", names)) != names:
        raise ValueError(f"{needs}the columns {list(ids.columns)}")
    # A list of arrays would hold a row for each feature, and not for each example.
    is_by_feature = isinstance(ids, list | tuple) and any(hasattr(i, "shape") for i in ids)
    matrix = ids if is_by_feature else forms.as_ids(ids, layer, tables[names[0]])
    if not hasattr(matrix, "dtype") or forms.form_of(matrix) != "dense":
        advice = ". For a list of columns, pass dict(zip(names, columns))." * is_by_feature
        raise TypeError(f"{needs}{type(ids).__name__}{advice}")
    if not tf.TensorShape(matrix.shape).is_compatible_with([None, len(names)]):
        raise ValueError(f"{needs}shape {matrix.shape}")
    return matrix


def columns_of(matrix: AnyTensor, names: Sequence[str]) -> dict[str, AnyTensor]:
    """Returns each feature's column. A graph drops those that our kernel reads in place."""
    columns = {name: matrix[:, i] for i, name in enumerate(names)}  # LiteRT cannot unstack int64
    return (
        tf.nest.map_structure(forms.mark_as_drawn, columns) if forms.is_drawn(matrix) else columns
    )


def check_widths(output: str, tables: Mapping[str, TableOptions]) -> None:
    """Raises unless features with these tables can be given in this form of output."""
    widths = {table.output_dim: name for name, table in tables.items()}
    if output == "stack" and len(widths) > 1:
        listed = " and ".join(f"'{name}' has {width}" for width, name in widths.items())
        raise ValueError(f'output="stack" needs one width, but {listed}. Use output="concat".')


def output_shape(output: str, shapes: Mapping[str, Sequence[int | None]]) -> tuple[int | None, ...]:
    """Returns the shape of features' outputs once they are joined, or raises if they cannot be."""
    batch = None
    for name, shape in shapes.items():
        start = checks.prefix(checks.FeatureName(name))
        if len(shape) < 2 or tuple(shape[1:-1]) not in ((), (1,)):
            raise ValueError(
                f'{start}output="{output}" needs one row for each example, but this feature gives '
                f"the shape {tuple(shape)}. Pass one id an example, or give it a `combiner`."
            )
        if None not in (batch, shape[0]) and batch != shape[0]:
            raise ValueError(
                f"{start}it has {shape[0]} examples, but the features before it have {batch}."
            )
        batch = shape[0] if batch is None else batch
    widths = [shape[-1] or 0 for shape in shapes.values()]
    return (batch, len(widths), widths[0]) if output == "stack" else (batch, sum(widths))


def with_neighbours_joined(features: Sequence[FeatureInput]) -> list[FeatureInput]:
    """Marks each feature that follows one of the same stack, so that one op writes both."""
    pairs = itertools.pairwise(features)
    joins = (a.stack is b.stack and not (a.is_drawn or b.is_drawn) for a, b in pairs)
    return [f._replace(joins=j) for f, j in zip(features, [False, *joins], strict=True)]


def join(
    features: Sequence[FeatureInput], sums: Mapping[str, tf.Tensor], shape: Sequence[int | None]
) -> tf.Tensor:
    """Lays a lookup's results side by side. A feature without one is part of the one before it."""
    widths: dict[str, int] = {}
    for feature in features:
        holder = feature.name if feature.name in sums else next(reversed(widths))
        widths[holder] = widths.get(holder, 0) + feature.table.output_dim
    dtype = tf.float64 if any(rows.dtype == tf.float64 for rows in sums.values()) else tf.float32
    blocks = [tf.reshape(tf.cast(sums[name], dtype), [-1, w]) for name, w in widths.items()]
    result = tf.concat(blocks, 1) if len(blocks) > 1 else blocks[0]
    result = tf.reshape(result, [-1, *shape[1:]]) if len(shape) > 2 else result
    result.set_shape(shape)
    return result


def stacked_mask(masks: Sequence[AnyTensor | None]) -> AnyTensor | None:
    """Returns features' masks as the columns of a matrix, or None if no feature has a mask."""
    columns = [None if mask is None else keras.ops.reshape(mask, (-1, 1)) for mask in masks]
    if (first := next((column for column in columns if column is not None), None)) is None:
        return None
    everything = keras.ops.ones_like(first)
    return keras.ops.concatenate([everything if c is None else c for c in columns], 1)
