"""`get_rows`, `set_rows` and `reset_rows`."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from helpers import ROWS, mirrored, slices
from row_cases import KINDS, call, exercise, model_with, one_epoch

from tf_sparse import DistEmbedding, SparseAdagrad, SparseAdam, SparseSGD


@pytest.mark.parametrize("kind", KINDS)
def test_they_do_what_numpy_does_to_the_table(kind):
    initial = call(model_with(kind), "get_table")
    twin = model_with(kind)
    one_epoch(twin)
    expected = call(twin, "get_table")
    rows, table, _ = exercise(model_with(kind))
    np.testing.assert_array_equal(rows, expected[[[1, 23], [1, 4]]])
    assert rows.dtype == expected.dtype and np.all(expected[1] != initial[1])
    expected[[2, 11, 2]] = np.arange(12).reshape(3, 4) / 8
    expected[[1, 3, 12]] = initial[[1, 3, 12]]
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("kind", ["plain", "replicated"])
def test_on_two_replicas(kind):
    with mirrored(2).scope():
        model = model_with(kind)
    twins.assert_alike(exercise(model), exercise(model_with(kind)))


@pytest.mark.parametrize("initializer", ["uniform", "ones", keras.initializers.Orthogonal(seed=1)])
def test_reset_rows_are_the_initial_ones_in_every_block(initializer):
    layer, ids = DistEmbedding(9000, 64, initializer, num_shards=3), [8999, 0, 4095, 4096]
    expected = np.zeros((9000, 64), "float32")
    expected[ids] = layer.get_table()[ids]
    layer.set_table(np.zeros((9000, 64)))
    layer.reset_rows(ids)
    np.testing.assert_array_equal(layer.get_table(), expected)


def test_a_reset_row_trains_like_one_that_was_never_touched():
    layer = DistEmbedding(4, 2, "ones", num_shards=1)
    layer.build()
    options = {"use_ema": True, "gradient_accumulation_steps": 2, "weight_decay": 0.5}
    optimizer = SparseAdagrad(0.1, **options)
    for _ in range(3):  # which leaves a gradient pending
        optimizer.apply([slices([0, 2], np.ones((2, 2)))], layer.weights)
    layer.reset_rows([0])
    for ids in ([3], [0, 1], [0, 1]):
        optimizer.apply([slices(ids, np.ones((len(ids), 2)))], layer.weights)
    optimizer.finalize_variable_values(layer.weights)
    table = layer.get_table()
    np.testing.assert_array_equal(table[0], table[1])
    assert table[2, 0] < table[0, 0] < 1


def test_set_rows_enters_the_moving_average_as_in_keras():
    layer, variable = DistEmbedding(2, 1, "ones"), keras.Variable(np.ones((2, 1), "float32"))
    layer.build()
    options = {"use_ema": True, "ema_momentum": 0.5}
    ours, stock = SparseSGD(1.0, **options), keras.optimizers.SGD(1.0, **options)
    for step in range(4):
        if step == 3:
            layer.set_rows([0], [[8.0]])
            variable.assign([[8.0], variable.numpy()[1]])
        ours.apply([slices([1], [[1.0]])], layer.weights)
        stock.apply([tf.constant([[0.0], [1.0]])], [variable])
    ours.finalize_variable_values(layer.weights)
    stock.finalize_variable_values([variable])
    np.testing.assert_allclose(layer.get_table(), variable.numpy())


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("get_rows", ([1, ROWS],), f"has no id {ROWS}: its ids run from 0 to {ROWS - 1}"),
        ("reset_rows", ([1, -1],), "has no id -1"),
        ("get_rows", ([1.0],), "must be integers"),
        ("set_rows", ([1, ROWS], np.ones((2, 4))), "has no id"),
        ("set_rows", ([1, 2], np.ones((2, 3))), r"needs real numbers of shape \(2, 4\)"),
        ("set_rows", ([1], [[1e300] * 4]), "too large for float32"),
        ("set_rows", ([1], [["a"] * 4]), "needs real numbers"),
    ],
)
def test_bad_input_changes_nothing(method, arguments, message):
    model = model_with("sharded")
    call(model, "set_table", np.zeros((ROWS, 4)))
    with pytest.raises((ValueError, TypeError), match=message):
        call(model, method, *arguments)
    assert not call(model, "get_table").any()


def test_no_ids_and_one_id():
    layer = DistEmbedding(5, 2, "ones", num_shards=2)
    layer.set_rows([], np.zeros((0, 2)))
    layer.reset_rows([])
    layer.set_rows(3, [4, 5])
    assert layer.get_rows([]).shape == (0, 2) and layer.get_rows(3).tolist() == [4, 5]


def test_a_stock_optimizers_state_is_not_reset_silently():
    model = model_with("plain", keras.optimizers.Adam())
    one_epoch(model)
    with pytest.warns(UserWarning, match="cannot reach the state that Adam keeps"):
        call(model, "reset_rows", [1])


def test_a_table_does_not_keep_an_old_optimizers_state():
    layer, optimizer = DistEmbedding(5, 2), SparseAdam()
    layer.build()
    optimizer.build(layer.weights)
    state = weakref.ref(optimizer.variables[2].value)
    del optimizer
    gc.collect()
    assert state() is None
