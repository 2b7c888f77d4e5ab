"""Options that write a half-precision table must lose no update, as a step loses none."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import fit, slices, small_model, stepper

from tf_sparse import DistEmbedding, SparseSGD

IDS = np.arange(64)


def table_of(start, dtype, **options):
    layer = DistEmbedding(64, 64, keras.initializers.Constant(start), table_dtype=dtype, **options)
    layer.build()
    return layer


def test_a_limit_that_is_never_reached_leaves_small_rows_alone():
    layer = table_of(0, "float16", embeddings_constraint=keras.constraints.MaxNorm(2, axis=1))
    SparseSGD(1e-4).apply([slices(IDS, -np.ones((64, 64)))], layer.weights)
    np.testing.assert_allclose(layer.get_table(), 1e-4, rtol=2e-3)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_gentle_constraint_is_not_rounded_away(mode):
    constraint = keras.constraints.MinMaxNorm(0, 3, rate=1e-3, axis=1)
    layer = table_of(0.75, "bfloat16", embeddings_constraint=constraint)
    stepper(SparseSGD(), layer.weights, mode)([slices(IDS, np.zeros((64, 64)))])
    np.testing.assert_allclose(0.75 - layer.get_table().astype(float).mean(), 3.75e-4, rtol=0.15)


@pytest.mark.filterwarnings("ignore:.*whole table")
@pytest.mark.parametrize("frequency", [None, 2])
def test_an_average_is_written_back_without_bias_and_alike_on_any_shards(frequency):
    def after_two_steps(shards):
        layer = table_of(0.75, "bfloat16", num_shards=shards)
        optimizer = SparseSGD(
            1.0, use_ema=True, ema_momentum=0.9, ema_overwrite_frequency=frequency
        )
        for gradient in (0, 2.0**-8):  # which is the spacing
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(IDS)) * gradient
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        if not frequency:
            optimizer.finalize_variable_values(layer.weights)
        return layer.get_table().astype(float)

    table = after_two_steps(1)
    np.testing.assert_allclose(0.75 - table.mean(), 0.1 * 2.0**-8, rtol=0.15)
    np.testing.assert_array_equal(table, after_two_steps(3))


def test_swap_ema_weights_is_refused_before_it_trains_or_swaps():
    model = small_model(SparseSGD(use_ema=True), table_dtype="float16")
    swap, message = keras.callbacks.SwapEMAWeights(), "SwapEMAWeights.*float16.*table/embeddings"
    with pytest.raises(ValueError, match=message):
        fit(model, callbacks=[swap])
    assert model.optimizer.iterations == 0
    model.optimizer.build(model.trainable_weights[::-1])
    swap.set_model(model)
    with pytest.raises(ValueError, match=message):
        swap.on_test_begin()
