"""`layer(ids, queries=q)`, against products and sums in float64."""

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
    DynamicEmbedding,
    Feature,
    SparseSGD,
    Table,
)

ROWS = 11
KINDS = {
    "plain": {},
    "padded": {"mask_zero": True},
    "zeros": {"out_of_range": "zeros", "num_shards": 3},
    "sharded": {"partition": [4], "mask_zero": True},
    "float16": {"table_dtype": "float16"},
    "bfloat16": {"table_dtype": "bfloat16", "mask_zero": True},
    "float64": {"dtype": "float64", "mask_zero": True},
    "regularized": {"embeddings_regularizer": keras.regularizers.L2(0.0)},
    "dynamic": {"mask_zero": True},
}


def table_of(kind, width):
    """Returns a layer and its rows, which every dtype holds exactly."""
    rows = np.random.default_rng(width).integers(-64, 65, (ROWS, width)) / 64
    if kind != "dynamic":
        layer = DistEmbedding(ROWS, width, weights=rows, **KINDS[kind])
        layer.build()
        return layer, rows
    layer = DynamicEmbedding(2 * ROWS, width, **KINDS[kind])
    layer.build()
    layer.set_rows(np.arange(1, ROWS), rows[1:])
    return layer, rows * (np.arange(ROWS) > 0)[:, None]


def reference(rows, ids, owners, queries, upstream, drops_zero):
    """Takes flat ids, each with its query's number. Returns the scores and both gradients."""
    kept = (ids >= int(drops_zero)) & (ids < len(rows))
    ids, owners, scales = ids[kept], owners[kept], upstream[kept, None].astype("float64")
    scores, of_table, of_queries = np.zeros(len(kept)), np.zeros_like(rows), np.zeros(queries.shape)
    scores[kept] = np.sum(rows[ids] * queries[owners], 1)
    np.add.at(of_table, ids, scales * queries[owners])
    np.add.at(of_queries, owners, scales * rows[ids])
    return scores, of_table, of_queries


def assert_step_matches(kind, mode, ids, width):
    layer, rows = table_of(kind, width)
    random, is_ragged = np.random.default_rng(0), isinstance(ids, tf.RaggedTensor)
    flat = (ids.values if is_ragged else ids).numpy().ravel()
    count = int(np.prod(ids.shape[:-1]))
    owners = ids.value_rowids().numpy() if is_ragged else np.arange(count).repeat(ids.shape[-1])
    queries = random.normal(size=(count, width)).astype("float32")
    upstream = random.normal(size=len(flat)).astype("float32")
    optimizer = SparseSGD(1.0)
    optimizer.build(layer.weights)

    def step(ids, queries):
        with tf.GradientTape(persistent=mode == "persistent") as tape:
            tape.watch(queries)
            scores = layer(ids, queries=queries)
            values = tf.reshape(scores.values if is_ragged else scores, [-1])
            loss = tf.reduce_sum(values * tf.cast(upstream, values.dtype))
        *of_shards, of_queries = tape.gradient(loss, [*layer.weights, queries])
        assert all(isinstance(gradient, tf.IndexedSlices) for gradient in of_shards)
        optimizer.apply(of_shards, layer.weights)
        return scores, tf.convert_to_tensor(of_queries)

    if mode in ("graph", "xla"):
        step = tf.function(step, autograph=False, jit_compile=mode == "xla")
    scores, of_queries = step(ids, tf.constant(queries.reshape(*ids.shape[:-1], width)))
    wanted = reference(rows, flat, owners, queries, upstream, layer.mask_zero)
    assert scores.shape.is_compatible_with(ids.shape) and type(scores) is type(ids)
    close = {"rtol": 1e-12, "atol": 1e-12} if kind == "float64" else {"rtol": 1e-5, "atol": 1e-5}
    np.testing.assert_allclose(np.ravel(scores.values if is_ragged else scores), wanted[0], **close)
    np.testing.assert_allclose(np.reshape(of_queries, queries.shape), wanted[2], 1e-5, 1e-5)
    if kind in ("float16", "bfloat16"):  # a written row goes to either of its two neighbours
        close["rtol"] = 2**-10 if kind == "float16" else 2**-7
    np.testing.assert_allclose(layer.get_rows(np.arange(ROWS)), rows - wanted[1], **close)


def some_ids(kind, shape, seed=0):
    ids = np.random.default_rng(seed).integers(0, ROWS, shape)
    return tf.constant(np.where(ids == 3, -2, ids) if kind == "zeros" else ids)


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(KINDS)),
    st.lists(st.integers(0, 6), min_size=1, max_size=3),
    st.sampled_from([1, 2, 3, 7, 8, 17, 33, 130]),
    st.booleans(),
)
def test_values_and_gradients_for_any_shape(kind, shape, width, ragged):
    ids = some_ids(kind, shape, width)
    if ragged and len(shape) == 2:
        ids = tf.ragged.boolean_mask(ids, ids % 4 != 1)
    assert_step_matches(kind, "eager", ids, width)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["dense", "ragged", "empty"])
@pytest.mark.parametrize("mode", ["graph", "persistent"])
@pytest.mark.sampled(mode=["graph"])
def test_values_and_gradients_of_each_kind_of_table(kind, form, mode):
    ids = some_ids(kind, (0 if form == "empty" else 5, 4))
    ids = tf.ragged.boolean_mask(ids, ids % 4 != 1) if form == "ragged" else ids
    assert_step_matches(kind, mode, ids, 19)


@pytest.mark.parametrize("kind", ["plain", "sharded"])
def test_values_and_gradients_under_xla(kind):
    assert_step_matches(kind, "xla", some_ids(kind, (2, 3, 4)), 5)


def test_more_ids_than_one_thread_takes():
    layer, rows = table_of("plain", 67)
    ids, queries = some_ids("plain", (3000, 7)), np.random.default_rng(0).normal(size=(3000, 67))
    expected = np.einsum("bkd,bd->bk", rows[ids], queries)
    np.testing.assert_allclose(layer(ids, queries=queries), expected, atol=1e-5)


def test_ragged_sequences_of_queries():
    layer, rows = table_of("plain", 2)
    ids = tf.ragged.constant([[[1, 2], []], [], [[3]]])
    queries = tf.ragged.constant([[[1.0, 0], [9, 9]], [], [[0, 2]]], ragged_rank=1)
    expected = [[[rows[1, 0], rows[2, 0]], []], [], [[2 * rows[3, 1]]]]
    assert layer(ids, queries=queries).to_list() == expected
    moved = tf.RaggedTensor.from_row_lengths(queries.values, [1, 1, 1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="splits differ"):
        layer(ids, queries=moved)


@pytest.mark.parametrize("persistent", [False, True])
def test_padding_scores_zero_whatever_its_row_and_query_hold(persistent):
    layer = DistEmbedding(3, 2, weights=[[np.nan] * 2, [1, 2], [3, 4]], mask_zero=True)
    queries = tf.constant([[1.0, 1], [np.inf, 1]])
    with tf.GradientTape(persistent) as tape:
        tape.watch(queries)
        scores = layer([[2, 0], [0, 0]], queries=queries)
    assert scores.numpy().tolist() == [[7, 0], [0, 0]]
    assert tape.gradient(scores, queries).numpy().tolist() == [[3, 4], [0, 0]]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("options", [{}, {"mask_zero": True, "num_shards": 2}])
def test_a_step_of_fit_makes_no_row_for_each_id(shared, options):
    ids, others = (keras.Input(shape, dtype="int64") for shape in ((), (6,)))
    first = DistEmbedding(ROWS, 5, **options)
    second = first if shared else DistEmbedding(ROWS, 5, **options)
    model = keras.Model([ids, others], second(others, queries=keras.layers.Dense(5)(first(ids))))
    model.compile(SparseSGD(), "mse")
    ops = ops_of_fit(model, [np.ones(8, "int64"), np.ones((8, 6), "int64")], np.ones((8, 6)))
    assert "TfSparseScoreVariable" in ops
    assert not {"TfSparseSpread", "BatchMatMulV2"} & set(ops)


def test_second_derivatives():
    layer, rows = table_of("plain", 3)

    def curvature(queries, score=lambda queries: layer([[4, 4, 2]], queries=queries)):
        with tf.GradientTape() as outer:
            outer.watch(queries)
            with tf.GradientTape() as inner:
                inner.watch(queries)
                loss = tf.nn.l2_loss(score(queries))
            slope = inner.gradient(loss, queries)[0, 0]
        return outer.gradient(slope, queries)

    found = rows[[4, 4, 2]]
    for function in (curvature, tf.function(curvature, autograph=False)):
        np.testing.assert_allclose(function(tf.ones([1, 3])), (found.T @ found)[:1], 1e-6)


def _in_a_loop(function):
    return tf.while_loop(
        lambda i, _: i < 1, lambda i, _: (i + 1, function()), (0, tf.ones([1, 3]))
    )[1]


def _in_a_function(function):
    return tf.function(function, autograph=False)()


WAYS = {
    "directly": lambda function: function(),
    "in a function": _in_a_function,
    "in a loop": _in_a_loop,
    "in a branch": lambda function: tf.cond(tf.random.uniform([]) < 2, function, function),
}


@pytest.mark.parametrize(
    ("stepping", "scoring", "writing"),
    [
        *(("directly", "directly", way) for way in WAYS),
        *(("directly", way, "directly") for way in ("in a function", "in a branch")),
        ("in a loop", "directly", "directly"),
    ],
)
def test_a_gradient_is_never_taken_at_rows_that_were_written_since(stepping, scoring, writing):
    layer, rows = table_of("plain", 3)
    optimizer = SparseSGD(1.0)
    optimizer.build(layer.weights)

    def write():
        optimizer.apply([tf.IndexedSlices(tf.ones([1, 3]), tf.constant([4]))], layer.weights)
        return tf.ones([1, 3])

    def step():
        with tf.GradientTape() as tape:
            tape.watch(queries := tf.ones([1, 3]))
            scores = WAYS[scoring](lambda: layer([[4]], queries=queries))
        WAYS[writing](write)
        return tape.gradient(scores, queries)

    if scoring != "in a function":
        np.testing.assert_array_equal(step(), rows[[4]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows were written between"):
        _in_a_function(lambda: WAYS[stepping](step))


def test_queries_may_be_a_variable():
    (layer, rows), queries = table_of("plain", 3), tf.Variable(tf.ones([1, 3]))
    with tf.GradientTape() as tape:
        scores = layer([[4]], queries=queries)
    np.testing.assert_array_equal(tape.gradient(scores, queries), rows[[4]])


def test_a_subclass_may_give_queries_another_meaning():
    class Shifted(DistEmbedding):
        def call(self, ids, queries=None, reverse=False):
            return super().call(ids, reverse=reverse) + (0 if queries is None else queries)

    layer = Shifted(ROWS, 4, mask_zero=True)
    hidden = layer([[1, 1, 0]])
    assert layer([[1, 0, 0]], queries=hidden)._keras_mask.numpy().tolist() == [[True, False, False]]
    assert layer(hidden, reverse=True)._keras_mask.numpy().tolist() == [[True, True, False]]


def test_a_key_that_waits_scores_zero_and_takes_no_step():
    layer, optimizer = DynamicEmbedding(9, 2, "ones", min_count=2), SparseSGD(1.0)
    found = []
    for _ in range(3):
        with tf.GradientTape() as tape:
            scores = layer([["a"]], queries=[[2, 3]])
        optimizer.apply(tape.gradient(scores, layer.weights), layer.weights)
        found.append(float(scores[0, 0]))
    assert found == [0, 0, 5] and layer.get_rows(["a"]).tolist() == [[-1, -2]]


def test_scores_keep_the_mask_of_their_queries():
    layer = DistEmbedding(ROWS, 4, mask_zero=True)
    ids, candidates = (keras.Input(shape, dtype="int64") for shape in ((3,), (3, 2)))
    hidden = keras.layers.GRU(4, return_sequences=True)(layer(ids))
    model = keras.Model([ids, candidates], layer(candidates, queries=hidden))
    model.compile(SparseSGD(), "mse")
    inputs = [np.array([[1, 2, 0]]), np.array([[[3, 0], [4, 5], [6, 7]]])]
    scores = model.predict(inputs, verbose=0)
    labels = np.array([[[0, 0], [0, 0], [99, 99]]])
    assert model.evaluate(inputs, labels, verbose=0) == pytest.approx(np.mean(scores[0, :2] ** 2))
    assert getattr(layer([[1, 0]], queries=tf.ones([1, 4])), "_keras_mask", None) is None


def test_a_collection_scores_some_features_and_looks_up_others():
    layer = DistEmbeddingCollection(
        {"items": Table(ROWS, 3, combiner="mean"), "users": Table(5, 3)},
        {"user": "users", "seen": "items", "shown": Feature("items", None)},
    )
    ids, queries = {"user": [1, 2], "seen": [[1, 3], [2, 2]], "shown": [[4], [0]]}, np.eye(2, 3)
    found, rows = layer(ids, queries={"shown": queries}), layer(ids)
    np.testing.assert_allclose(found["shown"], np.einsum("bkd,bd->bk", rows["shown"], queries))
    for name in ("user", "seen"):
        np.testing.assert_array_equal(found[name], rows[name])
    with pytest.raises(ValueError, match=r"seen.*cannot be used with a `combiner`"):
        layer(ids, queries={"seen": queries})
    with pytest.raises(ValueError, match=r"queries, but no ids, for \['shown'\]"):
        layer({"user": [1]}, queries={"shown": queries})


def test_mixed_precision_multiplies_in_float32():
    layer = DistEmbedding(2, 3, weights=[[0] * 3, [1024, 1.001, -1024]], dtype="mixed_bfloat16")
    scores = layer([[1]], queries=tf.ones([1, 3], tf.bfloat16))
    assert scores.dtype == tf.bfloat16 and scores == 1


@pytest.mark.parametrize(
    ("ids", "queries", "options", "error", "message"),
    [
        ([[1, 2]], np.ones((1, 3)), {}, ValueError, r"queries of shape \[\.\.\., 4\]"),
        ([[1, 2]], np.ones((2, 4)), {}, ValueError, "one for every K ids"),
        ([1, 2], np.ones((2, 4)), {}, ValueError, r"pass ids\[\.\.\., None\]"),
        ([[1, 2]], np.ones((1, 1, 4)), {}, ValueError, "Drop the queries' axis"),
        (
            [[1]],
            np.ones((1, 4)),
            {"queries_mask": np.ones(7, bool)},
            ValueError,
            "must have the shape",
        ),
        (1, np.ones(4), {}, ValueError, "one for every K ids"),
        ([[1]], np.ones((1, 4), int), {}, TypeError, "must be a tensor of floats"),
        ([[1]], np.ones((1, 4)), {"reverse": True}, ValueError, "no weights or queries"),
        ([[1, ROWS]], np.ones((1, 4)), {}, tf.errors.InvalidArgumentError, f"id {ROWS} "),
    ],
)
def test_bad_input_is_refused(ids, queries, options, error, message):
    with pytest.raises(error, match=message):
        DistEmbedding(ROWS, 4)(ids, queries=queries, **options)


@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}])
@pytest.mark.parametrize("shape", [(2, 3, 4), (6, 1, 4), (3, 1, 4), (3, 2, 2)])
def test_shapes_that_only_a_running_graph_knows_are_checked(options, shape):
    layer, anything = DistEmbedding(ROWS, 4, **options), [None] * 3
    signature = [tf.TensorSpec(anything, tf.int64), tf.TensorSpec(anything)]
    score = tf.function(lambda ids, queries: layer(ids, queries=queries), signature, False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"but need \[3 2 4\]"):
        score(np.ones((3, 2, 5), "int64"), tf.ones(shape))
