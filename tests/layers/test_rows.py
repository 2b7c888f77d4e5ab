"""`get_rows`, `set_rows` and `reset_rows`."""

import gc
import signal
import threading
import tracemalloc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from helpers import ROWS, mirrored, slices
from row_cases import KINDS, call, exercise, model_with, one_epoch

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseAdagrad, SparseAdam, SparseSGD
from tf_sparse.tables import given_rows, pieces, span, turns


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


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, table: layer.set_rows([0], table[:1]),
        lambda layer, table: layer.set_table(table),
        lambda layer, table: layer.set_weights([table]),
        lambda layer, table: layer.load_own_variables({"0": table}),
    ],
    ids=["set_rows", "set_table", "set_weights", "load"],
)
def test_a_written_row_enters_the_moving_average_as_in_keras(write):
    layer, variable = DistEmbedding(2, 1, "ones"), keras.Variable(np.ones((2, 1), "float32"))
    layer.build()
    options = {"use_ema": True, "ema_momentum": 0.5}
    ours, stock = SparseSGD(1.0, **options), keras.optimizers.SGD(1.0, **options)
    for step in range(4):
        if step == 3:
            variable.assign([[8.0], variable.numpy()[1]])
            write(layer, variable.numpy())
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
        ("set_table", (np.full((ROWS, 4), 1e300),), "too large for float32"),
        ("get_rows", (None,), "must be an array or a list"),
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


@pytest.mark.parametrize("kind", [keras.optimizers.Adagrad, keras.optimizers.Adam])
def test_a_stock_optimizers_state_is_reset_too(kind):
    layer, optimizer = DistEmbedding(3, 2, "ones"), kind(0.1, use_ema=True)
    layer.build()
    for _ in range(2):
        optimizer.apply([tf.constant([[1.0, 1], [0, 0], [1, 1]])], layer.weights)
    layer.reset_rows([0])
    for variable in (*layer.weights, *optimizer.variables[2:]):
        reset, untouched, trained = variable.numpy()
        np.testing.assert_allclose(reset, untouched, rtol=1e-6)
        assert np.all(np.abs(trained - untouched) > 1e-3)


def test_state_that_mixes_rows_cannot_be_reset():
    layer, optimizer = DistEmbedding(3, 2, "ones"), keras.optimizers.Adafactor()
    layer.build()
    optimizer.apply([tf.ones([3, 2])], layer.weights)
    before = layer.get_table()
    with pytest.raises(ValueError, match="cannot reset the state that Adafactor keeps"):
        layer.reset_rows([0])
    np.testing.assert_array_equal(layer.get_table(), before)


def test_a_reset_key_is_in_no_later_keras_file(tmp_path):
    held, waiting, mark = 0x1122334455667788, 0x2233445566778811, np.float32(1.2345678)
    layer = DynamicEmbedding(10, 2, min_count=3)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(SparseAdam(use_ema=True, gradient_accumulation_steps=3))
    layer.set_rows([held], [[mark, mark]])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer([held, waiting], training=True)) * mark
    model.optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    def found():
        model.save_weights(tmp_path / "model.weights.h5")
        saved = (tmp_path / "model.weights.h5").read_bytes()
        return [value.tobytes() in saved for value in (np.int64(held), np.int64(waiting), mark)]

    assert found() == [True] * 3
    layer.reset_rows({held, waiting})
    assert found() == [False] * 3


def test_bfloat16_rows_come_as_float32():
    layer = DistEmbedding(2, 1, weights=[[1.5], [-3.0]], table_dtype="bfloat16")
    for rows in (layer.get_table(), layer.get_rows([0, 1])):
        assert rows.dtype == np.float32 and rows.tolist() == [[1.5], [-3.0]]


def test_keys_are_the_same_in_any_container():
    layer, keys = DynamicEmbedding(10, 1), [b"a\0", b"a"]
    layer.set_rows(tuple(keys), [[1], [2]])
    assert layer.get_rows(keys).tolist() == layer.get_rows(iter(keys)).tolist() == [[1], [2]]
    layer.reset_rows((keys[0],))
    assert layer.get_rows(keys).tolist() == [[0], [2]]


def test_the_first_eviction_by_set_rows_warns():
    layer = DynamicEmbedding(2, 1, name="imported")
    layer.set_rows([1, 2], [[1], [2]])
    with pytest.warns(UserWarning, match="imported.* is full"):
        layer.set_rows([3], [[3]])


@pytest.mark.parametrize("kind", [DistEmbedding, DynamicEmbedding])
def test_many_rows_move_in_pieces(kind, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 1 << 16)
    layer, random = kind(2000, 512, "zeros"), np.random.default_rng(0)
    ids, rows = random.permutation(2000), random.random((2000, 512), np.float32)
    layer.build()
    optimizer = SparseAdagrad(use_ema=True)
    optimizer.build(layer.weights)

    def share_of_rows(action):
        tracemalloc.start()
        result, peak = action(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result, peak / rows.nbytes

    assert share_of_rows(lambda: layer.set_rows(ids, rows))[1] < 0.5
    found, share = share_of_rows(lambda: layer.get_rows(ids[::-1]))
    np.testing.assert_array_equal(found, rows[::-1])
    assert share < 1.5 and share_of_rows(lambda: layer.reset_rows(ids))[1] < 0.5
    assert not layer.get_rows(ids).any()


WRITES = {
    "set_table": lambda layer: layer.set_table(np.ones((4, 2))),
    "set_rows": lambda layer: layer.set_rows(range(4), np.ones((4, 2))),
    "reset_rows": lambda layer: layer.reset_rows(range(4)),
}


def table_that_calls(action, monkeypatch):
    """Returns a table of zeros that resets to ones. It calls `action` after each shard's write."""
    layer = DistEmbedding(4, 2, "ones", weights=np.zeros((4, 2)), num_shards=2)
    write = pieces.write_variable_rows
    for module in (span, given_rows):
        monkeypatch.setattr(module, "write_variable_rows", lambda *args: (write(*args), action()))
    return layer


@pytest.mark.parametrize("name", WRITES)
def test_ctrl_c_waits_for_the_end_of_a_write(name, monkeypatch):
    layer = table_that_calls(lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        WRITES[name](layer)
    np.testing.assert_array_equal(layer.get_table(), 1)
    layer.save_own_variables({})


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_fails_half_way_is_not_saved_until_the_table_is_replaced(name, monkeypatch):
    layer = table_that_calls(lambda: 1 / 0, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        WRITES[name](layer)
    monkeypatch.undo()
    layer.set_rows([0], [[1, 1]])
    with pytest.raises((ValueError, RuntimeError), match=name):
        layer.save_own_variables({})
    WRITES["set_table"](layer)
    layer.save_own_variables({})


@pytest.mark.parametrize("name", WRITES)
def test_a_write_waits_for_its_turn(name):
    layer = DistEmbedding(4, 2, "ones", weights=np.zeros((4, 2)))
    other = threading.Thread(target=WRITES[name], args=[layer])
    with turns.between_steps([layer.weights[0].storage]):
        other.start()
        other.join(0.2)
        np.testing.assert_array_equal(layer.get_table(), 0)
    other.join()
    np.testing.assert_array_equal(layer.get_table(), 1)


def test_a_table_does_not_keep_an_old_optimizers_state():
    layer, optimizer = DistEmbedding(5, 2), SparseAdam()
    layer.build()
    optimizer.build(layer.weights)
    state = weakref.ref(optimizer.variables[2].value)
    del optimizer
    gc.collect()
    assert state() is None
