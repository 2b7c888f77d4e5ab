"""Copies of stacks that one process can read by itself in stock ops, as an export must."""

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.storage.devices import DeviceMap
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.layout import Layout
from tf_sparse.storage.partition import Partition
from tf_sparse.storage.row_index import SortedIndex
from tf_sparse.storage.row_span import RowSpan, pieces
from tf_sparse.storage.shard import Shard
from tf_sparse.storage.sharded_array import ShardedArray
from tf_sparse.transport.base import Transport
from tf_sparse.transport.stack import Stack

_ON_HOST = DeviceMap((HOST,))

# Every process must call these, but only one that has `wanted` the copy gets it.


def unsharded_copy(transport: Transport, stack: Stack, wanted: bool) -> Stack | None:
    array, copy = stack.array, None
    if wanted:
        layout = array.layout.unsharded()
        copy = Stack(ShardedArray("embeddings", layout, array.row_shape, array.dtype, _ON_HOST))
    for table in stack.tables:
        values = transport.read_table(stack, table, wanted)
        if copy:
            copy.tables[table.table_index].write(values)
        del values
    return copy


def sorted_copy(transport: Transport, stack: Stack, table: KeyedSpan, wanted: bool) -> Stack | None:
    """It has the rows of one dynamic table's held keys, and so their size."""
    keys, array, copy = table.keys(stack.processes.add_up), stack.array, None
    if wanted:
        layout = Layout.of(Partition(len(keys) + 1))
        copy = Stack(ShardedArray("embeddings", layout, array.row_shape, array.dtype, _ON_HOST))
        copy.tables[0].write_ids(np.array([len(keys)]), np.zeros([1, *array.row_shape]))
        listed = ShardedArray("keys", layout, (), tf.int64, _ON_HOST)
        RowSpan(listed).write(np.append(keys, tf.int64.max))
        copy.index = SortedIndex(Shard.create_all(listed)[0])
    for piece in pieces(len(keys), *array.row_shape):
        asked = keys[piece.start : piece.stop if wanted else piece.start]
        values = transport.get_rows(stack, table.ids_of(asked))
        if copy:
            copy.tables[0].write_rows(piece, values)
    return copy
