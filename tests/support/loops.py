"""A model that a `GradientTape` loop trains. The files in fixtures/formats depend on it."""

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseAdagrad

IDS = np.array([1, 2, 2, 5])


def build(start=0.5):
    ids, initial = keras.Input((), dtype="int64"), keras.initializers.Constant(start)
    users = DistEmbedding(6, 2, initial, name="users")(ids)
    items = DynamicEmbedding(6, 2, initial, name="items", num_shards=2)(ids)
    return keras.Model(ids, keras.layers.Dense(1, None, True, initial, name="head")(users * items))


def step(model, optimizers):
    """`optimizers` pairs each with the names of the layers that it trains."""
    for optimizer, names in optimizers:
        weights = [weight for name in names.split() for weight in model.get_layer(name).weights]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(IDS, training=True)[:, 0] - IDS) ** 2)
        optimizer.apply(tape.gradient(loss, weights), weights)


def optimizers_for_formats():
    return [(SparseAdagrad(0.1, name="rows"), "users items"), (keras.optimizers.SGD(0.01), "head")]
