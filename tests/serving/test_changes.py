"""A series of change files, as the training job sees it."""

import errno
import os
import shutil
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import exported
import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import EVERY_ID, assert_as_fresh, changing, predict, update
from helpers import mirrored
from sampling import also_in_ci
from session import Session
from shipped import around, holds, rows_of, server_of, train

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, export_changes
from tf_sparse.saving import shipments
from tf_sparse.saving.contents import storages_of
from tf_sparse.serving import change_file, changes
from tf_sparse.serving.sources import Source
from tf_sparse.tables import turns

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")


@pytest.mark.parametrize(
    ("table_dtype", "shards"), [(None, 1), ("int4", 3), *also_in_ci(("float16", 2))]
)
def test_after_many_rounds_a_server_answers_as_a_fresh_export(tmp_path, table_dtype, shards):
    model, files = changing(shards=shards), [tmp_path / f"{day}.npz" for day in range(25)]
    train(model, 0)
    server = server_of(model, tmp_path, table_dtype=table_dtype)
    for day, path in enumerate(files):
        train(model, day + 1)
        assert export_changes(model, path) == day + 1
        assert update(server, path) == (True, day + 1)
        if table_dtype is None:
            answers, expected = predict(server, EVERY_ID), model(EVERY_ID)
            assert all(np.allclose(answers[name], expected[name], 0, 1e-5) for name in expected)
    assert model.get_layer("many").stats("expiring")["expired"] > 100
    assert model.get_layer("full").stats()["evicted"] > 100
    assert_as_fresh(server, model, tmp_path, table_dtype)
    if table_dtype == "int4":
        jobs = [(tmp_path / "export", files, EVERY_ID), (tmp_path / "fresh", [], EVERY_ID)]
        np.testing.assert_equal(*exported.without_the_plugin(tmp_path, jobs))


@pytest.mark.only_in_ci  # transport/test_multi_worker.py ships from replicas too
def test_under_a_mirrored_strategy(tmp_path):
    exported.ship_for_two_days(changing(mirrored(2)), tmp_path)
    exported.assert_shipped(tmp_path)


def test_every_write_is_a_change_and_nothing_else_is(tmp_path):
    model = around(layer := DistEmbedding(1000, 4, num_shards=2, track_changes=True))
    model.save_weights(tmp_path / "old.weights.h5")
    tf_sparse.save_checkpoint(model, tmp_path / "old")
    server, table = server_of(model, tmp_path), layer.get_table()
    table[[4, 999]] += 1
    writes = [
        (lambda: model.predict_on_batch(np.arange(9)), []),
        (lambda: model.train_on_batch(np.int64([5, 3, 5]), np.ones((3, 4))), [3, 5]),
        (lambda: layer.set_rows([8], np.ones((1, 4))), [8]),
        (lambda: layer.reset_rows([3]), [3]),
        (lambda: model.load_weights(tmp_path / "old.weights.h5"), [5, 8]),
        (lambda: layer.set_table(table), [4, 999]),
        (lambda: tf_sparse.load_checkpoint(model, tmp_path / "old"), [4, 999]),
        (lambda: layer.weights[1].assign(layer.weights[1] + 1), list(range(1, 1000, 2))),
    ]
    for number, (write, ids) in enumerate(writes):
        write()
        export_changes(model, path := tmp_path / f"{number}.npz")
        assert np.load(path)["table0_ids"].tolist() == ids
        assert update(server, path)[0]
        np.testing.assert_array_equal(rows_of(server, np.arange(1000)), layer.get_table())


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
        assert export_changes(model, tmp_path / f"fork{number}.npz") == number
        with pytest.raises(tf.errors.InvalidArgumentError, match="does not follow"):
            update(server, tmp_path / f"fork{number}.npz")
    assert_as_fresh(server, restarted, tmp_path, "int8")


def test_a_failed_call_loses_nothing(tmp_path, monkeypatch):
    model = around(layer := DynamicEmbedding(9, 8, name="t"))
    layer.set_rows([1, 2], np.ones((2, 8)))
    server, path = server_of(model, tmp_path, table_dtype="int8"), tmp_path / "out/1.npz"
    layer.reset_rows([1])
    layer.set_rows([3, 4], [[3] * 8, [np.nan] * 8])
    with pytest.raises(ValueError, match=r"'t'.*(id 4 holds NaN|NaN for the id 4).*reset_rows"):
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
    assert rows_of(server, np.arange(5))[:, 0].tolist() == [0, 0, 1, 3, 0]


def test_update_is_off_by_default_and_a_grown_table_needs_a_new_export(tmp_path):
    model = around(DistEmbedding(5, 2, name="t", track_changes=True))
    tf_sparse.export(model, tmp_path / "plain")
    assert "update" not in Session(tmp_path / "plain").signatures
    with pytest.raises(ValueError, match="updatable=True"):
        export_changes(model, tmp_path / "1.npz")
    server_of(model, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    grown = around(DistEmbedding(6, 2, name="t", track_changes=True))
    tf_sparse.load_checkpoint(grown, tmp_path / "checkpoint")
    with pytest.raises(ValueError, match=r"\(5, 2\), and is now .*\(6, 2\).*export again"):
        export_changes(grown, tmp_path / "1.npz")


def test_a_towers_record_is_saved_with_the_whole_model(tmp_path):
    def build():
        ids = keras.Input((), dtype="int64", name="id")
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
    np.testing.assert_array_equal(rows_of(server, np.arange(9)), tower(np.arange(9)))


def test_a_file_is_in_place_exactly_if_it_is_counted(tmp_path, monkeypatch):
    model = around(layer := DynamicEmbedding(99, 1))
    server, rename, fsync, written = server_of(model, tmp_path), tf.io.gfile.rename, os.fsync, []

    def attempt(error):
        """Returns whether the file is in place. The server takes every one that is."""
        layer.set_rows([len(written)], [[1]])
        written.append(path := tmp_path / f"changes/{len(written)}.npz")
        with pytest.raises(error):
            export_changes(model, path)
        return path.exists() and update(server, path)[0]

    def rename_and_fail(*paths, **options):
        rename(*paths, **options)
        raise OSError("The connection was lost.")

    def interrupt_and_rename(*paths, **options):
        signal.raise_signal(signal.SIGINT)
        rename(*paths, **options)

    def fail_on_folders(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EIO, "The disk has failed.")
        fsync(descriptor)

    for owner, name, replacement, error in [
        (tf.io.gfile, "rename", rename_and_fail, OSError),
        (tf.io.gfile, "rename", interrupt_and_rename, KeyboardInterrupt),
        (os, "fsync", fail_on_folders, OSError),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            assert attempt(error)

    def interrupt_at(lines):
        def trace(frame, event, _):
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace if frame.f_code is changes._publish.__code__ else None

        return trace

    outcomes, tracer = set(), sys.gettrace()
    for line in range(6):
        sys.settrace(interrupt_at(iter(range(line))))
        try:
            outcomes.add(attempt(KeyboardInterrupt))
        finally:
            sys.settrace(tracer)
    assert outcomes == {False, True}
    export_changes(model, tmp_path / "last.npz")
    assert update(server, tmp_path / "last.npz")[0]
    assert rows_of(server, range(len(written))).all()


def test_a_file_that_a_server_needs_is_never_overwritten(tmp_path):
    def build(name=None):
        return around(DistEmbedding(5, 2, track_changes=True), name=name)

    model, path = build(), tmp_path / "changes.npz"
    server = server_of(model, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "before")
    export_changes(model, path)
    first = path.read_bytes()
    with pytest.raises(FileExistsError, match="is change file 1 of this export"):
        export_changes(model, path)
    server_of(tower := build("tower"), tmp_path / "tower")
    with pytest.raises(FileExistsError, match="of another export"):
        export_changes(tower, path)
    assert path.read_bytes() == first

    # A job that died before its checkpoint writes the same number again.
    tf_sparse.load_checkpoint(restarted := build(), tmp_path / "before")
    assert [export_changes(restarted, file) for file in (path, tmp_path / "2.npz")] == [1, 2]
    assert [update(server, file)[0] for file in (path, tmp_path / "2.npz")] == [True, True]

    # A day that is run again after the next one does not.
    tf_sparse.load_checkpoint(again := build(), tmp_path / "before")
    with pytest.raises(FileExistsError, match=r"gone on to .*2\.npz.*Load the latest"):
        export_changes(again, path)
    server_of(alike := build(), tmp_path / "alike")
    with pytest.raises(FileExistsError, match=r"of another export.*delete it"):
        export_changes(alike, path)
    assert path.read_bytes() == first

    # A series that the model has ended is free, for a later job too.
    server_of(again, tmp_path / "next")
    tf_sparse.save_checkpoint(again, tmp_path / "ended")
    tf_sparse.load_checkpoint(later := build(), tmp_path / "ended")
    assert export_changes(later, tmp_path / "2.npz") == 1

    # So is one whose export a script has replaced by being run again.
    server_of(rebuilt := build(), tmp_path)
    assert export_changes(rebuilt, path) == 1
    tf_sparse.save_checkpoint(rebuilt, tmp_path / "checkpoint")
    with pytest.warns(UserWarning, match="records a later updatable export"):
        tf_sparse.load_checkpoint(model, tmp_path / "checkpoint")


def test_a_file_too_large_for_a_request_is_refused_before_a_row_is_read(tmp_path, monkeypatch):
    whole = around(DistEmbedding(100, 4, name="whole"))
    tracked = around(layer := DynamicEmbedding(100, 4, name="tracked"))
    server_of(whole, tmp_path / "whole")
    server = server_of(tracked, tmp_path)
    monkeypatch.setattr(change_file, "MOST_BYTES", 10 * (16 + 8))
    layer.set_rows(np.arange(11), np.ones((11, 4)))
    with monkeypatch.context() as patch:
        patch.delattr(Source, "read")
        for call in (export_changes, server_of):
            with pytest.raises(ValueError, match=r"'whole'.* 2 GiB .*track_changes=True"):
                call(whole, tmp_path / "refused")
        with pytest.raises(ValueError, match=r"'tracked'.* 2 GiB .*export again"):
            export_changes(tracked, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    layer.reset_rows([0])
    export_changes(tracked, tmp_path / "1.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)


@pytest.mark.parametrize("track_changes", [False, True])
def test_nan_and_half_written_tables_are_not_shipped(tmp_path, track_changes):
    table = DistEmbedding(9, 2, track_changes=track_changes, name="t")
    model = around(table, dense := keras.layers.Dense(1, dtype="bfloat16", name="head"))
    server, path = server_of(model, tmp_path), tmp_path / "1.npz"
    table.set_rows([7], [[0, np.nan]])
    with pytest.raises(ValueError, match=r"'t' holds NaN for the id 7.*reset_rows.*No change file"):
        export_changes(model, path)
    table.reset_rows([7])
    dense.bias.assign([np.nan])
    with pytest.raises(ValueError, match="'head/bias' holds NaN"):
        export_changes(model, path)
    dense.bias.assign([1])
    with pytest.raises(KeyboardInterrupt), turns.overwriting(storages_of(model), "load_checkpoint"):
        raise KeyboardInterrupt
    with pytest.raises((RuntimeError, ValueError), match="load_checkpoint"):
        export_changes(model, path)
    with turns.overwriting(storages_of(model), "load_checkpoint"):
        assert not path.exists()
    export_changes(model, path)
    assert update(server, path) == (True, 1)


def test_files_from_several_threads_hold_whole_tables_and_form_one_series(tmp_path):
    """A step or a change of rows writes the same value to every row, in both shards."""
    model = around(layer := DistEmbedding(64, 2, "zeros", num_shards=2, track_changes=True))
    server, ids, done = server_of(model, tmp_path), np.arange(64), threading.Event()
    model.train_on_batch(ids, np.ones((64, 2)))

    def write():
        while not done.is_set():
            model.train_on_batch(ids, np.ones((64, 2)))
            layer.set_rows(ids, np.full((64, 2), np.random.default_rng().normal()))

    def ship(name):
        return export_changes(model, path := tmp_path / f"{name}.npz"), path

    with ThreadPoolExecutor(3) as threads:
        writer = threads.submit(write)
        try:
            files = sorted(threads.map(ship, range(16)))
        finally:
            done.set()
        writer.result()
    for number, (_, path) in enumerate(files, 1):
        assert update(server, path) == (True, number)
        assert len(np.unique(rows_of(server, ids))) == 1


def test_a_step_that_does_not_wait_its_turn_stops_the_file(tmp_path, monkeypatch):
    model, read = around(DistEmbedding(4, 1, track_changes=True)), Source.read
    model.compile(keras.optimizers.SGD(), "mse", run_eagerly=True)
    server = server_of(model, tmp_path)

    def step_and_read(*arguments):
        model.train_on_batch(np.arange(4), np.ones(4))
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Another thread"):
        patch.setattr(Source, "read", step_and_read)
        export_changes(model, tmp_path / "1.npz")
    assert export_changes(model, tmp_path / "1.npz") == 1
    update(server, tmp_path / "1.npz")
    np.testing.assert_array_equal(rows_of(server, range(4)), model(np.arange(4)))


def test_a_file_needs_no_recent_numpy(tmp_path, monkeypatch):
    """Before 2.2, `savez` stores each of its keyword arguments as an array."""
    savez, model = np.savez, around(keras.layers.Embedding(3, 1))
    server = server_of(model, tmp_path)

    def as_before(file, **arrays):
        savez(file, **{name.replace("allow_pickle", "stored"): a for name, a in arrays.items()})

    monkeypatch.setattr(np, "savez", as_before)
    export_changes(model, tmp_path / "1.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)


@pytest.mark.parametrize("names", [("ranker", "ranker"), (None, None), ("ranker", "renamed")])
def test_no_checkpoint_holds_a_deleted_key_once_its_series_is_over(tmp_path, names):
    def build(name, *later):
        model = around(users := DynamicEmbedding(9, 1, name="users"), *later, name=name)
        return model, users

    def is_saved(model):
        tf_sparse.save_checkpoint(model, tmp_path / "latest")
        return holds(tmp_path / "latest", key)

    (old, users), key = build(names[0]), np.int64(0x1122334455667788)
    users.set_rows([key], [[1]])
    server_of(old, tmp_path)
    users.reset_rows([key])
    assert is_saved(old)  # as a debt
    shutil.copytree(tmp_path / "latest", tmp_path / "old")

    new, _ = build(names[1], keras.layers.Dense(1))
    tf_sparse.load_checkpoint(new, tmp_path / "old", skip_mismatch=True)
    server_of(new, tmp_path)
    assert not is_saved(new)
    tf_sparse.load_checkpoint(new, tmp_path / "old", skip_mismatch=True)
    assert not is_saved(new)
    export_changes(old, tmp_path / "1.npz")
    assert not is_saved(old)


def test_a_finished_series_that_an_earlier_version_saved_ends_on_loading(tmp_path, monkeypatch):
    def build():
        layers = DynamicEmbedding(9, 1, name="users"), keras.layers.Dense(1)
        return around(*layers, name="ranker"), layers[0]

    (model, users), key = build(), np.int64(0x1122334455667788)
    users.set_rows([key], [[1]])
    server_of(around(users, name="ranker"), tmp_path)
    users.reset_rows([key])
    with monkeypatch.context() as patch:
        patch.setattr(shipments, "_succeeds", lambda *_: False)
        server_of(model, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    assert holds(tmp_path / "checkpoint", key)
    tf_sparse.load_checkpoint(model := build()[0], tmp_path / "checkpoint")
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    assert not holds(tmp_path / "checkpoint", key)
    assert export_changes(model, tmp_path / "1.npz") == 1


def test_a_new_export_leaves_the_series_of_another_model_on_its_weights_alone(tmp_path):
    tower = around(users := DynamicEmbedding(9, 1))
    server = server_of(tower, tmp_path / "tower")
    server_of(around(users, keras.layers.Dense(1)), tmp_path)
    export_changes(tower, tmp_path / "1.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)

    # Two names for all the weights, of which a later job first exports one anew.
    users = DynamicEmbedding(9, 1, name="t")
    for name in ("first", "second"):
        server = server_of(model := around(users, name=name), tmp_path / name)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model = around(users := DynamicEmbedding(9, 1, name="t"), keras.layers.Dense(1), name="first")
    tf_sparse.load_checkpoint(model, tmp_path / "checkpoint", skip_mismatch=True)
    server_of(model, tmp_path / "first")
    export_changes(around(users, name="second"), tmp_path / "second.npz")
    assert update(server, tmp_path / "second.npz") == (True, 1)
