"""Reads rows from the shards of this process, in stock ops unless the table is dynamic."""

import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.cluster.wire import Wire
from tf_sparse.compat.tf.graphs import in_control_flow
from tf_sparse.ops import library
from tf_sparse.ops.autodiff import handle_for_reading
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.vouched import vouch
from tf_sparse.tables.stack import Request, Stack, StackShard


def read_rows(
    shard: StackShard, rows: tf.Tensor, back_end: BackEnd, training: bool | tf.Tensor = False
) -> tf.Tensor:
    """Outside loops and branches, TensorFlow can differentiate this for a table of fixed size."""
    if shard.storage.keys:
        handle, stack = handle_for_reading(shard.variable), shard.stack
        found = library.kernels.tf_sparse_read_keys(
            handle, rows, training, shard.storage.dtype, marks=stack.marks_rows(training)
        )
        found.set_shape(rows.shape.concatenate([stack.fetched_width(training)]))
        return found
    if back_end.is_ordinary:
        vouch(rows, shard.shape[0])
    if back_end is BackEnd.EXPORT or shard.stack.has_stand_ins or not in_control_flow():
        # Gathering from the `tf.Variable` reads only these rows; a Keras op would read them all.
        return tf.gather(shard.value, rows)
    found = tf.raw_ops.ResourceGather(
        resource=handle_for_reading(shard.variable), indices=rows, dtype=shard.variable.dtype
    )
    found.set_shape(rows.shape.concatenate(shard.storage.row_shape))
    return found


def gather(stack: Stack, request: Request, back_end: BackEnd) -> tf.Tensor:
    """Returns a row in the table's dtype for each of the ids, which must be valid where present."""
    ids, present = request.ids, request.present

    def read(shard: StackShard, own: tf.Tensor) -> tf.Tensor:
        return read_rows(shard, stack.index.rows_of(own, shard.index), back_end, request.training)

    if len(stack.shards) == 1 and present is None:
        return read(stack.shards[0], ids)
    if back_end in (BackEnd.XLA, BackEnd.MAPPED):
        return _gather_with_fixed_shapes(stack, ids, present, back_end)
    with on_host(back_end.is_ordinary):
        positions = stack.split_by_shard(ids, present)
        asked = [tf.gather(ids, own) for own in positions[:-1]]
    width = stack.fetched_width(request.training)
    found = list(map(read, stack.shards, asked))
    found.append(tf.zeros([tf.size(positions[-1]), width], stack.storage.dtype))
    return tf.ensure_shape(tf.dynamic_stitch(positions, found), [None, width])


def gather_at_owners(stack: Stack, request: Request, wire: Wire, back_end: BackEnd) -> Picked:
    """Sends each id to its shard's device, which finds and encodes the row. They stay apart."""
    with on_host():
        positions = stack.split_by_shard(request.ids)[:-1]
        asked = [tf.gather(request.ids, own) for own in positions]
        picks = tf.math.invert_permutation(tf.concat(positions, 0))
    found = []
    for shard, own in zip(stack.shards, asked, strict=True):
        with placed(shard.variable.device):
            rows = stack.index.rows_of(own, shard.index)
            found.append(wire.encode(read_rows(shard, rows, back_end, request.training)))
    return Picked(found, picks)


def _gather_with_fixed_shapes(
    stack: Stack, ids: tf.Tensor, present: tf.Tensor | None, back_end: BackEnd
) -> tf.Tensor:
    """Asks every shard for every id. Under XLA a row past the end is safe, and takes no update."""
    positions = stack.shard_positions(ids, present)
    result = tf.zeros([], stack.storage.dtype)
    for position, shard in enumerate(stack.shards):
        if shard.shape[0] > 0:
            held = tf.equal(positions, position)
            filler = shard.shape[0] if back_end is BackEnd.XLA else 0
            rows = tf.where(held, stack.index.rows_of(ids, shard.index), filler)
            result = tf.where(held[:, None], read_rows(shard, rows, back_end), result)
    return result
