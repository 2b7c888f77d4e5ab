"""With room to spare, a dynamic table trains as a fixed one over a vocabulary does."""

import functools

import dynamic_twins as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from dynamic_twins import KEYS
from helpers import OPTIMIZERS, mirrored, ops_of

from tf_sparse import DistEmbedding, DistEmbeddingCollection, DynamicEmbedding, DynamicTable

trained_twin = functools.cache(cases.trained_twin)


@pytest.mark.sampled
@pytest.mark.parametrize("optimizer", cases.OPTIMIZERS)
@pytest.mark.parametrize(
    ("replicas", "options"),
    [(1, {}), (1, {"num_shards": 3}), (2, {}), (3, {"num_shards": 2}), (2, {"placement": "auto"})],
    ids=str,
)
def test_fit(optimizer, replicas, options):
    strategy = mirrored(replicas) if replicas > 1 else None
    model = cases.fit(cases.build(cases.OPTIMIZERS[optimizer], strategy, **options))
    twins.assert_alike(cases.outcome(model), trained_twin(optimizer), 1e-6)
    for table in cases.TABLES:
        np.testing.assert_array_equal(cases.call(model, table, "keys"), np.sort(KEYS))


def test_occurrences_are_counted_over_all_replicas():
    lone, shared = (cases.train_on(cases.churning(s), 0) for s in (None, mirrored(3)))
    (keys, rows, stats), (other_keys, other_rows, other_stats) = map(cases.contents, (lone, shared))
    assert stats == other_stats and all(table["waiting"] and table["expired"] for table in stats)
    twins.assert_alike(other_keys + other_rows, keys + rows)


def pair(**options):
    layer = DynamicEmbedding(50, 3, **options)
    rows = DynamicEmbedding(1, 3, layer.embeddings_initializer)(KEYS, training=True)
    return layer, DistEmbedding(len(KEYS), 3, weights=rows, **options)


BAGS = tf.ragged.constant([[3, 3, 1], [], [0, 2, 7, 6], [3]], tf.int64)
WEIGHTS = BAGS.with_values(tf.range(8.0) / 4)


def in_loop(layer, ids):
    total = tf.zeros([3])
    for row in ids.to_tensor(ids.values[0]):
        total = total / 2 + tf.reduce_sum(layer(row, training=True), 0)
    return total


WAYS = {
    "ragged": ({}, lambda layer, ids: layer(ids, training=True).values),
    "weighted": ({"combiner": "mean"}, lambda layer, ids: layer(ids, WEIGHTS, training=True)),
    "sparse": ({"combiner": "sum"}, lambda layer, ids: layer(ids.to_sparse(), training=True)),
    "padded": (
        {"combiner": "sqrtn", "mask_zero": True},
        lambda layer, ids: layer(ids.to_tensor(), training=True),
    ),
    "constrained": (
        {"embeddings_constraint": keras.constraints.MaxNorm(0.05, axis=1)},
        lambda layer, ids: layer(ids.values, training=True),
    ),
    "in a loop": ({}, in_loop),
    "in a function": ({}, lambda layer, ids: tf.function(layer)(ids.values, training=True)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("rule", "shards"), [("adam", 1), ("adagrad", 2), ("sgd", 1)])
@pytest.mark.sampled
def test_each_way_of_calling(way, rule, shards):
    options, call = WAYS[way]
    layers = pair(num_shards=shards, **options)
    for layer, ids in zip(layers, (tf.gather(KEYS, BAGS), BAGS), strict=True):
        layer.build()
        optimizer = OPTIMIZERS[rule](0.1)

        def step(ids, layer=layer, optimizer=optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum((call(layer, ids) - 1) ** 2)
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

        step(ids)
        tf.function(step)(ids)
    seen = np.setdiff1d(BAGS.values, [0] * options.get("mask_zero", False))
    np.testing.assert_array_equal(layers[0].keys(), np.sort(KEYS[seen]))
    twins.assert_alike([layers[0].get_rows(KEYS[seen])], [layers[1].get_rows(seen)], 1e-6)


def test_the_weights_of_a_bag_have_their_gradient():
    gradients = []
    for layer, ids in zip(pair(combiner="sqrtn"), (tf.gather(KEYS, BAGS), BAGS), strict=True):
        with tf.GradientTape() as tape:
            tape.watch(WEIGHTS.values)
            loss = tf.reduce_sum(layer(ids, WEIGHTS, training=True) ** 2)
        gradients.append(tape.gradient(loss, WEIGHTS.values))
    assert np.any(gradients[1])
    np.testing.assert_allclose(*gradients, atol=1e-7)


def collection_step(tables, keys, **options):
    names = [f"t{i}" for i in range(tables)]
    layer = DistEmbeddingCollection({name: DynamicTable(9, 2, **options) for name in names})
    layer.build()
    optimizer = OPTIMIZERS["sgd"](1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            found = layer(dict.fromkeys(names, tf.constant(keys, tf.int64)), training=True)
        upstream = tf.nest.map_structure(tf.ones_like, found)
        optimizer.apply(tape.gradient(found, layer.weights, upstream), layer.weights)

    return layer, step


@pytest.mark.parametrize("key", [5, -(2**63)])
def test_constant_keys_of_several_tables_survive_graph_optimization(key):
    layer, step = collection_step(2, [key] * 100, num_shards=2, embeddings_initializer="zeros")
    step()
    for name in ("t0", "t1"):
        assert layer.keys(name).tolist() == [key]
        assert layer.get_rows(name, key).tolist() == [-100, -100]


def test_our_ops_do_not_grow_with_the_number_of_tables():
    def ops(tables):
        step = collection_step(tables, [1, 2])[1].get_concrete_function()
        return sorted(op for op in ops_of(step) if op not in ("Const", "Fill", "OnesLike"))

    assert ops(2) == ops(12)
