"""Trains on batches with different numbers of ids, and counts the programs that XLA dumps."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse

BATCH, ROWS = 8, 99


class Model(keras.Model):
    """Has each way in which the number of ids, or of distinct ones, becomes a tensor's size."""

    def __init__(self):
        super().__init__()
        self.keys = tf_sparse.DynamicEmbedding(ROWS, 4, combiner="mean", unknown="learned")
        self.rows = tf_sparse.DistEmbedding(ROWS, 4, embeddings_regularizer="l2")
        self.items = tf_sparse.DistEmbedding(ROWS, 4)
        self.hidden, self.head = keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)

    def call(self, ids):
        pooled = self.keys(ids)
        of_each_id = tf.gather(self.hidden(pooled), ids.value_rowids())
        products = self.rows(ids).flat_values * of_each_id
        sums = tf.math.unsorted_segment_sum(products, ids.value_rowids(), ids.nrows())
        self.add_loss(tf.reduce_sum(tf.tanh(sums)))
        first = ids.to_tensor(shape=[None, 2])[:, 1]
        labels, queries = (tf.boolean_mask(part, first > 0) for part in (first, pooled))
        losses = tf_sparse.sampled_softmax_loss(self.items, queries, labels, 4)
        self.add_loss(tf.reduce_sum(tf.tanh(losses * 2 + 1)))
        self.add_loss(tf.reduce_sum(tf.tanh(self.items(labels) * 2 + 1)))
        return self.head(pooled)


def batch(distinct, size=BATCH):
    examples = np.arange(size + distinct) % size
    ids = tf.RaggedTensor.from_value_rowids(np.arange(len(examples)) % distinct, np.sort(examples))
    return ids, np.ones((size, 1), "float32")


def count_after(batches):
    """TensorFlow compiles for a new shape only when it sees that again, hence the two epochs."""
    spec = tf.RaggedTensorSpec([None, None], tf.int64), tf.TensorSpec([None, 1])
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)
    model.fit(data.repeat(), epochs=2, steps_per_epoch=len(batches), verbose=0, shuffle=False)
    return len(list(Path(sys.argv[1]).glob("*before_optimizations.txt")))


model = Model()
model.compile(tf_sparse.SparseAdam(global_clipnorm=1.0), "mse", jit_compile=True)
rounds = [batch(1)], [batch(distinct) for distinct in range(2, 52)], [batch(1, BATCH + 1)]
print("counts:", *[count_after(batches) for batches in rounds])
