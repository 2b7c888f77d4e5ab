"""Training runs that must end alike in one process and under any strategy."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf
import thrift

from tf_sparse import DistEmbedding, LossScaleOptimizer, SparseAdagrad, SparseAdam, SparseSGD

ROWS = 23  # which neither 2 nor 3 divides
BATCH = 12

# Each is an optimizer and the main table's options.
CASES = {
    "adam": (lambda: SparseAdam(0.02, global_clipnorm=2.0, use_ema=True, ema_momentum=0.5), {}),
    "adagrad": (
        lambda: SparseAdagrad(0.05, duplicates="mean", clipnorm=0.8, gradient_accumulation_steps=3),
        {"partition": "range", "out_of_range": "zeros", "embeddings_regularizer": "l2"},
    ),
    # The last of these four shards gets no id.
    "sgd": (
        lambda: LossScaleOptimizer(SparseSGD(0.01, 0.5, weight_decay=0.1, duplicates="mean")),
        {"partition": [2, 9, 20]},
    ),
}


class Unused(keras.Layer):
    def __init__(self):
        super().__init__()
        self.table = DistEmbedding(5, 2, "ones")
        self.table.build(None)

    def call(self, inputs):
        return inputs


def build(case, strategy=None, rows=ROWS, **compile_options):
    """A reused table, one with fewer rows than shards, an unused one and a dense layer."""
    optimizer, options = CASES[case]
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids = keras.Input((3,), dtype="int64")
        main = DistEmbedding(
            rows, 4, keras.initializers.RandomNormal(0, 0.3, 1), name="main", **options
        )
        tiny = DistEmbedding(1, 4, keras.initializers.RandomNormal(0, 0.3, 2), name="tiny")
        hidden = main(ids[:, 0]) * keras.ops.sum(main(ids[:, 1:]), 1) + tiny(ids[:, 0] * 0)
        head = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.GlorotUniform(3), name="head"
        )
        model = keras.Model(ids, head(Unused()(hidden)))
        # Under a mean, Keras would weigh a replica's short batch like a full one.
        model.compile(
            optimizer(), keras.losses.MeanSquaredError(reduction="sum"), **compile_options
        )
    return model


def data(case="adam"):
    """The last batch has one example, so all replicas but one get none."""
    random = np.random.default_rng(0)
    ids = random.zipf(1.2, (3 * BATCH + 1, 3)) % 20
    if CASES[case][1].get("out_of_range") == "zeros":
        ids[::5, 1] = -7
    return ids, random.normal(size=(len(ids), 1)).astype("float32")


@thrift.one_trace()
def fit(model, case, epochs=3, **options):
    return model.fit(*data(case), BATCH, epochs, verbose=0, shuffle=False, **options)


@thrift.one_trace()
def outcome(model, case):
    unused = next(layer.table for layer in model.layers if isinstance(layer, Unused))
    tables = [
        layer.get_table() for layer in (model.get_layer("main"), model.get_layer("tiny"), unused)
    ]
    weights = [*tables, *model.get_layer("head").get_weights()]
    # One case is enough, and tracing is slow.
    return (
        [*weights, model.predict(data(case)[0], BATCH, verbose=0)] if case == "adagrad" else weights
    )


def evaluated(model, case):
    """The loss on the full batches."""
    return model.evaluate(*(column[:-1] for column in data(case)), BATCH, verbose=0)


def penalty(model, case, replicas):
    """The regularizer's part of that loss, which counts a row for each replica that reads it."""
    layer, parts = (
        model.get_layer("main"),
        data(case)[0][:-1].reshape(-1, replicas, BATCH // replicas, 3),
    )
    if layer.embeddings_regularizer is None:
        return 0
    table = layer.get_table()
    rows = [[table[np.unique(ids[ids >= 0])] for ids in batch] for batch in parts]
    return np.mean([sum(map(layer.embeddings_regularizer, batch)) for batch in rows])


def trained(case, strategy=None, **compile_options):
    model = build(case, strategy, **compile_options)
    fit(model, case)
    return outcome(model, case)


@functools.cache
def trained_twin(case):
    """Returns the lone model to compare with. Its few steps take less time than tracing would."""
    fit(model := build(case, run_eagerly=True), case)
    return model


@functools.cache
def twin(case):
    return outcome(trained_twin(case), case)


def custom_loop(case, strategy):
    """The same steps as `fit` on the full batches, eagerly and then in a function."""
    model = build(case, strategy)
    strategy = strategy or tf.distribute.get_strategy()

    def step(ids, labels):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(tf.reduce_sum((model(ids) - labels) ** 2))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    batches = tf.data.Dataset.from_tensor_slices(data(case)).batch(BATCH, drop_remainder=True)
    for run in (strategy.run, tf.function(strategy.run)):
        for batch in strategy.experimental_distribute_dataset(batches):
            run(step, batch)
    return [model.get_layer("main").get_table(), *model.get_layer("head").get_weights()]


def assert_alike(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def assert_plain_export(directory, ids, expected):
    from tensorflow.core.protobuf import saved_model_pb2

    (graph,) = saved_model_pb2.SavedModel.FromString(
        (directory / "saved_model.pb").read_bytes()
    ).meta_graphs
    functions = [f for f in graph.graph_def.library.function if "__traced_" not in f.signature.name]
    nodes = [*graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    assert [n.op for n in nodes if n.op.startswith(("Collective", "TfSparse"))] == []
    # TensorFlow itself pins the string constants of every SavedModel to the host.
    assert {n.device for n in nodes} <= {"", "/device:CPU:0"}
    loaded = tf.saved_model.load(str(directory))
    np.testing.assert_allclose(loaded.serve(ids), expected, atol=1e-5)
