"""The served forms of a dynamic table: its held keys, which stock ops search, and their rows."""

import secrets
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.cluster.processes import Processes
from tf_sparse.compat.tf.hash_table import HashTable
from tf_sparse.ops import checks
from tf_sparse.ops.host import HOST
from tf_sparse.ops.search import Blocks, ascending
from tf_sparse.tables.encodings import Encoding
from tf_sparse.tables.fingerprints import gather_hashes, hash_shard
from tf_sparse.tables.keyed import strings
from tf_sparse.tables.keyed.index import KEY, PLACE, RECORD_FIELDS
from tf_sparse.tables.pieces import piece_length
from tf_sparse.tables.served import ServedArray, scatter
from tf_sparse.tables.span import Span

if TYPE_CHECKING:
    from tf_sparse.tables.keyed.span import KeyedSpan


class KeyedArray(ServedArray):
    """One table's keys in ascending order, their rows, and a row of zeros for any other key."""

    may_be_shared = False
    index_bytes = 8

    def __init__(self, encoding: Encoding, tracked: bool, keeps_strings: bool) -> None:
        super().__init__(encoding, tracked)
        self._keeps_strings = keeps_strings

    @cached_property
    def _strings(self) -> HashTable:
        return self._create_table(tf.string)

    def _create_table(self, dtype: tf.DType) -> HashTable:
        self.resources.append(create_plainly(partial(HashTable, dtype=dtype), HOST))
        return self.resources[-1]

    def allocate(self, processes: Processes, trainable: bool) -> dict[Span, range | np.ndarray]:
        (span,) = self.starts
        keys = np.asarray(span.list_ids(processes))
        self.size = len(keys)
        self._create_parts(self.size + 1, processes, trainable)
        if self._keeps_strings:
            self._fill_strings(cast("KeyedSpan", span), keys, processes)
        if processes.is_chief:
            keys = self._create_index(keys)
            spare = self.encoding.encode(np.zeros([1, self.encoding.width], np.float32))
            self.write(self.size, range(1), spare)
        return {span: keys}

    def _fill_strings(self, span: "KeyedSpan", keys: np.ndarray, processes: Processes) -> None:
        table, start = self._strings, 0
        for piece in span.strings_of(keys, processes):
            with tf.device(HOST):
                table.insert(
                    keys[start : (start := start + len(piece))], tf.constant(piece, tf.string)
                )
            self.other_bytes += sum(map(len, piece))

    def release(self) -> None:
        super().release()
        for table in self.resources:
            with tf.device(HOST):
                table.remove(table.keys())

    def _create_index(self, keys: np.ndarray) -> np.ndarray:
        """Takes the keys in ascending order, and returns them in the order of their rows."""
        self._keys = self._create_variable(np.append(keys, tf.int64.max))  # which ends every search
        return keys

    def _rows_of(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns each key's row, which is the last one for a key that is not there."""
        # Once anything has gathered from the variable itself, each read of it would be a copy.
        held = self._keys.read_value()
        places = tf.searchsorted(held, keys, out_type=tf.int64)
        return tf.where(tf.equal(tf.gather(held, places), keys), places, self.size)

    def read(self, keys: tf.Tensor) -> tf.Tensor:
        return super().read(self._rows_of(keys) if self.parts else keys)

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        return self._rows_of(keys) < self.size if self.parts else tf.zeros_like(keys, tf.bool)

    def strings(self, keys: tf.Tensor) -> tf.Tensor:
        return self._strings.find(keys)

    def list_ids(self) -> tf.Tensor:
        return self._keys.read_value()[:-1] if self.parts else tf.zeros([0], tf.int64)

    def blocks(self, span: Span, first_id: int) -> list[Blocks]:
        return [Blocks(self.size, self._read_block)] if self.parts else []

    def _read_block(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(self._keys.read_value(), rows), ServedArray.read(self, rows)


class ChangingKeyedArray(KeyedArray):
    """The form in an updatable export, where a change file costs only the keys that it names.

    A key of the export keeps its row until it is dropped. Then both are erased, and the row is
    never used again, so no lookup can read another key's. Keys that come later live in a hash
    table, with their rows. Thus no variable changes its shape, as `TFSMLayer` requires.

    A key could not be erased from a sorted array, so they are in order of their hashes' buckets.
    If the buckets hold [7, 2], [] and [5], the keys are [7, 2, 5] and the starts [0, 2, 2]. A
    search compares as many keys from its bucket's start as the largest bucket has.
    """

    index_bytes = 16

    @cached_property
    def _later(self) -> "_LaterRows":
        later = _LaterRows(self.encoding.parts[0])
        self.resources.append(later.table)
        return later

    @cached_property
    def _later_keys(self) -> HashTable:
        """The later keys again, if an endpoint asks for them. Listing `_later` copies its rows."""
        return self._create_table(tf.int32)

    def _create_index(self, keys: np.ndarray) -> np.ndarray:
        # The blank marks an erased key. It also salts the hash, so no choice of ids fills a bucket.
        self._blank = secrets.randbits(63)
        while self._blank in keys:
            self._blank = secrets.randbits(63)
        with tf.device(HOST):
            buckets = self._buckets_of(tf.constant(keys)).numpy()
        keys, counts = keys[buckets.argsort()], np.bincount(buckets, minlength=self.size + 1)
        self._window = max(int(counts.max()), 1)
        self._starts = self._create_variable(counts.cumsum() - counts)
        self._keys = self._create_variable(np.append(keys, [self._blank] * self._window))
        _ = self._later  # which `update` writes, whether or not an endpoint reads it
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

    def fingerprints(self, span: Span, processes: Processes) -> np.ndarray:
        """Returns a row of hashes and a row of keys. A key's column follows from its place."""
        span = cast("KeyedSpan", span)
        hashes = {shard: _hashes_and_keys(span, shard) for shard in span.local_shards}
        lengths = [hashes[shard].shape[1] if shard in hashes else 0 for shard in span.owners]
        lengths = processes.add_up(tf.constant(lengths, tf.int64)).numpy().tolist()
        # The shards take turns, so that a key keeps its column when another shard grows.
        ways = len(span.owners)
        columns = {shard: range(i, ways * lengths[i], ways) for i, shard in enumerate(span.owners)}
        return gather_hashes(span, hashes, columns, (2, ways * max(lengths)), processes)

    def changes(
        self, span: Span, shipped: np.ndarray, current: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Lists the keys that are new or have another row, and those that are gone, ascending.

        Most keys are still in their column, and only the others are sorted.
        """
        common = min(shipped.shape[1], current.shape[1])
        moved = np.flatnonzero((shipped[:, :common] != current[:, :common]).any(0))
        sides = (np.hstack([side[:, moved], side[:, common:]]) for side in (shipped, current))
        (old_hashes, old), (new_hashes, new) = (side[:, side[0] != 0] for side in sides)
        both, in_old, in_new = np.intersect1d(old, new, assume_unique=True, return_indices=True)
        same = both[old_hashes[in_old] == new_hashes[in_new]]
        keys = np.sort(np.setdiff1d(new, same, assume_unique=True))
        return keys, {"dropped": np.sort(np.setdiff1d(old, both, assume_unique=True)), "ids": keys}

    def details(self, span: Span, ids: np.ndarray, processes: Processes) -> dict[str, np.ndarray]:
        if not self._keeps_strings:
            return {}
        packed = strings.packed(cast("KeyedSpan", span).strings_of(ids, processes))
        return dict(zip(strings.ENTRIES, packed, strict=True))

    def contains(self, keys: tf.Tensor) -> tf.Tensor:
        return super().contains(keys) | (self._later_keys.find(keys) > 0)

    def list_ids(self) -> tf.Tensor:
        keys = self._later_keys.keys()
        if self.parts:
            exported = self._keys.sparse_read(tf.range(self.size + tf.minimum(tf.size(keys), 0)))
            keys = tf.concat([exported[exported != self._blank], keys], 0)
        return tf.gather(keys, ascending(keys))

    def blocks(self, span: Span, first_id: int) -> list[Blocks]:
        later = self._later_keys.keys()

        def read_later(places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            keys = tf.gather(later, places)
            rows = self.encoding.decode([self._later.read(keys)])
            with tf.control_dependencies([rows]):
                return _only(self._later_keys.find(keys) > 0, keys, rows)

        return [*super().blocks(span, first_id), Blocks(tf.size(later), read_later)]

    def _read_block(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Reads the keys last, so that one which is dropped meanwhile is seldom seen with zeros."""
        found = ServedArray.read(self, rows)
        with tf.control_dependencies([found]):
            keys = self._keys.sparse_read(rows)
        return _only(keys != self._blank, keys, found)

    def read(self, keys: tf.Tensor) -> tf.Tensor:
        if not self.parts:
            return self.encoding.decode([self._later.read(keys)])
        rows = self._rows_of(keys)
        others = tf.where(tf.equal(rows, self.size))
        stored = tf.tensor_scatter_nd_update(
            self.parts[0].sparse_read(rows), others, self._later.read(tf.gather_nd(keys, others))
        )
        return self.encoding.decode([stored])

    def change_specs(self) -> dict[str, tf.TensorSpec]:
        dtypes = {"dropped": tf.int64}
        if self._keeps_strings:
            dtypes |= zip(strings.ENTRIES, (tf.int64, tf.uint8), strict=True)
        return super().change_specs() | {
            name: tf.TensorSpec([None], d) for name, d in dtypes.items()
        }

    def conditions(self, changes: Mapping[str, tf.Tensor]) -> list[checks.Check]:
        if not self._keeps_strings:
            return []
        lengths, codes = (changes[name] for name in strings.ENTRIES)
        message = ["The change file is damaged: its strings do not fit its keys."]
        return [
            checks.Check(
                strings.fit(lengths, tf.size(codes), tf.size(changes["ids"])), lambda: message
            )
        ]

    def apply(self, changes: Mapping[str, tf.Tensor]) -> tf.Operation:
        """Drops and writes keys, with their strings."""
        if not self._keeps_strings:
            return self._write(changes)
        # A key that a search can find has its string.
        texts = strings.unpacked(*(changes[name] for name in strings.ENTRIES))
        with tf.control_dependencies([self._strings.insert(changes["ids"], texts)]):
            written = self._write(changes)
        with tf.control_dependencies([written]):
            return self._strings.remove(changes["dropped"])

    def _write(self, changes: Mapping[str, tf.Tensor]) -> tf.Operation:
        """A row is erased before its key, so that a failed call can run again."""
        (stored,), dropped, keys = self.parts, changes["dropped"], changes["ids"]
        gone, rows = self._rows_of(dropped), self._rows_of(keys)
        gone, exported = gone[gone < self.size], rows < self.size
        zeros = tf.zeros([tf.size(gone), stored.shape[1]], stored.dtype)  # in every encoding
        with tf.control_dependencies([scatter(stored, gone, zeros)]):
            erased = scatter(self._keys, gone, tf.zeros_like(gone) + self._blank)
        later, is_listed = keys[~exported], "_later_keys" in vars(self)
        # A key is listed only while it has its row.
        with tf.control_dependencies([self._later_keys.remove(dropped)] if is_listed else []):
            removed = self._later.table.remove(dropped)
        added = self._later.write(later, changes["rows"][~exported])
        if is_listed:
            with tf.control_dependencies([added]):
                added = self._later_keys.insert(later, tf.ones_like(later, tf.int32))
        return tf.group(
            erased, removed, added, scatter(stored, rows[exported], changes["rows"][exported])
        )


def _only(kept: tf.Tensor, keys: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the keys and rows that are `kept`. Mostly all are, and then nothing is copied."""
    return tf.cond(tf.reduce_all(kept), lambda: (keys, rows), lambda: (keys[kept], rows[kept]))


def _hashes_and_keys(span: "KeyedSpan", shard: int) -> np.ndarray:
    """Returns a column for each place in a local shard, with zeros where it has no key."""
    listed = span.records(shard, piece_length(RECORD_FIELDS))
    parts = []
    for records in listed:
        # A key that gets its string later must be shipped again, though its row is the same.
        salts = 2 * (span.strings_at(shard, records) != "").numpy() if span.keeps_strings else 0
        parts.append((records[:, PLACE], records[:, KEY], salts))
    count = parts[-1][0][-1] + 1 if parts else 0
    hashes, result = hash_shard(span, shard, count), np.zeros([2, count], np.int64)
    for places, keys, salts in parts:
        result[0, places], result[1, places] = hashes[places] ^ salts, keys
    return result


class _LaterRows:
    """Encoded rows by key, in a hash table. That has no small dtypes, so it holds their bytes."""

    def __init__(self, part: tf.TensorSpec) -> None:
        self._dtype, self._width = part.dtype, part.shape[0]
        self._in_a_word = tf.int32.size // part.dtype.size
        self._words = -(-self._width // self._in_a_word)
        self.table = create_plainly(partial(HashTable, self._words), HOST)

    def read(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns the keys' rows, and zeros for a key that is not there."""
        values = tf.bitcast(self.table.find(keys), self._dtype)
        return tf.reshape(values, [-1, self._words * self._in_a_word])[:, : self._width]

    def write(self, keys: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        if self._in_a_word > 1:
            rows = tf.pad(rows, [[0, 0], [0, -self._width % self._in_a_word]])
            rows = tf.reshape(rows, [-1, self._words, self._in_a_word])
        return self.table.insert(keys, tf.bitcast(rows, tf.int32))
