"""The gradient and the mask of `reverse=True`, and when `duplicates="mean"` refuses it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse import DistEmbedding, SparseSGD

TABLE = np.random.default_rng(0).normal(size=(50, 4))
IDS = tf.constant([1, 1, 7])


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("outer", [(), (6,), (2, 3)])
def test_both_gradients_are_those_of_a_matrix_product(shards, outer):
    layer = DistEmbedding(50, 4, weights=TABLE, num_shards=shards)
    random = np.random.default_rng(1)
    hidden, upstream = random.normal(size=(*outer, 4)), random.normal(size=(*outer, 50))
    given = tf.constant(hidden, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(given)
        logits = layer(given, reverse=True)
    of_hidden, *of_shards = tape.gradient(
        logits, [given, *layer.weights], tf.constant(upstream, tf.float32)
    )
    SparseSGD(1.0).apply(of_shards, layer.weights)
    np.testing.assert_allclose(logits, hidden @ TABLE.T, atol=1e-5)
    np.testing.assert_allclose(of_hidden, upstream @ TABLE, atol=1e-5)
    of_table = upstream.reshape(-1, 50).T @ hidden.reshape(-1, 4)
    np.testing.assert_allclose(layer.get_table(), TABLE - of_table, atol=1e-5)


def test_no_tensor_is_larger_than_the_logits():
    layer = DistEmbedding(50, 4, weights=TABLE)

    @tf.function(autograph=False)
    def gradient(hidden):
        with tf.GradientTape() as tape:
            logits = layer(hidden, reverse=True)
        return tape.gradient(logits, layer.weights)

    graph = gradient.get_concrete_function(tf.TensorSpec([3, 2, 4])).graph
    sizes = [t.shape.num_elements() or 0 for op in graph.get_operations() for t in op.outputs]
    assert max(sizes) == 3 * 2 * 50
    assert {op.type for op in graph.get_operations() if "MatMul" in op.type} == {"MatMul"}


@pytest.mark.filterwarnings("error:.*mask")
@pytest.mark.parametrize("masks_itself", [True, False])
def test_padding_is_left_out_of_the_loss_and_the_metrics(masks_itself):
    ids = keras.Input((None,), dtype="int64")
    items = DistEmbedding(50, 4, weights=TABLE, mask_zero=masks_itself)
    first = items if masks_itself else DistEmbedding(50, 4, weights=TABLE, mask_zero=True)
    model = keras.Model(ids, items(first(ids), reverse=True))
    assert first.supports_masking and items.supports_masking == masks_itself
    logits, labels = model(np.array([[3, 4, 0, 0]])), np.array([[4, 5, 0, 0]])
    scores = TABLE[[3, 4]] @ TABLE.T
    expected = np.log(np.exp(scores).sum(1)) - scores[[0, 1], [4, 5]]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)
    metric = keras.metrics.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)
    np.testing.assert_allclose([loss, metric], expected.mean(), rtol=1e-5)


def gru(**options):
    return keras.layers.GRU(4, return_sequences=True, unroll=True, **options)


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize(
    ("encode", "is_masked"),
    [
        (lambda x: keras.layers.Dense(4)(gru()(gru(return_state=True)(x)[0])), True),
        (lambda x: keras.layers.Add()([x, keras.layers.Bidirectional(gru(), "sum")(x)]), True),
        (lambda x: keras.layers.TimeDistributed(keras.layers.Dense(4))(x), True),
        (lambda x: gru(return_state=True)(x)[1], False),
        (lambda x: gru(go_backwards=True)(x), False),
        (lambda x: keras.layers.Conv1D(4, 2)(gru()(x)), False),
        (lambda x: keras.layers.Add()([x, keras.layers.Dense(4)(x)]), True),
    ],
    ids=["stacked", "residual", "distributed", "state", "backwards", "shortened", "added"],
)
def test_logits_find_the_mask_that_a_recurrent_layer_drops(encode, is_masked):
    ids, items = keras.Input((3,), dtype="int64"), DistEmbedding(50, 4, mask_zero=True)
    model = keras.Model(ids, items(encode(items(ids)), reverse=True))
    for each in (model, keras.Model.from_config(model.get_config())):
        mask = getattr(each(np.array([[3, 4, 0]])), "_keras_mask", None)
        assert np.array(mask).tolist() == ([[True, True, False]] if is_masked else None)


def test_logits_take_a_mask_that_is_given():
    logits = DistEmbedding(50, 4)(tf.ones([3, 4]), reverse=True, mask=IDS > 1)
    assert logits._keras_mask.numpy().tolist() == [False, False, True]


def gradient_of(layer, loss):
    with tf.GradientTape() as tape:
        value = loss(layer)
    return tape.gradient(value, layer.weights)


def tied(layer):
    return layer(layer(IDS), reverse=True)


def scored(layer):
    tied(layer)
    return layer(IDS)


def refused(layer):
    with pytest.raises(ValueError, match="reverse=True"):
        SparseSGD(duplicates="mean").apply(gradient_of(layer, tied), layer.weights)


@pytest.mark.parametrize(
    "earlier",
    [
        tied,
        lambda layer: tf.function(lambda: tied(layer), autograph=False)(),
        lambda layer: SparseSGD(0.0).apply(gradient_of(layer, tied), layer.weights),
        refused,
    ],
    ids=["eager", "traced", "trained by sums", "refused"],
)
def test_means_refuse_only_a_gradient_that_came_through_the_logits(earlier):
    layer = DistEmbedding(50, 4, weights=TABLE)
    earlier(layer)
    SparseSGD(1.0, duplicates="mean").apply(gradient_of(layer, scored), layer.weights)
    np.testing.assert_allclose(layer.get_rows([1, 7]), TABLE[[1, 7]] - 1, atol=1e-6)
    refused(layer)


def test_means_refuse_logits_from_a_nested_function():
    layer = DistEmbedding(50, 4, weights=TABLE)
    nested = tf.function(lambda: tied(layer), autograph=False)
    with pytest.raises(ValueError, match="reverse=True"):
        SparseSGD(duplicates="mean").apply(gradient_of(layer, lambda _: nested()), layer.weights)


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_step_of_keras_ignores_a_gradient_that_was_never_applied(eagerly):
    ids, layer = keras.Input((), dtype="int64"), DistEmbedding(50, 4, weights=TABLE)
    model = keras.Model(ids, layer(ids))
    optimizer = SparseSGD(1.0, duplicates="mean")
    model.compile(optimizer, lambda _, rows: tf.reduce_sum(rows), run_eagerly=eagerly)
    gradient_of(layer, tied)
    model.train_on_batch(IDS, IDS)
    np.testing.assert_allclose(layer.get_rows([1, 7]), TABLE[[1, 7]] - 1, atol=1e-6)
