"""FTRL keeps what a user or another optimizer wrote, and loses no state to a write."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseFtrl, SparseSGD

IDS = np.arange(4)
WRITES = {
    "set_weights": lambda layer: layer.set_weights(layer.get_weights()),
    "set_table": lambda layer: layer.set_table(layer.get_table()),
    "set_rows": lambda layer: layer.set_rows(IDS, layer.get_rows(IDS)),
    "traced assign": lambda layer: tf.function(
        lambda: [shard.assign(shard.value + 0) for shard in layer.weights], autograph=False
    )(),
}


def train(layer, optimizer, gradient=0.0, ids=IDS):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(np.array(ids), training=True) * gradient)
    optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    return layer.get_rows(IDS)[:, 0]


def table_and_ftrl(built=True, kind=DistEmbedding, shards=2, **options):
    layer = kind(4 if kind is DistEmbedding else 40, 1, "ones", num_shards=shards)
    layer.build()
    optimizer = SparseFtrl(0.1, **options)
    if built:
        optimizer.build(layer.weights)
    return layer, optimizer


@pytest.mark.parametrize("write", WRITES)
def test_writing_the_same_rows_keeps_the_evidence_below_l1(write):
    layer, optimizer = table_and_ftrl(l1_regularization_strength=2.5)
    twin, stock = tf.Variable([1.0]), keras.optimizers.Ftrl(0.1, l1_regularization_strength=2.5)
    for gradient in (0.1, 1.0, 1.0, 1.0, 1.0):
        rows = train(layer, optimizer, gradient)
        stock.apply([tf.constant([gradient])], [twin])
        WRITES[write](layer)
    assert twin[0] < 0
    np.testing.assert_allclose(rows, float(twin[0]), rtol=1e-5)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_rows_without_a_step_are_given_though_they_stay_the_same(write, built):
    layer, optimizer = table_and_ftrl(built)
    WRITES[write](layer)
    np.testing.assert_allclose(train(layer, optimizer), 1, rtol=1e-6)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("earlier", ["nothing", "build", "step"])
def test_one_shard_is_given_alone(earlier, traced):
    layer, optimizer = table_and_ftrl(earlier != "nothing")
    if earlier == "step":
        train(layer, optimizer, 1e-9)

    def assign():
        layer.weights[1].assign(tf.fill([2, 1], 3.0))

    (tf.function(assign, autograph=False) if traced else assign)()
    np.testing.assert_allclose(train(layer, optimizer), [0, 3, 0, 3], atol=1e-6)


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize(
    ("kind", "other"),
    [
        (DistEmbedding, SparseSGD),
        (DistEmbedding, keras.optimizers.SGD),
        (DynamicEmbedding, SparseSGD),
    ],
)
def test_the_work_of_an_optimizer_that_came_between_is_kept(kind, other, stepped):
    layer, optimizer = table_and_ftrl(kind=kind, shards=1)
    if stepped:
        train(layer, optimizer, 1.0, [0])
    trained = train(layer, other(0.5), -1.0)
    np.testing.assert_allclose(trained[1:], 1.5)
    np.testing.assert_allclose(train(layer, optimizer), trained, rtol=1e-6)
