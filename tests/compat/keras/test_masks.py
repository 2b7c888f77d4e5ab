import keras
import pytest
import tensorflow as tf

from tf_sparse.compat.keras.masks import dropped_mask

probes = pytest.mark.probes
layers = keras.layers


def embedded(mask_zero=True):
    return layers.Embedding(3, 2, mask_zero=mask_zero)(keras.Input((3,), dtype="int32"))


def recurrent(**options):
    return layers.SimpleRNN(2, **{"return_sequences": True, **options})


@probes("dropped_mask")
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
    assert dropped_mask(after(rows)) is rows._keras_mask


@probes("dropped_mask")
def test_no_mask_is_found_where_none_applies():
    assert dropped_mask(recurrent()(embedded(mask_zero=False))) is None
    assert dropped_mask(recurrent(return_sequences=False)(embedded())) is None
    assert dropped_mask(recurrent(go_backwards=True)(embedded())) is None
    assert dropped_mask(recurrent(return_state=True)(embedded())[1]) is None
    assert dropped_mask(tf.ones([1, 3, 2])) is None


def test_a_stock_recurrent_layer_drops_its_mask():
    assert getattr(recurrent()(embedded()), "_keras_mask", None) is None
