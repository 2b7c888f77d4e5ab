"""How an export reaches its folder. Most of these publish a copy of one, to spare the tracing."""

import itertools
import os
import shutil
import signal
import uuid
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import update
from session import Session

import tf_sparse
from tf_sparse.serving import draft

gfile = tf.io.gfile


def model_of(value):
    ids = keras.Input((), dtype="int64", name="id")
    return keras.Model(ids, tf_sparse.DistEmbedding(3, 1, weights=np.full((3, 1), value))(ids))


def answer_of(folder):
    return Session(folder).run("predict", {"id": [2]})["output_0"].item()


def contents(folder):
    """Returns the bytes of each file, by its path from the folder on."""
    found = {}
    for name in gfile.listdir(str(folder)) if gfile.isdir(str(folder)) else []:
        if gfile.isdir(path := f"{folder}/{name}"):
            found |= {f"{name}/{inner}": content for inner, content in contents(path).items()}
        else:
            with gfile.GFile(path, "rb") as file:
                found[name] = file.read()
    return found


def put(files, folder):
    for name, content in files.items():
        gfile.makedirs(os.path.dirname(f"{folder}/{name}"))
        with gfile.GFile(f"{folder}/{name}", "wb") as file:
            file.write(content)


def publish(files, folder, on_arrival=lambda: None):
    draft.publish(str(folder), lambda new: put(files, new), on_arrival)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    tf_sparse.export(model_of(1.0), folder := tmp_path_factory.mktemp("old"))
    return contents(folder)


@pytest.fixture(scope="module")
def new(old):
    return {name: b"new " + content for name, content in old.items()} | {"assets/words": b"a b"}


@pytest.fixture
def ram():
    """A file system that is not the local one, and that cannot rename a folder."""
    gfile.makedirs(folder := f"ram://{uuid.uuid4().hex}")
    yield folder
    gfile.rmtree(folder)


MINE = {"assets.extra/warmup": b"mine", "variables/variables.index.bak": b"mine"}


def at_each_change(monkeypatch, action):
    """Calls `action` after each call that changes a folder or waits for the disk."""

    def watched(function):
        def call(*arguments):
            function(*arguments)
            action()

        return call

    for owner, names in [(gfile, "rename remove rmtree makedirs"), (os, "rename fsync")]:
        for name in names.split():
            monkeypatch.setattr(owner, name, watched(getattr(owner, name)))


def fail():
    raise OSError("The disk is full.")


@pytest.mark.parametrize("mishap", [fail, lambda: signal.raise_signal(signal.SIGINT)])
@pytest.mark.parametrize("case", ["existing", "new", "new and remote"])
def test_a_mishap_at_any_point_leaves_the_old_or_the_new(
    tmp_path, ram, monkeypatch, request, old, new, case, mishap
):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    before, mine = (old | MINE, MINE) if case == "existing" else ({}, {})
    outcomes = set()
    for when in itertools.count():
        folder = f"{ram if 'remote' in case else tmp_path}/{when:03}/7"
        put(before, folder)
        calls, arrivals = itertools.count(), []
        with monkeypatch.context() as patch:
            at_each_change(patch, lambda when=when, calls=calls: next(calls) == when and mishap())
            try:
                publish(new, folder, lambda arrivals=arrivals: arrivals.append(True))
                break
            except (OSError, KeyboardInterrupt):
                outcomes.add(bool(arrivals))
        left = {name: data for name, data in contents(folder).items() if "-draft" not in name}
        assert left == (new | mine if arrivals else before), when
        if not arrivals:
            assert gfile.exists(folder) == bool(before) and contents(folder) == before
    assert outcomes == {False, True} and next(calls) <= when  # so no mishap was swallowed
    assert contents(os.path.dirname(folder)) == {f"7/{k}": v for k, v in (new | mine).items()}


def test_after_a_kill_at_any_point_the_next_export_first_restores_a_model(
    tmp_path, monkeypatch, old, new
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    put(old | MINE, tmp_path / "7")
    states = []
    with monkeypatch.context() as patch:
        at_each_change(patch, lambda: states.append(tuple(contents(tmp_path / "7").items())))
        publish(new, tmp_path / "7")
    assert any("saved_model.pb" not in dict(state) for state in states)
    for number, state in enumerate(map(dict, set(states))):
        put(state, folder := tmp_path / f"killed{number}")
        with pytest.raises(OSError, match="full"):
            draft.publish(str(folder), lambda new: fail(), fail)
        has_arrived = state.get("saved_model.pb") == new["saved_model.pb"]
        assert contents(folder) == (new if has_arrived else old) | MINE


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_server_never_sees_a_graph_without_its_variables(
    tmp_path, ram, monkeypatch, old, new, is_remote
):
    base, seen = ram if is_remote else tmp_path, []

    def look():
        visible = {k: v for k, v in contents(f"{base}/7").items() if not k.startswith(".")}
        seen.append(visible if gfile.exists(f"{base}/7") else None)
        assert all(name == "7" or name.startswith(".") for name in gfile.listdir(str(base)))

    at_each_change(monkeypatch, look)
    publish(old, f"{base}/7/")
    assert is_remote or all(state in (None, old) for state in seen)  # it appears all at once
    publish(new, f"{base}/7")
    assert all(state in (old, new) for state in seen if state and "saved_model.pb" in state)
    assert old in seen and seen[-1] == new


def test_files_are_on_the_disk_before_they_arrive_and_their_folder_after(
    tmp_path, monkeypatch, old
):
    synced, folder = {False: set(), True: set()}, tmp_path / "models/7"

    def note(descriptor):
        synced[folder.exists()].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    publish(old, folder)
    assert {path.stat().st_ino for path in (folder, *folder.rglob("*"))} <= synced[False]
    assert {path.stat().st_ino for path in (folder.parent, tmp_path)} <= synced[True]


@pytest.mark.parametrize(
    ("name", "beside_a_model"),
    [("saved_model.pb", False), ("variables/variables.index", False), ("assets/words", True)],
)
def test_a_file_of_the_users_is_not_overwritten(tmp_path, old, new, name, beside_a_model):
    put(before := (old if beside_a_model else {}) | {name: b"mine"}, tmp_path)
    with pytest.raises(FileExistsError, match=f"{name}, which is not part of a SavedModel"):
        publish(new, tmp_path)
    assert contents(tmp_path) == before


def test_a_vocabulary_may_lie_in_the_folder_and_may_change(tmp_path):
    put({"assets/words": b"a\nb\n", "later/words": b"b\na\n"}, tmp_path)
    for source, expected in [("assets", 1), ("later", 2)]:
        word = keras.Input((), dtype="string", name="word")
        lookup = keras.layers.StringLookup(vocabulary=str(tmp_path / source / "words"))
        tf_sparse.export(keras.Model(word, lookup(word)), tmp_path)
        assert Session(tmp_path).run("predict", {"word": ["a"]})["output_0"] == [expected]


def test_an_export_loads_from_its_path_or_is_refused(tmp_path, ram):
    model = model_of(2.0)
    for path in (f"{ram}/1", f"file://{tmp_path}/a*b?/1"):
        tf_sparse.export(model, path)
        loaded = tf.saved_model.load(path.removeprefix("file://"))
        assert loaded.serve(np.int64([2])) == answer_of(path) == 2
    shutil.rmtree(tmp_path / "a*b?")
    for name in ("run[lr=0.1]/1", "a\\b"):
        with pytest.raises(ValueError, match="takes the path for a pattern"):
            tf_sparse.export(model, Path(tmp_path, name))
    assert not list(tmp_path.iterdir())


def test_change_files_are_for_the_model_that_an_interrupted_export_left(tmp_path, monkeypatch):
    model, folder = model_of(1.0), tmp_path / "model"
    tf_sparse.export(model, folder, updatable=True)
    for number, (name, expected) in enumerate([("variables.index", 1), ("saved_model.pb", 3)], 2):
        model.layers[-1].set_table(np.full((3, 1), number))
        rename = gfile.rename

        def interrupted(source, target, name=name, rename=rename):
            rename(source, target)
            if source.endswith(name) and "/new/" in source:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(gfile, "rename", interrupted)
            tf_sparse.export(model, folder, updatable=True)
        assert answer_of(folder) == expected
        tf_sparse.export_changes(model, tmp_path / f"{number}.npz")
        assert update(Session(folder), tmp_path / f"{number}.npz") == (True, 1)
