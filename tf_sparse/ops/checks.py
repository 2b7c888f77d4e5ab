"""Checks of ids and gradients in stock ops: for exports, the portable form and whole steps.

Each returns the ops that later writes must wait for. XLA cannot raise, so there it returns none.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse.keras_private import compiling_with_xla

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def _prefix(table: str) -> str:
    return f"Table '{table}': " if table else ""


def require(condition: tf.Tensor, table: str, message: Callable[[], Sequence[Any]]) -> list[Any]:
    """Raises `InvalidArgumentError` unless `condition`. Only then is the message put together."""
    if compiling_with_xla():
        return []

    def text() -> tf.Tensor:
        parts = [p if isinstance(p, str) else tf.strings.format("{}", [p]) for p in message()]
        return tf.strings.join([_prefix(table), *parts])

    if tf.executing_eagerly():
        if not condition:
            raise tf.errors.InvalidArgumentError(None, None, text().numpy().decode())
        return []

    def fail() -> tf.Tensor:
        # The op would put a backslash before each quote.
        unquoted = tf.strings.regex_replace(text(), "['\"]", "")
        failure = tf.raw_ops.Assert(condition=False, data=[unquoted])
        with tf.control_dependencies([failure]):
            return tf.constant(False)

    return [tf.cond(condition, lambda: tf.constant(True), fail)]


def require_ids(good: tf.Tensor, ids: tf.Tensor, table: str, complaint: Sequence[Any]) -> list[Any]:
    """Names the first of a vector of ids that is not `good`."""

    def message() -> list[Any]:
        position = tf.where(~good)[0, 0]
        return ["id ", ids[position], " (at position ", position, ") ", *complaint]

    return require(tf.reduce_all(good), table, message)


def in_range(ids: tf.Tensor, rows: Any) -> tf.Tensor:
    """Negative `rows` means no upper limit."""
    ids = tf.cast(ids, tf.int64)
    below = ids < rows if isinstance(rows, int) and rows >= 0 else (ids < rows) | (rows < 0)
    return (ids >= 0) & below


def outside(rows: Any) -> list[Any]:
    if isinstance(rows, int) and rows < 0:
        return ["is negative. Map the ids into range."]
    limit = str(rows) if isinstance(rows, int) else rows
    return ["is outside [0, ", limit, "). Map the ids into range, or make the table larger."]


def standardize(gradient: Any, shape: tf.TensorShape, table: str) -> Gradient:
    """Converts a gradient to tensors, and refuses one whose type or known shape cannot fit."""

    def refuse(cause: str) -> ValueError:
        return ValueError(_prefix(table) + cause)

    sparse = isinstance(gradient, tf.IndexedSlices)
    values = tf.convert_to_tensor(gradient.values if sparse else gradient)
    if not values.dtype.is_floating:
        raise refuse(f"the gradient must have a float dtype, but has {values.dtype.name}.")
    misfit = f"a gradient of shape {values.shape} does not fit a variable of shape {shape}."
    if not sparse:
        if not values.shape.is_compatible_with(shape):
            raise refuse(misfit)
        return values

    ids = tf.convert_to_tensor(gradient.indices)
    if not ids.dtype.is_integer:
        raise refuse(f"ids must have an integer dtype, but have {ids.dtype.name}.")
    if ids.shape.rank not in (None, 1):
        raise refuse(f"ids must be a vector, but have shape {ids.shape}.")
    if shape.rank == 0:
        raise refuse("the variable is a scalar, which has no rows to update.")
    if values.shape.rank == 0 or not values.shape[:1].is_compatible_with(ids.shape):
        raise refuse(
            f"the gradient must have one row for each id, but has shape {values.shape} "
            f"for ids of shape {ids.shape}."
        )
    if not values.shape[1:].is_compatible_with(shape[1:]):
        raise refuse(misfit)
    if ids.dtype not in (tf.int32, tf.int64):
        ids = tf.cast(ids, tf.int64)
    return tf.IndexedSlices(values, ids, gradient.dense_shape)


def check_slices(slices: tf.IndexedSlices, rows: Any, table: str) -> list[Any]:
    ids, values = slices.indices, slices.values
    flat = tf.reshape(ids, [-1])
    checks = require_ids(in_range(flat, rows), flat, table, outside(rows))
    if not (ids.shape.is_fully_defined() and values.shape[:1].is_fully_defined()):
        count = tf.size(ids)
        fits = tf.equal(tf.rank(ids), 1) & tf.equal(tf.reduce_sum(tf.shape(values)[:1]), count)
        checks += require(
            fits & (tf.rank(values) > 0),
            table,
            lambda: [
                *("the gradient must have one row for each id, but has shape ", tf.shape(values)),
                *(" for ids of shape ", tf.shape(ids), "."),
            ],
        )
    return checks


def check_gradient(gradient: Gradient, shape: tf.TensorShape, table: str) -> list[Any]:
    """Checks at run time what `standardize` could not know."""
    sparse = isinstance(gradient, tf.IndexedSlices)
    values, first = (gradient.values, 1) if sparse else (gradient, 0)
    checks = check_slices(gradient, shape[0], table) if sparse else []
    if not values.shape[first:].is_fully_defined():
        expected = shape[first:].as_list()
        padded = tf.pad(tf.shape(values, tf.int64)[first:], [[0, len(expected)]])
        fits = tf.reduce_all(tf.equal(padded[: len(expected)], tf.constant(expected, tf.int64)))
        checks += require(
            fits & tf.equal(tf.rank(values), shape.rank),
            table,
            lambda: [
                *("a gradient of shape ", tf.shape(values)),
                f" does not fit a variable of shape {shape}.",
            ],
        )
    return checks
