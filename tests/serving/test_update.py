"""The signature `update`, as a server calls it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import EVERY_ID, KEYS, assert_as_fresh, changing, predict, update
from session import Session
from shipped import around, holds, rows_of, server_of, train

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, export_changes
from tf_sparse.serving import change_file

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")


def sealed(entries):
    return {**entries, "checksum": change_file.checksum(entries).numpy()}


def test_files_out_of_order_foreign_or_damaged_change_nothing(tmp_path):
    model = changing()
    server = server_of(model, tmp_path)
    for day in (1, 2, 3):
        train(model, day)
        export_changes(model, tmp_path / f"{day}.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)
    before, second = predict(server, EVERY_ID), dict(np.load(tmp_path / "2.npz"))

    def refused(entries, message, error=tf.errors.InvalidArgumentError):
        with pytest.raises(error, match=message):
            server.run("update", entries)

    refused(np.load(tmp_path / "3.npz"), "file 3 would leave a gap: this server needs file 2")
    refused(sealed({**second, "export": second["export"] ^ 1}), "another export")
    refused(sealed({**second, "table0_ids": second["table0_ids"] + 101}), "rows beyond the 101")
    for name, array in second.items():
        if array.size:
            flipped = array.copy().reshape(-1)
            flipped.view(np.uint8)[-1] ^= 1
            refused({**second, name: flipped.reshape(array.shape)}, "damaged")
        if name.endswith(("_ids", "_dropped")) and array.size:
            refused({**second, name: array[1:]}, "damaged")
        # These have the right bytes, and so the right checksum.
        for shape in {(array.size,), (1, *array.shape), array.shape[::-1]} - {array.shape, (0,)}:
            refused({**second, name: array.reshape(shape)}, f"damaged: {name} has shape")
        refused({key: other for key, other in second.items() if key != name}, name, TypeError)
    assert update(server, tmp_path / "1.npz") == (False, 1)
    np.testing.assert_equal(predict(server, EVERY_ID), before)

    answers = [update(server, tmp_path / f"{day}.npz") for day in (2, 3, 1, 3)]
    assert answers == [(True, 2), (True, 3), (False, 3), (False, 3)]

    export_changes(model, tmp_path / "4.npz")  # in which the tracked tables have no rows
    as_json = json.dumps({name: a.tolist() for name, a in np.load(tmp_path / "4.npz").items()})
    assert '"table0_rows": []' in as_json
    assert server.run("update", json.loads(as_json)) == {"applied": True, "number": 4}
    assert_as_fresh(server, model, tmp_path, None)


@pytest.mark.sampled
@pytest.mark.parametrize("table_dtype", [None, "int8"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_lookups_during_updates_see_whole_rows_of_their_own_keys(tmp_path, dynamic, table_dtype):
    """Round r writes 100 * key + r with alternating signs, and drops a quarter of the keys."""
    keys, rounds, signs = np.arange(1, 2001), 16, np.resize([1, -1], 256)
    kind = DynamicEmbedding if dynamic else lambda *shape: DistEmbedding(*shape, track_changes=True)
    model = around(layer := kind(2001, 256))

    def write(number):
        held = keys[keys % 4 != number % 4] if dynamic else keys
        if dynamic:
            layer.reset_rows(keys[keys % 4 == number % 4])
        layer.set_rows(held, np.outer(100 * held + number, signs))

    write(0)
    server, done = server_of(model, tmp_path, table_dtype=table_dtype), threading.Event()
    for number in range(1, rounds):
        write(number)
        export_changes(model, tmp_path / f"{number}.npz")

    def look_up():
        seen = set()
        while not done.is_set():
            values = np.rint(rows_of(server, keys) * signs)
            assert np.all(values == values[:, :1]), "a mixture of two rows"
            there = (values[:, 0] != 0) | (not dynamic)
            assert np.all(values[there, 0] // 100 == keys[there]), "another key's row"
            seen |= set(values[there, 0] % 100)
        return seen

    def apply():
        return [update(server, tmp_path / f"{number}.npz")[0] for number in range(1, rounds)]

    with ThreadPoolExecutor(4) as threads:
        readers = [threads.submit(look_up) for _ in range(2)]
        try:
            applied = [writer.result() for writer in [threads.submit(apply) for _ in range(2)]]
        finally:
            done.set()
        assert len(set.union(*(reader.result() for reader in readers))) > 1
    assert np.sum(applied, 0).tolist() == [1] * (rounds - 1)


def graph_session(folder):
    """Returns a function that calls `update` in a session that takes `tf.compat.v1.RunOptions`."""
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=8, use_per_session_threads=True)
    session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with session.graph.as_default():
        saved = tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
    signature = saved.signature_def["update"]
    outputs = {name: info.name for name, info in signature.outputs.items()}

    def call(entries, *options):
        feeds = {info.name: entries[name] for name, info in signature.inputs.items()}
        return session.run(outputs, feeds, *options)

    return call


def test_calls_that_pass_their_deadlines_let_no_two_others_run_at_once(tmp_path):
    model, keys = around(layer := DynamicEmbedding(10**6, 1)), np.arange(100_000)
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    call = graph_session(tmp_path / "export")

    def send(entries, milliseconds):
        try:
            return call(entries, tf.compat.v1.RunOptions(timeout_in_ms=milliseconds))["applied"]
        except (tf.errors.DeadlineExceededError, tf.errors.CancelledError):
            return False

    for number in (1, 2, 3):
        layer.set_rows(keys, np.full((len(keys), 1), number))
        export_changes(model, tmp_path / f"{number}.npz")
        entries = dict(np.load(tmp_path / f"{number}.npz"))
        with ThreadPoolExecutor(9) as threads:
            assert sum(threads.map(send, [entries] * 9, [0, 1, 0, 0, 3, 0, 9, 0, 0])) <= 1
        assert call(entries) == {"applied": False, "number": number}


def test_an_update_makes_nothing_of_the_size_of_the_table(tmp_path):
    model, keys = around(layer := DynamicEmbedding(10**6, 2)), np.arange(50_000)
    layer.set_rows(keys, np.ones((len(keys), 2)))
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    layer.set_rows([7, -1], np.zeros((2, 2)))
    layer.reset_rows([8])
    export_changes(model, tmp_path / "1.npz")
    call, metadata = graph_session(tmp_path / "export"), tf.compat.v1.RunMetadata()
    options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.SOFTWARE_TRACE)
    assert call(np.load(tmp_path / "1.npz"), options, metadata)["applied"]
    nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
    assert any("ResourceScatterNdUpdate" in node.timeline_label for node in nodes)
    shapes = (output.tensor_description.shape for node in nodes for output in node.output)
    assert max(tf.TensorShape(shape).num_elements() for shape in shapes) < 1000


def test_a_dropped_key_and_its_row_leave_the_server(tmp_path):
    model, keys = around(layer := DynamicEmbedding(99, 3)), KEYS[10:14]
    rows = np.random.default_rng(0).random((4, 3), np.float32)
    layer.set_rows(keys[:2], rows[:2])
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    server = tf.saved_model.load(tmp_path / "export")

    def kept(number):
        """Returns which keys and which rows are in the server's state after the next file."""
        export_changes(model, tmp_path / f"{number}.npz")
        update(server, tmp_path / f"{number}.npz")
        np.testing.assert_array_equal(rows_of(server, keys), layer.get_rows(keys))
        tf.train.Checkpoint(server=server).write(tmp_path / f"{number}/state")
        return [[holds(tmp_path / f"{number}", value) for value in part] for part in (keys, rows)]

    layer.set_rows(keys[2:], rows[2:])
    assert kept(1) == [[True] * 4] * 2
    layer.reset_rows(keys[::2])  # one of the export's, and a later one
    assert kept(2) == [[False, True] * 2] * 2
    layer.set_rows(keys[:1], rows[:1])
    assert kept(3) == [[True, True, False, True]] * 2

    tf.saved_model.save(server, tmp_path / "again", server.signatures)
    np.testing.assert_array_equal(rows_of(Session(tmp_path / "again"), keys), layer.get_rows(keys))


def test_a_file_that_failed_half_way_can_be_followed_only_by_itself(tmp_path):
    model, fork = (around(DynamicEmbedding(9, 1, name="t")) for _ in range(2))
    model.get_layer("t").set_rows([1], [[1]])
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    tf_sparse.load_checkpoint(fork, tmp_path / "checkpoint")
    export_changes(fork, tmp_path / "fork.npz")
    model.get_layer("t").set_rows([1, 2], [[2], [3]])
    export_changes(model, tmp_path / "1.npz")

    server = tf.saved_model.load(tmp_path / "export")
    (table,) = server._resources
    tf.raw_ops.DestroyResourceOp(resource=table.resource_handle)
    with pytest.raises(tf.errors.NotFoundError):
        update(server, tmp_path / "1.npz")
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not follow"):
        update(server, tmp_path / "fork.npz")
    table._create_resource()
    assert update(server, tmp_path / "1.npz") == (True, 1)
    assert rows_of(server, [1, 2]).tolist() == [[2], [3]]


@pytest.mark.parametrize("table_dtype", [None, "int8"])
def test_keras_loads_an_updatable_export_as_a_layer(tmp_path, table_dtype):
    model = around(layer := DynamicEmbedding(9, 13))
    layer.set_rows([5], np.full((1, 13), 2))
    tf_sparse.export(model, tmp_path, table_dtype=table_dtype, updatable=True)
    loaded = keras.layers.TFSMLayer(tmp_path)
    assert loaded(np.int64([4, 5])).numpy().tolist() == [[0] * 13, [2] * 13]
    assert rows_of(Session(tmp_path), []).shape == (0, 13)
