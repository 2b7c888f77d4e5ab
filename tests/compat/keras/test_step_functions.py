import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse.compat.keras import step_functions
from tf_sparse.compat.tf.graphs import compiling_with_xla

probes = pytest.mark.probes
X = np.ones((2, 2), "float32")


@probes("replace_jit_compile", "is_replaced")
@pytest.mark.parametrize("patched", [False, True])
def test_the_wrappers_take_the_place_of_xla(patched):
    events = []

    def noting(event):
        def wrap(function):
            def call(data):
                events.append(event)
                return function(data)

            return tf.autograph.experimental.do_not_convert(call)

        return wrap

    spy = keras.layers.Lambda(lambda x: events.append(compiling_with_xla()) or x)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), spy])
    model.compile("sgd", "mse", jit_compile=True)
    model.optimizer.build(model.trainable_weights)
    for _ in range(2 * patched):
        step_functions.replace_jit_compile(model, noting("step"), noting("function"))
    assert step_functions.is_replaced(model) == patched
    calls = {model.train_on_batch: (X, X), model.test_on_batch: (X, X), model.predict_on_batch: [X]}
    for call, data in calls.items():
        events.clear()
        call(*data)
        assert events[:3] == ["function", "step", False] if patched else set(events) == {True}
    assert model.jit_compile and "train_step" not in vars(model)
