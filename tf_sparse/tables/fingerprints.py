"""Hashes the rows of a table, so that those which have changed since can be found.

No write goes unnoticed, whoever makes it, and a training step pays nothing. The price is one pass
over the table, at the speed of memory, whenever the question is asked.

A table's fingerprints are an int64 matrix, with a column for each row. A hash is odd, which leaves
it 63 bits, and 0 marks an unused column. Checkpoints store these, so the hash must never change.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops.host import HOST
from tf_sparse.tables.pieces import piece_length, pieces
from tf_sparse.tables.span import Span

# Each may copy a piece of the table, if that is not aligned or is on a GPU.
_MOST_THREADS = 8
_PIECES_A_CALL = 4


@tf.function(autograph=False)
def _hash_rows(handle: tf.Tensor, dtype: tf.DType, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """Hashes rows in a graph, since an eager tensor would keep the buffer and a step copy it."""
    with tf.control_dependencies([tf.raw_ops.DisableCopyOnRead(resource=handle)]):
        rows = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)[start:stop]
    with tf.device(HOST):
        return tf.bitcast(tf.fingerprint(rows), tf.int64)


def hash_shard(span: Span, shard: int, count: int) -> np.ndarray:
    """Returns the hashes of the table's first `count` rows in a local shard."""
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


def gather_hashes(
    span: Span,
    hashes: Mapping[int, np.ndarray],
    columns: Mapping[int, range],
    shape: tuple[int, int],
    processes: Processes,
) -> np.ndarray:
    """Returns the matrix in which each shard's hashes fill its `columns`, on the chief.

    Every process must call this, with the `hashes` of its local shards.
    """
    is_spread = span.storage.devices.spans_processes
    if len(columns) == 1 and not is_spread:
        return next(iter(hashes.values()))
    result = np.zeros(shape if processes.is_chief else (shape[0], 0), np.int64)
    for shard, targets in columns.items():
        for piece in pieces(len(targets), shape[0]):
            part = np.zeros([shape[0], len(piece)], np.int64)
            if shard in hashes:
                part = hashes[shard][:, piece.start : piece.stop]
            if is_spread:
                part = processes.add_up(tf.constant(part)).numpy()
            if processes.is_chief:
                into = targets[piece.start : piece.stop]
                result[:, into.start : into.stop : into.step] = part
    return result
