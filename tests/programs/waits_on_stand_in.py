"""How often a step waits for the stand-in GPUs. gpu/test_stand_in.py runs this."""

import gpu_models as models
import keras
import numpy as np
import pytest
import stand_in
import tensorflow as tf
from counted_steps import copies_of_keras, counted_fit
from gpu_models import (
    BATCH,
    OPTIONS,
    ROWS,
    WIDTH,
)
from twins import assert_alike

import tf_sparse

pytestmark = pytest.mark.usefixtures("no_faults")
# What a step copies to the host besides its learning rate and number, as docs/gpus.md lists it.
COPIES_OF_OPTIONS = {
    **dict.fromkeys(["clipnorm", "clipvalue", "global_clipnorm", "ema", "skipping"], 1),
    "ema_overwrite": 2,
    "accumulation": 3,
}


@pytest.mark.parametrize("option", OPTIONS)
def test_a_training_step_seldom_waits_for_the_gpu(option):
    steps = counted_fit(models.build(["plain"], OPTIONS[option]()))
    ours = steps.most("copies to host") - copies_of_keras(option == "loss_scale")
    assert ours <= 1 + COPIES_OF_OPTIONS.get(option, 0)


@pytest.mark.parametrize(("clipping", "copies"), [("clipnorm", 2), ("global_clipnorm", 3)])
def test_a_host_table_waits_only_for_its_gradient_and_a_global_norm(clipping, copies):
    optimizer = tf_sparse.SparseSGD(use_ema=True, ema_overwrite_frequency=2, **{clipping: 0.1})
    steps = counted_fit(models.build(["host"], optimizer))
    assert steps.most("copies to host") == copies_of_keras() + copies


def stepping_in_a_loop(layer, optimizer, look_up):
    """Returns a step that looks up the first `count` of some batches, which are on the host."""
    layer.build(None)
    optimizer.build(layer.weights)
    batches = models.data()[0].reshape(-1, BATCH, 3)

    def body(index, total):
        with tf.device("CPU:0"):
            ids = tf.gather(batches, index)
        return index + 1, total + tf.reduce_sum(look_up(layer, ids) ** 2)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def step(count):
        with tf.GradientTape() as tape:
            _, loss = tf.while_loop(lambda index, _: index < count, body, (0, 0.0))
        optimizer.apply(tape.gradient(loss, layer.weights))

    return step


@pytest.mark.parametrize(
    ("options", "has_queries", "each_iteration"),
    [
        ({"combiner": "mean"}, False, 0),
        ({"combiner": "mean", "num_shards": 2}, False, 0),
        ({"placement": "host"}, False, 0),
        ({}, True, 1),
    ],
    ids=["bags", "sharded_bags", "host", "scored"],
)
def test_a_loop_waits_in_each_iteration_only_for_scores(options, has_queries, each_iteration):
    start = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
    queries = {"queries": tf.ones([BATCH, WIDTH])} if has_queries else {}
    layer = tf_sparse.DistEmbedding(ROWS, WIDTH, weights=start, **options)
    step = stepping_in_a_loop(layer, tf_sparse.SparseSGD(), lambda _, ids: layer(ids, **queries))
    copies = []
    for count in (1, 2, 5):
        with stand_in.counting() as counters:
            step(count)
        copies.append(counters["copies to host"])
    assert copies[2] - copies[1] == 3 * each_iteration

    def by_hand(stock, ids):
        if has_queries:
            return tf.reduce_sum(stock(ids), 2)
        return tf.reduce_mean(stock(ids), 1) if "combiner" in options else stock(ids)

    with tf.device("CPU:0"):
        stock = keras.layers.Embedding(ROWS, WIDTH, weights=start)
        stock_step = stepping_in_a_loop(stock, keras.optimizers.SGD(), by_hand)
        for count in (1, 2, 5):
            stock_step.python_function(count)
    assert_alike([layer.get_table()], stock.get_weights())


def test_a_short_gradient_in_a_loop_raises_and_writes_nothing():
    layer = tf_sparse.DistEmbedding(ROWS, WIDTH, "ones", combiner="sum")
    # Each entry of the gradient is 6, so 6 of its 8 rows are left, which tracing cannot know.
    cut = tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g[: tf.cast(g[0, 0], tf.int32)]))
    step = stepping_in_a_loop(layer, tf_sparse.SparseSGD(), lambda _, ids: cut(layer(ids)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="another shape than its output"):
        step(2)
    assert np.all(layer.get_table() == 1)


def test_more_layers_do_not_wait_more():
    copies = [
        counted_fit(models.build(kinds, OPTIONS["adam"]())).most("copies to host")
        for kinds in (["plain"], ["plain", "sharded", "zeros", "bags", "half", "collection"])
    ]
    assert copies == [copies_of_keras() + 1] * 2


@pytest.mark.parametrize("kind", ["plain", "bags"])
def test_two_gpus_wait_twice_each(kind):
    with stand_in.mirrored().scope():
        model = models.build([kind], OPTIONS["adam"]())
    assert counted_fit(model).most("copies to host") <= copies_of_keras(mirrored=True) + 2 + 2
