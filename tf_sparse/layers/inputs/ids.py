"""Converts ids as people have them to int64, and says what must hold of them."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse.arguments import is_integer, is_real
from tf_sparse.layers.dynamic_table import DynamicTable
from tf_sparse.layers.table import Table
from tf_sparse.ops import checks, keys
from tf_sparse.ops.back_end import BackEnd

# From 2 ** bits on, a neighbouring id may already have been rounded onto the value.
_EXACT_BITS = {tf.float64: 53, tf.float32: 24, tf.float16: 11, tf.bfloat16: 8}
_FOR_STRINGS = "For strings, use tf_sparse.DynamicEmbedding, or put a StringLookup layer first."


class FlatIds(NamedTuple):
    ids: tf.Tensor  # a vector
    present: tf.Tensor | None  # which of them are to be read; None for all
    refused: tf.Tensor | None  # under XLA, which would have raised
    conditions: list[checks.Check]  # to be enforced before the rows are read

    def without_zeros(self) -> "FlatIds":
        """Marks the id 0 as padding."""
        given = True if self.present is None else self.present
        return self._replace(present=(self.ids != 0) & given)


def as_tensor(ids: Any, table: str, options: Table) -> Any:
    """Converts lists and arrays without Keras's narrowing to 32 bits."""
    if not isinstance(
        ids, list | tuple | range | int | float | str | bytes | np.ndarray | np.generic
    ):
        return ids
    try:
        array = np.asarray(ids)
    except ValueError:
        raise ValueError(
            f"{checks.prefix(table)}the lists of ids differ in length. Pad them, or pass a "
            "tf.RaggedTensor."
        ) from None
    # NumPy makes floats of a list that has integers on both sides of 2^63.
    doubtful = "OSUT" if isinstance(ids, np.ndarray | np.generic) else "OSUTf"
    if isinstance(options, DynamicTable) and array.dtype.kind in doubtful:
        return _keys_of_objects(np.array(ids, object), table)
    if array.dtype.kind not in "OSUT":
        return tf.convert_to_tensor(array)
    raise TypeError(
        f"{checks.prefix(table)}ids must be integers that fit in 64 bits, but NumPy reads them as "
        f"{array.dtype}. {_FOR_STRINGS}"
    )


def _keys_of_objects(objects: np.ndarray, table: str) -> tf.Tensor:
    values = objects.ravel().tolist()
    if all(is_integer(value) and -(2**63) <= value < 2**64 for value in values):
        bits = np.array([int(value) % 2**64 for value in values], np.uint64)
        return tf.convert_to_tensor(bits.view(np.int64).reshape(objects.shape))
    if all(isinstance(value, str | bytes) for value in values):
        return tf.reshape(tf.constant(values, tf.string), objects.shape)
    if all(is_real(value) for value in values):
        return tf.convert_to_tensor(objects.astype(np.float64))
    raise TypeError(
        f"{checks.prefix(table)}keys must be all strings, or all integers that fit in 64 bits. "
        'A missing value must be filled in, for example with "" or 0.'
    )


def check_dtype(dtype: tf.DType | str, table: str, options: Table) -> None:
    dtype = tf.as_dtype(dtype)
    dynamic = isinstance(options, DynamicTable)
    if not (dtype.is_integer or dtype in _EXACT_BITS or (dynamic and dtype == tf.string)):
        expected, remedy = ("integers or strings", "") if dynamic else ("integers", _FOR_STRINGS)
        cause = f"ids must be {expected}, but have dtype {dtype.name}. {remedy}"
        raise TypeError(checks.prefix(table) + cause.rstrip())


def check_exact(ids: tf.Tensor, table: str) -> tuple[tf.Tensor | None, list[checks.Check]]:
    """For floats, returns which of the flattened ids are exact, and the condition that all are."""
    if not ids.dtype.is_floating:
        return None, []
    bits = _EXACT_BITS[ids.dtype]
    ids = tf.reshape(tf.cast(ids, tf.float64) if bits < 24 else ids, [-1])
    exact = tf.equal(tf.floor(ids), ids) & (tf.abs(ids) < 2.0**bits)
    complaint = (
        f"is a float that is not a whole number below 2^{bits}, so it may have been rounded. "
        'Pass integers, and give keras.Input the argument dtype="int64".'
    )
    return exact, [checks.check_ids(exact, ids, table, [complaint])]


def flatten_keys(ids: tf.Tensor, drops_zero: bool, table: str) -> FlatIds:
    """`flatten` for a dynamic table, where every value is a key but padding."""
    conditions, ids = check_exact(ids, table)[1], tf.reshape(ids, [-1])
    present = tf.not_equal(ids, tf.zeros([], ids.dtype)) if drops_zero else None
    numbers = keys.of_strings(ids) if ids.dtype == tf.string else tf.cast(ids, tf.int64)
    return FlatIds(numbers, present, None, conditions)


def flatten(
    ids: tf.Tensor, rows: int | tf.Tensor, out_of_range: str, table: str, back_end: BackEnd
) -> FlatIds:
    """This is the rule for ids. TfSparsePackBags, in cc/cpu/pack_bags.cc, is its fused form."""
    exact, conditions = check_exact(ids, table)
    ids = tf.reshape(ids, [-1])
    numbers = tf.cast(ids, tf.int64)
    present = checks.in_range(numbers, rows)
    accepted = present if out_of_range == "error" else tf.ones_like(present)
    if exact is not None:
        accepted &= exact
    if back_end is BackEnd.XLA:
        return FlatIds(numbers, present & accepted, ~accepted, [])
    if out_of_range == "zeros":
        return FlatIds(numbers, present, None, conditions)
    remedy = [*checks.outside(rows), ' To read zeros, set out_of_range="zeros".']
    return FlatIds(
        numbers,
        None,
        None,
        [*conditions, checks.check_ids(present, ids if exact is None else numbers, table, remedy)],
    )
