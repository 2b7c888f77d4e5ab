"""`unknown="learned"`, against a fixed table in which the keys that are not held share an id."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored
from searched import scope_of, vectors

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, SparseAdam

SHARED = 4
IDS = np.array([[1, 70, 0], [80, 70, 3]])


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("form", ["rows", "bags", "scores"])
def test_it_trains_as_one_row_of_a_fixed_table(form, in_graph):
    options = {
        "mask_zero": True,
        "combiner": "mean" if form == "bags" else None,
        "learning_rate_scale": 3,
    }
    layer = DynamicEmbedding(9, 5, unknown="learned", num_shards=2, min_count=9, **options)
    layer.set_rows([1, 2, 3], vectors(3, 0))
    twin = DistEmbedding(5, 5, weights=layer.get_rows([0, 1, 2, 3, 70]), **options)
    assert not twin.get_rows(0).any() and twin.get_rows(SHARED).all()
    given = {
        "bags": {"weights": np.abs(vectors(2, 1, 3)) + 1},
        "scores": {"queries": vectors(2, 1)},
    }

    def stepper(table):
        optimizer = SparseAdam(0.1, weight_decay=0.1)

        def step(ids):
            others = {name: tf.constant(value) for name, value in given.get(form, {}).items()}
            with tf.GradientTape() as tape:
                tape.watch(others)
                found = table(ids, **others)
                found = found * tf.cast(ids > 0, tf.float32)[..., None] if form == "rows" else found
                loss = tf.reduce_sum(tf.sin(found))
            of_weights, of_others = tape.gradient(loss, [table.weights, others])
            optimizer.apply(of_weights, table.weights)
            return [found, *of_others.values()]

        return tf.function(step) if in_graph else step

    ours, theirs = stepper(layer), stepper(twin)
    for ids in (IDS, IDS % 10, IDS):  # the second has no unknown key, so their row stands still
        pairs = zip(
            ours(tf.constant(ids)), theirs(tf.constant(np.minimum(ids, SHARED))), strict=True
        )
        for found, expected in pairs:
            np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(layer.get_rows([1, 2, 3, 99]), twin.get_table()[1:], atol=1e-5)


def test_in_a_loop_it_counts_its_keys_and_stands_still_without_any():
    layer = DynamicEmbedding(9, 1, "ones", unknown="learned")
    layer.build()
    optimizer = tf_sparse.SparseSGD(0.25, momentum=0.9, duplicates="mean")

    @tf.function(autograph=False)
    def step(ids):
        with tf.GradientTape() as tape:
            found = tf.map_fn(layer, ids, fn_output_signature=tf.float32)
        optimizer.apply(tape.gradient(found, layer.weights), layer.weights)

    for _ in range(2):  # the first admits both keys
        step(tf.constant([[1], [2]]))
        assert layer.get_rows(99) == 0.75


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_new_key_trains_the_shared_row_and_starts_from_its_own():
    start = keras.initializers.RandomNormal(seed=1)
    layer = DynamicEmbedding(9, 2, start, unknown="learned")
    shared = layer.get_rows(7)
    with tf.GradientTape() as tape:
        found = layer([7])
    np.testing.assert_array_equal(found[0], shared)
    optimizer = tf_sparse.SparseSGD(1.0, weight_decay=0.5)
    optimizer.apply(tape.gradient(found, layer.weights), layer.weights)
    np.testing.assert_allclose(layer([8])[0], shared / 2 - 1)
    np.testing.assert_array_equal(layer([7]), DynamicEmbedding(9, 2, start)([7], training=True))


def model_of(strategy=None, names="abc"):
    """Table "b" is frozen, and "c" reads zeros."""
    with scope_of(strategy):
        options = {
            "a": {"embeddings_regularizer": "l2"},
            "b": {"trainable": False},
            "c": {"unknown": "zeros"},
        }
        tables = {
            n: tf_sparse.DynamicTable(
                9,
                2,
                keras.initializers.RandomNormal(seed=ord(n)),
                min_count=2,
                **{"unknown": "learned", **options[n]},
            )
            for n in names
        }
        ids = keras.Input((), dtype="int64")
        layer = tf_sparse.DistEmbeddingCollection(
            tables, {n: n for n in "abc"}, output="concat", name="t"
        )
        model = keras.Model(ids, layer(dict.fromkeys("abc", ids)))
        model.compile(SparseAdam(0.1), keras.losses.MeanSquaredError(reduction="sum"))
    return model


def test_strategies_and_files(tmp_path):
    ids, asked = np.array([1, 1, 2, 3, 1, 2, 4, 5]), np.array([1, 2, 99])
    model, twin = model_of(mirrored(2)), model_of()
    before = twin(asked).numpy()
    for one in model, twin:
        one.fit(ids, np.ones((8, 6)), 4, verbose=0, shuffle=False)
    expected = twin(asked).numpy()
    assert (expected != before)[2].tolist() == [True] * 2 + [False] * 4 and not expected[
        2, 4:
    ].any()
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model.save(tmp_path / "m.keras")
    tf_sparse.export(model, tmp_path / "export")
    tf_sparse.load_checkpoint(loaded := model_of(names="cba"), tmp_path / "checkpoint")
    served = tf.saved_model.load(tmp_path / "export")
    for other in model, loaded, keras.saving.load_model(tmp_path / "m.keras"), served.serve:
        np.testing.assert_allclose(other(asked), expected, atol=1e-6)


def test_a_bad_value_is_refused():
    with pytest.raises(ValueError, match="`unknown` must be one of"):
        DynamicEmbedding(9, 2, unknown="mean")
