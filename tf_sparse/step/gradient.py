"""Gives the results of a lookup their gradient, as `tf.IndexedSlices` for the stack's shards.

Where `Stack.gets_gradients_by_row`, each shard gets its part, numbered by its rows. Otherwise the
nearest shard gets the whole gradient, numbered by stack id. Users' loops rely on both.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.tf import concatenation, graphs, tapes
from tf_sparse.ops import library
from tf_sparse.ops.autodiff import Backward, attach_gradient, attach_slices, handle_for_reading
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd
from tf_sparse.ops.picked import Picked, are_shapes_checked, dense_shape
from tf_sparse.ops.rows import Gradient
from tf_sparse.step.records import Bags, Lookup, Share
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Use

_ONLY_FIRST_ORDER = (
    "For second derivatives of a lookup with `queries`, open both tapes inside the tf.function."
)


def attach(
    lookup: Lookup,
    outputs: list[tf.Tensor],
    has_row: tf.Tensor | None = None,
    rows_found: Callable[[], tf.Tensor] | None = None,
) -> list[tf.Tensor]:
    """Returns the outputs again, now with a gradient. That of an id without `has_row` is zeros.

    Weighted bags need `rows_found`, which gives a row for each id, for the gradient of the weights.
    """
    bags, passed = lookup.bags, _passed(lookup, outputs)
    scales = [bags.scales] if bags is not None and bags.weighted else []

    def backward(upstream: list[Gradient | None]) -> list[Gradient]:
        _recall(passed, has_row)
        if in_place := _within_concatenation(passed, upstream, outputs):
            renumbered, whole, checked = in_place
            return list(_slices(renumbered, [whole], has_row, checked))
        tensors, checked = _received(lookup, upstream, outputs)
        used = [gradient is not None for gradient in upstream]
        kept = passed if all(used) else _of_used_features(passed, tensors, used)
        gradients = _slices(kept, tensors, has_row, checked)
        if scales and bags is not None and rows_found is not None:
            of_each_id = Picked(tensors, bags.numbers).values()
            gradients.append(tf.einsum("ij,ij->i", of_each_id, rows_found()))
        return gradients

    return _attach_slices(lookup, outputs, scales, backward)


def attach_to_scores(
    lookup: Lookup,
    scores: tf.Tensor,
    has_row: tf.Tensor | None,
    weighted_sums: Callable[[Bags], tf.Tensor],
    read_again: Sequence[tf.Tensor],
) -> tf.Tensor:
    """Does as `attach` for the product of each id's row with its bag's query.

    The scores' gradients become the bags' scales. An id's gradient is then its query times its
    scale, and a query's is the weighted sum of its bag's rows, which `weighted_sums` gives
    from the tensors that are `read_again`.
    """
    passed, bags, queries = _passed(lookup, [scores]), lookup.bags, lookup.queries
    assert bags is not None and queries is not None

    def backward(upstream: list[Gradient | None]) -> list[Gradient]:
        _recall(passed, has_row, queries, *read_again)
        (scales,), checked = _received(lookup, upstream, [scores])
        weighted = bags._replace(scales=scales)
        if _is_recalled(passed):  # the op wants its shapes on the host, where the queries' is
            shape = tf.shape(queries, tf.int64)
            with on_host():
                weighted = weighted._replace(shapes=tf.reduce_prod(shape[:-1])[None], ranks=[1])
        with tf.control_dependencies(checked):
            sums = tf.reshape(weighted_sums(weighted), tf.shape(queries))
        # The update must wait until the rows have been read, which a loop would not see to.
        slices = _slices(passed._replace(bags=weighted), [queries], has_row, [sums])
        of_queries = tf.raw_ops.PreventGradient(input=sums, message=_ONLY_FIRST_ORDER)
        of_queries.set_shape(queries.shape)
        return [*slices, of_queries]

    return _attach_slices(lookup, [scores], [queries], backward)[0]


def attach_to_gather(lookup: Lookup, found: tf.Tensor) -> tf.Tensor:
    """Does as `attach` for rows that were read in place, unless TensorFlow's gradient will do."""
    if lookup.mode.needs_stock_gradient:
        return found
    is_mapped = lookup.mode.back_end is BackEnd.MAPPED
    if _stock_gradient_will_do(lookup, is_mapped):
        return found
    return _attach_in_vectorized_map(lookup, found) if is_mapped else attach(lookup, [found])[0]


def gather_shared_row(lookup: Lookup, row: keras.Variable, zeros: tf.Tensor) -> tf.Tensor:
    """Reads a weight's only row for each of the `zeros`, with slices as its gradient.

    A loop or a branch would make TensorFlow's dense. That would bring the row momentum and decay in
    steps that do not read it, and leave duplicates="mean" nothing to count.
    """
    variable, mode = row.value, lookup.mode
    has_handle = isinstance(variable, tf.Variable) and not tf.distribute.in_cross_replica_context()
    if not (mode.in_control_flow and has_handle):
        return tf.gather(variable, zeros)

    def backward(upstream: list[Gradient]) -> list[Gradient]:
        values = tf.convert_to_tensor(upstream[0])
        ids = tf.zeros(tf.shape(values)[:1], tf.int64)
        return [tf.IndexedSlices(values, ids, dense_shape(row.shape))]

    handle = handle_for_reading(variable, mode)
    found = tf.raw_ops.ResourceGather(resource=handle, indices=zeros, dtype=variable.dtype)
    found.set_shape([None, row.shape[1]])
    return attach_slices([found], [variable], [], backward, row.path, row.trainable, None, mode)[0]


def note_tied(rows: tf.Tensor, stack: Stack) -> tf.Tensor:
    """Returns the rows for tied logits. Taking their gradient leaves a record for `apply`.

    The record is on the stack, because a tape adds gradients up and would lose a mark on one.
    """

    def note(upstream: list[Gradient]) -> list[Gradient]:
        stack.tied_in = [graphs.current_graph()]
        return upstream

    if tapes.has_tangents([rows]) or (not tf.executing_eagerly() and call_stack.exporting()):
        return rows
    return attach_gradient([rows], [rows], note)[0]


def forget_earlier_gradient(stack: Stack) -> None:
    """Drops `note_tied`'s record when a step begins, which applies no earlier gradient."""
    if not stack.tied_in:
        return
    graph = graphs.current_graph()
    is_new_trace = graph not in stack.tied_in and graphs.directly_in_strategy_run()
    if is_new_trace if graph else call_stack.in_keras_loop():
        stack.tied_in = []


def _passed(lookup: Lookup, outputs: list[tf.Tensor]) -> Lookup:
    """Returns the lookup with ids that exist only once it has given its outputs.

    Picked rows are not checked again, so their ids must wait for the lookup's checks.
    """
    with on_host(), tf.control_dependencies(outputs):
        lookup = lookup._replace(ids=tf.identity(lookup.ids))
    is_dealt_early = _is_kept_on_gpu(lookup) and _is_dealt_out(lookup)
    return lookup._replace(shares=_shares(lookup)) if is_dealt_early else lookup


def _is_dealt_out(lookup: Lookup) -> bool:
    """Whether the gradient's rows must be sorted out by shard."""
    stack = lookup.stack
    return stack.gets_gradients_by_row and (len(stack.shards) > 1 or lookup.present is not None)


def _is_kept_on_gpu(lookup: Lookup) -> bool:
    """Whether a loop or a branch keeps the ids on a GPU until its gradient needs them."""
    return lookup.mode.in_control_flow and lookup.mode.is_ordinary and library.sees_gpu()


def _shares(lookup: Lookup) -> list[Share]:
    """Sorts the ids by shard while the host has them, so that the gradient need not fetch them."""
    stack, ids, bags, shares = lookup.stack, lookup.ids, lookup.bags, []
    with on_host():
        *by_shard, _ = stack.split_by_shard(ids, lookup.present)
        for shard, positions in zip(stack.shards, by_shard, strict=True):
            local_ids = stack.storage.local_ids(tf.gather(ids, positions), shard.index)
            picks = positions if bags is None else tf.gather(bags.numbers, positions)
            shares.append(Share(local_ids, positions, picks))
    return shares


def _is_recalled(lookup: Lookup) -> bool:
    """Whether the gradient being traced gets its ids from there. One in the same graph does not."""
    return _is_kept_on_gpu(lookup) and lookup.ids.graph is not graphs.current_graph()


def _recall(lookup: Lookup, *others: tf.Tensor | None) -> None:
    """Brings the lookup's tensors into the gradient of its loop, before any op on the host does.

    The loop keeps a list of each, on the GPU, and takes from it on the device of the first op that
    asks. If that were the host, every iteration would copy the whole list there and back.
    """
    if _is_recalled(lookup):
        of_bags = [] if lookup.bags is None else [lookup.bags.numbers, lookup.bags.scales]
        tensors = [lookup.ids, lookup.present, *of_bags, *others]
        tf.identity_n([tensor for tensor in tensors if tensor is not None])


def _received(
    lookup: Lookup, upstream: list[Gradient | None], outputs: list[tf.Tensor]
) -> tuple[list[tf.Tensor], list[Any]]:
    """Returns a dense gradient for each output, and the checks that the slices must wait for."""
    stack, mode = lookup.stack, lookup.mode
    tensors = [
        tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
        for gradient, output in zip(upstream, outputs, strict=True)
    ]
    is_checked = are_shapes_checked(mode.in_control_flow) and not mode.is_xla
    return tensors, _check_shapes(stack.storage.path, tensors, outputs) if is_checked else []


def _within_concatenation(
    lookup: Lookup, upstream: list[Gradient | None], outputs: list[tf.Tensor]
) -> tuple[Lookup, tf.Tensor, list[Any]] | None:
    """Finds a lone output's gradient within that of a concatenation, so that nothing cuts it out.

    Returns the lookup with its bags numbered by that gradient's rows, those rows, and the checks.
    """
    bags, (width,) = lookup.bags, lookup.stack.storage.row_shape
    if bags is None or bags.weighted or len(outputs) > 1 or lookup.mode.in_control_flow:
        return None
    columns = concatenation.columns_behind(upstream[0])
    if columns is None or not columns.length or any(size % width for size in columns[1:]):
        return None
    total, first, length = (size // width for size in columns[1:])
    rows = tf.reshape(columns.whole, [-1, width])
    shapes = tf.shape(rows), tf.shape(outputs[0])
    with on_host():
        if length == 1:  # the same numbers, without two divisions for each id
            numbers = bags.numbers * total + first
        else:
            numbers = bags.numbers // length * total + (first + bags.numbers % length)
        fits = tf.equal(shapes[0][0] // total * length, tf.reduce_prod(shapes[1][:-1]))
    checked = _assert_fits(lookup.stack.storage.path, fits)
    return lookup._replace(bags=bags._replace(numbers=numbers)), rows, checked


def _stock_gradient_will_do(lookup: Lookup, is_mapped: bool) -> bool:
    """Whether TensorFlow's gradient of the gather has the right ids and dtype, and is cheap."""
    stack, mode = lookup.stack, lookup.mode
    is_by_row = stack.topology.is_local and stack.gets_gradients_by_row
    if not is_by_row or stack.storage.dtype != stack.compute_dtype or mode.in_control_flow:
        return False
    if len(stack.shards) == 1 and lookup.present is None:
        return True
    # The gradient of a stitch would copy each part's positions from a GPU to the host.
    return not is_mapped and not (mode.is_ordinary and library.sees_gpu())


def _attach_in_vectorized_map(lookup: Lookup, found: tf.Tensor) -> tf.Tensor:
    """Does as `attach` for a row for each id, inside `tf.vectorized_map`.

    That drops a custom gradient unless its op has the same inputs in every iteration. So we attach
    one to two constants, and add rows of zeros from each to the result with stock ops. The slices
    for the first bring back the gradient's rows, and those for the second, of no width, their ids.
    """
    storage, present = lookup.stack.storage, lookup.present
    if call_stack.vectorized_mapping() is call_stack.Mapping.NESTED_INSIDE:
        raise ValueError(
            f"Inside tf.vectorized_map, '{storage.path}' cannot be looked up in a loop, a "
            "branch or a tf.function. Call the layer directly, or on the whole batch."
        )
    absent = storage.shape[0]

    def backward(upstream: list[Any]) -> list[Gradient]:
        of_rows, of_ids = upstream
        ids = tf.cast(of_ids.indices, tf.int64)
        stacked = lookup._replace(ids=ids, present=None if present is None else ids < absent)
        return _slices(stacked, [of_rows.values])

    constants = [tf.zeros([1, found.shape[1]], found.dtype), tf.zeros([absent + 1, 0], found.dtype)]
    for_rows, for_ids = _attach_slices(lookup, constants, [], backward)
    ids = lookup.ids if present is None else tf.where(present, lookup.ids, absent)
    no_width = tf.reduce_sum(tf.gather(for_ids, ids), 1, keepdims=True)
    return tf.stop_gradient(found) + tf.gather(for_rows, tf.minimum(ids, 0)) + no_width


def _attach_slices(
    lookup: Lookup, outputs: list[tf.Tensor], others: list[tf.Tensor], backward: Backward
) -> list[tf.Tensor]:
    """Makes `backward` the gradient of the outputs, for the receiving shards and the `others`."""
    stack, storage = lookup.stack, lookup.stack.storage
    shards = stack.shards if stack.gets_gradients_by_row else [stack.nearest_shard()]
    if shards[0].owner and len(shards) < len(stack.shards):
        shards = [*shards, *(shard for shard in stack.shards if shard is not shards[0])]
        backward = partial(_with_empty_slices, backward, len(shards) - 1)
    variables, trainable = [shard.variable for shard in shards], shards[0].trainable
    open_ids = storage.id_dtype if storage.gradient_shape()[0] is None else None
    return attach_slices(
        outputs, variables, others, backward, storage.path, trainable, open_ids, lookup.mode
    )


def _with_empty_slices(backward: Backward, count: int, upstream: list[Any]) -> list[Any]:
    """Gives `count` more shards a gradient, or a stock optimizer would warn that they lack one."""
    slices, *others = backward(upstream)
    assert isinstance(slices, tf.IndexedSlices)
    values = tf.zeros([0, *slices.values.shape[1:]], slices.values.dtype)
    empty = tf.IndexedSlices(values, tf.zeros([0], slices.indices.dtype), slices.dense_shape)
    return [slices, *[empty] * count, *others]


def _check_shapes(table: str, gradients: list[tf.Tensor], outputs: list[tf.Tensor]) -> list[Any]:
    """Returns an op that raises if a custom gradient further on has returned the wrong shape."""
    pairs = zip(gradients, outputs, strict=True)
    if all(g.shape.is_fully_defined() and g.shape == output.shape for g, output in pairs):
        return []
    shapes = [tf.raw_ops.ShapeN(input=tensors) for tensors in (gradients, outputs)]
    with on_host():
        fits = tf.reduce_all(tf.equal(*(tf.concat(side, 0) for side in shapes)))
    return _assert_fits(table, fits)


def _assert_fits(table: str, fits: tf.Tensor) -> list[Any]:
    with on_host():
        message = f"The gradient of a lookup in {table} has another shape than its output."
        return [tf.raw_ops.Assert(condition=fits, data=[message])]


def _of_used_features(lookup: Lookup, gradients: list[tf.Tensor], used: list[bool]) -> Lookup:
    """Returns the lookup with the ids of features that the loss does not use marked as absent.

    A gradient of zeros would still bring their rows momentum and weight decay, and count their ids.
    """
    assert lookup.bags is not None
    shapes = tf.raw_ops.ShapeN(input=gradients)
    with on_host():
        bag_counts = [tf.reduce_prod(shape[:-1]) for shape in shapes]
        features = tf.searchsorted(tf.cumsum(bag_counts), lookup.bags.numbers, side="right")
        return lookup._replace(present=tf.gather(used, features), shares=None)


def _slices(
    lookup: Lookup,
    upstream: list[tf.Tensor],
    has_row: tf.Tensor | None = None,
    after: Sequence[tf.Operation | tf.Tensor] = (),
) -> list[tf.IndexedSlices]:
    """Turns the gradients of a lookup's outputs into slices for each receiving shard."""
    stack, bags, present = lookup.stack, lookup.bags, lookup.present
    if stack.shards[0].trainable and lookup.training is False:
        stack.storage.require(Use.GRADIENT_WITHOUT_TRAINING)
    is_dealt_out = _is_dealt_out(lookup)
    if is_dealt_out and has_row is None:
        if lookup.shares and _is_recalled(lookup):
            return _slices_of_shares(lookup, lookup.shares, upstream, after)
        if lookup.queries is not None and library.is_on_gpu(stack.shards[0].variable):
            return _slices_of_shares(lookup, _shares(lookup), upstream, after)  # scales stay there
    shape = stack.storage.gradient_shape()
    with on_host(not _is_recalled(lookup)), tf.control_dependencies(after):
        ids = tf.identity(lookup.ids)  # this may be another graph than the lookup's
    noted = stack.storage.note_drawn if lookup.is_drawn else lambda ids: ids
    if bags is None and present is None and has_row is None and not is_dealt_out:
        return [tf.IndexedSlices(tf.identity(upstream[0]), noted(ids), dense_shape(shape))]
    with on_host():
        picks = (tf.range(tf.size(ids)), None) if bags is None else (bags.numbers, bags.scales)
    rows = Picked(upstream, *picks)
    if has_row is not None:
        rows = rows.zeros_unless(has_row)
    if is_dealt_out:
        return stack.split(ids, present, rows, graphs.compiling_with_xla())
    if present is not None:
        with on_host():
            kept = tf.where(present)[:, 0]
            ids, rows = tf.gather(ids, kept), rows.take(kept)
    return [rows.slices(noted(ids), shape)]


def _slices_of_shares(
    lookup: Lookup,
    shares: list[Share],
    upstream: list[tf.Tensor],
    after: Sequence[tf.Operation | tf.Tensor],
) -> list[tf.IndexedSlices]:
    """Does the work of `_slices` with no op on the host, for ids that are sorted by shard."""
    stack, slices = lookup.stack, []
    scales = None if lookup.bags is None else lookup.bags.scales
    for shard, (local_ids, positions, picks) in zip(stack.shards, shares, strict=True):
        with tf.control_dependencies(after):
            ids = tf.identity(local_ids)
        rows = Picked(upstream, picks, None if scales is None else tf.gather(scales, positions))
        slices.append(rows.slices(ids, stack.storage.gradient_shape(shard.index)))
    return slices
