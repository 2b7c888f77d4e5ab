"""`fit` on batches of which TensorFlow's strategies cannot take a mean, or that leave one idle."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from helpers import cpus, mirrored

import tf_sparse

BAGS = tf.ragged.constant([[1, 2], [3], [], [5, 6, 1], [4]], tf.int64)


def trained(strategy, form, count):
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids = keras.Input((None,), dtype="int64", **{form: True} if form != "dense" else {})
        layer = tf_sparse.DistEmbedding(10, 2, "ones", combiner="mean", mask_zero=True)
        model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer="ones")(layer(ids)))
        model.compile(tf_sparse.SparseAdagrad(0.1), keras.losses.MeanSquaredError("sum"))
    bags = {"ragged": BAGS, "sparse": BAGS.to_sparse(), "dense": BAGS.to_tensor()}[form]
    data = tf.data.Dataset.from_tensor_slices((bags, tf.zeros([5, 1]))).take(count).batch(3)
    history = model.fit(data, epochs=2, verbose=0, shuffle=False).history
    assert np.all(np.isfinite(history["loss"]))
    return layer.get_table()


# One example leaves a replica idle, which TensorFlow cannot do with sparse tensors.
@pytest.mark.parametrize(
    ("form", "count"), [("ragged", 1), ("dense", 1), ("ragged", 4), ("sparse", 5), ("dense", 4)]
)
def test_fit_on_two_replicas_matches_its_twin(form, count):
    twins.assert_alike([trained(mirrored(2), form, count)], [trained(None, form, count)])


def test_central_storage_takes_ragged_bags():
    central = tf.distribute.experimental.CentralStorageStrategy(cpus(2), "CPU:2")
    twins.assert_alike([trained(central, "ragged", 4)], [trained(None, "ragged", 4)])
