"""A gradient goes to the row that it was taken at, and a table ages only when it is trained."""

import numpy as np
import pytest
import tensorflow as tf
from dynamic_twins import step
from helpers import mirrored

import tf_sparse
from tf_sparse import DistEmbeddingCollection, DynamicEmbedding, DynamicTable, SparseSGD

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")


def norm_gradient(layer, keys, **options):
    """At a row of zeros it is NaN, and at one of ones it is 0.5 for each of four elements."""
    with tf.GradientTape() as tape:
        rows = layer(tf.constant(keys, tf.int64), **options)
        loss = tf.reduce_sum(tf.sqrt(tf.reduce_sum(rows * rows, -1)))
    return tape.gradient(loss, layer.weights)


@pytest.mark.parametrize(
    "options",
    [{}, {"combiner": "sum", "num_shards": 2}, {"table_dtype": "float16", "mask_zero": True}],
    ids=str,
)
def test_a_gradient_at_zeros_reaches_nothing(options):
    layer = DynamicEmbedding(20, 4, "ones", min_count=2, **options)
    layer.set_rows([1], np.ones((1, 4)))
    # Loss scaling would skip the step for a NaN, and decay shows a step with any gradient.
    optimizer = tf_sparse.LossScaleOptimizer(SparseSGD(0.5, weight_decay=1.0), initial_scale=1.0)
    optimizer.apply(norm_gradient(layer, [1, 2, 2, 3]), layer.weights)
    assert layer.get_rows([1, 2, 3])[:, 0].tolist() == [0.25, 1, 0]


def test_nor_does_it_when_another_update_has_admitted_the_key_since():
    layer, optimizer = DynamicEmbedding(20, 4, "ones", min_count=2), SparseSGD(0.5)
    for gradients in [norm_gradient(layer, [2, 2]) for _ in range(2)]:
        optimizer.apply(gradients, layer.weights)
    assert layer.get_rows([2]).tolist() == [[1] * 4]


def test_nor_in_a_loop_on_several_replicas_with_half_precision_on_the_wire():
    strategy = mirrored(2)
    with strategy.scope():
        layer = DynamicEmbedding(20, 4, "ones", min_count=2, num_shards=2, wire_dtype="float16")
        optimizer = SparseSGD(0.125, global_clipnorm=100.0)
        layer.set_rows([1], np.ones((1, 4)))
        optimizer.build(layer.weights)

    def train():
        def add(i, loss):
            return i + 1, loss + tf.reduce_sum(tf.norm(layer(tf.stack([i, 7])), axis=-1))

        with tf.GradientTape() as tape:
            _, loss = tf.while_loop(lambda i, _: i < 2, add, (tf.constant(0, tf.int64), 0.0))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    tf.function(lambda: strategy.run(train), autograph=False)()
    assert layer.get_rows([0, 1, 7])[:, 0].tolist() == [1, 0.875, 1]


@pytest.mark.parametrize("training", [None, False, True])
def test_a_tape_decides_what_a_new_key_reads_and_not_the_flag(training):
    layer = DynamicEmbedding(20, 4, "ones")
    SparseSGD(0.5).apply(norm_gradient(layer, [1], training=training), layer.weights)
    assert layer.get_rows([1]).tolist() == [[0.75] * 4]
    layer.trainable = False
    with tf.GradientTape():
        assert layer([1, 2], training=training).numpy()[:, 0].tolist() == [0.75, 0]


def test_a_frozen_table_of_a_collection_reads_as_it_is_served():
    tables = {
        "frozen": DynamicTable(9, 1, "ones", trainable=False),
        "live": DynamicTable(9, 1, "ones"),
    }
    found = DistEmbeddingCollection(tables)({"frozen": [1], "live": [1]}, training=True)
    assert (found["frozen"], found["live"]) == (0, 1)


def test_a_trace_that_reads_zeros_cannot_be_trained_through():
    layer = DynamicEmbedding(20, 4, "ones", name="users")
    forward = tf.function(lambda keys: layer(keys), autograph=False)
    keys = tf.constant([1], tf.int64)
    assert not forward(keys).numpy().any()
    with pytest.raises(ValueError, match=r"users.*training=True"), tf.GradientTape() as tape:
        tape.gradient(forward(keys), layer.weights)


@pytest.mark.parametrize(("shards", "steps"), [(1, None), (3, None), (3, 2)])
def test_a_table_ages_only_by_updates_that_have_a_key_for_it(shards, steps):
    tables = {name: DynamicTable(90, 2, ttl=2, num_shards=shards) for name in ("users", "items")}
    layer, optimizer = DistEmbeddingCollection(tables), SparseSGD(gradient_accumulation_steps=steps)

    def update(unused=(), **features):
        """With accumulation, the items come only in the first of the steps."""
        for given in [features] + [{"users": [1]}] * ((steps or 1) - 1):
            with tf.GradientTape() as tape:
                found = layer(given)
                loss = [found[name] for name in given if name not in unused]
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        return layer.keys("items").tolist()

    every = list(range(9))
    assert update(items=every) == update(users=[1]) == every
    assert update(users=[1], items=np.zeros(0, "int64")) == every
    assert update(users=[1], items=[50], unused=["items"]) == every
    assert update(items=[0]) == every
    assert update(items=[0]) == [0]  # in every shard, though only one got a key


@pytest.mark.parametrize("rules", [{"ttl": 2}, {"eviction": "lru"}], ids=str)
def test_a_row_that_was_just_written_is_fresh(rules):
    layer, optimizer = DynamicEmbedding(3, 1, **rules), SparseSGD()
    for keys in ([1, 2], [3]):
        step(layer, optimizer, keys)
    layer.set_rows([1], [[5]])
    step(layer, optimizer, [4])
    assert layer.keys().tolist() == [1, 3, 4]
