"""A model whose loss, logs, gradients and statistics would all be NaN on an empty batch."""

import keras
import numpy as np
import tensorflow as tf

import tf_sparse

ROWS, RATE = np.arange(1.0, 7.0), 0.125


class Model(keras.Model):
    """The loss of a batch is `scale` times the mean of its rows."""

    def __init__(self):
        super().__init__()
        self.table = tf_sparse.DistEmbedding(6, 1, weights=ROWS[:, None])
        self.scale = self.add_weight((), "ones")
        self.latest = self.add_weight((), "zeros", trainable=False)
        self.mean = keras.metrics.Mean("mean")

    def call(self, ids):
        rows = self.table(ids)
        self.add_loss(self.scale * tf.reduce_mean(rows))
        self.mean.update_state(tf.reduce_mean(rows))
        self.latest.assign(tf.reduce_mean(rows))
        return rows

    def test_step(self, data):
        return {**super().test_step(data), "plain": tf.reduce_mean(tf.cast(data, tf.float32))}


def batches(ids, size):
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(list(ids)).batch(size).with_options(options)


def outcome(strategy, data, **options):
    with strategy.scope():
        model = Model()
        model.table.build()
        model.compile(tf_sparse.SparseSGD(RATE), **options)
    logs = model.fit(data, verbose=0, shuffle=False).history
    return {
        "loss": logs["loss"][0],
        "mean": logs["mean"][0],
        "rows": model.table.get_table()[:, 0],
        "scale": float(model.scale.numpy()),
        "statistics": [float(copy) for copy in model.latest.value.values],
        "plain": model.evaluate(data, verbose=0, return_dict=True)["plain"],
    }


def assert_sound(found, steps):
    """Each step has the ids of each of two replicas that has any. Keras halves their losses."""
    rows, scale, losses, means = ROWS.copy(), 1.0, [], []
    for step in steps:
        here = [rows[ids].mean() for ids in step]
        means += here
        for ids, mean in zip(step, here, strict=True):
            losses += [scale * mean] * len(ids)
            rows[ids] -= RATE * scale / len(ids) / 2
        scale -= RATE * sum(here) / 2
    expected = {"loss": np.mean(losses), "mean": np.mean(means), "rows": rows, "scale": scale}
    for name, value in {**expected, "plain": np.mean(steps[-1])}.items():
        np.testing.assert_allclose(found[name], value, 1e-6, err_msg=name)
    assert np.isfinite(found["statistics"]).all()
