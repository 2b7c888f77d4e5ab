"""Takes a layer's features to their rows. `look_up` lists the stages.

    pack      turns each stack's features into a vector of stack ids, with the checks on them
    unique    leaves each id once, if the rows have to travel
    fetch     brings those rows from their owners
    pool      reads the rows, and sums them by bag or multiplies them by their queries
    attach    gives the result its gradient: see gradient.py

Features that our kernel has packed are pooled by one op. For the others there is a row for each
id, and stock ops pool those once the gradient is attached.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.tf import saved_models, tapes
from tf_sparse.ops import checks, library
from tf_sparse.ops.autodiff import handle_for_reading, is_first_order_only
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.ops.picked import Picked, scales_input
from tf_sparse.step import gradient
from tf_sparse.step.inputs import kernel_bags, portable_bags
from tf_sparse.step.inputs.features import FeatureInput, values_of
from tf_sparse.step.records import Bags, Lookup
from tf_sparse.step.row_watch import RowWatch
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import FlatIds, Use
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import Request

_NEEDS_THE_PLUGIN = (
    "It was traced before the save, and so looks '{}' up with tf_sparse's own ops, which a server "
    "lacks. Use tf_sparse.export, or pass the tf.function with an input signature and not its "
    "concrete function."
)


class _Packed(NamedTuple):
    """A lookup, and the features that it is for."""

    lookup: Lookup
    features: Sequence[FeatureInput]
    flat: Sequence[FlatIds] = ()  # each feature's part of the ids, unless our kernel packed them


class _Fetched(NamedTuple):
    """The rows that have been fetched for a lookup."""

    lookup: Lookup  # with only the ids that were present
    positions: tf.Tensor | None  # of those among all the ids, unless all were present
    rows: Picked
    has_row: tf.Tensor | None  # for each id, False if it read zeros for want of a row


def look_up(
    transport: Transport, features: Sequence[FeatureInput], training: bool | tf.Tensor | None
) -> tuple[dict[str, tf.Tensor], list[tuple[Lookup, tf.Tensor]]]:
    """Returns a row for each bag of each feature, by its name. Without a combiner, an id is a bag.

    A feature with queries gets a vector of scores. One that `joins` may be missing, and its rows
    are then among those of the feature before it.

    For regularizers, it also returns each lookup that read a row for each id, with those rows.
    """
    with tf.control_dependencies(_offer_strings(features, training)):
        packed = _pack(features, training)
    fetched = _fetch(transport, [part.lookup for part in packed])
    pooled: dict[str, tf.Tensor] = {}
    unpooled = []
    for (lookup, of_lookup, flat), rows in zip(packed, fetched, strict=True):
        if lookup.bags is not None and lookup.queries is not None:
            scores = _score_in_kernel(lookup, lookup.bags, rows)
            sums = [kernel_bags.with_zeros_for_dropped(of_lookup[0], scores)]
        elif lookup.bags is not None:
            sums = _pool_in_kernel(lookup, lookup.bags, rows)
            of_lookup = [first for first, *_ in kernel_bags.by_output(of_lookup)]
        else:
            found = _row_for_each_id(lookup, rows)
            unpooled.append((lookup, found))
            if (unknown := of_lookup[0].unknown) is not None and rows is not None:
                found = _with_unknown_row(found, rows, unknown)
            sums = _pool_in_stock_ops(of_lookup, flat, found)
        pooled |= {feature.name: result for feature, result in zip(of_lookup, sums, strict=True)}
    return pooled, unpooled


def look_up_again(transport: Transport, stack: Stack, ids: tf.Tensor) -> tuple[Lookup, tf.Tensor]:
    """Looks up stack ids that are known to be valid, and returns the lookup and their rows."""
    lookup = Lookup(stack, mode_of(stack), False, ids, [])
    return lookup, _row_for_each_id(lookup, *_fetch(transport, [lookup]))


# Pack.


def _offer_strings(
    features: Sequence[FeatureInput], training: bool | tf.Tensor | None
) -> list[tf.Tensor]:
    """Tells tables that keep strings of those that the next update may admit."""
    offered = []
    for feature in features:
        stack, strings = feature.stack, values_of(feature.ids)
        if feature.table.keep_strings and strings.dtype == tf.string:
            if _is_being_trained(stack, training) is False:
                continue
            mode = mode_of(stack)
            with on_host():
                flat = stack.storage.flatten(strings, 0, feature.table, feature.name, mode)
                searcher = feature.span.searcher(stack.topology.processes, mode)
                offered += searcher.offer(flat.ids, tf.reshape(strings, [-1]))
    return offered


def _pack(features: Sequence[FeatureInput], training: bool | tf.Tensor | None) -> list[_Packed]:
    """Returns one lookup for each stack whose features our kernel can pack.

    In stock ops each feature has one, so that a feature which the loss does not use brings no rows
    into the gradient. A regularizer uses every feature's rows, so there they are joined. A feature
    with queries, or of drawn negatives, always has a lookup to itself.
    """
    by_stack: dict[tuple[Stack, str | None], list[FeatureInput]] = defaultdict(list)
    for feature in features:
        is_apart = feature.queries is not None or feature.is_drawn
        by_stack[feature.stack, feature.name if is_apart else None].append(feature)
    packed = []
    for (stack, _), of_stack in by_stack.items():
        mode = mode_of(stack)
        flag = stack.storage.training_flag(_is_being_trained(stack, training))
        start = partial(Lookup, stack, mode, flag, is_drawn=of_stack[0].is_drawn)
        with on_host(mode.is_ordinary):
            if _kernel_may_pack(stack, of_stack, mode):
                ids, conditions, bags = kernel_bags.pack(of_stack)
                lookup = start(ids, conditions, bags=bags, queries=of_stack[0].queries)
                packed.append(_Packed(lookup, of_stack))
                continue
            for group in [of_stack] if stack.regularizer else [[one] for one in of_stack]:
                flat = [portable_bags.stack_ids_of(feature, mode) for feature in group]
                packed.append(_Packed(start(*portable_bags.joined(flat)), group, flat))
    return packed


def mode_of(stack: Stack) -> Mode:
    """Decides how the stack is to be looked up here, and raises if it cannot be."""
    storage, first = stack.storage, stack.shards[0]
    is_stateless = any(shard.has_stand_in for shard in stack.shards)
    mode = Mode.of_lookup(first.variable, stack.lookup_device, is_stateless)
    if mode.is_xla:
        storage.require(Use.XLA)
    if mode.back_end is BackEnd.EXPORT:
        first.check_exportable()
    elif is_stateless:
        storage.require(Use.STATELESS_CALL)
        _require_one_worker(stack, "`stateless_call` cannot replace its values", "itself")
    elif mode.back_end is BackEnd.MAPPED:
        storage.require(Use.VECTORIZED_MAP)
        advice = "on the whole batch: it takes ids of any rank"
        _require_one_worker(stack, "it cannot be looked up inside tf.vectorized_map", advice)
    is_taped = first.trainable and tapes.tape_is_recording()
    if Use.RECOMPUTATION in storage.refusals and is_taped and call_stack.recomputing():
        storage.require(Use.RECOMPUTATION)
    if reason := storage.refusal(Use.SAVED_FUNCTION, storage.path):
        saved_models.refuse_saving(reason)
    return mode


def _require_one_worker(stack: Stack, consequence: str, advice: str) -> None:
    if stack.storage.devices.spans_processes:
        raise ValueError(
            f"'{stack.storage.path}' is sharded across workers, so {consequence}. "
            f"Call the layer {advice}."
        )


def _is_being_trained(stack: Stack, training: bool | tf.Tensor | None) -> bool | tf.Tensor:
    """Whether the rows may get a gradient. Under a tape the call's `training` does not matter.

    It is often forgotten there, or is False only to hold batch normalisation still.
    """
    if not stack.shards[0].trainable:
        return False
    return tapes.tape_is_recording() or (training if tf.is_tensor(training) else bool(training))


def _kernel_may_pack(stack: Stack, features: Sequence[FeatureInput], mode: Mode) -> bool:
    """Whether one op can pack all the features, and another pool them.

    One feature without bags is otherwise a stock gather, which users may save for a server without
    our ops, or differentiate in any way. So the kernel packs it only in a step of Keras's.
    """
    has_unknown = features[0].unknown is not None
    needs_each_row = stack.regularizer is not None or has_unknown or mode.is_stateless
    if not mode.has_kernel or needs_each_row or stack.storage.packing([]) is None:
        return False
    if any(feature.ids.shape.rank is None for feature in features):
        return False
    variables = [shard.variable for shard in stack.shards]
    if features[0].queries is not None:
        return is_first_order_only(variables, [features[0].queries])
    if len(features) > 1 or features[0].table.combiner is not None:
        return True
    return mode.in_step and not tapes.has_tangents([variable.handle for variable in variables])


# Unique and fetch.


def _fetch(transport: Transport, lookups: Sequence[Lookup]) -> list[_Fetched | None]:
    """Fetches the rows of all the lookups together. One that reads in place gets None."""
    wanted, requests = {}, []
    for number, lookup in enumerate(lookups):
        is_in_place = _reads_in_place(lookup)
        uses_our_ops = lookup.mode.has_kernel and (lookup.bags is not None or not is_in_place)
        # A training step may be saved with our ops. Whoever loads that has tf_sparse.
        if uses_our_ops and not tapes.tape_is_recording():
            saved_models.refuse_saving(_NEEDS_THE_PLUGIN.format(lookup.stack.storage.path))
        if not is_in_place:
            lookup, positions = _without_absent_ids(lookup)
            stack, mode, training, ids, conditions, *_ = lookup
            with placed(mode.device):
                distinct, copies = stack.storage.unique(ids, mode)
            wanted[number] = lookup, positions, copies
            requests.append(Request(stack, distinct, conditions, training, stack.row_wire, mode))
    answers = dict(zip(wanted, transport.fetch(requests) if requests else [], strict=True))
    return [_decoded(*wanted[n], answers[n]) if n in wanted else None for n in range(len(lookups))]


def _reads_in_place(lookup: Lookup) -> bool:
    """Whether an op can read the variables themselves, so that no rows need to be fetched."""
    stack, mode, storage = lookup.stack, lookup.mode, lookup.stack.storage
    if mode.needs_stock_gradient or mode.back_end is BackEnd.MAPPED:
        return True
    if lookup.bags is None:
        return stack.topology.is_local and not storage.needs_marks(lookup.training)
    # The gradient of the bags' weights gathers the rows again, which it can from one shard only.
    if not storage.has_stable_rows or (lookup.bags.weighted and len(stack.shards) > 1):
        return False
    # So does that of queries, and between eager ops anything may write them.
    if lookup.queries is not None and tf.executing_eagerly() and tapes.tape_is_recording():
        return False
    return stack.topology.is_local or (storage.is_one_variable and not stack.topology.has_servers)


def _without_absent_ids(lookup: Lookup) -> tuple[Lookup, tf.Tensor | None]:
    """Returns the lookup of only the ids that are present, and their positions if not all are."""
    if lookup.present is None:
        return lookup, None
    with on_host():
        positions = tf.where(lookup.present)
        return lookup._replace(ids=tf.gather_nd(lookup.ids, positions), present=None), positions


def _decoded(
    lookup: Lookup, positions: tf.Tensor | None, copies: tf.Tensor, answer: Picked
) -> _Fetched:
    """Turns the owners' answer, with a row for each distinct id, into a row for each id."""
    stack, has_row = lookup.stack, None
    with placed(lookup.mode.device):
        received = map(tf.stop_gradient, answer.matrices)
        matrices = [stack.row_wire.decode(matrix, stack.compute_dtype) for matrix in received]
        rows = answer.take(copies)
        if stack.storage.needs_marks(lookup.training):
            marks = tf.concat([matrix[:, -1] for matrix in matrices], 0)
            with on_host():
                has_row = tf.gather(tf.not_equal(marks, 0), rows.picks)
            matrices = [matrix[:, :-1] for matrix in matrices]
    return _Fetched(lookup, positions, rows._replace(matrices=matrices), has_row)


# Pool, and attach the gradient.


class _Source:
    """Where our ops find the row of each id: among the fetched rows, or else in the variables."""

    def __init__(self, lookup: Lookup, fetched: _Fetched | None) -> None:
        self._stack, self._fetched = lookup.stack, fetched
        self.has_row = None if fetched is None else fetched.has_row
        if fetched is not None:
            self._inputs = [fetched.rows.matrices, fetched.rows.picks]
            self.tensors = [*fetched.rows.matrices, fetched.rows.picks]
            return
        first, *others = (handle_for_reading(s.variable, lookup.mode) for s in lookup.stack.shards)
        layout = lookup.stack.storage.layout
        with on_host():
            rows = layout.in_joined_shards(lookup.ids) if others else lookup.ids
        self._inputs, self.tensors = [first, others, rows], [rows]

    def pool(self, bags: Bags) -> list[tf.Tensor]:
        kernels = library.kernels
        op = kernels.tf_sparse_pool if self._fetched else kernels.tf_sparse_pool_variable
        inputs = *self._inputs, bags.numbers, scales_input(bags.scales), bags.shapes
        outputs = op(*inputs, ranks=bags.ranks, num_outputs=len(bags.ranks), checked=True)
        for output, rank in zip(outputs, bags.ranks, strict=True):
            # Checking a gradient of unknown width would make a row for each id.
            output.set_shape([*[None] * rank, *self._stack.storage.row_shape])
        return outputs

    def score(self, bags: Bags, queries: tf.Tensor) -> tf.Tensor:
        kernels = library.kernels
        op = kernels.tf_sparse_score if self._fetched else kernels.tf_sparse_score_variable
        return op(*self._inputs, bags.numbers, queries, checked=True)

    def values(self) -> tf.Tensor:
        """Copies out a row for each id. Of variables, there must be only one."""
        if self._fetched:
            return self._fetched.rows.values()
        (handle, _, rows), dtype = self._inputs, self._stack.storage.dtype
        found = tf.raw_ops.ResourceGather(resource=handle, indices=rows, dtype=dtype)
        return tf.cast(found, tf.float32)


def _pool_in_kernel(lookup: Lookup, bags: Bags, fetched: _Fetched | None) -> list[tf.Tensor]:
    """Sums all the features' bags with one op."""
    with placed(lookup.mode.device):
        source = _Source(lookup, fetched)
        return gradient.attach(lookup, source.pool(bags), source.has_row, source.values)


def _score_in_kernel(lookup: Lookup, bags: Bags, fetched: _Fetched | None) -> tf.Tensor:
    """Multiplies each id's row by its bag's query with one op."""
    with placed(lookup.mode.device):
        source = _Source(lookup, fetched)
        scores = source.score(bags, lookup.queries)
    watch = None if fetched or tf.executing_eagerly() else RowWatch(scores)

    def weighted_sums(weighted: Bags) -> tf.Tensor:
        with placed(lookup.mode.device):
            again = partial(source.score, bags, lookup.queries)
            unchanged = watch.checks(lookup.stack.storage.path, again) if watch else []
            with tf.control_dependencies(unchanged):
                return source.pool(weighted)[0]

    return gradient.attach_to_scores(lookup, scores, source.has_row, weighted_sums, source.tensors)


def _row_for_each_id(lookup: Lookup, fetched: _Fetched | None) -> tf.Tensor:
    """Returns a matrix of the ids' rows, with a gradient. Absent ids get zeros."""
    stack, mode = lookup.stack, lookup.mode
    with placed(mode.device):
        if fetched is None:
            ids = checks.once_held(lookup.conditions, lookup.ids, mode.is_ordinary)
            found = stack.gather(ids, lookup.present, lookup.training, mode)
            lookup = lookup._replace(ids=ids)
            return gradient.attach_to_gather(lookup, tf.cast(found, stack.compute_dtype))
        (found,) = gradient.attach(fetched.lookup, [fetched.rows.values()], fetched.has_row)
        if fetched.positions is None:
            return found
        shape = [tf.size(lookup.ids, tf.int64), *found.shape[1:]]
        return tf.scatter_nd(fetched.positions, found, shape)


def _with_unknown_row(found: tf.Tensor, fetched: _Fetched, unknown: keras.Variable) -> tf.Tensor:
    """Gives the shared row to each id that has none. If all have one, it is not trained."""
    assert fetched.has_row is not None
    with on_host():
        missing = tf.where(~fetched.has_row)
        if fetched.positions is not None:
            missing = tf.gather_nd(fetched.positions, missing)
    shared = gradient.gather_shared_row(fetched.lookup, unknown, tf.zeros_like(missing[:, 0]))
    return tf.tensor_scatter_nd_add(found, missing, tf.cast(shared, found.dtype))


def _pool_in_stock_ops(
    features: Sequence[FeatureInput], flat: Sequence[FlatIds], found: tf.Tensor
) -> list[tf.Tensor]:
    """Sums each feature's bags, given the rows of all their ids. A refused id reads NaN."""
    parts = [found] if len(flat) == 1 else tf.split(found, tf.stack([tf.size(f.ids) for f in flat]))
    sums = []
    for feature, ids, rows in zip(features, flat, parts, strict=True):
        if ids.refused is not None:
            rows = tf.where(ids.refused[:, None], tf.constant(np.nan, rows.dtype), rows)
        with tf.control_dependencies([rows]):  # and so for the conditions
            sums.append(portable_bags.pool(feature, ids, rows))
    return sums
