import json
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import exported
import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import EVERY_ID, ROWS, assert_as_fresh, changing, predict, train, update
from helpers import mirrored

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, export_changes

pytestmark = pytest.mark.filterwarnings("ignore:.* is full", "ignore:.* replaces an earlier")


def server_of(model, folder, **options):
    tf_sparse.export(model, folder / "export", updatable=True, **options)
    return tf.saved_model.load(folder / "export")


def around(layer):
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, layer(ids))
    model.compile(tf_sparse.SparseSGD(1.0), "mse")
    return model


@pytest.mark.parametrize(("table_dtype", "shards"), [(None, 1), ("int4", 3), ("float16", 2)])
def test_after_many_rounds_a_server_answers_as_a_fresh_export(tmp_path, table_dtype, shards):
    model, files = changing(shards=shards), [tmp_path / f"{day}.npz" for day in range(25)]
    server = server_of(model, tmp_path, table_dtype=table_dtype)
    for day, path in enumerate(files):
        train(model, day)
        assert export_changes(model, path) == day + 1
        assert update(server, path) == (True, day + 1)
        if table_dtype is None:
            answers, expected = predict(server, EVERY_ID), model(EVERY_ID)
            assert all(np.allclose(answers[own], expected[own], 0, 1e-5) for own in expected)
    assert model.get_layer("many").stats("expiring")["expired"] > 100
    assert model.get_layer("full").stats()["evicted"] > 100
    assert_as_fresh(server, model, tmp_path, table_dtype)
    # Rows of dropped keys are used again, so the server does not grow with the keys that it saw.
    assert max(variable.numpy().shape[0] for variable in server.variables) <= 2 * ROWS + 1
    if table_dtype == "int4":
        jobs = [(tmp_path / "export", files, EVERY_ID), (tmp_path / "fresh", [], EVERY_ID)]
        np.testing.assert_equal(*exported.without_the_plugin(tmp_path, jobs))


def test_under_a_mirrored_strategy(tmp_path):
    exported.ship_for_two_days(changing(mirrored(2)), tmp_path)
    exported.assert_shipped(tmp_path)


def test_every_write_is_a_change_and_nothing_else_is(tmp_path):
    model = around(layer := DistEmbedding(1000, 4, num_shards=2, track_changes=True))
    model.save_weights(tmp_path / "old.weights.h5")
    tf_sparse.save_checkpoint(model, tmp_path / "old")
    server, table = server_of(model, tmp_path), layer.get_table()
    table[[4, 999]] += 1
    for write, ids in [
        (lambda: model.predict(np.arange(9), verbose=0), []),
        (lambda: model.fit(np.int64([5, 3, 5]), np.ones((3, 4)), verbose=0), [3, 5]),
        (lambda: layer.set_rows([8], np.ones((1, 4))), [8]),
        (lambda: layer.reset_rows([3]), [3]),
        (lambda: model.load_weights(tmp_path / "old.weights.h5"), [5, 8]),
        (lambda: layer.set_table(table), [4, 999]),
        (lambda: tf_sparse.load_checkpoint(model, tmp_path / "old"), [4, 999]),
        (lambda: layer.weights[1].assign(layer.weights[1] + 1), list(range(1, 1000, 2))),
    ]:
        write()
        export_changes(model, tmp_path / "changes.npz")
        assert np.load(tmp_path / "changes.npz")["table0_ids"].tolist() == ids
        assert update(server, tmp_path / "changes.npz")[0]
        np.testing.assert_array_equal(server.serve(np.arange(1000)), layer.get_table())


def test_files_out_of_order_foreign_or_damaged_change_nothing(tmp_path):
    model = changing()
    server_of(model, tmp_path / "other")
    export_changes(model, tmp_path / "foreign.npz")
    server = server_of(model, tmp_path)
    for day in (1, 2, 3):
        train(model, day)
        export_changes(model, tmp_path / f"{day}.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)
    before, second = predict(server, EVERY_ID), dict(np.load(tmp_path / "2.npz"))

    def refused(entries, message, error=tf.errors.InvalidArgumentError):
        with pytest.raises(error, match=message):
            server.signatures["update"](**entries)

    refused(np.load(tmp_path / "3.npz"), "file 3 would leave a gap: this server needs file 2")
    refused(np.load(tmp_path / "foreign.npz"), "another export")
    for name, array in second.items():
        if array.size:
            flipped = array.copy().reshape(-1)
            flipped.view(np.uint8)[-1] ^= 1
            refused({**second, name: flipped.reshape(array.shape)}, "damaged")
        if name.endswith(("_ids", "_dropped")) and array.size:
            refused({**second, name: array[1:]}, "damaged")
        refused({key: own for key, own in second.items() if key != name}, name, TypeError)
    assert update(server, tmp_path / "1.npz") == (False, 1)
    np.testing.assert_equal(predict(server, EVERY_ID), before)

    answers = [update(server, tmp_path / f"{day}.npz") for day in (2, 3, 1, 3)]
    assert answers == [(True, 2), (True, 3), (False, 3), (False, 3)]
    assert_as_fresh(server, model, tmp_path, None)


def test_a_restart_goes_on_from_its_checkpoint_and_a_fork_is_refused(tmp_path):
    train(model := changing(shards=2), 0)
    server = server_of(model, tmp_path, table_dtype="int8")
    export_changes(model, tmp_path / "1.npz")
    train(model, 1)  # which has not been shipped
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")

    with pytest.raises(ValueError, match=r"No updatable export .*load_checkpoint"):
        export_changes(restarted := changing(shards=3), tmp_path / "2.npz")
    tf_sparse.load_checkpoint(restarted, tmp_path / "checkpoint")
    train(restarted, 2)
    assert export_changes(restarted, tmp_path / "2.npz") == 2
    assert [update(server, tmp_path / f"{number}.npz")[0] for number in (1, 2)] == [True, True]

    for number in (2, 3):  # as if the restarted job had died before its checkpoint
        assert export_changes(model, tmp_path / "fork.npz") == number
        with pytest.raises(tf.errors.InvalidArgumentError, match="does not follow"):
            update(server, tmp_path / "fork.npz")
    assert_as_fresh(server, restarted, tmp_path, "int8")


def test_a_failed_call_loses_nothing(tmp_path, monkeypatch):
    model = around(layer := DynamicEmbedding(9, 8, name="t"))
    layer.set_rows([1, 2], np.ones((2, 8)))
    server, path = server_of(model, tmp_path, table_dtype="int8"), tmp_path / "out/1.npz"
    layer.reset_rows([1])
    layer.set_rows([3, 4], [[3] * 8, [np.nan] * 8])
    with pytest.raises(ValueError, match="'t', the row of id 4 holds NaN"):
        export_changes(model, path)
    layer.reset_rows([4])

    def full(*_, **__):
        raise OSError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(tf.io.gfile, "rename", full)
        export_changes(model, path)
    assert not list(path.parent.iterdir())
    for write in (lambda: np.savez(path, mine=[1]), lambda: path.write_text("x")):
        write()
        with pytest.raises(FileExistsError, match="not a change file"):
            export_changes(model, path)
    with pytest.raises(IsADirectoryError):
        export_changes(model, path.parent)
    with pytest.raises(NotADirectoryError):
        tf_sparse.export(model, path, updatable=True)

    shutil.rmtree(path.parent)
    export_changes(model, path)
    assert update(server, path) == (True, 1)
    assert server.serve(np.arange(5))[:, 0].numpy().tolist() == [0, 0, 1, 3, 0]


def test_update_is_off_by_default_and_a_grown_table_needs_a_new_export(tmp_path):
    model = around(DistEmbedding(5, 2, name="t", track_changes=True))
    tf_sparse.export(model, tmp_path / "plain")
    assert "update" not in tf.saved_model.load(tmp_path / "plain").signatures
    with pytest.raises(ValueError, match="updatable=True"):
        export_changes(model, tmp_path / "1.npz")
    server_of(model, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    grown = around(DistEmbedding(6, 2, name="t", track_changes=True))
    tf_sparse.load_checkpoint(grown, tmp_path / "checkpoint")
    with pytest.raises(ValueError, match=r"\(5, 2\), and is now .*\(6, 2\).*export again"):
        export_changes(grown, tmp_path / "1.npz")


def test_what_only_the_graph_holds_needs_a_new_export(tmp_path):
    def build(vocabulary="ab", combiner="sum"):
        words, age = keras.Input((2,), dtype="string"), keras.Input((1,))
        ids = keras.layers.StringLookup(vocabulary=list(vocabulary), name="words")(words)
        rows = DistEmbedding(9, 1, combiner=combiner, name="bags")(ids)
        return keras.Model([words, age], rows + keras.layers.Normalization(name="ages")(age))

    (model := build()).get_layer("ages").adapt(np.float32([[10], [20]]))
    server = server_of(model, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    (shipment,) = json.loads((tmp_path / "checkpoint/manifest.json").read_text())["shipments"]
    stored = {"words": "587b3f192575f56e", "ages": "d77928a6ab9f7f8d", "bags": "6f16d0c9c45aa150"}
    assert dict(shipment["constants"]) == stored  # which a later version must compute alike
    models = {"words": build("abc"), "bags": build(combiner="mean"), "ages": build(), None: build()}
    for own in models.values():
        tf_sparse.load_checkpoint(own, tmp_path / "checkpoint")
    models["ages"].get_layer("ages").adapt(np.float32([[0], [2]]))
    export_changes(models.pop(None), tmp_path / "1.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)
    for name, own in models.items():
        with pytest.raises(ValueError, match=rf"of \['{name}'\] have changed.*export again"):
            export_changes(own, tmp_path / "refused.npz")


def test_breaking_a_series_is_warned_of(tmp_path):
    models = [around(DistEmbedding(5, 2)) for _ in range(2)]
    for model in models:
        server_of(model, tmp_path)
        with warnings.catch_warnings(action="error", category=UserWarning):
            export_changes(model, tmp_path / "changes.npz")
    with pytest.warns(UserWarning, match="replaces an earlier change file"):
        export_changes(models[1], tmp_path / "changes.npz")
    tf_sparse.save_checkpoint(models[1], tmp_path / "checkpoint")
    with pytest.warns(UserWarning, match="records a later updatable export"):
        tf_sparse.load_checkpoint(models[0], tmp_path / "checkpoint")


def test_a_towers_record_is_saved_with_the_whole_model(tmp_path):
    def build():
        ids = keras.Input((), dtype="int64")
        query = DistEmbedding(9, 2, track_changes=True, name="users")(ids)
        return keras.Model(ids, query * DistEmbedding(9, 2)(ids)), keras.Model(ids, query)

    model, tower = build()
    server = server_of(tower, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model, tower = build()
    tf_sparse.load_checkpoint(model, tmp_path / "checkpoint")
    model.get_layer("users").set_rows([4], [[1, 2]])
    export_changes(tower, tmp_path / "1.npz")
    update(server, tmp_path / "1.npz")
    np.testing.assert_array_equal(server.serve(np.arange(9)), tower(np.arange(9)))


@pytest.mark.parametrize("table_dtype", [None, "int8"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_lookups_during_updates_see_whole_rows_of_their_own_keys(tmp_path, dynamic, table_dtype):
    """Round r writes 100 * key + r with alternating signs, and drops a quarter of the keys."""
    keys, rounds, signs = np.arange(1, 2001), 40, np.resize([1, -1], 256)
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
            values = np.rint(server.serve(keys).numpy() * signs)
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
