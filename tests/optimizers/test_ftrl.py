"""SparseFtrl beside Keras's own. The contract suite holds each back end to the formula."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import slices

from tf_sparse import SparseFtrl

OPTIONS = [
    {},
    {"learning_rate_power": -0.8},
    {"learning_rate_power": 0.0},
    {"initial_accumulator_value": 2.0},
    {"l1_regularization_strength": 1.5},
    {"l2_regularization_strength": 0.7},
    {"l2_shrinkage_regularization_strength": 0.3},
    {"beta": 1.0},
    {"weight_decay": 0.2, "clipnorm": 1.0},
]


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_touched_rows_get_the_step_of_keras(options, width):
    random = np.random.default_rng(0)
    start = random.normal(size=(7, width)).astype("float32")
    table, twin = keras.Variable(start), keras.Variable(start[:-1])
    ours, stock = SparseFtrl(0.3, **options), keras.optimizers.Ftrl(0.3, **options)
    for _ in range(8):
        ids = random.permutation([*range(6), *random.integers(0, 6, 9)])
        gradient = slices(ids, random.normal(size=(len(ids), width)))
        ours.apply([gradient], [table])
        stock.apply([tf.math.unsorted_segment_sum(gradient.values, ids, 6)], [twin])
        np.testing.assert_allclose(table.numpy()[:-1], twin.numpy(), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(table.numpy()[-1], start[-1])
    assert SparseFtrl.from_config(ours.get_config()).get_config() == ours.get_config()


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_row_with_no_history_and_no_gradient_is_zero(dtype):
    table = tf.Variable(tf.ones([1, 3], dtype))
    SparseFtrl(initial_accumulator_value=0).apply([slices([0], np.zeros((1, 3)), dtype)], [table])
    np.testing.assert_array_equal(table, 0)


@pytest.mark.parametrize("bad", [{"learning_rate": 0}, {"learning_rate_power": 0.1}, {"beta": -1}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be a number"):
        SparseFtrl(**bad)
