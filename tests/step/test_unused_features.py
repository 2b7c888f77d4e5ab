"""A feature that the loss does not use is as if it had not been looked up."""

import contextlib
import gc

import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored
from tensorflow.python.framework import ops

from tf_sparse import DistEmbedding, DistEmbeddingCollection, SparseSGD, Table

FEATURES = {"first": "a", "unused": "b", "last": "a", "also unused": "a"}
IDS = {"first": [[0, 1]], "unused": [[0, 1], [2, 3]], "last": [[2, 2]], "also unused": [[3, 3]]}


def loss_of(layer):
    found = layer({name: tf.constant(ids) for name, ids in IDS.items()})
    return tf.reduce_sum(found["first"]) + tf.reduce_sum(found["last"])


def by_tape(layer):
    with tf.GradientTape() as tape:
        loss = loss_of(layer)
    return tape.gradient(loss, layer.weights)


def by_graph(layer):
    return tf.gradients(loss_of(layer), [weight.value for weight in layer.weights])


@pytest.mark.parametrize(
    ("options", "gradients_of", "traced", "replicas"),
    [
        ({}, by_tape, False, 1),
        ({"combiner": "sum", "num_shards": 2}, by_tape, True, 1),
        ({"combiner": "sum"}, by_graph, True, 1),
        ({"dtype": "float64", "num_shards": 2}, by_tape, False, 1),
        ({"sharding": "rows"}, by_tape, True, 2),
    ],
)
def test_its_rows_do_not_decay(options, gradients_of, traced, replicas):
    strategy = mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()
    options, dtype = {k: v for k, v in options.items() if k != "dtype"}, options.get("dtype")
    with strategy.scope() if replicas > 1 else contextlib.nullcontext():
        tables = {name: Table(4, 2, "ones", **options) for name in "ab"}
        layer = DistEmbeddingCollection(tables, FEATURES, dtype=dtype)
        optimizer = SparseSGD(0.125 / replicas, weight_decay=4.0 * replicas)
        layer.build()
        optimizer.build(layer.weights)

    def step():
        strategy.run(lambda: optimizer.apply(gradients_of(layer), layer.weights))

    (tf.function(step, autograph=False) if traced else step)()
    assert layer.get_table("a")[:, 0].tolist() == [0.375, 0.375, 0.25, 1]
    np.testing.assert_array_equal(layer.get_table("b"), 1)


def test_a_persistent_tape_is_asked_for_each_feature_in_turn():
    layer = DistEmbeddingCollection({"a": Table(4, 2)}, {"x": "a", "y": "a"})
    with tf.GradientTape(persistent=True) as tape:
        found = layer({"x": [1], "y": [2, 3]})
    ids = [tape.gradient(found[name], layer.weights)[0].indices.numpy().tolist() for name in "xy"]
    assert ids == [[1], [2, 3]]


def test_a_dead_trace_leaves_no_gradient_registered():
    layer = DistEmbedding(4, 2, combiner="sum")
    layer.build()
    before = set(ops.gradient_registry.list())
    trace = tf.function(layer.call, autograph=False).get_concrete_function(tf.constant([[1]]))
    (added,) = set(ops.gradient_registry.list()) - before
    del trace
    gc.collect()
    assert added not in ops.gradient_registry.list()
