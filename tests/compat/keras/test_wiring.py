import keras
import pytest
import tensorflow as tf

from tf_sparse.compat.keras import wiring

probes = pytest.mark.probes
layers = keras.layers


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


def embedded(mask_zero=True):
    return layers.Embedding(3, 2, mask_zero=mask_zero)(keras.Input((3,), dtype="int32"))


def recurrent(**options):
    return layers.SimpleRNN(2, **{"return_sequences": True, **options})


@probes("mask_of")
@pytest.mark.parametrize(
    "after",
    [
        lambda x: x,
        lambda x: layers.Dense(2)(recurrent()(x)),
        lambda x: layers.Bidirectional(recurrent())(x),
        lambda x: layers.TimeDistributed(layers.Dense(2))(recurrent()(x)),
    ],
)
def test_the_mask_of_the_ids_is_found(after):
    rows = embedded()
    assert wiring.mask_of(after(rows)) is rows._keras_mask


@probes("mask_of")
def test_no_mask_is_found_where_none_applies():
    assert wiring.mask_of(recurrent()(embedded(mask_zero=False))) is None
    assert wiring.mask_of(recurrent(return_sequences=False)(embedded())) is None
    assert wiring.mask_of(recurrent(go_backwards=True)(embedded())) is None
    assert wiring.mask_of(recurrent(return_state=True)(embedded())[1]) is None
    assert wiring.mask_of(tf.ones([1, 3, 2])) is None


@probes("mask_of")
def test_a_real_tensor_has_the_mask_that_its_layer_gave_it():
    rows = layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    assert wiring.mask_of(rows).numpy().tolist() == [[True, False]]


def test_a_stock_recurrent_layer_drops_its_mask():
    assert getattr(recurrent()(embedded()), "_keras_mask", None) is None
