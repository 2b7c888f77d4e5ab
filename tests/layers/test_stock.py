"""Files and configs of `keras.layers.Embedding`."""

import keras
import numpy as np
import pytest
from helpers import all_rows

import tf_sparse

STOCK = keras.layers.Embedding
IDS = np.array([[1, 2], [3, 4]])


def sharded(*arguments):
    return tf_sparse.DistEmbedding(*arguments, num_shards=3)


class Subclassed(keras.Model):
    def __init__(self, first, second):
        super().__init__()
        self.a, self.towers = first(9, 4), [keras.Sequential([second(9, 4)])]

    def get_config(self):
        return {}

    def call(self, ids):
        return self.a(ids) - self.towers[0](ids)


def functional(first, second):
    ids = keras.Input((2,), dtype="int64")
    return keras.Model(ids, keras.layers.Dense(4)(first(9, 4)(ids) - second(9, 4)(ids)))


def built(make, first, second):
    model = make(first, second)
    model(IDS)
    return model


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras"])
@pytest.mark.parametrize("make", [functional, Subclassed])
def test_yesterdays_file_loads(tmp_path, make, name):
    stock, ours = built(make, STOCK, STOCK), built(make, sharded, tf_sparse.DistEmbedding)
    (stock.save if name == "m.keras" else stock.save_weights)(tmp_path / name)
    ours.load_weights(tmp_path / name)
    np.testing.assert_array_equal(ours(IDS), stock(IDS))


@pytest.mark.parametrize(
    ("saved", "converted"),
    [((STOCK, STOCK), (sharded, STOCK)), ((STOCK, sharded), (sharded, sharded))],
)
def test_a_partly_converted_model_is_given_a_remedy_that_works(tmp_path, saved, converted):
    old_model, model = built(functional, *saved), built(functional, *converted)
    old_model.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="only some of the model's have been replaced") as error:
        model.load_weights(tmp_path / "m.weights.h5")
    remedy = str(error.value).split("and then: ")[1].split("\n")[0]
    exec(remedy, {"tf_sparse": tf_sparse, "folder": tmp_path / "f", **locals()})
    np.testing.assert_array_equal(model(IDS), old_model(IDS))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adams_state_comes_along_or_is_skipped_with_a_warning(tmp_path, amsgrad, recwarn):
    stock, ours = built(functional, STOCK, STOCK), built(functional, sharded, sharded)
    stock.compile(keras.optimizers.Adam(amsgrad=amsgrad), "mse")
    ours.compile(tf_sparse.SparseAdam(amsgrad=amsgrad), "mse")
    ours.optimizer.build(ours.trainable_weights)
    stock.train_on_batch(IDS, np.ones((2, 2, 4)))
    stock.save_weights(tmp_path / "m.weights.h5")
    ours.load_weights(tmp_path / "m.weights.h5")
    assert any("Keras's own Adam" in str(warning.message) for warning in recwarn) == amsgrad
    velocity = all_rows(ours.optimizer.variables[5])
    np.testing.assert_array_equal(velocity, 0 if amsgrad else stock.optimizer.variables[3])


def test_from_a_stock_config():
    options = {"mask_zero": True, "embeddings_regularizer": "l1", "activity_regularizer": "l2"}
    layer = tf_sparse.DistEmbedding.from_config(
        STOCK(9, 4, "ones", name="a", **options).get_config()
    )
    assert (layer.name, layer.mask_zero, layer(IDS).numpy().sum()) == ("a", True, 16)
    assert len(layer.losses) == 2
    with pytest.raises(ValueError, match="does not support `lora_rank`"):
        tf_sparse.DistEmbedding.from_config(STOCK(9, 4, lora_rank=2).get_config())
