"""A collection that takes a matrix of ids, or gives one tensor, against its own dicts and NumPy."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ops_of_fit
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicTable,
    Feature,
    SparseSGD,
    Table,
)

ROWS = 9
# Each feature's width, whether its table is dynamic, whether it has padding, and its form.
SPECS = st.tuples(
    st.sampled_from([1, 3, 3, 3, 17]),
    st.sampled_from([False, False, True]),
    st.booleans(),
    st.sampled_from(["one", "column", "mean", "weighted", "ragged", "sparse"]),
)


def collection_of(specs, output, **options):
    """Returns a layer whose names are not in sorted order, and its tables' rows."""
    tables, rows = {}, {}
    for number, (width, dynamic, padded, form) in enumerate(specs):
        combiner = {"one": None, "column": None, "mean": "mean"}.get(form, "sum")
        kind, name = DynamicTable if dynamic else Table, f"t{number * 3 % 7}"
        tables[name] = kind(ROWS, width, combiner=combiner, mask_zero=padded, **options)
        rows[name] = np.random.default_rng(number).normal(size=(ROWS, width)).astype("float32")
        rows[name][0] *= not (padded and dynamic)
    layer = DistEmbeddingCollection(tables, output=output)
    layer.build()
    for name, (_, dynamic, padded, _) in zip(tables, specs, strict=True):
        layer.set_rows(name, np.arange(padded and dynamic, ROWS), rows[name][padded and dynamic :])
    return layer, rows


def drawn_feature(random, batch, spec):
    """Returns the ids, the weights, and how much of each row each example takes."""
    _, dynamic, padded, form = spec
    ids = random.integers(ROWS, size=(batch, 1 if form in ("one", "column") else 3))
    weights = random.uniform(1, 2, ids.shape).astype("float32") if form == "weighted" else None
    listed = ids % 4 != 1 if form in ("ragged", "sparse") else np.ones(ids.shape, bool)
    drops_zero = padded and (dynamic or form not in ("one", "column"))
    scales = (listed & (ids >= drops_zero)) * (1.0 if weights is None else weights)
    if form == "mean":
        scales /= np.maximum(scales.sum(1, keepdims=True), 1)
    shares = np.einsum("bk,bkr->br", scales, np.eye(ROWS)[ids])
    if form in ("ragged", "sparse"):
        ragged = tf.ragged.boolean_mask(ids, listed)
        return ragged if form == "ragged" else ragged.to_sparse(), None, shares
    return tf.constant(ids[:, 0] if form == "one" else ids), weights, shares


def assert_step_matches(specs, batch, output, traced=False, matrix=False, **options):
    layer, rows = collection_of(specs, output, **options)
    random, optimizer = np.random.default_rng(batch), SparseSGD(1.0)
    optimizer.build(layer.weights)
    drawn = [drawn_feature(random, batch, spec) for spec in specs]
    ids, weights, shares = (dict(zip(rows, part, strict=True)) for part in zip(*drawn, strict=True))
    weights = {name: tf.constant(given) for name, given in weights.items() if given is not None}
    upstream = {name: random.normal(size=(batch, rows[name].shape[1])) for name in rows}
    join = np.stack if output == "stack" else np.concatenate

    def step(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            found = layer(ids, weights)
            loss = tf.reduce_sum(found * join(list(upstream.values()), 1))
        of_shards, of_weights = tape.gradient(loss, (layer.weights, weights))
        optimizer.apply(of_shards, layer.weights)
        return found, of_weights

    given = tf.stack(list(ids.values()), 1) if matrix else dict(reversed(ids.items()))
    found, of_weights = (tf.function(step, autograph=False) if traced else step)(given, weights)
    expected = join([shares[name] @ rows[name] for name in rows], 1)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-5)
    for name, (_, _, padded, _) in zip(rows, specs, strict=True):
        moved = rows[name] - shares[name].T @ upstream[name]
        np.testing.assert_allclose(layer.get_rows(name, np.arange(ROWS)), moved, atol=1e-5)
        if name in weights:
            products = np.einsum("bkd,bd->bk", rows[name][ids[name]], upstream[name])
            kept = ids[name].numpy() >= padded
            np.testing.assert_allclose(of_weights[name], products * kept, atol=1e-5)


@settings(max_examples=40)
@given(st.lists(SPECS, min_size=1, max_size=5), st.integers(0, 6), st.booleans(), st.booleans())
def test_values_and_gradients_of_any_features(specs, batch, stacked, matrix):
    specs = [(3 if stacked else w, d, p, "one" if matrix else form) for w, d, p, form in specs]
    assert_step_matches(specs, batch, "stack" if stacked else "concat", matrix=matrix)


@pytest.mark.parametrize("options", [{}, {"num_shards": 2}, {"embeddings_regularizer": "l2"}])
def test_values_and_gradients_in_a_graph(options):
    forms = ["one", "weighted", "ragged", "mean", "sparse"]
    specs = [(5 if form == "mean" else 3, form == "sparse", True, form) for form in forms]
    assert_step_matches(specs, 7, "concat", traced=True, **options)


def test_more_examples_than_one_thread_takes():
    layer, rows = collection_of([(3, False, False, "one")] * 4, "stack")
    ids = np.random.default_rng(0).integers(ROWS, size=(9001, 4), dtype="int32")
    expected = np.stack([table[column] for table, column in zip(rows.values(), ids.T, strict=True)])
    np.testing.assert_array_equal(layer(ids), expected.swapaxes(0, 1))


def three_tables(output="dict", kind=Table, **options):
    return DistEmbeddingCollection(
        {name: kind(ROWS, 2, **options) for name in "cab"}, output=output, name="tables"
    )


@pytest.mark.parametrize("output", ["concat", "stack"])
@pytest.mark.parametrize("kind", [Table, DynamicTable])
def test_a_step_of_fit_neither_splits_the_ids_nor_copies_the_rows(output, kind):
    def ops_for(count):
        tables = {f"t{number}": kind(ROWS, 2) for number in range(count)}
        ids, layer = (
            keras.Input((count,), dtype="int64"),
            DistEmbeddingCollection(tables, output=output),
        )
        model = keras.Model(ids, keras.layers.Dense(1)(layer(ids)))
        model.compile(SparseSGD(), "mse")
        return ops_of_fit(
            model, np.ones((8, count), "int64"), np.ones((8, *model.output.shape[1:]))
        )

    ops = ops_for(3)
    assert ops_for(5).count("StridedSlice") == ops.count("StridedSlice")  # as a column's would be
    assert ops.count("TfSparsePackBags") == 1
    assert not {"Unpack", "Slice", "SplitV", "Transpose", "TfSparseSpread"} & set(ops)


def test_a_matrix_can_give_a_dict_and_hold_strings():
    layer = three_tables(kind=DynamicTable)
    for number, name in enumerate("cab"):
        layer.build()
        layer.set_rows(name, ["x"], [[number + 1] * 2])
    found = layer(np.array([["x", "y", "x"], ["y", "x", "x"]]))
    assert {name: rows[:, 0].numpy().tolist() for name, rows in found.items()} == {
        "c": [1, 0],
        "a": [0, 2],
        "b": [3, 3],
    }


def test_a_call_may_leave_features_out_and_two_may_share_a_table():
    tables = {"items": Table(3, 1, weights=[[1], [2], [4]]), "users": Table(1, 1, "zeros")}
    features = {"seen": Feature("items", "mean"), "user": "users", "item": "items"}
    layer = DistEmbeddingCollection(tables, features, output="concat")
    assert layer({"item": [0], "seen": [[1, 2]]}).numpy().tolist() == [[3, 1]]


def test_a_stack_has_a_mask_with_a_column_for_each_feature():
    tables = {"a": Table(ROWS, 2, mask_zero=True), "b": Table(ROWS, 2)}
    layer, ids = DistEmbeddingCollection(tables, output="stack"), keras.Input((2,), dtype="int64")
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(layer(ids)))
    a, b = map(layer.get_table, "ab")
    found = model.predict(np.array([[0, 0], [3, 4]]), verbose=0)
    np.testing.assert_allclose(found, [b[0], (a[3] + b[4]) / 2], atol=1e-7)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (np.ones((4, 2), int), ValueError, r"each of \['c', 'a', 'b'\].*shape \(4, 2\)"),
        (np.ones(3, int), ValueError, "one dense matrix"),
        ([np.ones(3, int)] * 3, TypeError, "Received: list"),
        (tf.ragged.constant([[1, 2, 3]]), TypeError, "one dense matrix"),
        (types.SimpleNamespace(columns=list("abc")), ValueError, "in that order.*the columns"),
        ([[1, 2, 3], [1, ROWS, 3]], tf.errors.InvalidArgumentError, f"'a': id {ROWS} "),
        ({"a": [1], "b": [[1, 2]]}, ValueError, "'b'.*one row for each example"),
        ({"a": tf.ragged.constant([[1], []])}, ValueError, "'a'.*one row for each example"),
        ({"a": [1], "b": [1, 2]}, ValueError, "'b'.*2 examples.*have 1"),
    ],
)
def test_bad_input_is_refused(ids, error, message):
    with pytest.raises(error, match=message):
        three_tables("concat")(ids)


@pytest.mark.parametrize("options", [{}, {"embeddings_regularizer": "l2"}])
def test_batches_that_only_a_running_graph_knows_are_checked(options):
    layer, signature = three_tables("concat", **options), tf.TensorSpec([None], tf.int64)
    function = tf.function(lambda ids: layer(ids), [dict.fromkeys("ab", signature)], False)
    with pytest.raises(tf.errors.InvalidArgumentError):
        function({"a": [1, 2, 3], "b": [1]})


def test_options_that_cannot_be_joined_are_refused():
    with pytest.raises(ValueError, match="needs one width, but 'a' has 2 and 'b' has 3"):
        DistEmbeddingCollection({"a": Table(2, 2), "b": Table(2, 3)}, output="stack")
    with pytest.raises(ValueError, match="`output`"):
        three_tables("joined")
    with pytest.raises(ValueError, match="takes `queries` only with"):
        three_tables("concat")({"a": [[1]]}, queries={"a": [[1, 2]]})


@pytest.mark.parametrize("is_collection", [False, True])
def test_the_summary_of_a_model_whose_layer_was_built_without_ids(is_collection, capsys):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = three_tables("concat") if is_collection else DistEmbedding(ROWS, 6)
            self.rows.build(None)

        def call(self, ids):
            return self.rows(ids)

    (model := Model())(np.ones((2, 3), int))
    model.summary()
    assert "Total params: 54 " in capsys.readouterr().out
