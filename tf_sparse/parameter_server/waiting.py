"""Where a server keeps one variable's share of the pushes that wait to be applied together."""

import tensorflow as tf

from tf_sparse.ops import rows
from tf_sparse.ops.merge import Merged
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.step.options.accumulation import Accumulator
from tf_sparse.step.plan import Target
from tf_sparse.transport.messages import Update

_MODE = Mode(BackEnd.KERNEL)  # a push is never compiled with XLA


class Slices:
    """Keeps each push's rows of a shard as they came, so that nothing has the table's size."""

    def __init__(self, target: Target, pushes: int, duplicates: str) -> None:
        self._target = target
        dtype = rows.compute_dtype(target.variable.dtype)
        self._fields = [(target.id_dtype, ()), (dtype, tuple(target.variable.shape[1:]))]
        if target.needs_occurrences(duplicates == "mean"):
            self._fields.append((tf.int64, ()))
        self._lists = [
            tf.Variable(
                tf.raw_ops.TensorListReserve(
                    element_shape=[-1, *shape], num_elements=pushes, element_dtype=dtype
                ),
                trainable=False,
                shape=[],
            )
            for dtype, shape in self._fields
        ]

    def put(self, place: tf.Tensor, update: Update[Target] | None) -> tf.Operation:
        """Keeps one push's update, or None, in place of whatever an earlier one left there."""
        if update is None:
            items = [tf.zeros([0, *shape], dtype) for dtype, shape in self._fields]
        else:
            items = [update.gradient.indices, update.gradient.values, update.occurrences]
        written = []
        for held, item in zip(self._lists, items, strict=False):
            longer = tf.raw_ops.TensorListSetItem(input_handle=held, index=place, item=item)
            written.append(held.assign(longer, read_value=False))
        return tf.group(written)

    def take(self, last: Update[Target] | None) -> Update[Target]:
        """Returns the rows of all the pushes, one after another."""
        ids, values, *counts = (
            rows.concatenated(held, dtype, [-1, *shape])
            for held, (dtype, shape) in zip(self._lists, self._fields, strict=True)
        )
        values.set_shape([None, *self._target.variable.shape[1:]])
        slices, occurrences = tf.IndexedSlices(values, ids), counts[0] if counts else None
        return Update(self._target, slices, occurrences, checked=True)


class Sum:
    """Adds up the pushes for any other variable, which each push reads whole anyway."""

    def __init__(self, target: Target, duplicates: str) -> None:
        self._target, self._duplicates = target, duplicates
        shape, dtype = target.variable.shape, rows.compute_dtype(target.variable.dtype)
        self._accumulator = Accumulator(
            tf.Variable(tf.zeros(shape, dtype), trainable=False),
            tf.Variable(tf.zeros(shape[:1], tf.int64), trainable=False),
            listed=False,
        )

    def put(self, place: tf.Tensor, update: Update[Target] | None) -> tf.Operation:
        if update is None:
            return tf.no_op()
        if (ids := rows.ids_of(update.gradient)) is None:
            return self._accumulator.add(update.gradient, _MODE)
        counts = tf.ones_like(ids) if update.occurrences is None else update.occurrences
        return self._accumulator.add(Merged(ids, update.gradient.values, counts), _MODE)

    def take(self, last: Update[Target] | None) -> Update[Target]:
        """Returns the sum and clears it. The sum is dense if the `last` push was, or a scalar."""
        dense = last is not None and rows.ids_of(last.gradient) is None
        dense |= self._target.variable.shape.rank == 0  # it has no rows to say if it had a gradient
        total = self._accumulator.take(dense, self._duplicates, _MODE)
        return Update(self._target, total, checked=True)
