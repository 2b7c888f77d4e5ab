"""What each step of `fit` copies and allocates on the stand-in GPUs."""

import functools

import gpu_models as models
import keras
import stand_in
import tensorflow as tf
from gpu_models import (
    ROWS,
    WIDTH,
)


class Steps(keras.callbacks.Callback):
    """Has the counters of each step after the first two, which trace and start the state."""

    def __init__(self):
        self.counters = []

    def on_train_batch_begin(self, batch, logs=None):
        stand_in.take_counters()

    def on_train_batch_end(self, batch, logs=None):
        counters = stand_in.take_counters()
        self.counters += [counters] * (batch > 1)

    def most(self, name):
        return max(counters[name] for counters in self.counters)


def counted_fit(model):
    models.fit(model, callbacks=[steps := Steps()])
    return steps


@functools.cache
def copies_of_keras(scales_loss=False, mirrored=False):
    """It fetches the logs, and its own branches fetch their predicates."""
    with (stand_in.mirrored() if mirrored else tf.distribute.get_strategy()).scope():
        layers = [
            keras.layers.Embedding(ROWS, WIDTH),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((3,), dtype="int64"), *layers])
        optimizer = keras.optimizers.SGD()
        wrapped = keras.optimizers.LossScaleOptimizer(optimizer) if scales_loss else optimizer
        model.compile(wrapped, "mse", jit_compile=False)
    return counted_fit(model).most("copies to host")


def assert_nothing_follows_the_table(steps):
    """The smallest array that does has more than a byte for each row."""
    assert 0 < steps.most("largest allocation") < ROWS and steps.most("largest copy") < ROWS
