"""Rates and freezing for each table, features with their own combiner, and tied outputs."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import two_towers
from helpers import mirrored, ops_of
from twins import assert_alike, assert_plain_export
from two_towers import ROWS, START, WIDTH, build, fit, tables

import tf_sparse
from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicTable,
    Feature,
    SparseSGD,
    Table,
)


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_matches_stock_keras(replicas):
    model, twin = fit(build("sgd", mirrored(2) if replicas > 1 else None)), fit(two_towers.stock())
    assert_alike(tables(model), [twin.get_layer(name).get_weights()[0] for name in START])
    assert [np.array_equal(*pair) for pair in zip(tables(model), START.values(), strict=True)] == [
        False,
        False,
        True,
        False,
    ]


def by_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def fresh():
    model = build("ftrl")
    model.optimizer.build(model.trainable_weights)
    return model


def by_weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    (copy := fresh()).load_weights(folder / "model.weights.h5")
    return copy


def by_checkpoint(model, folder):
    tf_sparse.save_checkpoint(model, folder, verbose=False)
    tf_sparse.load_checkpoint(copy := build("ftrl"), folder, verbose=False)
    return copy


def by_tensorflow(model, folder):
    path = tf.train.Checkpoint(model).write(folder / "tensorflow")
    tf.train.Checkpoint(copy := fresh()).read(path).assert_existing_objects_matched()
    return copy


def by_arrays(model, folder):
    (copy := fresh()).set_weights(model.get_weights())
    copy.optimizer.set_weights([variable.numpy() for variable in model.optimizer.variables])
    return copy


def test_each_way_of_saving_resumes_exactly(tmp_path):
    model = fit(build("ftrl"))
    model.get_layer("tables").set_rows("frozen", [1], np.ones((1, WIDTH)))
    ways = by_checkpoint, by_keras_file, by_weights_file, by_tensorflow, by_arrays
    copies = [way(model, tmp_path) for way in ways]
    tf_sparse.export(model, tmp_path / "export")
    assert_plain_export(tmp_path / "export", ids := two_towers.data()[0], model(ids))
    expected = tables(fit(model))
    for copy in copies:
        assert_alike(tables(fit(copy)), expected, 0)


@pytest.mark.parametrize("kind", [Table, DynamicTable])
def test_a_frozen_table_has_no_state_no_penalty_and_no_backward_pass(kind):
    frozen = kind(9, 2, trainable=False, embeddings_regularizer="l2")
    collection = DistEmbeddingCollection({"frozen": frozen, "live": Table(5, 2)})
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, sum(collection({"frozen": ids, "live": ids}).values()))
    model.trainable = False
    model.trainable = True
    model.compile(tf_sparse.SparseAdam(), "mse")
    step = tf.function(model.train_step).get_concrete_function(
        (tf.range(3, dtype=tf.int64), tf.ones([3, 2]))
    )
    assert [tuple(state.shape) for state in model.optimizer.variables[2:]] == [(5, 2)] * 2
    assert sum(op.startswith("TfSparseApply") for op in ops_of(step)) == 1
    model(np.arange(3))
    assert model.losses == []


def test_a_table_is_thawed_through_a_checkpoint(tmp_path):
    def model_with(**options):
        tables = {"a": Table(9, 2, **options), "b": Table(9, 2)}
        ids = keras.Input((), dtype="int64")
        found = DistEmbeddingCollection(tables, name="tables")({"a": ids, "b": ids})
        model = keras.Model(ids, found["a"] * found["b"])
        model.compile(tf_sparse.SparseAdagrad(), "mse")
        return model

    old, new = model_with(trainable=False), model_with(learning_rate_scale=0.1)
    old.train_on_batch(np.arange(9), np.ones((9, 2)))
    tf_sparse.save_checkpoint(old, tmp_path, verbose=False)
    tf_sparse.load_checkpoint(new, tmp_path, verbose=False)
    assert_alike([new(np.arange(9))], [old(np.arange(9))], 0)


def test_one_tower_runs_and_exports_alone(tmp_path):
    features = {"history": Feature("items", combiner="mean"), "item": "items", "user": "users"}
    tables = {"items": DynamicTable(50, WIDTH, mask_zero=True), "users": Table(ROWS, WIDTH)}
    collection = DistEmbeddingCollection(tables, features)
    collection.set_rows("items", [7, -9], START["items"][:2])
    history = keras.Input((None,), dtype="int64", ragged=True)
    tower = keras.Model(history, collection({"history": history})["history"])
    tf_sparse.export(tower, tmp_path)
    served = tf.saved_model.load(tmp_path)
    ids = tf.ragged.constant([[7, -9, 0], []], tf.int64)
    expected = [START["items"][:2].mean(0), np.zeros(WIDTH)]
    assert_alike([tower(ids), served.serve(ids)], [expected] * 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.sampled
def test_a_tied_half_precision_table_only_rounds_its_update(dtype, replicas):
    start = START["words"].astype(tf.as_dtype(dtype).as_numpy_dtype)

    def trained(table, optimizer):
        ids = keras.Input((), dtype="int64")
        model = keras.Model(ids, table(table(ids), reverse=True))
        model.set_weights([start.astype("float32")]) if optimizer is None else table.set_table(
            start
        )
        model.compile(optimizer or keras.optimizers.SGD(0.1), two_towers.loss())
        model.fit(np.array([1, 1, 5, 2]), np.array([0, 3, 3, 9]), verbose=0, shuffle=False)
        return table

    (expected,) = trained(keras.layers.ReversibleEmbedding(ROWS, WIDTH), None).get_weights()
    with (mirrored(2) if replicas > 1 else tf.distribute.get_strategy()).scope():
        table = trained(DistEmbedding(ROWS, WIDTH, table_dtype=dtype, num_shards=2), SparseSGD(0.1))
    spacing = 2.0 ** -(7 if dtype == "bfloat16" else 10)
    np.testing.assert_allclose(table.get_table().astype("float32"), expected, spacing, 1e-6)


def test_logits_keep_the_mask_and_any_outer_shape():
    layer = DistEmbedding(ROWS, WIDTH, weights=START["words"], mask_zero=True)
    ids = keras.Input((None,), dtype="int64")
    model = keras.Model(ids, layer(layer(ids), reverse=True))
    assert model.output.shape == (None, None, ROWS)
    logits = model(np.array([[3, 0]]))
    assert logits._keras_mask.numpy().tolist() == [[True, False]]
    assert_alike([logits[0]], [START["words"][[3, 0]] @ START["words"].T])
    ragged = layer(layer(tf.ragged.constant([[3, 0], []])), reverse=True)
    assert_alike([ragged.values, ragged.row_splits], [logits[0], [0, 2, 2]])


@pytest.mark.parametrize("gather", [tf.gather, lambda table, ids: keras.ops.take(table, ids, 0)])
def test_gathering_from_the_variable_reads_only_its_rows(gather):
    layer, optimizer = DistEmbedding(ROWS, WIDTH, weights=START["words"]), SparseSGD(1.0)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(gather(layer.embeddings, tf.constant([2, 2])))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        return loss

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole table")
        step()
    reads = [
        op
        for op in step.get_concrete_function().graph.get_operations()
        if op.type == "ReadVariableOp"
    ]
    whole = [op for op in reads if op.outputs[0].shape == (ROWS, WIDTH)]
    assert all(user.type == "Shape" for op in whole for user in op.outputs[0].consumers())
    assert_alike(
        [START["words"] - layer.get_table()],
        [2.0 * (np.arange(ROWS) == 2)[:, None] * np.ones(WIDTH)],
    )


@pytest.mark.filterwarnings("ignore:.*has a gradient for every row")
@pytest.mark.parametrize("use", [lambda table: table, lambda table: tf.gather(table, [[1, 2]])])
@pytest.mark.parametrize("traced", [False, True])
def test_a_half_precision_variable_may_be_used_beside_its_layer(use, traced):
    layer, optimizer = DistEmbedding(3, 2, "zeros", table_dtype="bfloat16"), SparseSGD(1.0)
    layer.build()

    def step():
        with tf.GradientTape() as tape:
            direct = tf.cast(tf.reduce_sum(use(layer.embeddings)), tf.float32)
            loss = direct + tf.reduce_sum(layer(tf.constant([1, 1])))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    (tf.function(step, autograph=False) if traced else step)()
    assert layer.get_table()[1:, 0].tolist() == [-3, -1]


def fit_tied(optimizer, **options):
    ids, layer = keras.Input((), dtype="int64"), DistEmbedding(ROWS, WIDTH, **options)
    model = keras.Model(ids, layer(layer(ids), reverse=True))
    model.compile(optimizer, "mse")
    model.train_on_batch(np.arange(2), np.ones((2, ROWS)))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fit_tied(SparseSGD(duplicates="mean")), 'reverse=True.*duplicates="sum"'),
        (lambda: fit_tied(keras.optimizers.SGD(), learning_rate_scale=2), "`learning_rate_scale`"),
        (lambda: DistEmbedding(3, 2)(tf.ones([1, 3]), reverse=True), "last dimension is 2"),
        (lambda: tf_sparse.DynamicEmbedding(3, 2)(tf.ones([1, 2]), reverse=True), "dynamic table"),
        (
            lambda: Table(3, 2, learning_rate_scale=0),
            "`learning_rate_scale` must be a number above",
        ),
        (lambda: Feature("items", combiner="max"), "`combiner` must be one of"),
        (lambda: DistEmbeddingCollection({"a": Table(3, 2)}, {"f": Feature("b")}), "the table 'b'"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ValueError, match=message):
        action()
