"""`keep_strings=True`."""

import keras
import numpy as np
import pytest
import shipped
import tensorflow as tf
from sampling import also_in_ci
from searched import WORDS, keys_of, vectors

import tf_sparse
from tf_sparse import DynamicEmbedding, SparseSGD
from tf_sparse.tables.keyed.searcher import KeyedSearcher

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")
ODD = [b"", b"\0", b"tail\0\0", "é".encode(), b"\xff" * 100_000]


def model_of(keep_strings=True, capacity=99, **options):
    words = keras.Input((), dtype="string")
    layer = DynamicEmbedding(capacity, 5, keep_strings=keep_strings, name="words", **options)
    model = keras.Model(words, layer(words))
    model.compile(tf_sparse.SparseAdam(), "mse")
    return model, layer


def train(model, words):
    model.train_on_batch(tf.constant(list(words)), np.ones((len(words), 5)))


def held(layer):
    strings = layer.strings(layer.keys())
    np.testing.assert_array_equal(keys_of(strings), layer.keys())
    return sorted(strings)


@pytest.mark.parametrize("shards", [3, *also_in_ci(1)])
def test_each_held_key_has_its_string_and_no_other_key_has_one(shards):
    model, layer = model_of(capacity=21, min_count=2, ttl=5, num_shards=shards)
    random = np.random.default_rng(0)
    for _ in range(150):
        train(model, random.choice(WORDS, 7))
        layer.reset_rows(random.choice(WORDS, 1))
        assert held(layer) == sorted(WORDS[layer.contains(WORDS)])
        assert not layer.strings(WORDS)[~layer.contains(WORDS)].any()
    assert layer.stats()["expired"] > 9 < layer.stats()["admitted"]


def test_a_late_gradient_brings_back_a_key_with_its_string():
    _, layer = model_of(capacity=1)
    layer.set_rows(["old"], np.ones((1, 5)))
    with tf.GradientTape() as tape:
        found = layer(["old"])
    layer.set_rows(["new"], np.ones((1, 5)))
    SparseSGD().apply(tape.gradient(found, layer.weights), layer.weights)
    assert held(layer) == [b"old"]


def test_bags_loops_and_stacked_tables():
    tables = {
        n: tf_sparse.DynamicTable(9, 2, keep_strings=n != "c", combiner="sum", mask_zero=True)
        for n in "abc"
    }
    layer, optimizer = tf_sparse.DistEmbeddingCollection(tables), SparseSGD()

    def look_up(word):
        bags = {"a": tf.ragged.constant([["x", ""], []]), "b": word[None], "c": word[None]}
        return tf.reduce_sum(tf.concat(list(layer(bags).values()), 0))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.map_fn(look_up, tf.constant(["y", "z"]), fn_output_signature=tf.float32)
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    layer.build()
    step()
    assert [sorted(layer.strings(n, layer.keys(n))) for n in "ab"] == [[b"x"], [b"y", b"z"]]
    with pytest.raises(ValueError, match="needs keep_strings=True"):
        layer.strings("c", [1])


def test_every_file_has_the_strings_of_held_keys_alone(tmp_path):
    model, layer = model_of(min_count=2, num_shards=2)
    train(model, [*ODD, *ODD, "forgotten", "forgotten", "still waiting"])
    layer.reset_rows(["forgotten"])
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    report = tf_sparse.export(model, tmp_path / "export")
    assert report.tables["words"].bytes == 5 * 28 + sum(map(len, ODD))
    assert shipped.holds(tmp_path / "export", np.bytes_(b"tail"))
    assert not any(shipped.holds(tmp_path, np.bytes_(w)) for w in (b"forgotten", b"still waiting"))
    assert (tmp_path / "m.weights.h5").stat().st_size < 2 * len(ODD[-1])
    assert held(keras.saving.load_model(tmp_path / "m.keras").get_layer("words")) == sorted(ODD)
    for load in (
        lambda m: tf_sparse.load_checkpoint(m, tmp_path / "checkpoint"),
        lambda m: m.load_weights(tmp_path / "m.weights.h5"),
    ):
        other, loaded = model_of(num_shards=3)
        train(other, ["replaced"])
        load(other)
        assert held(loaded) == sorted(ODD) and loaded.strings("replaced") == b""


def test_the_option_can_be_turned_on_and_off(tmp_path):
    (without, _), (model, layer) = model_of(False), model_of()
    train(without, ["a", "b", "c"])
    tf_sparse.export(without, tmp_path / "export", updatable=True)
    tf_sparse.save_checkpoint(without, tmp_path / "1")
    with pytest.warns(UserWarning, match="has no strings for"):
        tf_sparse.load_checkpoint(model, tmp_path / "1")
    train(model, ["a"])
    layer.set_rows(["b"], vectors(1, 0))
    assert layer.strings(["a", "b", "c"]).tolist() == [b"a", b"b", b""]
    with pytest.raises(ValueError, match="is now rows of width 5 by key, with strings"):
        tf_sparse.export_changes(model, tmp_path / "1.npz")
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="was saved with keep_strings=True"):
        without.load_weights(tmp_path / "m.weights.h5")
    tf_sparse.save_checkpoint(model, tmp_path / "2")
    assert "without their strings" in str(tf_sparse.load_checkpoint(without, tmp_path / "2"))


def test_padding_in_a_file_is_not_loaded(tmp_path):
    (model, layer), (masked, loaded) = model_of(), model_of(mask_zero=True)
    train(model, ["", "a"])
    layer.set_rows([0], vectors(1, 0))
    tf_sparse.save_checkpoint(model, tmp_path)
    tf_sparse.load_checkpoint(masked, tmp_path)
    assert loaded.keys().tolist() == keys_of(["a"]).tolist()
    np.testing.assert_array_equal(loaded.get_rows(["a"]), layer.get_rows(["a"]))


def test_a_search_names_a_key_that_an_update_drops_meanwhile(monkeypatch):
    model, layer = model_of(ttl=1)
    train(model, ["old"])
    nearest = KeyedSearcher.nearest

    def and_then_an_update(*arguments):
        best = nearest(*arguments)
        train(model, ["new"])
        return best

    monkeypatch.setattr(KeyedSearcher, "nearest", and_then_an_update)
    assert layer.top_k(vectors(1, 0), 1)[0].numpy().tolist() == [[b"old"]]
    assert layer.strings(["old", "new"]).tolist() == [b"", b"new"]
