"""The serving form of a dynamic table: its held keys in order, which a stock op searches."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import tensorflow as tf

from tf_sparse.serving.arrays import ServedArray, scatter
from tf_sparse.serving.encodings import Encoding
from tf_sparse.serving.report import TableReport
from tf_sparse.storage.keyed_span import KeyedSpan

# TensorFlow slices a matrix without a copy only if its rows are multiples of 64 bytes long.
_ALIGNED = 8
_NO_ROW = -1


class KeyedArray(ServedArray):
    """The nth key has the nth row. One more, the largest int64, ends every search and has zeros."""

    _GROWS = False
    _BYTES_A_KEY = 8

    def fill(self) -> list[TableReport]:
        (source,) = self.sources
        assert isinstance(source.span, KeyedSpan)
        keys = source.span.keys(source.stack.processes.add_up)
        self.size = len(keys)
        self._allocate(len(keys) + 1, self._GROWS)
        if self.parts:
            self._create_index(keys)
            spare = self.encoding.encode(np.zeros([1, self.encoding.width], np.float32))
            self._write(len(keys), range(1), spare)
        error = source.read(keys, self.encoding, partial(self._write, 0))
        size = len(keys) * (self.encoding.row_bytes + self._BYTES_A_KEY)
        return [TableReport(source.name, self.encoding.name, len(keys), size, error)]

    def _create_index(self, keys: np.ndarray) -> None:
        self._index = self._new(np.append(keys, tf.int64.max), [len(keys) + 1], False)

    def read(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Takes keys."""
        return self._read_keys(rows) if self.parts else super().read(rows)

    def _read_keys(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        # Once anything has gathered from the variable itself, each read of it would be a copy.
        held = self._index.read_value()
        places = tf.searchsorted(held, keys, out_type=tf.int64)
        return super().read(tf.where(tf.equal(tf.gather(held, places), keys), places, self.size))


class ChangingKeyedArray(KeyedArray):
    """The same for an updatable export, where a key keeps its row while others come and go.

    The index has the keys above their rows' numbers, and an update replaces it whole. A lookup may
    hold the older index while a dropped key's row goes to a new key. So each row records the number
    of the change file that gave it away, before it is written. A lookup reads that after the row,
    and takes a row that is newer than itself for absent: which its key then is.
    """

    _GROWS = True
    _BYTES_A_KEY = 20

    def __init__(self, encoding: Encoding, history: tf.Variable) -> None:
        """`history` has an entry for the export, and one for each change file that is complete."""
        super().__init__(encoding, tracked=True)
        self._history = history

    def _create_index(self, keys: np.ndarray) -> None:
        self._index = self._new(
            lambda: _index_of(keys, tf.range(len(keys), dtype=tf.int64)), [2, None], False
        )
        self._given_by = self._new(np.zeros(len(keys) + 1, np.int32), [None], False)

    def _read_keys(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        next_file = tf.size(self._history.read_value())
        with tf.control_dependencies([next_file]):
            rows = _rows_of(self._index.read_value(), keys)
        held, rows = rows != _NO_ROW, tf.maximum(rows, 0)
        stored = self.parts[0].sparse_read(rows)
        with tf.control_dependencies([stored]):
            held &= self._given_by.sparse_read(rows) < next_file
        return self.encoding.decode([stored]), held

    def change_specs(self) -> dict[str, tf.TensorSpec]:
        return {**super().change_specs(), "dropped": tf.TensorSpec([None], tf.int64)}

    def apply(self, changes: Mapping[str, tf.Tensor]) -> tf.Operation:
        """The function orders the ops on each variable. If it fails, it can be run again."""
        index, keys, number = self._index.read_value(), changes["ids"], tf.size(self._history)
        rows = _rows_of(index, keys)
        is_new = tf.equal(rows, _NO_ROW)
        new_keys = tf.boolean_mask(keys, is_new)

        dropped = _rows_of(index, changes["dropped"])
        kept = tf.boolean_mask(index, index[1] != _NO_ROW, axis=1)
        room = tf.size(self._given_by, tf.int64)
        in_use = tf.tensor_scatter_nd_update(
            tf.scatter_nd(kept[1, :, None], tf.ones_like(kept[1], tf.int32), [room]),
            dropped[dropped != _NO_ROW][:, None],
            tf.zeros_like(dropped[dropped != _NO_ROW], tf.int32),
        )
        kept = tf.boolean_mask(kept, tf.gather(in_use, kept[1]) > 0, axis=1)
        wanted = tf.size(new_keys, tf.int64)
        free = tf.concat([tf.where(tf.equal(in_use, 0))[:, 0], room + tf.range(wanted)], 0)[:wanted]

        needed = tf.size(kept[0], tf.int64) + wanted
        grown = tf.cond(needed > room, partial(self._grow, needed + needed // 8), tf.no_op)
        with tf.control_dependencies([grown]):
            marked = scatter(self._given_by, free, tf.fill([wanted], number))
        with tf.control_dependencies([marked]):
            rows = tf.tensor_scatter_nd_update(rows, tf.where(is_new), free)
            written = scatter(self.parts[0], rows, changes["rows"])
        with tf.control_dependencies([written]):
            merged = _merged(kept, tf.stack([new_keys, free]))
            return self._index.assign(_index_of(*tf.unstack(merged, 2)), read_value=False)

    def _grow(self, room: tf.Tensor) -> tf.Operation:
        """The new rows are copies of the last, and no key leads to them."""
        grown: list[tf.Operation] = []
        for variable in (self.parts[0], self._given_by):  # the second says how many there are
            last = tf.raw_ops.VariableShape(input=variable.handle, out_type=tf.int64)[0] - 1
            with tf.control_dependencies(grown):
                longer = variable.sparse_read(tf.minimum(tf.range(room), last))
            grown = [variable.assign(longer, read_value=False)]
        return tf.group(grown)


def _index_of(keys: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    padding = [_ALIGNED - tf.size(keys) % _ALIGNED]
    ends = (tf.fill(padding, tf.constant(value, tf.int64)) for value in (tf.int64.max, _NO_ROW))
    return tf.reshape(tf.concat([keys, next(ends), rows, next(ends)], 0), [2, -1])


def _rows_of(index: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    places = tf.searchsorted(index[:1], keys[None], out_type=tf.int64)[0]
    found, rows = tf.unstack(tf.gather(index, places, axis=1), 2)
    return tf.where(tf.equal(found, keys), rows, tf.constant(_NO_ROW, tf.int64))


def _merged(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Both have distinct ascending keys in their first rows, and so has the result."""
    both = tf.concat([old, new], 1)
    places = tf.concat(
        [
            tf.range(tf.size(own[0]))
            + tf.searchsorted(tf.concat([other[0], [tf.int64.max]], 0), own[0])
            for own, other in ((old, new), (new, old))
        ],
        0,
    )
    return tf.gather(both, tf.math.invert_permutation(places), axis=1)
