"""Finds the rows of a table that have changed, by comparing each one's hash with an older one.

So no write can go unnoticed, whoever makes it, and a training step pays nothing. The price is one
pass over the table, at the speed of memory, whenever the question is asked.

Fingerprints are int64, in a matrix. For a fixed table it has one row, in order of id. For a dynamic
table a second row has the keys, and the columns go by the keys' places. A fingerprint is odd, which
leaves it 63 bits, and 0 marks an empty place. Checkpoints store these, so the hash must never
change.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.tables.keyed.index import KEY, PLACE, RECORD_FIELDS
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.pieces import piece_length, pieces
from tf_sparse.tables.span import Span

# Each may copy a piece of the table, if that is not aligned or is on a GPU.
_MOST_THREADS = 8
_PIECES_A_CALL = 4


@tf.function(autograph=False)
def _hash_rows(handle: tf.Tensor, dtype: tf.DType, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """This is a function so that no tensor keeps the table's buffer, or a step would copy it."""
    with tf.control_dependencies([tf.raw_ops.DisableCopyOnRead(resource=handle)]):
        rows = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)[start:stop]
    with tf.device(HOST):
        return tf.bitcast(tf.fingerprint(rows), tf.int64)


def _of_shard(span: Span, shard: int, count: int) -> np.ndarray:
    """Returns those of the table's first rows in a local shard."""
    variable, result = span.storage.variables[shard], np.empty(count, np.int64)
    first = span.storage.layout.runs(shard)[span.table_index].start
    length = _PIECES_A_CALL * piece_length(*span.shape[1:])

    def fill(start: int) -> None:
        bounds = np.int64(first + start), np.int64(first + min(start + length, count))
        with tf.device(variable.device):
            hashes = _hash_rows(variable.handle, variable.dtype, *bounds)
        np.bitwise_or(hashes, 1, out=result[start : start + length])

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as threads:
        list(threads.map(fill, range(0, count, length)))
    return result


def _of_keyed_shard(span: KeyedSpan, shard: int) -> np.ndarray:
    listed = span.records(shard, piece_length(RECORD_FIELDS))
    parts = [records.T[[PLACE, KEY]] for records in listed]
    count = parts[-1][0, -1] + 1 if parts else 0
    hashes, result = _of_shard(span, shard, count), np.zeros([2, count], np.int64)
    for places, keys in parts:
        result[0, places], result[1, places] = hashes[places], keys
    return result


def take(span: Span, add_up: Callable[[tf.Tensor], tf.Tensor], wanted: bool) -> np.ndarray:
    """Every process must call this, and hashes its own shards. One that has `wanted` gets all."""
    if isinstance(span, KeyedSpan):
        shards = span.owners
        hashed = {shard: _of_keyed_shard(span, shard) for shard in span.local_shards}
        lengths = [hashed[shard].shape[1] if shard in hashed else 0 for shard in shards]
        sizes = add_up(tf.constant(lengths, tf.int64))
        # The shards take turns, so that a key keeps its column when another shard grows.
        ways = len(shards)
        columns = [range(i, ways * size, ways) for i, size in enumerate(sizes.numpy().tolist())]
        shape = 2, ways * max(map(len, columns))
    else:
        shards = range(span.section.partition.shards)
        columns = [span.section.partition.rows_of(shard) for shard in shards]
        local = (shard for shard in shards if shard in span.storage.variables)
        hashed = {shard: _of_shard(span, shard, len(columns[shard]))[None] for shard in local}
        shape = 1, span.shape[0]
    spread = span.storage.devices.spans_processes
    if len(shards) == 1 and not spread:
        return hashed[shards[0]]
    result = np.zeros(shape if wanted else (shape[0], 0), np.int64)
    for shard, targets in zip(shards, columns, strict=True):
        for piece in pieces(len(targets), shape[0]):
            part = np.zeros([shape[0], len(piece)], np.int64)
            if shard in hashed:
                part = hashed[shard][:, piece.start : piece.stop]
            if spread:
                part = add_up(tf.constant(part)).numpy()
            if wanted:
                into = targets[piece.start : piece.stop]
                result[:, into.start : into.stop : into.step] = part
    return result


def changed_ids(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.flatnonzero(old[0] != new[0])


def changed_keys(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys that are new or have another row, and those that are gone, both ascending.

    Most keys are still in their column, and only the others are sorted.
    """
    common = min(old.shape[1], new.shape[1])
    moved = np.flatnonzero((old[:, :common] != new[:, :common]).any(0))
    old, new = (np.concatenate([side[:, moved], side[:, common:]], 1) for side in (old, new))
    old, new = (side[:, side[0] != 0] for side in (old, new))
    both, in_old, in_new = np.intersect1d(old[1], new[1], assume_unique=True, return_indices=True)
    same = both[old[0, in_old] == new[0, in_new]]
    changed = np.setdiff1d(new[1], same, assume_unique=True)
    return np.sort(changed), np.sort(np.setdiff1d(old[1], both, assume_unique=True))
