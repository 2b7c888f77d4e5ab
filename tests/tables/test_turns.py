"""Updates and other operations take turns, and a write that is cut short is remembered."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import tensorflow as tf
from dynamic_twins import step

from tf_sparse import DistEmbedding, DynamicEmbedding, SparseSGD
from tf_sparse.ops.library import kernels
from tf_sparse.tables import turns

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")
KEYS = [tf.TensorSpec([None], tf.int64)]
LIMIT = 120  # seconds, after which something hangs


def trainer(layer, traced=True):
    optimizer = SparseSGD(1.0)
    layer.build()
    optimizer.build(layer.weights)

    def train(keys):
        step(layer, optimizer, keys)

    return tf.function(train, KEYS, autograph=False).get_concrete_function() if traced else train


@pytest.mark.parametrize("traced", [False, True])
def test_more_updates_wait_than_tensorflow_has_threads_and_other_tables_go_on(traced):
    layer, other = (DistEmbedding(2, 1, "zeros") for _ in range(2))
    train, train_other, ids = trainer(layer, traced), trainer(other), tf.constant([1], tf.int64)
    with ThreadPoolExecutor(8) as threads:
        with turns.between_steps([layer.weights[0].storage]):
            waiting = [threads.submit(train, ids) for _ in range(8)]
            assert not wait(waiting, 0.3).done
            train_other(ids)
            assert (layer.get_rows([1]), other.get_rows([1])) == (0, -1)
        assert not wait(waiting, LIMIT).not_done
    assert layer.get_rows([1]) == -8


def test_no_key_gets_the_gradient_of_another_thread():
    layer, optimizer = DynamicEmbedding(300, 2, "zeros"), SparseSGD(1.0)
    layer.build()
    optimizer.build(layer.weights)

    @tf.function(input_signature=KEYS, autograph=False)
    def train(keys):
        """Keeps each row a multiple of (1, key)."""
        with tf.GradientTape() as tape:
            rows = layer(keys)
        wanted = tf.cast(tf.stack([tf.ones_like(keys), keys], 1), tf.float32)
        optimizer.apply(tape.gradient(rows, layer.weights, -wanted), layer.weights)
        return tf.math.count_nonzero(rows[:, 1] != rows[:, 0] * wanted[:, 1])

    def foreign_rows(seed):
        batches = np.random.default_rng(seed).integers(1, 2000, (300, 250))
        return sum(int(train(keys)) for keys in batches)

    train(np.arange(1))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(foreign_rows, range(3), timeout=LIMIT)) == [0] * 3


def test_a_refused_update_ends_its_turn():
    layer = DynamicEmbedding(2, 1)
    train = trainer(layer)
    with pytest.raises(tf.errors.InvalidArgumentError, match="capacity"):
        train(tf.range(3, dtype=tf.int64))
    later = threading.Thread(target=train, args=[tf.range(2, dtype=tf.int64)], daemon=True)
    later.start()
    later.join(LIMIT)
    assert not later.is_alive() and layer.keys().tolist() == [0, 1]


def test_updates_in_one_graph_take_their_turns_in_order():
    layer, first, second = DistEmbedding(2, 1, "zeros"), SparseSGD(1.0), SparseSGD(1.0, l2=1.0)
    layer.build()
    for optimizer in (first, second):
        optimizer.build(layer.weights)

    @tf.function(autograph=False)
    def train(late):
        gradients = [tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1], tf.int64))]
        due = tf.reduce_sum(late @ late) > 0
        tf.cond(due, lambda: first.apply(gradients, layer.weights), lambda: None)
        second.apply(gradients, layer.weights)

    thread = threading.Thread(target=train, args=[tf.ones([300, 300])], daemon=True)
    thread.start()
    thread.join(LIMIT)
    assert not thread.is_alive() and layer.get_rows([1]) == -1  # in the other order it is -2


def test_only_a_turn_can_be_ended():
    for other in (tf.raw_ops.OptionalNone(), tf.stack([tf.raw_ops.OptionalNone()] * 2)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not from TfSparseTakeTurn"):
            kernels.tf_sparse_end_turn(other)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_end_of_the_block(number):
    previous, done = signal.signal(number, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), turns.uninterrupted(), turns.uninterrupted():
            signal.raise_signal(number)
            done.append(True)
        assert done and signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)


def test_only_a_whole_write_makes_a_half_written_table_whole():
    arrays = [DistEmbedding(2, 1, weights=np.ones((2, 1)), name="users").weights[0].storage]
    with pytest.raises(MemoryError), turns.overwriting(arrays, "set_table"):
        raise MemoryError
    with turns.overwriting(arrays, "set_rows", whole=False):
        pass
    with pytest.raises(ValueError, match=r"users.*cannot be saved.*set_table"):
        turns.require_whole(arrays, "saved")
    with turns.overwriting(arrays, "load_checkpoint"):
        pass
    turns.require_whole(arrays, "saved")
