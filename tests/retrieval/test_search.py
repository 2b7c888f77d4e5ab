"""`top_k`, `rank` and `contains` in one process, against NumPy."""

import keras
import numpy as np
import pytest
import searched
import tensorflow as tf
from searched import KEYS, ROWS, WIDTH, assert_same_top, vectors

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseSGD
from tf_sparse.ops import search

KINDS = {
    "one variable": {},
    "shards": {"num_shards": 3},
    "ranges": {"partition": [1, 1, 7], "table_dtype": "bfloat16", "combiner": "mean"},
    "float64": {"dtype": "float64", "num_shards": 2},
    "keys": {"capacity": True},
    "sharded keys": {"capacity": True, "num_shards": 3, "table_dtype": "float16"},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def table_of(kind, rows):
    """Returns a layer with padding and these rows, and their ids. Its keys lie far apart."""
    options, count = {**KINDS[kind], "mask_zero": True}, len(rows)
    if not options.pop("capacity", False):
        layer = DistEmbedding(count + 1, rows.shape[1], **options)
        layer.set_table(np.vstack([np.full_like(rows[:1], 9), rows]))
        return layer, np.arange(1, count + 1)
    layer = DynamicEmbedding(9 * count, rows.shape[1], **options)
    ids = np.r_[KEYS[:3], np.random.default_rng(0).permutation(count)[3:] * 1000 + 1]
    gone = np.arange(count) * 1000 + 2
    layer.set_rows(np.r_[ids, gone], np.vstack([rows, rows + 9]))
    layer.reset_rows(gone)
    return layer, ids


@every_kind
@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_ties_and_exclusions(kind, metric):
    rows, queries = vectors(ROWS, 0), vectors(9, 1)
    layer, ids = table_of(kind, rows)
    exclude = [[*ids[n : 2 * n], ids[n], 0, 777] for n in range(9)]
    labels = np.r_[ids[:8], 0]
    for k in (1, 7, ROWS + 3):
        expected = searched.top_k(ids, rows, queries, k, exclude, metric)
        assert_same_top(layer.top_k(queries, k, exclude, metric), expected)
    for given in (None, exclude):
        expected = searched.rank(ids, rows, queries, labels, given, metric)
        np.testing.assert_array_equal(layer.rank(queries, labels, given, metric), expected)


@pytest.mark.parametrize("kind", ["shards", "float64", "keys"])
@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
@pytest.mark.sampled
def test_many_blocks_of_rows_and_of_queries(kind, metric):
    """Every row is there twice. They are far from 0, where a careless distance would drown."""
    random = np.random.default_rng(0)
    rows = np.tile(random.normal(size=(2100, 7)).astype("float32"), [2, 1]) + 300 * (metric == "l2")
    rows[5] = 0
    queries = rows[:300] + random.normal(size=(300, 7)).astype("float32")
    layer, ids = table_of(kind, rows)
    exclude, labels = ids[random.integers(len(ids), size=(300, 9))], ids[100:400]
    expected = searched.top_k(ids, rows, queries, 5, exclude, metric)
    assert_same_top(layer.top_k(queries, 5, exclude, metric), expected, 1e-5)
    expected = searched.rank(ids, rows, queries, labels, exclude, metric)
    places = layer.rank(queries, labels, exclude, metric).numpy()
    assert np.mean(places == expected) > 0.98 and np.abs(places - expected).max() <= 2  # near ties


@pytest.mark.parametrize("k", [1, 4, 30])
def test_stock_ops_over_short_blocks_whose_scores_tie_rise_and_fall(k, monkeypatch):
    monkeypatch.setattr(search, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(search, "_FEWEST_ROWS", 24)
    random = np.random.default_rng(k)
    ids, rows = random.permutation(300) - 150, random.integers(-9, 9, (300, 2)).astype("float32")
    rows[100:150, 0], rows[::17] = np.arange(50), np.nan
    queries, exclude = np.float32([[1, 0], [-1, 2], [2, 3]]), random.choice(ids, (3, 40))
    pairs = tf.constant([[query, id] for query, row in enumerate(exclude) for id in row], tf.int64)
    blocks = search.Blocks(300, lambda places: (tf.gather(ids, places), tf.gather(rows, places)))
    found = search.nearest([blocks], search.Search(tf.constant(queries), pairs, "dot"), k, False)
    real = ~np.isnan(rows[:, 0])
    assert_same_top(found, searched.top_k(ids[real], rows[real], queries, k, exclude))


@every_kind
def test_one_trace_serves_any_batch_and_follows_the_table(kind):
    rows = vectors(ROWS, 0)
    layer, ids = table_of(kind, rows)
    ragged = tf.RaggedTensorSpec([None, None], tf.int64)

    @tf.function(
        input_signature=[tf.TensorSpec([None, WIDTH]), ragged, tf.TensorSpec([], tf.int32)]
    )
    def search(queries, seen, k):
        labels = tf.fill(tf.shape(queries)[:1], ids[1])
        return *layer.top_k(queries, k, seen), layer.rank(queries, labels, seen)

    for count in (3, 0, 1):
        queries, seen = vectors(count, count), [ids[:n] for n in range(count)]
        ragged = tf.RaggedTensor.from_row_lengths(np.r_[ids[:0], *seen], np.arange(count))
        *best, places = search(queries, ragged, 2 + count)
        assert_same_top(best, searched.top_k(ids, rows, queries, 2 + count, seen))
        expected = searched.rank(ids, rows, queries, [ids[1]] * count, seen)
        np.testing.assert_array_equal(places, expected)
        layer.set_rows(ids, rows := rows[::-1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="`exclude` must have a list"):
        search(vectors(2, 0), ragged, 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`k` must be a positive"):
        search(vectors(1, 0), ragged, 0)


def test_a_column_of_arrays_can_be_excluded():
    layer = DistEmbedding(3, 1, weights=np.array([[3.0], [2], [1]]))
    column = np.array([np.array([0, 1]), np.array([0])], object)
    assert layer.top_k([[1.0]] * 2, 1, column)[0].numpy().tolist() == [[2], [1]]


def test_queries_of_any_rank():
    rows, queries = vectors(ROWS, 0), vectors(6, 1)
    layer, ids = table_of("shards", rows)
    exclude = ids[:12].reshape(6, 2)
    best, places = layer.top_k(queries, 3, exclude)[0], layer.rank(queries, ids[:6], exclude)
    cube, lists = queries.reshape(2, 3, -1), exclude.reshape(2, 3, 2)
    for given in (lists, lists.tolist(), tf.ragged.constant(lists.tolist())):
        np.testing.assert_array_equal(layer.top_k(cube, 3, given)[0], tf.reshape(best, [2, 3, 3]))
    np.testing.assert_array_equal(layer.top_k(queries, 3, tf.sparse.from_dense(exclude))[0], best)
    np.testing.assert_array_equal(layer.top_k(queries[1].tolist(), 3, exclude[1])[0], best[1])
    assert layer.rank(queries[1], ids[1], exclude[1]) == places[1]
    assert layer.rank(cube, ids[:6].reshape(2, 3), lists).shape == (2, 3)


def test_empty_tables():
    for layer in DynamicEmbedding(9, 2), DistEmbedding(1, 2, mask_zero=True):
        ids, scores = layer.top_k(np.ones((1, 2)), 2)
        assert ids.numpy().tolist() == [[-1, -1]] and np.all(scores == -np.inf)
        assert layer.rank(np.ones((1, 2)), [0]) == [1] and not layer.contains(0)
        assert layer.sample(2)[1].numpy().tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["one variable", "float64", "keys"])
def test_neither_equal_rows_nor_nan_look_good(kind):
    layer, ids = table_of(kind, np.full([9, 67], 0.1, "float32"))
    queries = np.random.default_rng(0).normal(size=(9, 67))
    for metric in ("dot", "cosine", "l2"):
        assert layer.rank(queries, ids, metric=metric).numpy().tolist() == [5] * 9
    layer.set_rows(ids[:1], np.full([1, 67], np.nan))
    queries[2] = np.nan
    assert layer.rank(queries[:3], ids[:3]).numpy().tolist() == [9, 4.5, 9]
    scores = layer.top_k(queries[:3], 9)[1].numpy()
    assert (scores > -np.inf).sum(1).tolist() == [8, 8, 0] and not np.isnan(scores).any()


@every_kind
def test_contains(kind):
    layer, ids = table_of(kind, vectors(ROWS, 0))
    asked, expected = [[ids[0], 0], [-7, 1002]], [[True, False], [False, False]]
    assert isinstance(found := layer.contains(asked), np.ndarray) and found.tolist() == expected
    assert tf.function(layer.contains)(tf.constant(asked, tf.int64)).numpy().tolist() == expected
    assert layer.contains(tf.ragged.constant(asked, tf.int64)).to_list() == expected


@pytest.mark.parametrize("kind", ["one variable", "float64", "keys"])
def test_hard_negatives_in_a_step_of_fit(kind):
    """The search is no part of the gradient, which stays sparse even through a loop."""
    layer, ids = table_of(kind, vectors(ROWS, 0))

    class Miner(keras.Model):
        def call(self, queries):
            def mine(total):
                hardest, scores = self.layer.top_k(queries, 1)
                found = self.layer(hardest, queries=queries) + scores
                return (total + tf.cast(found, tf.float32),)

            start = tf.zeros([tf.shape(queries)[0], 1])
            return tf.while_loop(lambda _: True, mine, (start,), maximum_iterations=2)[0]

    model, queries = Miner(), vectors(1, 3)
    model.layer = layer
    model.compile(SparseSGD(1.0), lambda _, scores: scores)
    before, hardest = layer.get_rows(ids), layer.top_k(queries, 1)[0][0]
    model.fit(queries, np.zeros(1), verbose=0)
    np.testing.assert_array_equal(
        before - layer.get_rows(ids), np.outer(ids == hardest, 2 * queries)
    )


Q = np.ones((2, WIDTH), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.top_k(Q, 0), "`k` must be a positive integer"),
        (lambda t: t.top_k(Q, 2.0), "`k` must be a positive integer"),
        (lambda t: t.top_k(Q, tf.constant([2])), "`k` must be a positive integer"),
        (lambda t: t.top_k(Q, 1, metric="cos"), "`metric` must be one of"),
        (lambda t: t.top_k(Q[:, 1:], 1), r"`queries` must be floats of shape \[..., 5\]"),
        (lambda t: t.top_k(Q.astype(int), 1), "`queries` must be floats"),
        (lambda t: t.top_k(None, 1), "`queries` must be floats"),
        (lambda t: t.top_k(tf.RaggedTensor.from_tensor(Q), 1), "needs dense `queries`"),
        (lambda t: t.top_k(keras.Input((WIDTH,)), 1), "symbolic Keras tensor as `queries`"),
        (lambda t: t.top_k(Q, 1, [1, 2]), "`exclude` must have a list of ids for each"),
        (lambda t: t.top_k(Q, 1, [[1]] * 3), "`exclude` must have a list of ids for each"),
        (lambda t: t.top_k(Q, 1, [[1.5], [1]]), "not a whole number"),
        (lambda t: t.top_k(Q, 1, [["a"], []]), "must be integers"),
        (lambda t: t.rank(Q, [1]), "`labels` must have one id for each query"),
        (lambda t: t.rank(Q, None), "`labels` must be ids"),
        (lambda t: t.rank(Q, [1, 99]), "id 99 .* is outside"),
        (lambda t: tf.function(lambda: t.top_k(Q, 1), jit_compile=True)(), "`top_k` under XLA"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError), match=message):
        call(DistEmbedding(9, WIDTH))
