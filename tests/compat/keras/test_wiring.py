import keras
import pytest

from tf_sparse.compat.keras import wiring

probes = pytest.mark.probes


class Fork(keras.Layer):
    def call(self, x, scale=1):
        return x, x * scale


@probes("ends_of")
def test_only_a_functional_model_has_ends():
    x = keras.Input((2,), name="x")
    left, right = Fork()(x)
    inputs, outputs = wiring.ends_of(keras.Model({"x": x}, {"left": left, "right": right}))
    assert inputs["x"] is x and outputs["left"] is left and outputs["right"] is right
    assert wiring.ends_of(Fork()) is None


@probes("origin_of", "parts_of")
def test_each_call_of_a_shared_layer_is_told_apart():
    layer, inputs = Fork(), [keras.Input((2,)), keras.Input((2,))]
    outputs = [layer(x, scale=number) for number, x in enumerate(inputs)]
    for number, x in enumerate(inputs):
        (call, first), (same_call, second) = map(wiring.origin_of, outputs[number])
        assert call is same_call and (first, second) == (0, 1)
        operation, (argument,), keywords = wiring.parts_of(call)
        assert operation is layer and argument is x and keywords == {"scale": number}
