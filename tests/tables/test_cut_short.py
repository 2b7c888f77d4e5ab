"""What Keras's sharded files, refusals and raised warnings leave behind."""

import gc
import threading
import warnings
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseAdam

LIMIT = 60  # seconds, after which something hangs


def model_of(*layers):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, [layer(ids) for layer in layers])


class OptimizerFirst(keras.Model):
    def __init__(self):
        super().__init__()
        self.adam, self.table = SparseAdam(0.1), DynamicEmbedding(500, 64, "ones")
        self.table.build()
        self.adam.build(self.table.weights)
        self.built = True

    def step(self, gradient):
        ids, weights = np.arange(100), self.table.weights
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.table(ids, training=True) * gradient)
        self.adam.apply(tape.gradient(loss, weights), weights)
        return self.table.get_rows(ids)


def test_sharded_files_bring_back_the_state_of_a_dynamic_table(tmp_path):
    old, new = OptimizerFirst(), OptimizerFirst()
    old.step(1.0)
    old.save_weights(tmp_path / "m.weights.json", max_shard_size=3.5e-5)
    assert len(list(tmp_path.glob("*.h5"))) > 2
    new.load_weights(tmp_path / "m.weights.json")
    np.testing.assert_array_equal(new.step(-0.5), old.step(-0.5))


def test_a_failed_save_to_sharded_files_ends_its_turn(tmp_path):
    layers = [DistEmbedding(rows, 16) for rows in (100, 100, 1000)]
    with pytest.raises(ValueError, match="maximum shard size") as kept:
        model_of(*layers).save_weights(tmp_path / "m.weights.json", max_shard_size=1e-5)
    reader = threading.Thread(target=layers[2].get_rows, args=[[0]], daemon=True)
    reader.start()
    reader.join(LIMIT)
    assert not reader.is_alive(), kept


def test_an_eviction_warning_that_is_raised_comes_after_the_write(tmp_path):
    layer = DynamicEmbedding(2, 2)
    model = model_of(layer)
    layer.set_rows([1, 2], np.ones((2, 2)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="is full"):
            layer.set_rows([3], [[5, 6]])
    np.testing.assert_array_equal(layer.get_rows([3]), [[5, 6]])
    model.save_weights(tmp_path / "m.weights.h5")


def test_a_refused_get_weights_keeps_nothing_alive():
    model = model_of(DistEmbedding(4, 2), DynamicEmbedding(4, 2), DistEmbedding(4, 2))
    with pytest.raises(ValueError, match="dynamic table"):
        model.get_weights()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "logits",
    [
        lambda h, w: tf.matmul(h, w[0], transpose_b=True),
        lambda h, w: tf.einsum("bd,vd->bv", h, w[0]),
        lambda h, w: keras.ops.matmul(w[0], h),
        lambda h, w: tf.nn.sampled_softmax_loss(w, tf.zeros(6), tf.constant([[1]]), h, 2, 6),
    ],
)
def test_logits_in_the_order_of_a_shard_are_refused(logits):
    layer = DistEmbedding(6, 1, num_shards=2)
    layer.build()
    with pytest.raises(ValueError, match=r"holds one shard.*reverse=True"):
        logits(tf.ones([1, 1]), layer.weights)
