"""Retrieval in NumPy, and tables to hold to it under any strategy."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from tf_sparse import DistEmbeddingCollection, DynamicTable, Table

ROWS, WIDTH = 40, 5
KEYS = np.array([-(2**63), 2**63 - 1, -1, *np.random.default_rng(0).integers(2**62, size=ROWS - 3)])
WORDS = np.array([b"w\0%d" % n + b"!" * n for n in range(ROWS)], object)


def keys_of(strings):
    return tf.strings.to_hash_bucket_fast(np.asarray(strings, object), 2**63 - 1).numpy()


def vectors(count, seed, width=WIDTH):
    """Small integers, whose products are exact in any dtype, and often tie."""
    return np.random.default_rng(seed).integers(-2, 3, (count, width)).astype("float32")


def scores_of(queries, rows, metric):
    queries, rows = np.float64(queries), np.float64(rows)
    if metric == "l2":
        return -np.sqrt(((queries[:, None] - rows) ** 2).sum(2))
    products = (queries[:, None] * rows).sum(2)
    if metric == "dot":
        return products
    lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    return products / np.where(lengths > 0, lengths, 1)


def top_k(ids, rows, queries, k, exclude=None, metric="dot"):
    found, best = np.full([len(queries), k], -1), np.full([len(queries), k], -np.inf)
    for number, scores in enumerate(scores_of(queries, rows, metric)):
        order = np.lexsort([ids, -scores])
        order = order[~np.isin(ids[order], [] if exclude is None else exclude[number])][:k]
        found[number, : len(order)], best[number, : len(order)] = ids[order], scores[order]
    return found, best


def rank(ids, rows, queries, labels, exclude=None, metric="dot"):
    places = []
    for number, scores in enumerate(scores_of(queries, rows, metric)):
        left_out = np.int64([labels[number], *([] if exclude is None else exclude[number])])
        others, score = scores[~np.isin(ids, left_out)], scores[ids == labels[number]]
        ahead = (others > score).sum() + (others == score).sum() / 2 if len(score) else len(others)
        places.append(1 + ahead)
    return np.array(places)


def assert_same_top(found, expected, tolerance=1e-6):
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[1], expected[1], rtol=tolerance, atol=tolerance)


def scope_of(strategy):
    return strategy.scope() if strategy else contextlib.nullcontext()


IDS = {"rows": np.arange(1, ROWS), "copies": np.arange(ROWS), "keys": KEYS, "words": keys_of(WORDS)}


def tables(strategy=None):
    """Every table has the last of the same rows. The planner replicates one, if it can."""
    rows = vectors(ROWS, 1)
    with scope_of(strategy):
        layer = DistEmbeddingCollection(
            {
                "rows": Table(ROWS, WIDTH, weights=rows, mask_zero=True, sharding="rows"),
                "copies": Table(ROWS, WIDTH, weights=rows, sharding="auto"),
                "keys": DynamicTable(999, WIDTH, sharding="rows"),
                "words": DynamicTable(999, WIDTH, keep_strings=True, sharding="whole"),
            }
        )
        layer.build()
    layer.set_rows("keys", KEYS, rows)
    layer.set_rows("words", WORDS, rows)
    return layer


def answers(layer, replica):
    """Each replica asks with another number of queries, and the second with none."""
    count = tf.gather([3, 0, 7], replica)
    queries, found = tf.constant(vectors(7, 2))[:count], {}
    for name, ids in IDS.items():
        exclude, labels = tf.constant(ids[:14].reshape(7, 2))[:count], tf.constant(ids[:7])[:count]
        found[name] = (
            *layer.top_k(name, queries, ROWS - 1, exclude, "l2"),
            layer.rank(name, queries, labels, exclude),
            layer.contains(name, tf.concat([labels, [ROWS]], 0)),
            *layer.sample(name, 30 + count, seed=1),
        )
    return found


def asked_in_a_step(strategy):
    """Returns the `answers` of each local replica, by its number."""
    layer = tables(strategy)

    def step():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.identity(replica), answers(layer, replica)

    results = strategy.experimental_local_results(tf.function(lambda: strategy.run(step))())
    return {int(number): tf.nest.map_structure(np.array, found) for number, found in results}


def assert_right(by_replica):
    for replica, found in by_replica.items():
        count = [3, 0, 7][replica]
        for name, ids in IDS.items():
            best, scores, places, held, drawn, chances = map(np.array, found[name])
            known = ids, vectors(ROWS, 1)[-len(ids) :], vectors(7, 2)[:count]
            exclude = ids[:14].reshape(7, 2)
            expected = top_k(*known, ROWS - 1, exclude, "l2")
            if name == "words":
                assert not best[scores == -np.inf].any()
                best = np.where(scores > -np.inf, keys_of(best), -1)
            assert_same_top((best, scores), expected)
            np.testing.assert_array_equal(places, rank(*known, ids, exclude))
            assert held.tolist() == [True] * count + [False]
            assert len(drawn) == 30 + count and np.isin(drawn, ids).all()
            np.testing.assert_allclose(chances, 1 / len(ids), rtol=1e-6)
    firsts = {tuple(np.array(found["rows"][4])[:30]) for found in by_replica.values()}
    assert len(firsts) == len(by_replica)


class Recommender(keras.Model):
    """Its users are strings, of which one that is not held reads a learned row."""

    def __init__(self):
        super().__init__()
        start = keras.initializers.RandomNormal(0, 0.3, 1)
        self.users = tf_sparse.DynamicEmbedding(
            99, WIDTH, start, min_count=2, unknown="learned", keep_strings=True, name="users"
        )
        self.items = tf_sparse.DynamicEmbedding(
            99, WIDTH, start, ttl=3, keep_strings=True, unknown="learned", name="items"
        )
        self.users.build()
        self.items.build()

    def call(self, users):
        return self.users(users)

    def compute_loss(self, x, y, y_pred, *_, **__):
        losses = tf_sparse.sampled_softmax_loss(self.items, y_pred, y, 64, power=0.5)
        return tf.reduce_sum(losses)


def recommender(strategy=None):
    with scope_of(strategy):
        model = Recommender()
        model.compile(tf_sparse.SparseAdagrad(0.1))
    return model


def visits():
    """Four batches of six. The first item is in only the first, and is a negative in all."""
    users, items = np.tile(WORDS[:6], 4), WORDS[[10, *[11, 12] * 11, 13]]
    users[-1] = b"once"
    return tf.data.Dataset.from_tensor_slices((users, items)).batch(6)


def held_after_training(model):
    layers = model.users, model.items
    start = recommender().users.get_rows(["nobody"])
    moved = np.abs(model.users.get_rows(["nobody"]) - start).max()
    return [sorted(layer.strings(layer.keys())) for layer in layers], model.items.stats(), moved


def assert_negatives_expired(outcome):
    (users, items), stats, moved = outcome
    assert users == sorted(WORDS[:6]) and items == sorted(WORDS[11:14])
    assert stats["admitted"] == 4 and stats["expired"] == 1 and moved > 1e-3


def trained(strategy):
    model = recommender(strategy)
    model.fit(visits(), verbose=0, shuffle=False)
    return held_after_training(model)


def words_for_formats():
    """Returns a model that finds a word's neighbours. Files in fixtures/formats depend on it."""
    word = keras.Input((), dtype="string", name="word")
    options = {"unknown": "learned", "keep_strings": True, "name": "words"}
    layer = tf_sparse.DynamicEmbedding(9, 2, **options)
    model = keras.Model(word, layer(word), name="neighbours")

    @tf.function(input_signature=[tf.TensorSpec([None, 2])], autograph=False)
    def best(queries):
        return layer.top_k(queries, 4)[0]

    return model, layer, {"best": best}
