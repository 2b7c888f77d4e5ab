"""Contenders on TensorFlow. Each step is one call of a `tf.function`, merging included."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import tf_sparse
from benchmarks.common.workloads import LEARNING_RATE, Workload


def _stepper(update: Callable[[Any], Any], workload: Workload) -> Callable[[int], None]:
    # Copies, so that the memory is TensorFlow's own, as a backward pass's would be.
    values = [tf.constant(g) * 1 for g in workload.gradients()]
    ids = [tf.constant(batch) for batch in workload.id_batches()]
    shape = tf.constant([workload.rows, workload.width], tf.int64)

    @tf.function
    def function(values: tf.Tensor, ids: tf.Tensor) -> None:
        update(tf.IndexedSlices(values, ids, shape) if workload.ids else values)

    return lambda batch: function(values[batch % len(values)], ids[batch])


def _table(workload: Workload, layer_class: Any = keras.layers.Embedding) -> keras.Variable:
    layer = layer_class(workload.rows, workload.width)
    layer.build(None)
    return layer.embeddings


def _optimizer(optimizer: Any, table: keras.Variable, workload: Workload) -> Callable[[int], None]:
    optimizer.build([table])
    return _stepper(lambda gradient: optimizer.apply([gradient], [table]), workload)


def ours(rule: str, workload: Workload) -> Callable[[int], None]:
    optimizer = getattr(tf_sparse, f"Sparse{rule.title()}")
    return _optimizer(optimizer(LEARNING_RATE), _table(workload, tf_sparse.DistEmbedding), workload)


def stock_keras(rule: str, workload: Workload) -> Callable[[int], None]:
    optimizer = getattr(keras.optimizers, rule.title())
    return _optimizer(optimizer(LEARNING_RATE), _table(workload), workload)


def stock_ops(rule: str, workload: Workload) -> Callable[[int], None]:
    """`tf.unique`, then TensorFlow's sparse op, or for Adam gathers and scatters."""
    table = _table(workload).value
    state = [tf.Variable(tf.fill(table.shape, 0.1)) for _ in range(1 if rule == "adagrad" else 2)]
    step = tf.Variable(0.0)

    def update(gradient: tf.IndexedSlices) -> None:
        ids, groups = tf.unique(gradient.indices)
        g = tf.math.unsorted_segment_sum(gradient.values, groups, tf.size(ids))
        if rule == "adagrad":
            tf.raw_ops.ResourceSparseApplyAdagradV2(
                var=table.handle,
                accum=state[0].handle,
                lr=LEARNING_RATE,
                epsilon=1e-7,
                grad=g,
                indices=ids,
            )
            return
        if rule == "ftrl":
            handles = dict(
                zip(("var", "accum", "linear"), (v.handle for v in (table, *state)), strict=True)
            )
            rates = {"lr": LEARNING_RATE, "l1": 0.0, "l2": 0.0, "lr_power": -0.5}
            tf.raw_ops.ResourceSparseApplyFtrl(**handles, grad=g, indices=ids, **rates)
            return
        t = step.assign_add(1.0)
        m = 0.9 * tf.gather(state[0], ids) + 0.1 * g
        v = 0.999 * tf.gather(state[1], ids) + 0.001 * tf.square(g)
        alpha = LEARNING_RATE * tf.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        tf.raw_ops.ResourceScatterUpdate(resource=state[0].handle, indices=ids, updates=m)
        tf.raw_ops.ResourceScatterUpdate(resource=state[1].handle, indices=ids, updates=v)
        change = alpha * m / (tf.sqrt(v) + 1e-7)
        tf.raw_ops.ResourceScatterSub(resource=table.handle, indices=ids, updates=change)

    return _stepper(update, workload)


def lookup(form: str, workload: Workload) -> Callable[[int], None]:
    """Bags of one take the ops that an unpooled lookup takes in `fit`, and elsewhere does not."""
    combiner = None if form == "stock ops" else "sum"
    layer = tf_sparse.DistEmbedding(workload.rows, workload.width, combiner=combiner)
    layer.build()
    tf_sparse.SparseSGD().build(layer.weights)  # as in training, for glibc's sake
    ids = [tf.constant(batch) for batch in workload.id_batches()]
    function = tf.function(lambda ids: ids + 1 if form == "empty call" else layer(ids))
    return lambda batch: function(ids[batch])


def empty_function(rule: str, workload: Workload) -> Callable[[int], None]:
    """What the call costs by itself: the same arguments, and one counter to raise."""
    counter = tf.Variable(0)
    return _stepper(lambda _: counter.assign_add(1), workload)
