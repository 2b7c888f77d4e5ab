"""`python -m tf_sparse dump`, read back by NumPy."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_sparse
from tf_sparse.command.main import main
from tf_sparse.saving import contents
from tf_sparse.tables import pieces
from tf_sparse.tables.row_files import arrays

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
WORDS = [f"größe{'!' * n}".encode() for n in range(20)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(contents, "PIECE_BYTES", 150)
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 60)


def save(folder, words=WORDS):
    """Saves a table of each kind, and returns their layers by name."""
    layers = [
        tf_sparse.DistEmbedding(77, 3, name="fixed", num_shards=3, table_dtype="float16"),
        tf_sparse.DynamicEmbedding(99, 3, name="keys", num_shards=2),
        tf_sparse.DynamicEmbedding(99, 3, name="words", keep_strings=True),
        tf_sparse.DynamicEmbedding(99, 3, name="empty", keep_strings=True),
    ]
    ids, random = keras.Input((), dtype="int64"), np.random.default_rng(0)
    model = keras.Model(ids, [layer(ids) for layer in layers])
    layers[1].set_rows(random.integers(-(2**63), 2**63, 30), random.normal(size=(30, 3)) ** 9)
    layers[2].set_rows(tf.constant(words), random.normal(size=(len(words), 3)))
    tf_sparse.save_checkpoint(model, folder)
    return {layer.name: layer for layer in layers}


def dump(*arguments):
    return main(["dump", *map(str, arguments)])


def read(path, are_strings=False):
    if path.suffix == ".npz":
        return np.load(path)["ids"], np.load(path)["rows"]
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
        ids = frame["id"].str.encode("utf-8") if are_strings else frame["id"]
        return ids.to_numpy(), np.array(frame["vector"].tolist(), np.float32).reshape(-1, 3)
    if path.suffix == ".npy":
        return np.arange(len(np.load(path))), np.load(path)
    lines = [line.split(b" ") for line in path.read_bytes().splitlines()]
    if path.suffix == ".vec":
        assert list(map(int, lines.pop(0))) == [len(lines), 3]
    ids = np.array([line[0] if are_strings else int(line[0]) for line in lines])
    return ids, np.array([line[1:] for line in lines], np.float32).reshape(-1, 3)


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".npy", ".vec", ".txt"])
def test_each_format_holds_the_layers_rows(tmp_path, suffix):
    layers = save(tmp_path / "saved")
    expected = {"fixed": range(77), "keys": layers["keys"].keys(), "words": WORDS, "empty": []}
    for name in ["fixed"] if suffix == ".npy" else layers:
        path = tmp_path / f"{name}{suffix}"
        assert dump(tmp_path / "saved", name, path) == 0
        ids, rows = read(path, name == "words")
        assert sorted(ids) == list(expected[name]) and rows.shape == (len(ids), 3)
        if len(ids):
            live = layers[name].get_rows(ids.tolist()).astype("float32")
            np.testing.assert_array_equal(rows, live, strict=True)


def test_every_format_version(tmp_path):
    for version in "12":
        folder, path = FORMATS / version / "collection", tmp_path / f"{version}.npy"
        assert dump(folder / "checkpoint", "b", path) == 0
        np.testing.assert_array_equal(np.load(path), np.load(folder / "contents.npz")["arr_1"])
    assert dump(FORMATS / "3/strings/checkpoint", "words", tmp_path / "3.txt") == 0
    assert sorted((tmp_path / "3.txt").read_text().splitlines()) == ["a 1 0", "größer 2 0"]


@pytest.mark.parametrize(
    ("word", "suffix", "message"),
    [
        (b"new york", ".vec", "white space"),
        (b"zero\0", ".npz", "the zero at its end"),
        (b"x" * (arrays.LONGEST_IN_NPZ + 1), ".npz", "at most 1,024 bytes"),
    ],
    ids=["space", "zero", "long"],
)
def test_a_string_that_a_format_would_spoil_is_refused(tmp_path, capsys, word, suffix, message):
    layer, path = save(tmp_path / "saved", [*WORDS, word])["words"], tmp_path / f"words{suffix}"
    assert dump(tmp_path / "saved", "words", path) == 1
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == ["saved"]
    assert dump(tmp_path / "saved", "words", path, "--keys") == 0
    assert sorted(read(path)[0]) == layer.keys().tolist()


def test_a_refusal_or_a_failure_leaves_the_file_as_it_was(tmp_path, capsys):
    saved = shutil.copytree(FORMATS / "2/dynamic/checkpoint", tmp_path / "saved")
    (path := tmp_path / "rows.npz").write_text("mine")
    (damaged,) = saved.glob("*/model0-1-0.data*")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    for arguments, message in [
        (["bags", path], "rows.npz exists"),
        (["plain", path, "--overwrite"], damaged.name),
        (["bag", path, "--overwrite"], "no table that is called 'bag'"),
        (["bags", tmp_path / "rows.csv"], "must end in one of .npz"),
        (["bags", tmp_path / "rows.npy"], "need their keys"),
        (["bags", path / "rows.npz"], "Could not write"),
    ]:
        assert dump(saved, *arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        assert sorted(os.listdir(tmp_path)) == ["rows.npz", "saved"] and path.read_text() == "mine"
    assert dump(saved, "bags", path, "--overwrite") == 0
    assert np.load(path)["rows"].shape == (41, 4)
