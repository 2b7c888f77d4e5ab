"""Checks of ids and gradients in stock ops: for exports, the portable form and whole steps.

XLA cannot raise, so there they are not enforced.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse.compat.tf.graphs import compiling_with_xla, opaque
from tf_sparse.ops.host import on_host
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Gradient

Part: TypeAlias = str | tf.Tensor  # of a message

# The float dtypes that ids may have. From 2 ** bits on, neighbouring ids round to one value.
EXACT_BITS = {tf.float64: 53, tf.float32: 24, tf.float16: 11, tf.bfloat16: 8}
_ONE_ROW_EACH = "the gradient must have one row for each id, but has shape "


def _misfit(gradient_shape: Part, shape: tf.TensorShape) -> list[Part]:
    is_open = shape.rank and shape[0] is None
    variable = f"rows of shape {shape[1:]}" if is_open else f"a variable of shape {shape}"
    return ["a gradient of shape ", gradient_shape, f" does not fit {variable}."]


class FeatureName(str):
    """Stands in for a table's name where a message should name a feature."""


def prefix(table: str) -> str:
    """Returns how a message about this table or feature begins."""
    kind = "Feature" if isinstance(table, FeatureName) else "Table"
    return f"{kind} '{table}': " if table else ""


class Check(NamedTuple):
    """A boolean scalar that must be true, with the message for when it is not."""

    holds: tf.Tensor
    # Is computed only once some check has failed, which may be another one than this.
    message: Callable[[], Sequence[Part]]

    def text(self) -> tf.Tensor:
        def as_text(part: Part) -> Part:
            is_text = isinstance(part, str) or part.dtype == tf.string
            return part if is_text else tf.strings.format("{}", [part])

        return tf.strings.join([as_text(part) for part in self.message()])


def all_hold(checks: Sequence[Check]) -> tf.Tensor:
    return tf.reduce_all(tf.stack([True, *(check.holds for check in checks)]))


def first_message(checks: Sequence[Check]) -> tf.Tensor:
    text = tf.constant("")
    for check in reversed(checks):
        text = tf.where(check.holds, text, check.text())
    return text


def enforce(checks: Sequence[Check]) -> list[tf.Tensor]:
    """Raises `InvalidArgumentError` if one fails. Returns what later writes must wait for."""
    if not checks or compiling_with_xla():
        return []
    if tf.executing_eagerly():
        for check in checks:
            if not check.holds:
                raise tf.errors.InvalidArgumentError(None, None, check.text().numpy().decode())
        return []

    holds = all_hold(checks)

    def fail() -> tf.Tensor:
        # The op would put a backslash before each quote.
        unquoted = tf.strings.regex_replace(first_message(checks), "['\"]", "")
        # `tf.vectorized_map` runs both branches, so the condition cannot be a plain False.
        with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[unquoted])]):
            return tf.constant(False)

    return [tf.cond(holds, lambda: tf.constant(True), fail)]


def once_held(checks: Sequence[Check], ids: tf.Tensor, to_host: bool = True) -> tf.Tensor:
    """Returns the ids again, so that they exist only once the checks have passed."""
    if not checks:
        return ids
    with on_host(to_host), tf.control_dependencies(enforce(checks)):
        return tf.identity(ids)


def check_ids(good: tf.Tensor, ids: tf.Tensor, table: str, message: Sequence[Part]) -> Check:
    """Returns the check that all ids are `good`. Its message names the first that is not."""

    def naming_the_id() -> list[Part]:
        position = tf.argmin(tf.concat([good, [True]], 0))
        bad = tf.gather(tf.concat([ids, tf.zeros([1], ids.dtype)], 0), position)
        return [prefix(table), "id ", bad, " (at position ", position, ") ", *message]

    return Check(tf.reduce_all(good), naming_the_id)


def check_exact(ids: tf.Tensor, table: str) -> tuple[tf.Tensor | None, list[Check]]:
    """For floats, returns which of the flattened ids are exact, and the check that all are."""
    if not ids.dtype.is_floating:
        return None, []
    bits = EXACT_BITS[ids.dtype]
    ids = tf.reshape(tf.cast(ids, tf.float64) if bits < 24 else ids, [-1])
    exact = tf.equal(tf.floor(ids), ids) & (tf.abs(ids) < 2.0**bits)
    message = (
        f"is a float that is not a whole number below 2^{bits}, so it may have been rounded. "
        'Pass integers, and give keras.Input the argument dtype="int64".'
    )
    return exact, [check_ids(exact, ids, table, [message])]


def in_range(ids: tf.Tensor, rows: int | tf.Tensor) -> tf.Tensor:
    """Returns which ids are from 0 up to `rows`. Negative `rows` means no upper limit."""
    ids = tf.cast(ids, tf.int64)
    below = ids < rows if isinstance(rows, int) and rows >= 0 else (ids < rows) | (rows < 0)
    return (ids >= 0) & below


def outside(rows: int | tf.Tensor) -> list[Part]:
    """Returns the end of the message about an id that is not `in_range`."""
    if isinstance(rows, int) and rows < 0:
        return ["is negative. Map the ids into range."]
    limit = str(rows) if isinstance(rows, int) else rows
    return ["is outside [0, ", limit, "). Map the ids into range, or make the table larger."]


def standardize(
    gradient: Gradient,
    shape: tf.TensorShape,
    table: str,
    dtype: tf.DType | None = None,
    id_dtype: tf.DType = tf.int64,
) -> Gradient:
    """Converts a gradient to tensors, and refuses one whose type or known shape cannot fit.

    The values are cast to `dtype`, if that is given. Ids are integers, or else of `id_dtype`.
    """

    def refuse(cause: str) -> ValueError:
        return ValueError(prefix(table) + cause)

    sparse = isinstance(gradient, tf.IndexedSlices)
    values = tf.convert_to_tensor(gradient.values if sparse else gradient)
    if not values.dtype.is_floating:
        raise refuse(f"the gradient must have a float dtype, but has {values.dtype.name}.")
    values = tf.cast(values, dtype or values.dtype)
    misfit = "".join(_misfit(str(values.shape), shape))
    if not sparse:
        if not values.shape.is_compatible_with(shape):
            raise refuse(misfit)
        return values

    ids = tf.convert_to_tensor(gradient.indices)
    if not ids.dtype.is_integer and ids.dtype != id_dtype:
        raise refuse(f"ids must have an integer dtype, but have {ids.dtype.name}.")
    if ids.shape.rank not in (None, 1):
        raise refuse(f"ids must be a vector, but have shape {ids.shape}.")
    if shape.rank == 0:
        raise refuse("the variable is a scalar, which has no rows to update.")
    if values.shape.rank == 0 or not values.shape[:1].is_compatible_with(ids.shape):
        raise refuse(f"{_ONE_ROW_EACH}{values.shape} for ids of shape {ids.shape}.")
    if not values.shape[1:].is_compatible_with(shape[1:]):
        raise refuse(misfit)
    if ids.dtype not in (tf.int32, tf.int64, id_dtype):
        ids = tf.cast(ids, tf.int64)
    return tf.IndexedSlices(values, ids, gradient.dense_shape)


def check_slices(slices: tf.IndexedSlices, rows: int | tf.Tensor | None, table: str) -> list[Check]:
    """Returns the checks that each id has one row, and is below `rows` unless that is None."""
    if Picked.behind(slices, rows):
        return []
    ids, values = slices.indices, slices.values
    checks = []
    if rows is not None:
        with on_host():
            flat = tf.reshape(ids, [-1])
            checks.append(check_ids(in_range(flat, rows), flat, table, outside(rows)))
    known = ids.shape.is_fully_defined() and values.shape[:1].is_fully_defined()
    if not known:
        of_values, of_ids = tf.shape(values), tf.shape(ids)  # so that only these go to the host
        with on_host():
            fits = tf.equal(tf.reduce_sum(of_values[:1]), tf.reduce_prod(of_ids))
            fits &= tf.equal(tf.size(of_ids), 1) & (tf.size(of_values) > 0)
        start = prefix(table) + _ONE_ROW_EACH
        checks.append(Check(fits, lambda: [start, of_values, " for ids of shape ", of_ids]))
    return checks


def check_gradient(gradient: Gradient, shape: tf.TensorShape, table: str) -> list[Check]:
    """Returns the checks of what `standardize` could not know before the graph runs."""
    sparse = isinstance(gradient, tf.IndexedSlices)
    values, first = (gradient.values, 1) if sparse else (gradient, 0)
    checks = check_slices(gradient, shape[0], table) if sparse else []
    if not values.shape[first:].is_fully_defined() and not compiling_with_xla():
        # TensorFlow would infer the shape from the ops that later use it, and fold its check away.
        given, expected = tf.shape(opaque(values), tf.int64), shape[first:].as_list()
        with on_host():
            padded = tf.pad(given[first:], [[0, len(expected)]])
            fits = tf.reduce_all(tf.equal(padded[: len(expected)], tf.constant(expected, tf.int64)))
            fits &= tf.equal(tf.size(given), shape.rank)
        checks.append(Check(fits, lambda: [prefix(table), *_misfit(given, shape)]))
    return checks
