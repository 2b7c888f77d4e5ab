"""Tables and optimizer state in Keras's files: warm starts, other threads and Ctrl-C."""

import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import examples, slices, small_model

from tf_sparse import LossScaleOptimizer, SparseAdagrad, SparseAdam, SparseSGD


def step(model, start=0):
    ids, labels = (array[start : start + 8] for array in examples())
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((model(ids) - labels) ** 2)
    gradients = tape.gradient(loss, model.trainable_weights)
    if isinstance(model.get_layer("table"), keras.layers.Embedding):  # which would not merge ids
        gradients = list(map(tf.convert_to_tensor, gradients))
    model.optimizer.apply(gradients, model.trainable_weights)


def built(optimizer, **options):
    model = small_model(optimizer, **options)
    optimizer.build(model.trainable_weights)
    return model


def contents(model):
    return [variable.numpy() for variable in (*model.weights, *model.optimizer.variables)]


@pytest.mark.parametrize(
    "options",
    [
        {"use_ema": True, "ema_momentum": 0.6},
        {"gradient_accumulation_steps": 2},
        {"use_ema": True, "ema_momentum": 0.6, "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_a_warm_start_goes_on_as_stock_keras_does(options, tmp_path):
    old = small_model(keras.optimizers.Adagrad(0.1, **options), embedding=keras.layers.Embedding)
    for start in (0, 8, 16):  # which leaves a gradient pending
        step(old, start)
    old.save_weights(tmp_path / "old.weights.h5")
    new = built(SparseAdagrad(0.1, **options), num_shards=2)
    new.load_weights(tmp_path / "old.weights.h5")
    for model in (old, new):
        step(model, 24)
        model.optimizer.finalize_variable_values(model.trainable_weights)
    assert int(new.optimizer.iterations) == int(old.optimizer.iterations)
    ours = [new.get_layer("table").get_table(), *new.get_layer("head").get_weights()]
    for found, expected in zip(ours, old.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_another_rules_state_is_not_taken_for_averages(tmp_path):
    old = built(keras.optimizers.Adam(), embedding=keras.layers.Embedding)
    old.save_weights(tmp_path / "old.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading.*use_ema"):
        built(SparseAdagrad(use_ema=True)).load_weights(tmp_path / "old.weights.h5")


def test_a_table_knows_the_outermost_optimizers_that_trained_it():
    model, first = small_model(LossScaleOptimizer(SparseSGD())), SparseSGD()
    array, wrapper = model.weights[0].storage, model.optimizer
    wrapper.build(model.trainable_weights)
    assert not array.optimizers
    first.apply([slices([0], np.ones((1, 4)))], model.weights[:1])
    step(model)
    assert list(array.optimizers) == [first, wrapper]


def test_a_step_waits_until_keras_has_saved_both_table_and_state(tmp_path):
    model, copy = built(SparseAdam(0.1)), built(SparseAdam(0.1))
    head, other = model.get_layer("head"), threading.Thread(target=step, args=[model])
    before, save = contents(model), head.save_own_variables

    def save_after_a_step(store):  # Keras comes here between the table and the optimizer
        other.start()
        other.join(0.5)
        save(store)

    head.save_own_variables = save_after_a_step
    model.save_weights(tmp_path / "model.weights.h5")
    other.join()
    copy.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_equal(contents(copy), before)
    assert model.optimizer.iterations == 1


def test_a_save_that_fails_lets_training_go_on(tmp_path):
    model = built(SparseSGD())
    model.get_layer("head").save_own_variables = lambda store: 1 / 0
    with pytest.raises(ZeroDivisionError) as kept:  # whose traceback keeps the file open
        model.save_weights(tmp_path / "model.weights.h5")
    other = threading.Thread(target=step, args=[model], daemon=True)
    other.start()
    other.join(60)
    assert kept and model.optimizer.iterations == 1


def test_ctrl_c_waits_until_keras_has_loaded_both_table_and_state(tmp_path):
    old, new = built(SparseAdam(0.1)), built(SparseAdam(0.1))
    step(old)
    old.save_weights(tmp_path / "old.weights.h5")
    head = new.get_layer("head")
    load = head.load_own_variables
    head.load_own_variables = lambda store: (signal.raise_signal(signal.SIGINT), load(store))
    with pytest.raises(KeyboardInterrupt):
        new.load_weights(tmp_path / "old.weights.h5")
    np.testing.assert_equal(contents(new), contents(old))
