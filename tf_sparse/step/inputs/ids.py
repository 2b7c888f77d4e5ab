"""Converts ids as people have them to int64, and says what must hold of them."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.ops import checks, keys
from tf_sparse.ops.mode import BackEnd
from tf_sparse.step.inputs import conversion
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.keyed.table import DynamicTable

# From 2 ** bits on, a neighbouring id may already have been rounded onto the value.
_EXACT_BITS = {tf.float64: 53, tf.float32: 24, tf.float16: 11, tf.bfloat16: 8}


class FlatIds(NamedTuple):
    ids: tf.Tensor  # a vector
    present: tf.Tensor | None  # which of them are to be read; None for all
    refused: tf.Tensor | None  # under XLA, which would have raised
    conditions: list[checks.Check]  # to be enforced before the rows are read

    def without_zeros(self) -> "FlatIds":
        """Marks the id 0 as padding."""
        given = True if self.present is None else self.present
        return self._replace(present=(self.ids != 0) & given)


def as_tensor(ids: Any, table: str, options: Table, any_order: bool = False) -> Any:
    """Converts ids in any container, without Keras's narrowing to 32 bits.

    A set is refused, unless the caller takes the ids in `any_order`.
    """
    if any_order and isinstance(ids, set | frozenset):
        ids = list(ids)
    return conversion.to_tensor(ids, table, isinstance(options, DynamicTable))


def check_dtype(dtype: tf.DType | str, table: str, options: Table) -> None:
    dtype = tf.as_dtype(dtype)
    dynamic = isinstance(options, DynamicTable)
    if not (dtype.is_integer or dtype in _EXACT_BITS or (dynamic and dtype == tf.string)):
        expected = "integers or strings" if dynamic else "integers"
        remedy = "" if dynamic else conversion.FOR_STRINGS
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
