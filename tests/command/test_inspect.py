"""`python -m tf_sparse inspect`, and what all commands have in common."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_sparse
from tf_sparse.command.main import main

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
SHIPMENT = FORMATS / "2/shipment"


@pytest.fixture
def inspect(capsys):
    def run(path, *options, status=0):
        """Returns the facts, if any were printed, and the error's line."""
        assert main(["inspect", str(path), "--json", *options]) == status
        output, error = capsys.readouterr()
        assert error.count("\n") == status
        assert main(["inspect", str(path), *options]) == status
        text = capsys.readouterr().out
        assert (str(path) in text) == bool(output)
        return output and json.loads(output), error

    return run


def test_every_stored_checkpoint_is_whole(inspect):
    versions = set()
    for path in FORMATS.rglob("manifest.json"):
        facts, manifest = inspect(path.parent)[0], json.loads(path.read_text())
        assert facts["whole"] is True and facts["version"] == manifest["version"]
        shapes = [array["shape"] for array in manifest["model"] if array["piece_rows"]]
        assert [[table["rows"], table["width"]] for table in facts["tables"].values()] == shapes
        versions.add(facts["version"])
    assert versions == {1, 2, 3}


@pytest.mark.parametrize(("folder", "export"), [("2/shipment", "first"), ("3/strings", "export")])
def test_an_export_its_change_files_and_the_checkpoint_agree(inspect, folder, export):
    entries = {Path(entry["path"]).name: entry for entry in inspect(FORMATS / folder)[0]["entries"]}
    changes = {name: np.load(FORMATS / folder / name) for name in entries if ".npz" in name}
    series = int(changes["1.npz"]["export"])
    assert entries["checkpoint"]["shipments"] == [{"series": series, "number": len(changes)}]
    assert entries[export]["series"] == series and "update" in entries[export]["signatures"]
    assert set(entries[export]["tables"]) == {
        n.split("/")[0] for n in entries["checkpoint"]["tables"]
    }
    for name, arrays in changes.items():
        facts = entries[name]
        assert (facts["series"], facts["number"]) == (series, arrays["number"])
        for array, table in facts["tables"].items():
            assert table["rows"] == len(arrays[f"{array}_rows"])
            assert table["dropped"] == len(arrays.get(f"{array}_dropped", []))


def test_the_text_shows_how_full_a_table_is(capsys):
    assert main(["inspect", str(SHIPMENT / "checkpoint")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "step 9" in lines
    full = "full dynamic 48 11 float32 2.1 KiB 1 100% of 48 held, 0 waiting, 0 expired, 10 evicted"
    assert full in lines


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit(path):
    arrays = dict(np.load(path))
    arrays["weight11"] += 1
    np.savez(path, **arrays)


def replace(path):
    shutil.copy(FORMATS / "3/strings/export/variables" / path.name, path)


@pytest.mark.parametrize(
    ("pattern", "damages"),
    [
        ("checkpoint/manifest.json", [cut, flip, os.remove]),
        ("checkpoint/*/model3-waiting-0-0.data*", [cut, flip, os.remove]),
        ("checkpoint/*/optimizer2-0-0.index", [cut, flip, os.remove]),
        ("checkpoint/*/common.index", [cut, flip]),
        ("first/saved_model.pb", [cut, os.remove]),
        ("first/fingerprint.pb", [cut]),
        ("first/variables/*.index", [cut, flip, os.remove, replace]),
        ("first/variables/*.data*", [cut, flip, os.remove, replace]),
        ("1.npz", [cut, flip, edit]),
    ],
)
def test_a_damaged_file_is_named(inspect, tmp_path, pattern, damages):
    for damage in damages:
        folder = shutil.copytree(SHIPMENT, tmp_path / damage.__name__)
        (path,) = folder.glob(pattern)
        damage(path)
        facts, error = inspect(folder / pattern.split("/")[0], status=1)
        assert facts["whole"] is False and facts["problem"] in error
        assert path.name.removesuffix("00000-of-00001") in error


def test_a_folder_shows_which_is_damaged_and_quick_claims_nothing(inspect, tmp_path):
    for name in ("checkpoint-000001", "checkpoint-000002"):
        shutil.copytree(FORMATS / "2/checkpoint", tmp_path / name)
    shutil.copytree(FORMATS / "1/graph", tmp_path / "foreign")
    np.savez(tmp_path / "foreign.npz", ids=[1])
    flip(*tmp_path.glob("*2/*/model0-1-0.data*"))
    assert [entry["whole"] for entry in inspect(tmp_path, status=1)[0]["entries"]] == [True, False]
    assert inspect(tmp_path, "--quick")[0]["whole"] is None


def test_merged_files_show_their_range_and_a_folder_its_gaps(inspect, tmp_path):
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, tf_sparse.DistEmbedding(9, 2, name="users")(ids))
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    paths = [tmp_path / f"{number}.npz" for number in range(1, 6)]
    for path in paths:
        tf_sparse.export_changes(model, path)
    tf_sparse.merge_changes(paths[:2], tmp_path / "merged.npz")
    facts = inspect(tmp_path / "merged.npz")[0]
    assert (facts["first_number"], facts["number"], facts["whole"]) == (1, 2, True)
    for path in paths[1:4]:
        path.unlink()
    gap = {"series": inspect(tmp_path / "export")[0]["series"], "first_number": 3, "number": 4}
    facts = inspect(tmp_path, status=1)[0]
    assert facts["gaps"] == [gap] and "lacks change files 3 to 4" in facts["problem"]
    paths[0].unlink(), (tmp_path / "merged.npz").unlink()
    assert inspect(tmp_path, status=1)[0]["gaps"] == [{**gap, "first_number": 1}]
    with zipfile.ZipFile(paths[4], "a") as file, file.open("allow_pickle.npy", "w") as extra:
        np.save(extra, False)  # as NumPy before 2.2 wrote it
    assert inspect(paths[4])[0]["whole"]


def test_two_different_files_of_one_number_are_named(inspect, tmp_path):
    ids, layer = keras.Input((), dtype="int64"), tf_sparse.DistEmbedding(9, 2)
    tf_sparse.export(model := keras.Model(ids, layer(ids)), tmp_path / "export", updatable=True)
    tf_sparse.save_checkpoint(model, tmp_path / "before")
    for number in (1, 2):
        model = keras.Model(ids, (layer := tf_sparse.DistEmbedding(9, 2))(ids))
        tf_sparse.load_checkpoint(model, tmp_path / "before")
        layer.set_rows([0], [[number, 0]])
        tf_sparse.export_changes(model, tmp_path / f"changes/{number}.npz")
    assert "2.npz are from different runs" in inspect(tmp_path / "changes", status=1)[0]["problem"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("1/model.weights.h5", "a file of Keras's"),
        ("1/tf_checkpoint.index", "a checkpoint of TensorFlow's"),
        ("1/graph", "tf_sparse.export did not write"),
        ("1/after_another_epoch.npz", "not a checkpoint, an export or a change file"),
    ],
)
def test_a_foreign_file_is_named(inspect, path, message):
    facts, error = inspect(FORMATS / path, status=1)
    assert not facts and path in error and message in error


def test_a_terminal_shows_progress(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # with which rich takes any stream for a terminal
    monkeypatch.setenv("TERM", "xterm")
    assert main(["inspect", str(SHIPMENT / "checkpoint"), "--json"]) == 0
    output, error = capsys.readouterr()
    assert json.loads(output)["whole"] and "100%" in error


def test_a_wrong_command_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["dump", "runs/monday"])
    assert capsys.readouterr().err.splitlines() == [
        "tf_sparse: the following arguments are required: TABLE, FILE. "
        "See `python -m tf_sparse dump --help`."
    ]


def test_a_real_process_logs_nothing_even_if_its_pipe_is_closed():
    environment = {name: value for name, value in os.environ.items() if "TF_CPP" not in name}
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run(
        [sys.executable, "-m", "tf_sparse", "inspect", SHIPMENT],
        cwd=Path(tf_sparse.__file__).parents[1],
        env=environment,
        stdout=writing,
        stderr=subprocess.PIPE,
        timeout=900,
    )
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (141, b"")
