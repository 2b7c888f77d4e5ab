"""Turns the gradient of a lookup's outputs into `tf.IndexedSlices` for the stack's shards.

Where a transport names a `receiver`, that one shard gets the whole gradient, numbered by stack id.
A dynamic table always has one, and its gradient carries keys.
Otherwise each shard gets its own part, numbered by its own rows. Users' loops rely on both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.compat.tf import graphs
from tf_sparse.ops.autodiff import Backward, attach_slices
from tf_sparse.ops.host import on_host
from tf_sparse.ops.picked import Picked, vouched_slices
from tf_sparse.ops.rows import Gradient
from tf_sparse.ops.vouched import note_trip
from tf_sparse.tables.stack import Request, Stack, StackShard


def with_gradient(
    stack: Stack,
    receiver: StackShard | None,
    request: Request,
    outputs: list[tf.Tensor],
    rows_found: Callable[[], tf.Tensor] | None = None,
) -> list[tf.Tensor]:
    """Returns the request's outputs again, now with a gradient.

    Weighted bags need `rows_found`, which gives a row for each id, for the gradient of the weights.
    """
    bags = request.bags
    weighted = bags is not None and bags.weighted
    # The slices are not checked again. So their ids exist only once the lookup has passed, and once
    # the gradients have turned out to be of the outputs' sizes.
    with on_host(), tf.control_dependencies(outputs):
        passed = request._replace(ids=tf.identity(request.ids))
    graph = graphs.current_graph()
    checks_shapes = not graphs.in_control_flow() and not graphs.compiling_with_xla()

    def backward(upstream: list[Gradient | None]) -> list[Gradient]:
        _require_training(stack, request)
        tensors = [
            tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, output in zip(upstream, outputs, strict=True)
        ]
        checked = _check_shapes(stack.storage.path, tensors, outputs) if checks_shapes else []
        used = [gradient is not None for gradient in upstream]
        kept = passed if all(used) else _of_used_features(passed, tensors, used)
        gradients = _slices(stack, receiver, kept, tensors, checked)
        trip = request.fetched.trip if request.fetched and all(used) else None
        if trip is not None and graphs.current_graph() is graph:
            note_trip(gradients[0], stack, trip)
        if bags is not None and weighted and rows_found is not None:
            of_each_id = Picked(tensors, bags.numbers).values()
            gradients.append(tf.einsum("ij,ij->i", of_each_id, rows_found()))
        return gradients

    scales = [bags.scales] if bags is not None and weighted else []
    return _attach(stack, receiver, outputs, scales, backward)


def _require_training(stack: Stack, request: Request) -> None:
    if stack.storage.keys and stack.shards[0].trainable and request.training is False:
        raise ValueError(
            f"A lookup in the dynamic table '{stack.storage.path}' is being differentiated, but it "
            "was traced outside any tape, and so reads zeros for new keys. Call the model with "
            "`training=True` there, or freeze the table with `trainable=False`."
        )


def _of_used_features(request: Request, gradients: list[tf.Tensor], used: list[bool]) -> Request:
    """Returns the request with the ids of features that the loss does not use marked as absent.

    A gradient of zeros would still bring their rows momentum and weight decay, and admit keys.
    """
    assert request.bags is not None
    shapes = tf.raw_ops.ShapeN(input=gradients)
    with on_host():
        bag_counts = [tf.reduce_prod(shape[:-1]) for shape in shapes]
        features = tf.searchsorted(tf.cumsum(bag_counts), request.bags.numbers, side="right")
        return request._replace(present=tf.gather(used, features))


def _check_shapes(table: str, gradients: list[tf.Tensor], outputs: list[tf.Tensor]) -> list[Any]:
    """Returns what must run first. A custom gradient further on may have returned any shape."""
    pairs = zip(gradients, outputs, strict=True)
    if all(own.shape.is_fully_defined() and own.shape == other.shape for own, other in pairs):
        return []
    shapes = [tf.raw_ops.ShapeN(input=tensors) for tensors in (gradients, outputs)]
    with on_host():
        fits = tf.reduce_all(tf.equal(*(tf.concat(own, 0) for own in shapes)))
        complaint = f"The gradient of a lookup in {table} has another shape than its output."
        return [tf.raw_ops.Assert(condition=fits, data=[complaint])]


def with_mapped_gradient(
    stack: Stack, receiver: StackShard | None, request: Request, found: tf.Tensor
) -> tf.Tensor:
    """`with_gradient` for a row for each id, inside `tf.vectorized_map`.

    That drops a custom gradient unless its op has the same inputs in every iteration. So we attach
    one to two constants, and add rows of zeros from each to the result with stock ops. The slices
    for the first bring back the gradient's rows, and those for the second, of no width, their ids.
    """
    absent = stack.storage.shape[0]

    def backward(upstream: list[Any]) -> list[Gradient]:
        of_rows, of_ids = upstream
        ids = tf.cast(of_ids.indices, tf.int64)
        stacked = Request(ids, [], None if request.present is None else ids < absent)
        return _slices(stack, receiver, stacked, [of_rows.values])

    constants = [tf.zeros([1, found.shape[1]], found.dtype), tf.zeros([absent + 1, 0], found.dtype)]
    for_rows, for_ids = _attach(stack, receiver, constants, [], backward)
    ids = request.ids if request.present is None else tf.where(request.present, request.ids, absent)
    no_width = tf.reduce_sum(tf.gather(for_ids, ids), 1, keepdims=True)
    return tf.stop_gradient(found) + tf.gather(for_rows, tf.minimum(ids, 0)) + no_width


def _attach(
    stack: Stack,
    receiver: StackShard | None,
    outputs: list[tf.Tensor],
    others: list[tf.Tensor],
    backward: Backward,
) -> list[tf.Tensor]:
    shards = stack.shards if receiver is None else [receiver]
    variables = [shard.variable for shard in shards]
    key_dtype = stack.storage.keys.id_dtype if stack.storage.keys else None
    return attach_slices(
        outputs, variables, others, backward, stack.storage.path, shards[0].trainable, key_dtype
    )


def _slices(
    stack: Stack,
    receiver: StackShard | None,
    request: Request,
    upstream: list[tf.Tensor],
    checked: Sequence[Any] = (),
) -> list[tf.IndexedSlices]:
    bags, present, shape = request.bags, request.present, stack.storage.gradient_shape()
    with on_host():
        with tf.control_dependencies(checked):
            ids = tf.identity(request.ids)  # this may be another graph than the lookup's
        if bags is not None:
            picked = Picked(upstream, bags.numbers, bags.scales)
        else:
            picked = Picked(upstream, tf.range(tf.size(ids)))
    has_row = None if request.fetched is None else request.fetched.has_row
    if has_row is not None:
        picked = picked.zeros_unless(has_row)
    if receiver is None and (len(stack.shards) > 1 or present is not None):
        return _slices_by_shard(stack, ids, present, picked)
    if present is not None:
        with on_host():
            kept = tf.where(present)[:, 0]
            ids = tf.gather(ids, kept)
        return [picked.take(kept).slices(ids, shape)]
    if has_row is not None:
        return [picked.slices(ids, shape)]
    if bags is None:
        # The marks must be this lookup's alone, and a tape may give several the same tensor.
        return [vouched_slices(tf.identity(upstream[0]), ids, shape)]
    if bags.has_one_id_each and len(upstream) == 1:
        return [vouched_slices(tf.reshape(upstream[0], [-1, *shape[1:]]), ids, shape)]
    return [picked.slices(ids, shape)]


def _slices_by_shard(
    stack: Stack, ids: tf.Tensor, present: tf.Tensor | None, picked: Picked
) -> list[tf.IndexedSlices]:
    slices = []
    if graphs.compiling_with_xla():  # where a row past the end takes no update
        positions = stack.shard_positions(ids, present)
        for position, shard in enumerate(stack.shards):
            rows = stack.index.rows_of(ids, shard.index)
            rows = tf.where(tf.equal(positions, position), rows, shard.shape[0])
            slices.append(picked.slices(rows, shard.shape))
        return slices
    with on_host():
        positions = stack.split_by_shard(ids, present)
    for shard, own in zip(stack.shards, positions, strict=False):
        rows = stack.index.rows_of(tf.gather(ids, own), shard.index)
        slices.append(picked.take(own).slices(rows, shard.shape))
    return slices
