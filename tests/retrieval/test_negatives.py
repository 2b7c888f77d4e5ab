"""`sample` and `sampled_softmax_loss` in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import slices
from key_reference import Reference

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, SparseSGD, sampled_softmax_loss

COUNTS = np.array([50, 1, 0, 7, 30, 2, 2000, 9])


def counted(**options):
    """A table whose key n has occurred COUNTS[n] times."""
    layer = DynamicEmbedding(99, 3, keras.initializers.RandomNormal(0, 1, 1), **options)
    touch(layer, np.repeat(np.arange(len(COUNTS)), COUNTS))
    return layer


def touch(layer, keys):
    layer.build()
    gradients = [slices(keys, np.zeros([len(keys), layer.output_dim]))] + [None] * (
        len(layer.weights) - 1
    )
    SparseSGD().apply(gradients, layer.weights)


def assert_drawn_by(weights, draws):
    """Each id's frequency is within five standard deviations."""
    ids, probabilities = (part.numpy() for part in draws)
    chances = weights / weights.sum()
    np.testing.assert_allclose(probabilities, chances[ids], rtol=1e-6)
    expected = len(ids) * chances
    assert np.all(np.abs(np.bincount(ids, minlength=len(chances)) - expected) <= 5 * expected**0.5)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("power", [0, 0.75, 1])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.filterwarnings("ignore:With power=0")
def test_draws_follow_the_counts(power, shards):
    weights = np.r_[0, COUNTS[1:] ** power]
    fixed = DistEmbedding(8, 3, mask_zero=True, num_shards=shards)
    assert_drawn_by(weights, fixed.sample(100_000, power, 1, COUNTS))
    assert_drawn_by(np.arange(8) > 0, fixed.sample(100_000, seed=2))
    weights = COUNTS**power * (COUNTS >= 2)
    assert_drawn_by(weights, counted(min_count=2, num_shards=shards).sample(100_000, power, 1))


def test_draws_follow_admission_expiry_and_eviction():
    layer, reference = DynamicEmbedding(600, 1, min_count=2, ttl=9), Reference([600], 2, 9, "lru")
    random = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="is full"):
        for step in range(30):
            keys = random.zipf(1.1, 400) % 1500 if step < 18 else random.integers(5, size=9)
            touch(layer, keys)
            reference.update(keys.tolist())
            layer.reset_rows(keys[:2])
            reference.drop(keys[:2].tolist())
            counts = np.zeros(1500)
            counts[list(reference.held)] = [count for _, count in reference.held.values()]
            for power in (0, 0.1 * (step % 7)):  # more powers than the table keeps sums for
                ids, probabilities = layer.sample(200, power, step)
                weights = counts**power * (counts > 0)
                np.testing.assert_allclose(probabilities, weights[ids] / weights.sum(), rtol=1e-6)
    assert layer.stats() == reference.stats() and layer.stats()["expired"]


def test_counts_that_change_are_noticed():
    layer, counts = DistEmbedding(3, 1), np.array([1.0, 0, 0])
    assert layer.sample(1, 1, counts=counts)[0] == 0
    counts[:] = 0, 0, 1
    assert layer.sample(1, 1, counts=counts)[0] == 2
    assert layer.sample(1, 1, counts=tf.constant([0, 4, 0]))[0] == 1
    variable = tf.Variable(counts)
    with pytest.warns(UserWarning, match="each step must read them all"):
        draw = tf.function(lambda: layer.sample(1, 1, counts=variable)[0]).get_concrete_function()
    variable.assign([0, 1, 0])
    assert draw() == 1
    constant = tf.function(lambda: layer.sample(1, 1, counts=counts * 2)[0]).get_concrete_function()
    assert "Cumsum" not in {op.type for op in constant.graph.get_operations()} and constant() == 2
    with pytest.warns(UserWarning, match="power=0.5 has no effect"):
        layer.sample(1, 0.5)


def test_seeds():
    layer = DistEmbedding(10**6, 1)

    def repeats(seed):
        draw = tf.function(lambda: layer.sample((2, 3), seed=seed)[0])
        return np.array_equal(draw(), draw())

    assert [repeats(seed) for seed in (1, None, keras.random.SeedGenerator(1))] == [1, 0, 0]
    draws = [(keras.utils.set_random_seed(1), layer.sample(5)[0])[1] for _ in range(2)]
    np.testing.assert_array_equal(*draws)


@pytest.mark.parametrize("kind", ["uniform", "counts", "keys"])
def test_many_negatives_give_the_full_softmax(kind):
    ids, counts = np.arange(1, 8), COUNTS + 1
    layer = DistEmbedding(8, 3, mask_zero=True)
    if kind == "keys":
        touch(layer := DynamicEmbedding(99, 3, mask_zero=True), np.repeat(ids, counts[1:]))
    random = np.random.default_rng(0)
    layer.set_rows(ids, rows := random.normal(size=(7, 3)))
    queries, labels = tf.Variable(random.normal(size=(2, 2, 3))), np.array([[1, 6], [0, 1]])
    options = {"uniform": {}, "counts": {"counts": counts, "power": 0.3}, "keys": {"power": 0.3}}
    keras.utils.set_random_seed(0)
    with tf.GradientTape() as tape:
        losses = sampled_softmax_loss(layer, queries, labels, 400_000, **options[kind])
    of_queries, of_table = tape.gradient(losses, [queries, layer.weights[0]])
    assert isinstance(of_table, tf.IndexedSlices) and 0 not in of_table.indices.numpy()

    flat, is_real = queries.numpy().reshape(4, 3), labels.reshape(4, 1) > 0
    chances = np.exp(flat @ rows.T) / np.exp(flat @ rows.T).sum(1, keepdims=True)
    is_label = labels.reshape(4, 1) == ids
    errors = (chances - is_label) * is_real
    np.testing.assert_allclose(
        losses, -(np.log(chances) * is_label).sum(1).reshape(2, 2), atol=0.01
    )
    np.testing.assert_allclose(tf.reshape(of_queries, [4, 3]), errors @ rows, atol=0.01)
    summed = tf.math.unsorted_segment_sum(np.float64(of_table.values), of_table.indices, 8)
    np.testing.assert_allclose(summed[1:], errors.T @ flat, atol=0.01)


def loss_in(place, layer, labels):
    def loss():
        if place == "by hand":
            negatives = layer(layer.sample((1, 50))[0], queries=tf.ones([1, 3]))
            return tf.reduce_sum(negatives) - tf.reduce_sum(layer(labels))
        return sampled_softmax_loss(layer, tf.ones([len(labels), 3]), labels, 50)

    if place == "a loop":
        return lambda: tf.map_fn(lambda _: loss(), tf.zeros([2]), fn_output_signature=tf.float32)
    return tf.function(loss) if place == "a function of its own" else loss


@pytest.mark.parametrize("place", ["eager", "by hand", "a loop", "a function of its own"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_negative_is_trained_but_neither_counted_nor_refreshed(place, shards):
    layer = DynamicEmbedding(99, 3, "zeros", ttl=3, num_shards=shards)
    touch(layer, [1, 2, 2, 2])
    optimizer, loss = SparseSGD(0.1), loss_in(place, layer, [1])

    def step():
        with tf.GradientTape() as tape:
            value = loss()
        optimizer.apply(tape.gradient(value, layer.weights), layer.weights)

    step = tf.function(step) if place in ("by hand", "a loop") else step
    step()
    step()
    assert layer.keys().tolist() == [1, 2] and np.all(layer.get_rows(2) < 0)
    ids, probabilities = layer.sample(99, 1, seed=0)
    of_label = 1 + 2 * (2 if place == "a loop" else 1)
    np.testing.assert_allclose(probabilities[ids == 2][0], 3 / (3 + of_label), rtol=1e-6)
    step()
    assert layer.keys().tolist() == [1] and layer.stats()["admitted"] == 2


@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_negative_gives_way_to_a_new_key_which_does_not_get_its_gradient():
    """The update names more keys than the table can hold."""
    layer = DynamicEmbedding(2, 3, "zeros")
    touch(layer, [1, 2])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(layer.sample(50)[0])) - tf.reduce_sum(layer([3, 4]))
    SparseSGD(1.0).apply(tape.gradient(loss, layer.weights), layer.weights)
    assert layer.keys().tolist() == [3, 4] and np.all(layer.get_rows([3, 4]) == 1)


def test_negatives_beside_other_features_and_after_a_gradient_that_was_dropped():
    tables = {name: tf_sparse.DynamicTable(9, 3, ttl=2) for name in "ab"}
    layer = tf_sparse.DistEmbeddingCollection(
        tables, {"x": "a", "y": "b", "z": "b"}, output="concat"
    )
    layer.set_rows("b", [1, 2], np.ones((2, 3)))
    optimizer = SparseSGD()
    for step in range(3):
        with tf.GradientTape() as tape:
            loss = layer({"x": [2] * 40, "y": [1] * 40, "z": layer.sample("b", 40)[0]})
        gradients = tape.gradient(loss, layer.weights)
        if step:
            optimizer.apply(gradients, layer.weights)
    assert [layer.keys(name).tolist() for name in "ab"] == [[2], [1]]
    with pytest.raises(ValueError, match='cannot have duplicates="mean"'):
        SparseSGD(duplicates="mean").apply(gradients, layer.weights)


@pytest.mark.parametrize("layer", [DistEmbedding, DynamicEmbedding])
def test_a_batch_without_labels_touches_no_row(layer):
    layer = layer(9, 3, mask_zero=True, dtype="mixed_float16")
    layer.set_rows([1], np.ones((1, 3)))
    for labels in ([0, 0], np.int64([])):
        with tf.GradientTape() as tape:
            losses = sampled_softmax_loss(layer, np.ones((len(labels), 3), "float16"), labels)
        assert losses.dtype == tf.float32 and losses.numpy().tolist() == [0] * len(labels)
        assert tape.gradient(losses, layer.weights[0]).indices.shape == [0]


@pytest.mark.parametrize("kind", [DistEmbedding, DynamicEmbedding])
def test_a_regularizer_counts_the_rows_of_each_step_of_a_loop_once(kind):
    """The table has two rows of four ones, and the negatives are sure to include both."""
    layer = kind(2, 4, embeddings_regularizer=keras.regularizers.L2(1))
    layer.set_rows([0, 1], np.ones([2, 4]))

    def penalty(is_tied):
        queries = layer(tf.constant([0])) if is_tied else tf.ones([1, 4])
        for _ in range(2):
            sampled_softmax_loss(layer, queries, [1], 64)
        return sum(layer.losses)

    in_graph = tf.function(penalty, autograph=False)
    for step in (penalty, in_graph, penalty):
        assert [step(is_tied) for is_tied in (False, False, True, False)] == [8] * 4

    layer(tf.constant([0]))  # a validation, which leaves its losses unread
    sampled_softmax_loss(layer, tf.ones([1, 4]), [1], 64)
    with tf.GradientTape() as tape:
        loss = penalty(False)
    assert tf.reduce_sum(tape.gradient(loss, layer.weights)[0].values) == 2 * 8


def test_a_function_that_applied_gradients_before_any_had_negatives():
    layer, optimizer = DynamicEmbedding(9, 2, ttl=3), SparseSGD()
    layer.set_rows([1, 2], np.ones([2, 2]))
    spec = tf.IndexedSlicesSpec([None, 2], tf.float32, tf.int64)
    apply = tf.function(lambda gradient: optimizer.apply([gradient], layer.weights), [spec])
    apply(slices([1, 2], np.ones([2, 2], "float32")))
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = sampled_softmax_loss(layer, tf.ones([1, 2]), [1], 20)
        apply(tape.gradient(loss, layer.weights)[0])
    assert layer.keys().tolist() == [1]


@pytest.mark.parametrize("output", ["dict", "concat"])
def test_a_collections_matrix_of_drawn_ids(output):
    tables = {"t": tf_sparse.DynamicTable(9, 2, "ones", ttl=3)}
    layer = tf_sparse.DistEmbeddingCollection(tables, {"a": "t", "b": "t"}, output=output)
    layer.set_rows("t", [1, 2], np.ones([2, 2]))
    optimizer = SparseSGD(1.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            found = [layer(layer.sample("t", (20, 2))[0]), layer(tf.ones([1, 2], tf.int64))]
        optimizer.apply(tape.gradient(found, layer.weights), layer.weights)

    step()
    assert np.sum(1 - layer.get_rows("t", [1, 2]), 0).tolist() == [42, 42]
    step(), step()
    assert layer.keys("t").tolist() == [1]


def test_a_learned_row_is_one_more_class():
    layer = DynamicEmbedding(9, 2, unknown="learned", min_count=5)
    layer.set_rows([1], [[1, 0]])
    layer.weights[-1].assign([[0, 1]])
    with tf.GradientTape() as tape:
        losses = sampled_softmax_loss(layer, [[2.0, 3.0]] * 2, [1, 777], 10)
    chances = np.exp([2, 3]) / np.exp([2, 3]).sum()
    np.testing.assert_allclose(losses, -np.log(chances), rtol=1e-5)
    of_shared = tf.convert_to_tensor(tape.gradient(losses, layer.weights)[-1])
    np.testing.assert_allclose(of_shared, [(2 * chances[1] - 1) * np.array([2, 3])], rtol=1e-5)


def test_a_run_with_a_seed_generator_resumes_bit_for_bit(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.items, self.seed = counted(), keras.random.SeedGenerator(1)

        def call(self, ids):
            return self.items(ids)

        def compute_loss(self, x, y, y_pred, *_, **__):
            return tf.reduce_sum(sampled_softmax_loss(self.items, y_pred, y, 2, seed=self.seed))

    unbroken, resumed = models = Model(), Model()
    for model in models:
        model(batch := np.array([0, 1]))
        model.compile(SparseSGD(0.1))
    unbroken.train_on_batch(batch, batch + 3)
    tf_sparse.save_checkpoint(unbroken, tmp_path)
    tf_sparse.load_checkpoint(resumed, tmp_path)
    losses = [[model.train_on_batch(batch, batch + 3) for _ in range(3)] for model in models]
    np.testing.assert_array_equal(*(model.items.get_rows(range(8)) for model in models))
    assert len(set(map(float, losses[1]))) == 3


def test_counts_and_a_power_each_warn_without_the_other():
    layer = DistEmbedding(2, 2)
    with pytest.warns(UserWarning, match="`counts` have no effect"):
        layer.sample(1, counts=[1, 2])
    with pytest.warns(UserWarning, match="power=1.* has no effect"):
        layer.sample(1, power=1)


def test_the_loss_of_a_fixed_table_compiles_with_xla():
    layer = DistEmbedding(9, 3, "zeros")
    layer.build()
    loss = tf.function(
        lambda: sampled_softmax_loss(layer, tf.ones([1, 3]), [1], 9000), jit_compile=True
    )
    np.testing.assert_allclose(loss(), np.log(9), atol=0.02)


Q = np.ones((1, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.sample(-1), "`count` must be"),
        (lambda t: t.sample(1.0), "`count` must be"),
        (lambda t: t.sample(1, -1), "`power` must be"),
        (lambda t: t.sample(1, np.nan), "`power` must be"),
        (lambda t: t.sample(1, seed="a"), "`seed` must be"),
        (lambda t: t.sample(1, counts=[1, 2]), r"`counts` .* of shape \(3,\)"),
        (lambda t: t.sample(1, counts=[1, -2, 1]), "`counts` .* not negative"),
        (lambda t: t.sample(1, counts=[1, np.inf, 1]), "`counts` .* finite"),
        (lambda t: t.sample(1, counts=[0, 0, 0]), "`counts` .* not all 0"),
        (lambda t: DynamicEmbedding(3, 3).sample(1, counts=[1] * 3), "Leave `counts` out"),
        (lambda t: sampled_softmax_loss(t, Q, [1], 0), "`negatives` must be"),
        (lambda t: sampled_softmax_loss(t, Q, [[1]]), "`labels` must have one id"),
        (lambda t: sampled_softmax_loss(t, Q, [3]), "id 3 .* is outside"),
        (lambda t: sampled_softmax_loss(t, Q[:, 1:], [1]), "`queries` must be floats"),
        (lambda t: sampled_softmax_loss(t, Q, [1], table="a"), "`table` is only for a collection"),
        (lambda t: sampled_softmax_loss(keras.layers.Embedding(3, 3), Q, [1]), "`layer` must be"),
    ],
)
@pytest.mark.filterwarnings("ignore:With power=0")
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError, tf.errors.InvalidArgumentError), match=message):
        call(DistEmbedding(3, 3))


def test_a_collections_loss_needs_the_name_of_a_table():
    layer = tf_sparse.DistEmbeddingCollection(
        {"a": tf_sparse.Table(1, 3), "b": tf_sparse.Table(5, 3, "zeros", combiner="sum")}
    )
    with pytest.raises(ValueError, match=r"`table` must be one of \['a', 'b'\]"):
        sampled_softmax_loss(layer, Q, [1])
    assert abs(sampled_softmax_loss(layer, Q, [4], 90_000, table="b") - np.log(5)) < 0.02
