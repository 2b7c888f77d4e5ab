"""Each kind of table as a plain lookup, and the ways in which users compose such a layer.

All numbers are small integers or halves, which every dtype holds exactly.
"""

import contextlib

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import DistEmbedding, DistEmbeddingCollection, SparseSGD, Table

ROWS, WIDTH = 10, 4
START = (np.arange(ROWS * WIDTH).reshape(ROWS, WIDTH) % 13 - 6).astype("float32")
IDS = np.array([[1, 1, 2], [5, 0, 1], [7, 2, 2], [3, 5, 1]])
L2 = 0.25


class Lookup(keras.Layer):
    """Gives each id its row, through a table of any kind."""

    def __init__(self, table, call=lambda table, ids: table(ids)):
        super().__init__(autocast=False)
        self.table, self.look_up = table, call
        if not table.built:
            table.build(None)
        self.built = True

    def call(self, ids):
        return self.look_up(self.table, tf.cast(ids, tf.int64))

    def compute_output_shape(self, shape):
        return (*shape, WIDTH)

    def rows(self):
        if isinstance(self.table, keras.layers.Embedding):
            return self.table.embeddings.numpy()
        names = ["main"] if isinstance(self.table, DistEmbeddingCollection) else []
        return self.table.get_table(*names).astype("float32")


def _in_bags(table, ids):
    return table(tf.stack([ids, ids], -1))


def _in_weighted_bags(table, ids):
    bags = tf.stack([ids, ids], -1)
    return table(bags, tf.fill(tf.shape(bags), 0.5))


def _collection(**options):
    tables = {"a": Table(3, WIDTH, "zeros"), "main": Table(ROWS, WIDTH, weights=START, **options)}
    return Lookup(
        DistEmbeddingCollection(tables),
        lambda table, ids: table({"a": ids % 3, "main": ids})["main"],
    )


def _single(**options):
    return DistEmbedding(ROWS, WIDTH, weights=START, **options)


KINDS = {
    "stock": lambda: Lookup(keras.layers.Embedding(ROWS, WIDTH, weights=START)),
    "plain": lambda: Lookup(_single()),
    "sharded": lambda: Lookup(_single(num_shards=3, out_of_range="zeros")),
    "pooled": lambda: Lookup(_single(combiner="mean"), _in_bags),
    "weighted": lambda: Lookup(_single(combiner="sum", partition=[4]), _in_weighted_bags),
    "half": lambda: Lookup(_single(table_dtype="bfloat16")),
    "regularized": lambda: Lookup(_single(embeddings_regularizer=keras.regularizers.L2(L2))),
    "collection": lambda: _collection(sharding="replicated"),
}


def _while_loop(step, ids):
    def body(column, total):
        return column + 1, total + step(ids[:, column])

    start = tf.zeros([tf.shape(ids)[0], WIDTH])
    return tf.while_loop(lambda column, _: column < 3, body, (0, start), maximum_iterations=3)[1]


def _cond(lookup, ids):
    return tf.cond(tf.reduce_min(ids) >= 0, lambda: lookup(ids), lambda: 2 * lookup(ids * 0 + 9))


def _untaken(lookup, ids):
    rows = lookup(ids)
    return tf.cond(tf.reduce_min(ids) < 0, lambda: lookup(ids * 0 + 9), lambda: rows)


def _switch(lookup, ids):
    branches = [lambda: lookup(ids * 0 + 9), lambda: lookup(ids), lambda: lookup(ids * 0 + 8)]
    return tf.switch_case(tf.cast(tf.reduce_min(ids) >= 0, tf.int32), branches)


def _scaled_by_a_gradient(lookup, ids):
    """A gradient penalty, which differentiates the lookup's gradient."""
    scale = tf.ones([])
    with tf.GradientTape() as tape:
        tape.watch(scale)
        output = lookup(ids) * scale
    return tape.gradient(output, scale)[None]


class Cell(keras.Layer):
    state_size = WIDTH

    def __init__(self, lookup):
        super().__init__()
        self.lookup = lookup

    def call(self, step, states):
        total = states[0] + self.lookup(step[:, 0])
        return total, [total]


class Applied(keras.Layer):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function
        self.built = True

    def call(self, ids):
        return self.function(self.inner, ids)


def _as_sequence(layer, ids):
    return layer(tf.cast(ids[..., None], tf.float32))


def _applying(function):
    return lambda lookup: Applied(lookup, function)


def _with_built(layer, function, shape=(None, 3, 1)):
    layer.build(shape)
    return Applied(layer, function)


def _nested_model(lookup):
    ids = keras.Input((3,), dtype="int64")
    return keras.Model(ids, keras.Sequential([keras.Input((3,), dtype="int64"), lookup])(ids))


def _nested_function(lookup, way=lambda lookup, ids: lookup(ids)):
    function = tf.function(lambda ids: way(lookup, ids))
    return Applied(lookup, lambda _, ids: function(ids))


def _function_in_a_loop(lookup):
    function = tf.function(lambda ids: lookup(ids))
    return Applied(lookup, lambda _, ids: _while_loop(function, ids))


def _recomputed(lookup, ids):
    return keras.remat(lambda scale: lookup(ids) * scale)(tf.ones([]))


# TensorFlow gives these a gradient for the whole table.
DENSE_WAYS = ["recomputed", "recomputed loop", "function in a loop"]
WAYS = {
    "twice": _applying(lambda lookup, ids: lookup(ids[:, :2]) + lookup(ids[:, 1:])),
    "nested model": _nested_model,
    "rnn cell": lambda lookup: _with_built(keras.layers.RNN(Cell(lookup)), _as_sequence),
    "time distributed": lambda lookup: _with_built(
        keras.layers.TimeDistributed(lookup), _as_sequence
    ),
    "while_loop": _applying(_while_loop),
    "cond": _applying(_cond),
    "untaken branch": _applying(_untaken),
    "switch_case": _applying(_switch),
    "cond in a loop": _applying(lambda lookup, ids: _while_loop(lambda i: _cond(lookup, i), ids)),
    "loop in a cond": _applying(lambda lookup, ids: _cond(lambda i: _while_loop(lookup, i), ids)),
    "map_fn": _applying(lambda lookup, ids: tf.map_fn(lookup, ids, fn_output_signature="float32")),
    "vectorized_map": _applying(lambda lookup, ids: tf.vectorized_map(lambda i: lookup(i), ids)),
    "nested function": _nested_function,
    "loop in a nested function": lambda lookup: _nested_function(lookup, _while_loop),
    "recomputed": _applying(_recomputed),
    "recomputed loop": _applying(
        lambda lookup, ids: _recomputed(lambda i: _while_loop(lookup, i), ids)
    ),
    "function in a loop": _function_in_a_loop,
    "second derivative": _applying(_scaled_by_a_gradient),
}


def one_step(kind, way, strategy=None, jit_compile=False, persistent=False):
    """Returns the loss, the table after a step of SGD, and the gradients' types."""
    with strategy.scope() if strategy else contextlib.nullcontext():
        lookup = KINDS[kind]()
        model = WAYS[way](lookup)
        optimizer = keras.optimizers.SGD(1.0) if kind == "stock" else SparseSGD(1.0)
        optimizer.build(lookup.trainable_weights)
    types = set()

    def step(ids):
        with tf.GradientTape(persistent) as tape:
            output = tf.reduce_sum(model(ids) * tf.range(1.0, WIDTH + 1))
            loss = output + sum(model.losses)
        gradients = tape.gradient(loss, lookup.trainable_weights)
        types.update(type(gradient) for gradient in gradients if gradient is not None)
        optimizer.apply(gradients, lookup.trainable_weights)
        return output

    if strategy is None:
        output = tf.function(step, jit_compile=jit_compile)(IDS)
    else:
        (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(IDS))
        output = strategy.reduce("sum", tf.function(strategy.run)(step, (batch,)), None)
    return float(output), lookup.rows(), types


def expected(kind, way):
    """What stock Keras gives, with a regularizer on the rows that its step moved."""
    output, table, _ = one_step("stock", way)
    if kind == "regularized":
        table = table - 2 * L2 * START * np.any(table != START, 1, keepdims=True)
    return output, table
