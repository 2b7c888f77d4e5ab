"""The serving forms of a dynamic table: its held keys, which stock ops search, and their rows."""

import secrets
from collections.abc import Mapping
from functools import partial

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.compat.tf.hash_table import HashTable
from tf_sparse.ops import checks
from tf_sparse.ops.host import HOST
from tf_sparse.serving.arrays import ServedArray, scatter
from tf_sparse.serving.encodings import Encoding
from tf_sparse.serving.report import TableReport
from tf_sparse.tables.keyed.span import KeyedSpan


class KeyedArray(ServedArray):
    """The keys ascend, and the nth has the nth row. One more row has zeros, for any other key."""

    _BYTES_A_KEY = 8

    def fill(self) -> list[TableReport]:
        (source,) = self.sources
        assert isinstance(source.span, KeyedSpan)
        keys = source.span.list_ids(source.stack.topology.processes)
        self.size = len(keys)
        self._allocate(len(keys) + 1)
        if self.parts:
            keys = self._create_index(keys)
            spare = self.encoding.encode(np.zeros([1, self.encoding.width], np.float32))
            self._write(len(keys), range(1), spare)
        error = source.read(keys, self.encoding, partial(self._write, 0))
        size = len(keys) * (self.encoding.row_bytes + self._BYTES_A_KEY)
        return [TableReport(source.name, self.encoding.name, len(keys), size, error)]

    def _create_index(self, keys: np.ndarray) -> np.ndarray:
        """Takes the keys in ascending order, and returns them in the order of their rows."""
        self._keys = self._new(np.append(keys, tf.int64.max), False)  # which ends every search
        return keys

    def _rows_of(self, keys: tf.Tensor) -> tf.Tensor:
        # Once anything has gathered from the variable itself, each read of it would be a copy.
        held = self._keys.read_value()
        places = tf.searchsorted(held, keys, out_type=tf.int64)
        return tf.where(tf.equal(tf.gather(held, places), keys), places, self.size)

    def read(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Takes keys."""
        return super().read(self._rows_of(rows) if self.parts else rows)


class ChangingKeyedArray(KeyedArray):
    """The same for an updatable export, where a change file costs only the keys that it names.

    A key of the export keeps its row until it is dropped. Then both are erased, and the row is
    never used again, so no lookup can read another key's. Keys that come later live in a hash
    table, with their rows. Thus no variable changes its shape, as `TFSMLayer` requires.

    A key could not be erased from a sorted array, so they are in order of their hashes' buckets.
    If the buckets hold [7, 2], [] and [5], the keys are [7, 2, 5] and the starts [0, 2, 2]. A
    search compares as many keys from its bucket's start as the largest bucket has.
    """

    _BYTES_A_KEY = 16

    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding, tracked=True)
        (part,) = encoding.parts
        self._later = _LaterRows(part)

    def _create_index(self, keys: np.ndarray) -> np.ndarray:
        # It marks an erased key. It also salts the hash, so that no choice of ids fills one bucket.
        self._blank = secrets.randbits(63)
        while self._blank in keys:
            self._blank = secrets.randbits(63)
        with tf.device(HOST):
            buckets = self._buckets_of(tf.constant(keys)).numpy()
        keys, counts = keys[buckets.argsort()], np.bincount(buckets, minlength=self.size + 1)
        self._window = max(int(counts.max()), 1)
        self._starts = self._new(counts.cumsum() - counts, False)
        self._keys = self._new(np.append(keys, [self._blank] * self._window), False)
        return keys

    def _buckets_of(self, keys: tf.Tensor) -> tf.Tensor:
        hashes = tf.fingerprint(tf.bitwise.bitwise_xor(keys, tf.constant(self._blank, tf.int64)))
        return tf.bitcast(hashes, tf.int64) % (self.size + 1)

    def _rows_of(self, keys: tf.Tensor) -> tf.Tensor:
        starts = self._starts.sparse_read(self._buckets_of(keys))
        places = starts[:, None] + np.arange(self._window)
        matches = tf.equal(self._keys.sparse_read(places), keys[:, None])
        found = tf.reduce_min(tf.where(matches, places, self.size), 1)
        return tf.where(tf.not_equal(keys, self._blank), found, self.size)

    def read(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Takes keys. The first trace reads the hash table too, so that the export saves it."""
        if not self.parts:
            return self.encoding.decode([self._later.read(rows)]), None
        keys, rows = rows, self._rows_of(rows)
        others = tf.where(tf.equal(rows, self.size))
        stored = tf.tensor_scatter_nd_update(
            self.parts[0].sparse_read(rows), others, self._later.read(tf.gather_nd(keys, others))
        )
        return self.encoding.decode([stored]), None

    def change_specs(self) -> dict[str, tf.TensorSpec]:
        return {**super().change_specs(), "dropped": tf.TensorSpec([None], tf.int64)}

    def conditions(self, changes: Mapping[str, tf.Tensor]) -> list[checks.Check]:
        return []

    def apply(self, changes: Mapping[str, tf.Tensor]) -> tf.Operation:
        """If this fails half way it can be run again, because a row is erased before its key."""
        (stored,), dropped, keys = self.parts, changes["dropped"], changes["ids"]
        gone, rows = self._rows_of(dropped), self._rows_of(keys)
        gone, exported = gone[gone < self.size], rows < self.size
        zeros = tf.zeros([tf.size(gone), stored.shape[1]], stored.dtype)  # in every encoding
        with tf.control_dependencies([scatter(stored, gone, zeros)]):
            erased = scatter(self._keys, gone, tf.zeros_like(gone) + self._blank)
        return tf.group(
            erased,
            self._later.remove(dropped),
            scatter(stored, rows[exported], changes["rows"][exported]),
            self._later.write(keys[~exported], changes["rows"][~exported]),
        )


class _LaterRows:
    """Encoded rows by key, in a hash table. That has no small dtypes, so it holds their bytes."""

    def __init__(self, part: tf.TensorSpec) -> None:
        self._dtype, self._width = part.dtype, part.shape[0]
        self._in_a_word = tf.int32.size // part.dtype.size
        self._words = -(-self._width // self._in_a_word)
        self._table = create_plainly(partial(HashTable, self._words), HOST)

    def read(self, keys: tf.Tensor) -> tf.Tensor:
        """A key that it lacks reads zeros."""
        values = tf.bitcast(self._table.find(keys), self._dtype)
        return tf.reshape(values, [-1, self._words * self._in_a_word])[:, : self._width]

    def write(self, keys: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        if self._in_a_word > 1:
            rows = tf.pad(rows, [[0, 0], [0, -self._width % self._in_a_word]])
            rows = tf.reshape(rows, [-1, self._words, self._in_a_word])
        return self._table.insert(keys, tf.bitcast(rows, tf.int32))

    def remove(self, keys: tf.Tensor) -> tf.Operation:
        return self._table.remove(keys)
