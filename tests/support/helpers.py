"""Models, data and processes that several test files use."""

import tempfile
import types

import forks
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse

OPTIMIZERS = {
    "adam": tf_sparse.SparseAdam,
    "adagrad": tf_sparse.SparseAdagrad,
    "ftrl": tf_sparse.SparseFtrl,
    "sgd": tf_sparse.SparseSGD,
}
ROWS = 24


def cpus(count):
    return [f"CPU:{i}" for i in range(count)]


def mirrored(count):
    # Each instance would number its collectives alike, and clash with the last.
    tf.distribute.MirroredStrategy._collective_key_base += 10
    return tf.distribute.MirroredStrategy(cpus(count))


def slices(ids, values, dtype=tf.float32):
    return tf.IndexedSlices(tf.constant(values, dtype), tf.constant(ids, tf.int64))


def as_gradient(gradient, dtype=tf.float32):
    """From the reference's form."""
    if gradient is None:
        return None
    return slices(*gradient, dtype) if isinstance(gradient, tuple) else tf.constant(gradient, dtype)


def stepper(optimizer, variables, mode):
    """`optimizer.apply` on these variables; `mode` is "eager", "graph" or "xla"."""

    def step(gradients):
        optimizer.apply(gradients, variables)

    return step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")


def noted_graphs(model):
    """Returns a list that will get each graph in which the model's `train_step` is traced."""
    graphs, train_step = [], model.train_step

    def noting_its_graph(data):
        graphs.append(tf.compat.v1.get_default_graph())
        return train_step(data)

    model.train_step = noting_its_graph
    return graphs


def ops_of_fit(model, inputs, labels):
    """The types of the ops that a step of `fit` needs."""
    graphs = noted_graphs(model)
    model.fit(inputs, labels, verbose=0, shuffle=False)
    return ops_of(types.SimpleNamespace(graph=graphs[-1]))


def ops_of(function):
    """The types of the ops that a concrete function's results and effects need."""
    graph = function.graph
    needed, pending = set(), [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
    while pending:
        if (op := pending.pop()) not in needed:
            needed.add(op)
            pending += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    return [op.type for op in needed]


def small_model(optimizer=None, rows=ROWS, embedding=tf_sparse.DistEmbedding, **options):
    """The same weights whatever the sharding."""
    ids = keras.Input((3,), dtype="int64")
    table = embedding(
        rows, 4, keras.initializers.RandomNormal(0, 0.5, seed=1), name="table", **options
    )
    head = keras.layers.Dense(
        1, kernel_initializer=keras.initializers.GlorotUniform(2), name="head"
    )
    model = keras.Model(ids, head(keras.layers.Flatten()(table(ids))))
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def examples(count=40, rows=ROWS - 4):
    """The last rows never occur."""
    random = np.random.default_rng(0)
    return random.zipf(1.3, (count, 3)) % rows, random.normal(size=(count, 1)).astype("float32")


def fit(model, epochs=2, data=None, **options):
    return model.fit(
        *(data or examples()), batch_size=8, epochs=epochs, shuffle=False, verbose=0, **options
    )


def all_rows(shard):
    """Returns the whole of the storage that a shard belongs to, in order of id."""
    return np.concatenate([span.read(range(span.shape[0])) for span in shard.storage.spans()])


def whole_weights(model):
    return [model.get_layer("table").get_table(), *model.get_layer("head").get_weights()]


def assert_same_weights(model, twin, tolerance=0.0):
    for ours, theirs in zip(whole_weights(model), whole_weights(twin), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def assert_read_alike(checkpoint, model):
    """Compares each table that `read_checkpoint` finds with the model's layer of that name."""
    reader = tf_sparse.read_checkpoint(checkpoint)
    reader.check()
    assert reader.tables
    for name, table in reader.tables.items():
        layer, *within = name.split("/")
        ids, rows = map(np.concatenate, zip(*reader.rows(name), strict=True))
        assert len(set(ids)) == len(ids) == table.rows
        np.testing.assert_array_equal(rows, model.get_layer(layer).get_rows(*within, ids))


def assert_refused_whole(fault, options, mode):
    """The gradient of the scalar needs no lookup, and so could be applied before one fails."""
    layer, scalar = tf_sparse.DistEmbedding(10, 4, **options), tf.Variable(1.0)
    layer.build()
    variables, optimizer = [*layer.weights, scalar], tf_sparse.SparseSGD(1.0)
    before = layer.get_table()
    cut = tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g[:-1]))

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids) if fault == "bad id" else cut(layer(ids))) + scalar
        optimizer.apply(tape.gradient(loss, variables), variables)

    if mode == "graph":
        step = tf.function(step, [tf.TensorSpec([None, 2], tf.int64)], autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant([[1, 2], [3, 4], [5, 10 if fault == "bad id" else 6]], tf.int64))
    np.testing.assert_array_equal(layer.get_table(), before)
    assert scalar == 1 and optimizer.iterations == 0


def run_python(*arguments, status=0, **options):
    """Returns the output of `python ARGUMENTS`. The options are those of `forks.Process`.

    TensorFlow is imported already, unless `env` is given: some variables are read at the start.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = forks.Process(arguments, log, **{"fresh": "env" in options, **options})
        process.poll(900)  # against hangs
        process.kill()
        ended = process.wait()
        log.seek(0)
        output = log.read()
    assert ended == status, output
    return output


def write_ratings(folder):
    """3,000 ratings of 30 movies, in MovieLens's oldest layout. Their own spread is 1.1."""
    users, movies = np.random.default_rng(0).integers(1, 30, (2, 3000))
    columns = np.stack([users, movies, 1 + users % 2 + 2 * (movies % 2)], 1)
    np.savetxt(folder / "u.data", columns, "%d", "\t")
    return folder / "u.data"


def model_for_formats():
    """Has every kind of state. The files in fixtures/formats depend on it staying as it is."""
    options = {"bias_correction": "per_row", "gradient_accumulation_steps": 3, "use_ema": True}
    optimizer = tf_sparse.SparseAdam(0.05, amsgrad=True, **options)
    return small_model(tf_sparse.LossScaleOptimizer(optimizer), partition=[5])


def collection_for_formats():
    """The files in fixtures/formats depend on this too."""
    tables = {
        "b": tf_sparse.Table(ROWS, 4, combiner="mean", mask_zero=True, num_shards=2),
        "a": tf_sparse.Table(ROWS + 1, 4, combiner="sum"),
        "half": tf_sparse.Table(ROWS, 4, combiner="sqrtn", table_dtype="bfloat16"),
    }
    ids = keras.Input((3,), dtype="int64")
    found = tf_sparse.DistEmbeddingCollection(tables, name="tables")(dict.fromkeys(tables, ids))
    model = keras.Model(ids, keras.ops.sum(found["a"] + found["b"] + found["half"], 1))
    model.compile(tf_sparse.SparseAdagrad(0.1, row_wise=True), "mse")
    return model


def collection_contents(model):
    """The tables, and then the optimizer's state for each stack."""
    tables = map(model.get_layer("tables").get_table, ("a", "b", "half"))
    state = {id(shard.storage): all_rows(shard) for shard in model.optimizer.variables[2:]}
    return [array.astype("float32") for array in (*tables, *state.values())]


def compressing_model_for_formats(strategy):
    """The files in fixtures/formats depend on this too."""
    with strategy.scope():
        optimizer = tf_sparse.SparseSGD(0.1, compression=tf_sparse.distribute.TopK(0.25))
        return small_model(optimizer, wire_dtype="bfloat16")


def kernel_residuals(model):
    (residual,) = (v for v in model.optimizer.variables if v.name.endswith("kernel_remainder"))
    return list(residual.parts().values())


def hashing_model_for_formats(vocabulary="ab"):
    """The files in fixtures/formats depend on this too."""
    words = keras.Input((), dtype="string")
    ids = keras.layers.StringLookup(vocabulary=list(vocabulary), name="words")(words)
    ids += keras.layers.Hashing(5, salt=3)(words)
    model = keras.Model(words, tf_sparse.DistEmbedding(8, 1, name="table")(ids))
    model.compile(tf_sparse.SparseSGD(), "mse")
    return model
