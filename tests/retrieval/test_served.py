"""Searches in an export's endpoints, on a server that the C++ loader has started."""

import keras
import numpy as np
import pytest
import searched
import shipped
import tensorflow as tf
from searched import KEYS, ROWS, WIDTH, WORDS, assert_same_top, keys_of, vectors
from session import Session

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding
from tf_sparse.ops import search

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")


def endpoint(layer, metric="dot", dtype=tf.int64, *table):
    specs = (
        tf.TensorSpec([None, WIDTH]),
        tf.TensorSpec([None, None], dtype),
        tf.TensorSpec([], tf.int32),
    )

    @tf.function(input_signature=specs, autograph=False)
    def best(queries, seen, k):
        ids, scores = layer.top_k(*table, queries, k, seen, metric)
        return {"ids": ids, "scores": scores, "known": layer.contains(*table, seen)}

    return best


def ask(server, queries, seen, k, name="best"):
    found = server.run(name, {"queries": queries, "seen": seen, "k": k})
    return found["ids"], found["scores"], found["known"]


@pytest.mark.sampled
@pytest.mark.parametrize("table_dtype", [None, "bfloat16", "float16", "int8", "int4"])
@pytest.mark.parametrize("updatable", [False, True])
@pytest.mark.parametrize("kind", ["fixed", "dynamic"])
def test_it_searches_the_rows_that_it_serves(kind, updatable, table_dtype, tmp_path, monkeypatch):
    """The blocks are short. Each row is there twice."""
    monkeypatch.setattr(search, "_BLOCK_ELEMENTS", 1)
    count = 700
    ids = np.arange(1, count + 1) if kind == "fixed" else np.r_[KEYS, 1 : count - ROWS + 1]
    layer = (DistEmbedding if kind == "fixed" else DynamicEmbedding)(
        count + 1, WIDTH, mask_zero=True
    )
    layer.set_rows(ids, np.tile(vectors(count // 2, 0), [2, 1]))
    endpoints = {metric: endpoint(layer, metric) for metric in ("dot", "l2")}
    options = {"endpoints": endpoints, "table_dtype": table_dtype, "updatable": updatable}
    tf_sparse.export(shipped.around(layer), tmp_path, **options)
    server = Session(tmp_path)
    rows, queries = shipped.rows_of(server, ids), vectors(8, 1)
    seen = np.tile([[ids[0], 0, 9999, ids[5]], [ids[1]] * 4], [4, 1])
    for metric in endpoints:
        best, scores, known = ask(server, queries, seen, 3, metric)
        expected = searched.top_k(ids, rows, queries, 3, seen, metric)
        np.testing.assert_allclose(scores, expected[1], atol=1e-5)
        if table_dtype not in ("int8", "int4"):  # whose sums round, and so break ties
            np.testing.assert_array_equal(best, expected[0])
        of_best = np.take_along_axis(
            searched.scores_of(queries, rows, metric), np.argmax(best[..., None] == ids, 2), 1
        )
        np.testing.assert_allclose(of_best, scores, atol=1e-5)
        np.testing.assert_array_equal(known, np.isin(seen, ids))
    best, scores, _ = ask(server, queries[:1], seen[:1], count + 1, "dot")
    assert sorted(best[scores > -np.inf]) == sorted(np.setdiff1d(ids, seen[0]))
    assert ask(server, queries[:0], seen[:0], 3, "dot")[0].shape == (0, 3)


def test_a_collections_tables_and_a_model_that_answers_with_a_top_k(tmp_path):
    layer = searched.tables()

    class Best(keras.Layer):
        def __init__(self):
            super().__init__()
            self.tables = layer

        def call(self, queries):
            return {
                name: layer.top_k(name, queries, 4, metric="cosine")[1] for name in searched.IDS
            }

    given, queries = keras.Input((WIDTH,)), vectors(3, 2)
    tf_sparse.export(model := keras.Model(given, Best()(given)), tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    served, live = loaded.serve(queries), model.predict(queries, verbose=0)
    for name, ids in searched.IDS.items():
        _, scores = searched.top_k(ids, vectors(ROWS, 1)[-len(ids) :], queries, 4, metric="cosine")
        np.testing.assert_allclose([served[name], live[name]], [scores] * 2, atol=1e-6)


@pytest.mark.parametrize(("table_dtype", "strings"), [(None, True), ("int8", False)])
def test_after_many_change_files_it_gives_the_top_k_of_a_fresh_export(
    table_dtype, strings, tmp_path
):
    dtype, random = tf.string if strings else tf.int64, np.random.default_rng(0)
    options = {"ttl": 4, "min_count": 2, "keep_strings": strings, "unknown": "learned"}
    layer = DynamicEmbedding(24, WIDTH, num_shards=2, **options)
    ids = keras.Input((), dtype=dtype.name, name="id")
    model = keras.Model(ids, layer(ids))
    model.compile(tf_sparse.SparseSGD(1.0), "mse")
    everything = WORDS if strings else KEYS
    layer.set_rows(everything[:9], vectors(9, 0))
    listing = tf.function(
        lambda _: layer.keys(), input_signature=[tf.TensorSpec([])], autograph=False
    )
    options = {"endpoints": {"best": endpoint(layer, "dot", dtype), "listing": listing}}
    server = shipped.server_of(model, tmp_path, table_dtype=table_dtype, **options)
    queries, seen = vectors(4, 1), everything.reshape(4, -1)
    for day in range(30):
        for _ in range(2):
            model.train_on_batch(tf.constant(random.choice(everything, 12)), vectors(12, day))
        layer.reset_rows(random.choice(everything, 1))
        tf_sparse.export_changes(model, path := tmp_path / f"{day}.npz")
        server.run("update", dict(np.load(path)))
        best, scores, known = ask(server, queries, seen, ROWS)
        np.testing.assert_array_equal(known, layer.contains(seen))
        np.testing.assert_array_equal(*server.run("listing", {"input__": 0}).values(), layer.keys())
        live = layer.top_k(queries, ROWS, seen)
        assert [set(row) for row in best] == [set(row) for row in live[0].numpy()]
        if day % 15 == 14:
            tf_sparse.export(model, tmp_path / "fresh", table_dtype=table_dtype, **options)
            fresh = Session(tmp_path / "fresh")
            assert_same_top((best, scores), ask(fresh, queries, seen, ROWS))
            rows = [s.run("predict", {"id": everything})["output_0"] for s in (server, fresh)]
            np.testing.assert_array_equal(*rows)
            np.testing.assert_allclose(rows[0], layer.get_rows(everything), atol=0.02)
    assert min(layer.stats().values()) > 0


def test_an_empty_table_gets_its_first_keys(tmp_path):
    layer = DynamicEmbedding(9, WIDTH, keep_strings=True)
    model, seen = shipped.around(layer), np.zeros([1, 0], int)
    server = shipped.server_of(model, tmp_path, endpoints={"best": endpoint(layer)})
    assert ask(server, vectors(1, 0), seen, 2)[0].tolist() == [[b"", b""]]
    for day, (keys, expected) in enumerate([(keys_of(["a"]), b""), (["a"], b"a")]):
        layer.set_rows(keys, vectors(1, 0))
        tf_sparse.export_changes(model, path := tmp_path / f"{day}.npz")
        changes = dict(np.load(path))
        with pytest.raises(tf.errors.InvalidArgumentError, match="damaged"):
            server.run("update", {**changes, "table0_string_lengths": [9]})
        server.run("update", changes)
        assert ask(server, vectors(1, 0), seen, 2)[0].tolist() == [[expected, b""]]


def test_what_an_export_cannot_do_is_refused_by_name(tmp_path):
    model = shipped.around(layer := DistEmbedding(9, WIDTH))
    for name, call in {
        "rank": lambda q: layer.rank(q, 1),
        "sample": lambda q: layer.sample(1),
    }.items():
        function = tf.function(call, [tf.TensorSpec([WIDTH])], autograph=False)
        with pytest.raises(ValueError, match=f"cannot use `{name}` in an export"):
            tf_sparse.export(model, tmp_path, endpoints={"f": function})
    with pytest.raises(ValueError, match=r"only tf_sparse\.export can save"):
        tf.saved_model.save(model, tmp_path, endpoint(layer))
