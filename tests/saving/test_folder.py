"""What saving does to the checkpoint's folder, and to whatever else is in it."""

import errno
import os
import shutil
import stat
from pathlib import Path

import clusters
import exported
import pytest
import tensorflow as tf
from helpers import assert_same_weights, run_python, small_model
from sampling import EVERY_CASE

from tf_sparse import load_checkpoint, save_checkpoint
from tf_sparse.saving import contents, files, folder

TESTS = Path(__file__).parents[1]


def files_in(path):
    return {
        str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()
    }


@pytest.mark.parametrize("text", ['{"mine": 1}', "[]", "", "\udcff"])
def test_a_foreign_manifest_is_not_overwritten(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text, errors="surrogateescape")
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="Save to another folder"):
        save_checkpoint(small_model(), tmp_path)
    folder.remove_checkpoint(str(tmp_path))
    assert files_in(tmp_path) == before


def test_only_our_own_files_are_deleted(tmp_path):
    shutil.copytree(TESTS / "fixtures/formats/1/checkpoint", tmp_path, dirs_exist_ok=True)
    (old,) = tmp_path.glob("data-*")
    shutil.copytree(old, tmp_path / f"data-{'1' * 32}")  # as a killed save of version 1 left it
    foreign, empty = tmp_path / f"data-{'2' * 32}", tmp_path / f"data-{'3' * 32}"
    foreign.mkdir(), empty.mkdir()
    mine = [foreign / "train.csv", foreign / "manifest.json", old / "notes.txt", tmp_path / "log"]
    for path in mine:
        path.write_text("mine")
    save_checkpoint(small_model(), tmp_path)
    folder.remove_checkpoint(str(tmp_path))
    assert files_in(tmp_path) == {str(path.relative_to(tmp_path)): b"mine" for path in mine}
    assert empty.exists()


def test_every_kind_of_bundle_is_deleted_with_its_checkpoint(tmp_path):
    exported.ship_for_two_days(exported.changing(), tmp_path)
    names = " ".join(files_in(tmp_path / "checkpoint"))
    assert "-waiting-" in names and "shipment0" in names
    folder.remove_checkpoint(str(tmp_path / "checkpoint"))
    assert not files_in(tmp_path / "checkpoint")


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    model, write = small_model(num_shards=3), files.write
    save_checkpoint(model, tmp_path)
    before = files_in(tmp_path)

    def until_full(data, bundle, *arguments):
        if bundle == "model0-2-0":
            raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")
        write(data, bundle, *arguments)

    monkeypatch.setattr(files, "write", until_full)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        save_checkpoint(model, tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["layers=[64,32]", "a*b?", "back\\slash", "[", "50% é {x}", "a:b", "two\nlines", "end/"]
)
@pytest.mark.parametrize("form", ["{}/{}", "file://{}/{}", "{1}"], ids=["plain", "url", "relative"])
def test_any_local_name_works(tmp_path, monkeypatch, name, form):
    monkeypatch.chdir(tmp_path)
    model, other, path = small_model(), small_model(), form.format(tmp_path, name)
    other.set_weights([0 * weight for weight in other.get_weights()])
    save_checkpoint(model, path)
    save_checkpoint(model, path)
    load_checkpoint(other, path)
    assert_same_weights(other, model)
    assert len(list((tmp_path / name).iterdir())) == 2


def test_names_that_cannot_work_are_refused_before_the_save(tmp_path):
    (tmp_path / "file").touch()
    for path, message in (
        ("ram://a[1]", "none of the characters"),
        ("", "empty"),
        (tmp_path / "file", "is a file"),
    ):
        with pytest.raises((ValueError, NotADirectoryError), match=message):
            save_checkpoint(small_model(), path)
    assert not tf.io.gfile.exists("ram://a[1]")


def test_a_file_url_is_flushed(tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda number: flushed.add(os.fstat(number).st_ino))
    save_checkpoint(small_model(), f"file://{tmp_path}")
    assert flushed >= {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_that_cannot_be_synced_is_no_failure_but_a_bad_disk_is(
    tmp_path, monkeypatch, code
):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output error"):
            save_checkpoint(small_model(), tmp_path)
        assert not files_in(tmp_path)
    else:
        save_checkpoint(small_model(), tmp_path)
        assert len(load_checkpoint(small_model(), tmp_path).loaded) == 3


def test_a_load_from_remote_storage_never_searches_its_folder(tmp_path, monkeypatch):
    """`RestoreV2` lists the folder of its prefix. Each pass may fetch each file once."""
    monkeypatch.setattr(contents, "PIECE_BYTES", 64)
    model, other, path = small_model(), small_model(), f"ram://{tmp_path.name}"
    other.set_weights([0 * weight for weight in other.get_weights()])
    save_checkpoint(model, path)
    listed, fetched = [], []

    def restore(real=tf.raw_ops.RestoreV2, **arguments):
        listed.append(len(tf.io.gfile.listdir(os.path.dirname(arguments["prefix"]))))
        return real(**arguments)

    def copy(source, destination, real=tf.io.gfile.copy):
        fetched.append(source)
        real(source, destination)

    monkeypatch.setattr(tf.raw_ops, "RestoreV2", restore)
    monkeypatch.setattr(tf.io.gfile, "copy", copy)
    load_checkpoint(other, path)
    assert_same_weights(other, model)
    pieces = [name for name in fetched if "/model0-" in name]
    assert set(listed) == {2} and len(pieces) == 2 * len(set(pieces)) == 24


def test_verbose_false_is_silent(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(contents, "PIECE_BYTES", 16)
    model = small_model(rows=40)
    for verbose in (False, True):
        save_checkpoint(model, tmp_path, verbose=verbose)
        load_checkpoint(model, tmp_path, verbose=verbose)
        assert bool(capsys.readouterr().out) == verbose


@pytest.mark.parametrize(
    ("workers", "kills"), [(1, 15), (2, 8)] if EVERY_CASE else [(1, 6), (2, 4)]
)
def test_killed_saves_leave_one_whole_checkpoint_and_need_room_for_two(tmp_path, workers, kills):
    if workers > 1:
        clusters.require_a_network()
    output = run_python(TESTS / "programs/killed_saves.py", tmp_path, workers, kills)
    assert output.count("left") >= kills
    assert "left 2" in output, "no kill fell inside a save"
