"""Expiry by periods where it meets other features. test_histories.py has the long random runs."""

import pickle

import keras
import numpy as np
import pytest
import shipped
import tensorflow as tf
from dynamic_twins import step

import tf_sparse


def daily(ttl, **options):
    layer = tf_sparse.DynamicEmbedding(20, 2, ttl=ttl, **{"ttl_unit": "periods", **options})
    return layer, shipped.around(layer)


def one_key_a_day(layer, days):
    for day in days:
        step(layer, tf_sparse.SparseSGD(), [day])
        layer.next_period()


def test_a_key_that_is_set_before_a_periods_first_update_belongs_to_that_period():
    layer, _ = daily(1)
    one_key_a_day(layer, [1])
    layer.set_rows([2], [[1, 1]])
    assert (layer.next_period(), layer.keys().tolist()) == (1, [2])
    assert (layer.next_period(), layer.keys().tolist()) == (1, [])


def test_an_accumulated_update_may_span_two_periods():
    layer, _ = daily(1, embeddings_initializer="zeros")
    optimizer = tf_sparse.SparseSGD(2.0, gradient_accumulation_steps=2)
    step(layer, optimizer, [1])
    layer.next_period()
    step(layer, optimizer, [2])
    assert layer.get_rows([1, 2]).tolist() == [[-1, -1]] * 2
    assert (layer.next_period(), layer.keys().tolist()) == (1, [2])


@pytest.mark.parametrize(
    ("ttl", "at_once", "two_days_later"),
    [(1, [5], []), (3, [3, 4, 5], [5]), (4, [3, 4, 5], [4, 5]), (None, [3, 4, 5], [3, 4, 5])],
)
def test_the_models_ttl_applies_after_a_load(tmp_path, ttl, at_once, two_days_later):
    layer, model = daily(3)
    one_key_a_day(layer, range(1, 6))
    tf_sparse.save_checkpoint(model, tmp_path)
    layer, model = daily(ttl, num_shards=2)
    tf_sparse.load_checkpoint(model, tmp_path, optimizer=False)
    assert (layer.keys().tolist(), layer.stats()["periods"]) == (at_once, 5)
    layer.next_period(), layer.next_period()
    assert layer.keys().tolist() == two_days_later


def test_keys_that_were_saved_without_periods_belong_to_the_first(tmp_path):
    layer, model = daily(100, ttl_unit="updates")
    for key in range(5):
        step(layer, tf_sparse.SparseSGD(), [key])
    tf_sparse.save_checkpoint(model, tmp_path)
    layer, model = daily(1)
    tf_sparse.load_checkpoint(model, tmp_path, optimizer=False)
    assert [layer.next_period(), layer.next_period()] == [0, 5]


def test_each_table_of_a_collection_has_its_own_periods_in_every_file(tmp_path):
    tables = {name: tf_sparse.DynamicTable(9, 2, ttl=1, ttl_unit="periods") for name in "ab"}
    layer = tf_sparse.DistEmbeddingCollection(tables)
    ids = {name: keras.Input((), dtype="int64", name=name) for name in "ab"}
    model = keras.Model(ids, layer(ids))
    for name in "ab":
        layer.set_rows(name, [7], [[1, 1]])
    layer.next_period("a")
    model.save(tmp_path / "model.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert [copy.layers[-1].next_period(name) for name in "ab"] == [1, 0]


def test_a_server_drops_the_expired_keys(tmp_path):
    layer, model = daily(1)
    layer.set_rows([1], [[1, 1]])
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    server = tf.saved_model.load(tmp_path / "export")
    layer.next_period()
    layer.set_rows([2], [[2, 2]])
    layer.next_period()
    tf_sparse.export_changes(model, tmp_path / "1.npz")
    server.signatures["update"](**np.load(tmp_path / "1.npz"))
    found = server.signatures["predict"](id=tf.constant([1, 2], tf.int64))["output_0"]
    assert found.numpy().tolist() == [[0, 0], [2, 2]]


def test_refusals():
    with pytest.raises(ValueError, match="`ttl_unit` must be one of"):
        tf_sparse.DynamicEmbedding(9, 2, ttl=3, ttl_unit="days")
    with pytest.raises(ValueError, match='Give it ttl_unit="periods"'):
        tf_sparse.DynamicEmbedding(9, 2, ttl=3).next_period()
    with pytest.raises(ValueError, match="/t' has no periods"):
        tf_sparse.DistEmbeddingCollection({"t": tf_sparse.Table(9, 2)}).next_period("t")
    with pytest.raises(ValueError, match=r"cannot be part of a tf\.function"):
        tf.function(daily(1)[0].next_period, autograph=False)()


def test_a_reset_counts_each_id_of_a_fixed_table_once():
    assert tf_sparse.DistEmbedding(9, 2, num_shards=2).reset_rows([[3, 3], [4, 8]]) == 3
