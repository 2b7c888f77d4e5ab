"""Draws from a layer's table, searches it and asks what it holds, for its public methods."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.topology import Topology
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers import served
from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops import search
from tf_sparse.ops.host import on_host
from tf_sparse.step import lookup
from tf_sparse.step.inputs.features import form_of, mark_as_drawn
from tf_sparse.step.inputs.searches import SearchInputs
from tf_sparse.tables.searcher import Searcher
from tf_sparse.tables.storage import Use

_MOST_POWER = 16


class Retrieval:
    """One table of a layer. `SingleTableLayer` describes the methods."""

    def __init__(self, layer: str, tables: TableSet, table: str) -> None:
        self._layer, self._tables, self._table = layer, tables, table
        self._stack, self._span = tables.find(table)
        self.options = tables.options[table]
        self.name = table if self._span.section.name else layer  # for messages

    def inputs(self, call: str) -> SearchInputs:
        return SearchInputs(call, self.name, self.options, self._span)

    def sample(self, count: Any, power: Any, seed: Any, counts: Any) -> tuple[tf.Tensor, tf.Tensor]:
        shape = _shape_of_sample(count)
        power = arguments.number("power", power, at_most=_MOST_POWER)
        searcher = self._live("sample", searches=False)
        with on_host():
            key = _key_of_replica(seed, self._stack.topology)
            uniforms = tf.random.stateless_uniform([2, math.prod(shape)], key, dtype=tf.float64)
            ids, probabilities = (
                tf.reshape(d, shape) for d in searcher.draw(uniforms, power, counts)
            )
        return mark_as_drawn(ids), tf.cast(probabilities, tf.float32)

    def top_k(self, queries: Any, k: Any, exclude: Any, metric: str) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self.inputs("top_k")
        queries, count = inputs.queries(queries), inputs.k(k)
        asked, searcher = inputs.search(queries, exclude, metric), self._searcher("top_k")
        ids, scores = searcher.nearest(asked, count, inputs.conditions)
        if metric == "l2":
            scores = 0 - tf.sqrt(-scores)
        if self.options.keep_strings:
            strings = tf.reshape(searcher.strings_of_hits(tf.reshape(ids, [-1])), tf.shape(ids))
            ids = tf.where(scores > -math.inf, strings, "")
        shape = tf.concat([tf.shape(queries)[:-1], [count]], 0)
        known = [*queries.shape[:-1], tf.get_static_value(count)]
        ids, scores = (tf.ensure_shape(tf.reshape(part, shape), known) for part in (ids, scores))
        return ids, tf.stop_gradient(scores)

    def rank(self, queries: Any, labels: Any, exclude: Any, metric: str) -> tf.Tensor:
        inputs, searcher, stack = self.inputs("rank"), self._live("rank"), self._stack
        queries = inputs.queries(queries)
        ids, present, *_ = inputs.flat(inputs.labels(labels, queries), may_be_outside=False)
        asked = inputs.search(queries, exclude, metric)
        with on_host():
            stack_ids = self._span.stack_ids(tf.where(present, ids, 0))
        rows = self._tables.transport.fetch_exactly(
            stack, stack_ids, inputs.conditions, searcher.mode
        )
        rows = tf.ensure_shape(tf.cast(rows, stack.compute_dtype), [None, *self._span.shape[1:]])
        standings = tf.cast(searcher.compare(asked, ids, rows), tf.float64)
        ahead = standings[:, search.BETTER] + standings[:, search.EQUAL] / 2
        ahead = tf.where(standings[:, search.IS_HERE] > 0, ahead, standings[:, search.OTHERS])
        places = tf.reshape(tf.cast(1 + ahead, tf.float32), tf.shape(queries)[:-1])
        return tf.ensure_shape(places, queries.shape[:-1])

    def contains(self, keys: Any) -> Any:
        inputs, searcher = self.inputs("contains"), self._searcher("contains", searches=False)

        def of_values(values: tf.Tensor) -> tf.Tensor:
            ids, present, *_ = inputs.flat(values)
            return present & searcher.contains(ids, inputs.conditions)

        found = _for_each(inputs.ids(keys, "keys"), of_values)
        return found if tf.is_tensor(keys) or not tf.executing_eagerly() else found.numpy()

    def strings(self, keys: Any) -> Any:
        if not self.options.keep_strings:
            raise ValueError(f"'{self._span.path}' has no strings: it needs keep_strings=True.")
        inputs, searcher = self.inputs("strings"), self._searcher("strings")
        found = _for_each(
            inputs.ids(keys, "keys"),
            lambda v: searcher.strings(inputs.flat(v).ids, inputs.conditions),
        )
        is_array = tf.executing_eagerly() and form_of(found) == "dense"
        return np.asarray(found.numpy(), object) if is_array else found

    def keys(self) -> Any:
        if tf.executing_eagerly():
            return rows_of.list_ids(self._tables, self._table)
        self._span.storage.require(Use.LISTING, self._span.path)
        return self._searcher("keys").list_ids()

    def _searcher(self, call: str, searches: bool = True) -> Searcher | served.Searcher:
        """Returns the export's searcher while an endpoint is traced, and otherwise the live one."""
        if server := served.current():
            return server.searcher(self._layer, self._tables, self._table)
        return self._live(call, searches)

    def _live(self, call: str, searches: bool = True) -> Searcher:
        """Returns the table's searcher. A call that `searches` reads the variables with our ops."""
        if served.current():
            raise ValueError(
                f"'{self._span.path}' cannot use `{call}` in an export, which has only `top_k`, "
                "`contains`, `keys` and `strings`. Export a model that leaves training out."
            )
        mode = lookup.mode_of(self._stack)
        if searches and (mode.has_fixed_shapes or mode.is_stateless):
            raise ValueError(
                f"'{self._span.path}' cannot use `{call}` under XLA, in tf.vectorized_map or in "
                "`stateless_call`. Call it outside, on the whole batch."
            )
        return self._span.searcher(self._tables.processes, mode)


def _for_each(ids: Any, answer: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Gives a vector with an answer for each id the form and the shape of the ids."""
    if form_of(ids) != "dense":
        return ids.with_values(_for_each(ids.values, answer))
    return tf.ensure_shape(tf.reshape(answer(ids), tf.shape(ids)), ids.shape)


def _shape_of_sample(count: Any) -> Sequence[int | tf.Tensor]:
    shape = list(count) if isinstance(count, list | tuple) else [count]
    for size in shape:
        is_scalar = tf.is_tensor(size) and size.dtype.is_integer and size.shape.rank == 0
        known = tf.get_static_value(size) if is_scalar else size
        if not (
            (is_scalar and known is None) or (arguments.is_integer(known) and 0 <= known < 2**30)
        ):
            raise ValueError(
                "`count` must be an integer from 0 up, or a tuple of those. "
                f"Received: count={count!r}"
            )
    return [tf.cast(size, tf.int32) if tf.is_tensor(size) else int(size) for size in shape]


def _key_of_replica(seed: Any, topology: Topology) -> tf.Tensor:
    """Returns a seed for stateless ops that differs between replicas, whatever they were given."""
    if seed is None:
        key = tf.random.uniform([2], 0, tf.int32.max, tf.int64)
        if topology.has_servers:  # whose workers all run one graph, with the same seeds in it
            key += tf.cast(tf.timestamp() * 1e6, tf.int64)
    elif isinstance(seed, keras.random.SeedGenerator):
        key = tf.cast(seed.next(), tf.int64)
    elif arguments.is_integer(seed) and abs(seed) < 2**62:
        key = tf.constant([seed, 0], tf.int64)
    else:
        raise ValueError(
            "`seed` must be None, an integer or a keras.random.SeedGenerator. "
            f"Received: seed={seed!r}"
        )
    context = tf.distribute.get_replica_context()
    replica = tf.cast(context.replica_id_in_sync_group, tf.int64) if context else 0
    # Outside a step, every worker is replica 0.
    return tf.random.fold_in(key, replica * topology.processes.count + topology.processes.index)
