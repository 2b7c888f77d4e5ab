"""Separate layers whose outputs are concatenated, against stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import thrift
from helpers import ops_of_fit

from tf_sparse import DistEmbedding, SparseSGD

# Each gives the ids an example and the width for each table, how its rows are joined, and whether
# their gradients can be read in place.
CASES = {
    "many": ([(1, 3)] * 17, {"axis": -1}, True),
    "sequences": ([(2, 3), (1, 3), (3, 3)], {"axis": 1}, True),
    "flattened": ([(2, 4), (1, 4), (3, 4)], None, True),
    "widths": ([(1, 2), (1, 4), (1, 2)], None, False),
}


def model_of(case, layer, optimizer):
    tables, options, _ = CASES[case]
    inputs = [keras.Input((count,), dtype="int64") for count, _ in tables]
    found = [
        layer(7, width, keras.initializers.RandomNormal(0, 0.5, seed))(ids)
        for seed, (ids, (_, width)) in enumerate(zip(inputs, tables, strict=True))
    ]
    found = found if options else [keras.layers.Flatten()(rows) for rows in found]
    joined = keras.layers.Flatten()(keras.layers.Concatenate(**options or {})(found))
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(0))
    (model := keras.Model(inputs, head(joined))).compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_update_reads_the_concatenations_gradient(case):
    random, (tables, _, is_in_place) = np.random.default_rng(0), CASES[case]
    data = [random.integers(7, size=(40, count)) for count, _ in tables], random.normal(size=40)
    ours = model_of(case, DistEmbedding, SparseSGD(0.1))
    stock = model_of(case, keras.layers.Embedding, keras.optimizers.SGD(0.1))
    stock.run_eagerly = True
    with thrift.one_trace():
        ops = ops_of_fit(ours, *data)
    stock.fit(*data, verbose=0, shuffle=False)
    assert {"Slice", "SplitV"}.isdisjoint(ops) == is_in_place
    for found, expected in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_gradient_of_another_shape_is_refused():
    layer = DistEmbedding(7, 2, combiner="sum")
    cut = tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g[:-1]))

    def gradient(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(cut(tf.concat([layer(ids), layer(ids)], 1)))
        return tape.gradient(loss, layer.weights)[0].indices

    with pytest.raises(tf.errors.InvalidArgumentError, match="another shape than its output"):
        tf.function(gradient, [tf.TensorSpec([None, 1], tf.int64)], False)([[1], [2]])


def test_slices_that_a_user_has_concatenated():
    table, optimizer = tf.Variable(tf.zeros([3, 1])), SparseSGD(1.0)
    optimizer.build([table])

    def step(ids, rows):
        optimizer.apply([tf.IndexedSlices(tf.concat([rows, 2 * rows], 0), ids)], [table])

    tf.function(step, autograph=False)(tf.constant([2, 0]), tf.ones([1, 1]))
    assert table.numpy().tolist() == [[-2], [0], [-1]]
