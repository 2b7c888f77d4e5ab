"""What is particular to the collection. tests/transport holds it to separate layers."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ops_of

import tf_sparse
from tf_sparse import DistEmbeddingCollection, Table


def model_of(tables, optimizer=None):
    inputs = {name: keras.Input((2,), dtype="int64") for name in sorted(tables)}
    found = DistEmbeddingCollection(tables, name="tables")(inputs)
    model = keras.Model(inputs, sum(keras.ops.sum(found[name], (1, 2)) for name in inputs))
    model.compile(optimizer or tf_sparse.SparseAdam(0.1), "mse")
    return model


def train(model):
    model.train_on_batch({name: np.array([[0, 2], [2, 1]]) for name in model.input}, np.ones(2))


def test_each_feature_reads_its_own_table():
    values = {"a": np.arange(6.0).reshape(3, 2), "b": -np.arange(8.0).reshape(4, 2)}
    tables = {
        "b": Table(4, 2, weights=values["b"], mask_zero=True, partition=[1]),
        "a": Table(3, 2, out_of_range="zeros"),
        "wide": Table(2, 3, "ones", combiner="sum"),
    }
    layer = DistEmbeddingCollection(tables, {"x": "b", "y": "a", "z": "b", "w": "wide"})
    layer.set_table("a", values["a"])
    found = layer({"x": [[3, 0]], "y": [2, 3], "z": tf.ragged.constant([[1], []]), "w": [[0, 1]]})
    assert list(found) == ["x", "y", "z", "w"]
    np.testing.assert_array_equal(found["x"], values["b"][[[3, 0]]])
    np.testing.assert_array_equal(found["y"], [[4, 5], [0, 0]])  # not row 0 of the next table
    assert found["z"].to_list() == [[[-2, -3]], []]
    np.testing.assert_array_equal(found["w"], [[2, 2, 2]])
    np.testing.assert_array_equal(found["x"]._keras_mask, [[True, False]])
    assert not hasattr(found["y"], "_keras_mask")
    np.testing.assert_array_equal(layer.get_table("b"), values["b"])


@pytest.mark.parametrize("replicas", [1, 2])
def test_ops_of_a_step_do_not_grow_with_the_tables(replicas):
    ids = tf.ragged.constant([[1, 2], [0]], tf.int64)
    forms = [ids, ids.to_sparse(), ids.to_tensor()]
    weights = [form.with_values(tf.ones(3)) for form in forms[:2]] + [tf.ones([2, 2])]

    def ops(count):
        strategy = (
            tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
            if replicas > 1
            else tf.distribute.get_strategy()
        )
        with strategy.scope():
            shardings = ["rows", "whole", "replicated"]
            layer = DistEmbeddingCollection(
                {
                    f"t{i}": Table(5 + i, 4, combiner="mean", sharding=shardings[i % 3])
                    for i in range(count)
                }
            )
            layer.build()
            optimizer = tf_sparse.SparseAdagrad(clipnorm=1.0)
            optimizer.build(layer.weights)

        def step(features, weights, upstream):
            with tf.GradientTape() as tape:
                found = layer(features, weights)
            optimizer.apply(tape.gradient(found, layer.weights, upstream), layer.weights)

        inputs = [
            {f"t{i}": kind[i % 3] for i in range(count)}
            for kind in (forms, weights, [tf.ones([2, 4])] * 3)
        ]
        traced = tf.function(lambda *inputs: strategy.run(step, inputs)).get_concrete_function(
            *inputs
        )
        return Counter(op for op in ops_of(traced) if op != "Placeholder")

    assert ops(3) == ops(30)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (({},), r"needs some of the features \['a', 'b'\]"),
        (({"a": [1]}, {"b": [1]}), r"weights, but no ids, for \['b'\]"),
        (({"a": [1], "b": [1], "c": [1]},), r"`features` for the unknown features \['c'\]"),
        (({"a": [1], "b": [1]}, {"c": [1]}), r"`weights` for the unknown features \['c'\]"),
        (({"a": [1], "b": [1]}, {"b": [1]}), "Feature 'b': weights need a table with a `combiner`"),
        (({"a": [1], "b": ["x"]},), "Feature 'b': ids must be integers"),
        (({"a": [1], "b": [[1], []]},), "Feature 'b': the lists of ids differ in length"),
        (({"a": [3], "b": [1]},), r"Feature 'a': id 3 .* outside \[0, 3\)"),
        (([[1], [1]],), "needs `features` as a dict"),
    ],
)
def test_bad_call(inputs, message):
    layer = DistEmbeddingCollection({"a": Table(3, 2), "b": Table(9, 2)})
    with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError), match=message):
        layer(*inputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DistEmbeddingCollection({}), "`tables` must be a dict that is not empty"),
        (lambda: DistEmbeddingCollection({"a": (3, 2)}), "each name to tf_sparse.Table"),
        (
            lambda: DistEmbeddingCollection({"a": Table(3, 2)}, {"x": "b"}),
            "'x' is given the table 'b'",
        ),
        (lambda: DistEmbeddingCollection({"a": Table(3, 2)}).get_table("b"), "no table 'b'"),
        (
            lambda: DistEmbeddingCollection({"a": Table(3, 2)}).set_table("a", [[1]]),
            r"'a' needs.*\(3, 2\)",
        ),
        (lambda: Table(3, 2, sharding="columns"), "`sharding` must be one of"),
        (lambda: Table(3, 2, sharding="whole", num_shards=2), 'need sharding="rows"'),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_plan_takes_no_memory():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        layer = DistEmbeddingCollection({"huge": Table(10**11, 64), "tiny": Table(9, 64)})
    assert [(p.sharding, p.devices) for p in layer.plan.values()] == [
        ("rows", (0, 1)),
        ("replicated", (0, 1)),
    ]
    assert layer.weights == []


def test_options_stay_with_their_own_table():
    constrained = {
        "a": Table(3, 2, "zeros", embeddings_constraint=keras.constraints.NonNeg()),
        "b": Table(3, 2, "zeros"),
        "c": Table(3, 2, "ones", embeddings_constraint=keras.constraints.UnitNorm()),
        "d": Table(4, 2, "ones", embeddings_constraint=keras.constraints.UnitNorm()),
    }
    model = model_of(constrained)
    with pytest.warns(UserWarning, match="may look across rows"):
        train(model)
    a, b, c, d = map(model.get_layer("tables").get_table, "abcd")
    assert np.all(a == 0) and np.all(b < 0)
    np.testing.assert_allclose([np.linalg.norm(t, axis=0) for t in (c, d)], 1, atol=1e-5)


def test_keras_file_keeps_odd_names_and_options(tmp_path):
    tables = {
        "a/b": Table(3, 2, table_dtype="float16"),
        "config": Table(4, 2),
        "class_name": Table(5, 2, num_shards=2),
    }
    ids = keras.Input((2,), dtype="int64")
    found = DistEmbeddingCollection(
        tables, {f"f{i}": name for i, name in enumerate(tables)}, name="tables"
    )({f"f{i}": ids for i in range(3)})
    model = keras.Model(ids, keras.ops.sum(sum(found.values()), (1, 2)))
    model.compile(tf_sparse.SparseAdam(0.1), "mse")
    model.train_on_batch(np.array([[0, 2]]), np.ones(1))
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    for each in (model, loaded):
        each.train_on_batch(np.array([[0, 1]]), np.ones(1))
    for name in tables:
        ours, theirs = (each.get_layer("tables").get_table(name) for each in (model, loaded))
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_checkpoint_matches_tables_by_name(tmp_path):
    model = model_of({"a": Table(3, 2), "b": Table(4, 2), "c": Table(5, 2)})
    train(model)
    tf_sparse.save_checkpoint(model, tmp_path)
    # One table has grown, and another has left the stack.
    free = keras.regularizers.L2(0)
    other = model_of(
        {"c": Table(5, 2), "b": Table(4, 2, embeddings_regularizer=free), "a": Table(6, 2, "ones")}
    )
    tf_sparse.load_checkpoint(other, tmp_path)
    train(model)
    train(other)
    for name in "abc":
        saved, loaded = (each.get_layer("tables").get_table(name) for each in (model, other))
        np.testing.assert_array_equal(loaded[: len(saved)], saved)
        np.testing.assert_array_equal(loaded[len(saved) :], 1)
    with pytest.raises(ValueError, match="/c' is not among the model's arrays"):
        tf_sparse.load_checkpoint(
            model_of({"a": Table(3, 2), "b": Table(4, 2), "d": Table(5, 2)}), tmp_path
        )


def test_stack_of_the_same_size_but_other_tables_does_not_load(tmp_path):
    model, other = (model_of({"a": Table(a, 2), "b": Table(7 - a, 2)}) for a in (3, 4))
    before = other.get_weights()
    model.save_weights(tmp_path / "m.weights.h5")
    tf.train.Checkpoint(model).write(tmp_path / "tf")
    with pytest.raises(ValueError, match=r"has shape \(4, 2\)"):
        other.load_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="other tables"):
        tf.train.Checkpoint(other).read(tmp_path / "tf").expect_partial()
    with pytest.raises(ValueError, match="holds the rows"):
        other.set_weights(model.get_weights())
    np.testing.assert_array_equal(other.get_weights(), before)
