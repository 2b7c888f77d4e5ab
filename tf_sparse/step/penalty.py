"""A regularizer on the rows that a forward pass reads. On the variable it would cost the table.

A loss cannot leave the loop or the branch that computed it. There a lookup only notes its ids, and
the rows are looked up again when the layer's `losses` are read.
"""

import weakref
from typing import Any

import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.compat.tf import graphs, tapes
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd
from tf_sparse.tables.stack import Request, Stack
from tf_sparse.transport.base import Transport

_ABSENT = -1


class Penalties:
    """Those of one layer's stacks, during the latest forward pass."""

    def __init__(self) -> None:
        self.graph: tf.Graph | None = None  # in which the pass began
        # Nested functions that look a stack up. Keras may use their traces again in later passes.
        self.functions: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()
        self._by_stack: dict[Stack, RowPenalty] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Penalties, ()

    def begin_forward_pass(self) -> None:
        self.graph, self._by_stack = graphs.current_graph(), {}

    def of(self, stack: Stack, transport: Transport) -> "RowPenalty | None":
        if stack.regularizer is None:
            return None
        if stack not in self._by_stack:
            self._by_stack[stack] = RowPenalty(self, stack, transport)
        return self._by_stack[stack]

    def take_new(self) -> list[tf.Tensor]:
        """Returns the losses that have come up since the last call."""
        losses = [loss for penalty in self._by_stack.values() for loss in penalty.losses]
        for penalty in self._by_stack.values():
            penalty.losses = []
        return losses

    def settle(self) -> None:
        """Computes the losses of noted ids, or raises if some lookup could leave no trace."""
        if graphs.current_graph() is not self.graph:
            for stack in self._by_stack if graphs.is_nested_in_current(self.graph) else []:
                raise _refusal(
                    stack.storage.path, "a loop, a branch or a tf.function of the caller's"
                )
            return
        for penalty in self._by_stack.values():
            penalty.settle()
        if not self._by_stack:
            for path in self.functions.values():
                raise _refusal(path, "a nested tf.function")


class RowPenalty:
    """Counts each row of a stack once in a forward pass, however often it is looked up."""

    def __init__(self, layer: Penalties, stack: Stack, transport: Transport) -> None:
        self.losses: list[tf.Tensor] = []
        self._layer, self._stack, self._transport = layer, stack, transport
        self._counted: dict[tf.Graph | None, tf.Tensor] = {}  # the ids, in each graph
        self._noted: tf.Tensor | None = None  # the handle of a set of ids
        self._obstacle: str | None = None
        self._off_the_tape = False
        stack.has_extra_occurrences = False

    def add(self, request: Request, found: tf.Tensor, back_end: BackEnd) -> None:
        """Takes a request without bags, and the rows that it found."""
        ids, graph = request.ids, graphs.current_graph()
        has_keys = self._stack.storage.keys is not None
        if request.present is not None and has_keys:  # of which none is free to mean "absent"
            with on_host():
                ids, found = (tf.boolean_mask(own, request.present) for own in (ids, found))
        elif request.present is not None:
            with on_host(back_end.is_ordinary):
                ids = tf.where(request.present, ids, _ABSENT)
        if back_end is BackEnd.MAPPED:
            self._obstacle = "tf.vectorized_map"
        elif graph is self._layer.graph:
            self._off_the_tape |= tapes.tapes_are_paused()
            self._count(ids, found)
        elif not any(outer is self._layer.graph for outer in graphs.enclosing_graphs()):
            self._obstacle = "a nested tf.function"
            if graph is not None:
                self._layer.functions[graph] = self._stack.storage.path
            self._count(ids, found)  # for a caller that reads the losses in there
        elif back_end in (BackEnd.XLA, BackEnd.EXPORT):
            self._obstacle = "a loop or a branch that is compiled with XLA or exported"
        elif has_keys:  # looking them up again would count them again
            self._obstacle = "a loop or a branch"
        else:
            self._note(ids)

    def settle(self) -> None:
        stack = self._stack
        if self._obstacle:
            raise _refusal(stack.storage.path, self._obstacle)
        needs_tape = tapes.tape_is_recording() and not self._transport.regularizes_at_owner
        if self._off_the_tape and needs_tape:
            raise _refusal(stack.storage.path, "`keras.remat` or `tf.recompute_grad`")
        if self._noted is None:
            return
        with tf.device("CPU:0"):
            keys = tf.raw_ops.LookupTableExportV2(
                table_handle=self._noted, Tkeys=tf.int64, Tvalues=tf.int64
            ).keys
        ids = tf.sort(tf.boolean_mask(tf.reshape(keys, [-1]), tf.reshape(keys, [-1]) != _ABSENT))
        self._noted, stack.has_extra_occurrences = None, True
        back_end = BackEnd.of_lookup(stack.compute_dtype, stack.shards[0].variable.device)
        with placed(stack.lookup_device):
            (found,) = self._transport.look_up(stack, Request(ids, []), back_end)
        self._count(ids, found)

    def _note(self, ids: tf.Tensor) -> None:
        if self._noted is None:
            assert self._layer.graph is not None
            with self._layer.graph.as_default(), tf.device("CPU:0"):
                self._noted = tf.raw_ops.AnonymousMutableHashTable(
                    key_dtype=tf.int64, value_dtype=tf.int64
                )
        with tf.device("CPU:0"):
            tf.raw_ops.LookupTableInsertV2(table_handle=self._noted, keys=ids, values=ids)

    def _count(self, ids: tf.Tensor, found: tf.Tensor) -> None:
        graph = graphs.current_graph()
        ignored = [] if self._stack.storage.keys else [_ABSENT]
        with on_host():
            earlier = self._counted.get(graph, tf.constant(ignored, tf.int64))
            self._counted[graph] = every_id = tf.concat([earlier, ids], 0)
            positions = tf.range(tf.size(every_id))
            _, group = tf.unique(every_id)
            first = tf.math.unsorted_segment_min(positions, group, tf.size(group))
            is_first = tf.equal(tf.gather(first, group), positions)[tf.size(earlier) :]
            firsts = tf.where(is_first)[:, 0]
        penalty = self._penalty_of(tf.gather(found, firsts))
        if self._transport.regularizes_at_owner:
            # Only a row's owner can count it once. This value is for the logs, where Keras divides
            # it by the number of replicas.
            context = tf.distribute.get_replica_context()
            penalty = tf.stop_gradient(penalty) * (context.num_replicas_in_sync if context else 1)
        self.losses.append(penalty)

    def _penalty_of(self, rows: tf.Tensor) -> tf.Tensor:
        regularizer = self._stack.regularizer
        assert regularizer is not None
        try:
            return regularizer(rows)
        except (TypeError, ValueError) as error:
            if rows.shape[0] is not None:
                raise
            raise ValueError(
                f"The `embeddings_regularizer` of '{self._stack.storage.path}', {regularizer!r}, "
                "is given the distinct rows of a batch, whose number is unknown while a step is "
                "traced. Use one that needs no static number of rows, or for a penalty on the "
                "whole table add `regularizer(layer.embeddings)` to the loss. It failed with: "
                f"{error}"
            ) from error


def _refusal(table: str, place: str) -> ValueError:
    return ValueError(
        f"'{table}' has an `embeddings_regularizer` and is looked up inside {place}, from where "
        "the penalty cannot reach the loss. Look it up outside, or use the optimizer's `l2`."
    )
