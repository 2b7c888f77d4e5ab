"""Against other people's optimizers: recorded ones, and Keras's on the dense gradient."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import OPTIMIZERS, slices

TORCH_ADAGRAD = {"initial_accumulator_value": 0, "epsilon": 1e-10, "epsilon_inside_sqrt": False}
SETTINGS = {
    "torch_adam": {"epsilon": 1e-8},
    "torch_adagrad": TORCH_ADAGRAD,
    "deepspeed_adagrad": {**TORCH_ADAGRAD, "l2": 0.01},
    "dgl_adam": {"epsilon": 1e-8, "duplicates": "mean", "bias_correction": "per_row"},
    "dgl_adagrad": {"initial_accumulator_value": 0, "epsilon": 1e-10, "duplicates": "mean"},
    "fbgemm_adagrad": {**TORCH_ADAGRAD, "epsilon": 1e-8, "row_wise": True},
}


@pytest.mark.parametrize("peer", SETTINGS)
def test_recorded_trajectory(peer):
    record = np.load(Path(__file__).parents[1] / "fixtures/peers.npz")
    table = tf.Variable(record["start"])
    optimizer = OPTIMIZERS[peer.split("_")[1]](float(record["learning_rate"]), **SETTINGS[peer])
    for ids, values, expected in zip(record["ids"], record["gradients"], record[peer], strict=True):
        optimizer.apply([slices(ids, values)], [table])
        np.testing.assert_allclose(table, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "stock", "options"),
    [
        ("adam", "Adam", {"amsgrad": True, "weight_decay": 0.1, "clipnorm": 1.0}),
        ("adam", "Adam", {"gradient_accumulation_steps": 3, "use_ema": True, "ema_momentum": 0.7}),
        ("adagrad", "Adagrad", {"global_clipnorm": 1.0, "loss_scale_factor": 8.0}),
        ("sgd", "SGD", {"momentum": 0.8, "nesterov": True, "clipvalue": 0.5}),
        (
            "sgd",
            "SGD",
            {"use_ema": True, "ema_overwrite_frequency": 2, "gradient_accumulation_steps": 2},
        ),
    ],
)
def test_keras_numbers_when_every_row_is_touched(kind, stock, options):
    random = np.random.default_rng(0)
    start = [random.normal(size=shape).astype("float32") for shape in [(5, 3), (7,)]]
    ours, theirs = ([keras.Variable(w) for w in start] for _ in range(2))
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 5, 0.5)
    optimizer = OPTIMIZERS[kind](schedule, **options)
    twin = getattr(keras.optimizers, stock)(schedule, **options)
    for _ in range(14):
        ids = np.append(np.arange(5), random.integers(5, size=6))
        gradient, bias = slices(ids, random.normal(size=(11, 3))), tf.random.normal([7])
        optimizer.apply([gradient, bias], ours)
        twin.apply([tf.math.unsorted_segment_sum(gradient.values, ids, 5), bias], theirs)
    optimizer.finalize_variable_values(ours)
    twin.finalize_variable_values(theirs)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=0, atol=1e-5)
    assert int(optimizer.iterations) == int(twin.iterations)
