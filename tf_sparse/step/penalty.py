"""A regularizer on the rows that a forward pass reads. On the variable it would cost the table.

A loss cannot leave the loop or the branch that computed it. There a lookup only notes its ids, and
the rows are looked up again when the layer's `losses` are read.
"""

import weakref
from typing import Any

import tensorflow as tf

from tf_sparse.compat.tf import graphs, tapes
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import BackEnd
from tf_sparse.step.lookup import look_up_again
from tf_sparse.step.records import Lookup
from tf_sparse.tables.stack import Stack
from tf_sparse.transport.base import Transport


class Penalties:
    """The regularizers' losses of one layer's stacks, during the latest forward pass."""

    def __init__(self) -> None:
        self._graph: tf.Graph | None = None  # in which the pass began
        # Nested functions that look a stack up. Keras may use their traces again in later passes.
        self._functions: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()
        self._by_stack: dict[Stack, _RowsRead] = {}
        self._is_open = self._is_taped = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Penalties, ()

    def begin_forward_pass(self) -> None:
        self._graph, self._by_stack = graphs.current_graph(), {}
        self._is_open, self._is_taped = True, tapes.tape_is_recording()

    def is_open(self) -> bool:
        """Whether a lookup outside any call belongs to the pass, as one in `compute_loss` does."""
        is_here = self._graph in (list(graphs.enclosing_graphs()) or [None])
        is_same_step = self._graph is not None or self._is_taped == tapes.tape_is_recording()
        return self._is_open and is_here and is_same_step

    def close(self) -> None:
        self._is_open = False

    def add(self, lookup: Lookup, found: tf.Tensor) -> list[tf.Tensor]:
        """Takes a lookup without bags and its rows. Returns its loss, if that can be had here."""
        stack, graph, back_end = lookup.stack, graphs.current_graph(), lookup.mode.back_end
        stack.was_read_again &= stack in self._by_stack
        read = self._by_stack.setdefault(stack, _RowsRead())
        if back_end is BackEnd.MAPPED:
            read.obstacle = "tf.vectorized_map"
        elif graph is self._graph:
            read.was_off_the_tape |= tapes.tapes_are_paused()
            return [read.penalty_of_new(lookup, found)]
        elif not any(outer is self._graph for outer in graphs.enclosing_graphs()):
            read.obstacle = "a nested tf.function"
            if graph is not None:
                self._functions[graph] = stack.storage.path
            return [read.penalty_of_new(lookup, found)]  # for a caller that reads it in there
        elif back_end in (BackEnd.XLA, BackEnd.EXPORT):
            read.obstacle = "a loop or a branch that is compiled with XLA or exported"
        elif stack.storage.counts_occurrences:  # so a second lookup would count the ids twice
            read.obstacle = "a loop or a branch"
        else:
            read.note(lookup, self._graph)
        return []

    def settle(self, transport: Transport) -> list[tf.Tensor]:
        """Returns the losses of the noted ids, and raises if some lookup could leave no loss."""
        self.close()
        if graphs.current_graph() is not self._graph:
            for stack in self._by_stack if graphs.is_nested_in_current(self._graph) else []:
                place = "a loop, a branch or a tf.function of the caller's"
                raise _refusal(stack.storage.path, place)
            return []
        for path in [] if self._by_stack else self._functions.values():
            raise _refusal(path, "a nested tf.function")
        losses = []
        for stack, read in self._by_stack.items():
            path = stack.storage.path
            if read.obstacle:
                raise _refusal(path, read.obstacle)
            if read.was_off_the_tape and stack.topology.is_local and tapes.tape_is_recording():
                raise _refusal(path, "`keras.remat` or `tf.recompute_grad`")
            if (ids := read.take_noted()) is not None:
                stack.was_read_again = stack.topology.is_local  # elsewhere it gets no gradient
                losses.append(read.penalty_of_new(*look_up_again(transport, stack, ids)))
        return losses


class _RowsRead:
    """The ids that one forward pass has read from a stack, so that each row counts only once."""

    def __init__(self) -> None:
        self.obstacle: str | None = None  # a place of a lookup from which no loss can come
        self.was_off_the_tape = False
        self._counted: dict[tf.Graph | None, list[tf.Tensor]] = {}  # ids and presence, by graph
        self._noted: tf.Tensor | None = None  # the handle of a set of ids

    def penalty_of_new(self, lookup: Lookup, found: tf.Tensor) -> tf.Tensor:
        """Returns the penalty on those of the lookup's rows that have not been counted yet."""
        graph, ids, present = graphs.current_graph(), lookup.ids, lookup.present
        with on_host():
            parts = [ids, tf.ones_like(ids, tf.bool) if present is None else present]
            earlier = self._counted.get(graph, [tf.zeros([0], part.dtype) for part in parts])
            pairs = zip(earlier, parts, strict=True)
            ids, present = self._counted[graph] = [tf.concat(pair, 0) for pair in pairs]
            positions, (_, group) = tf.range(count := tf.size(ids)), tf.unique(ids)
            first = tf.math.unsorted_segment_min(tf.where(present, positions, count), group, count)
            is_first = tf.equal(tf.gather(first, group), positions)[tf.size(earlier[0]) :]
            firsts = tf.where(is_first)[:, 0]
        penalty = lookup.stack.penalty(tf.gather(found, firsts))
        if lookup.stack.topology.is_local:
            return penalty
        # Only a row's owner can count it once, which update.py does. This value is for the logs,
        # where Keras divides it by the number of replicas.
        context = tf.distribute.get_replica_context()
        return tf.stop_gradient(penalty) * (context.num_replicas_in_sync if context else 1)

    def note(self, lookup: Lookup, outside: tf.Graph) -> None:
        """Adds the ids of a lookup in a loop or a branch to a set in the graph `outside`."""
        if self._noted is None:
            with outside.as_default(), tf.device("CPU:0"):
                self._noted = tf.raw_ops.AnonymousMutableHashTable(
                    key_dtype=tf.int64, value_dtype=tf.int64
                )
        with tf.device("CPU:0"):
            ids, present = lookup.ids, lookup.present
            ids = ids if present is None else tf.boolean_mask(ids, present)
            tf.raw_ops.LookupTableInsertV2(table_handle=self._noted, keys=ids, values=ids)

    def take_noted(self) -> tf.Tensor | None:
        """Returns the noted ids in ascending order, if `note` was called, and starts a new set."""
        handle, self._noted = self._noted, None
        if handle is None:
            return None
        with tf.device("CPU:0"):
            ids, _ = tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=tf.int64, Tvalues=tf.int64
            )
        with on_host():
            return tf.sort(tf.reshape(ids, [-1]))


def _refusal(table: str, place: str) -> ValueError:
    return ValueError(
        f"'{table}' has an `embeddings_regularizer` and is looked up inside {place}, from where "
        "the penalty cannot reach the loss. Look it up outside, or use the optimizer's `l2`."
    )
