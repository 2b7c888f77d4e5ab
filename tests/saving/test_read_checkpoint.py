"""`read_checkpoint`, against the layers that were saved and against the stored formats."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse import DistEmbedding, DynamicEmbedding, read_checkpoint, save_checkpoint
from tf_sparse.saving import checkpoint_reader, contents
from tf_sparse.tables import pieces

FORMATS = Path(__file__).parents[1] / "fixtures/formats"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(contents, "PIECE_BYTES", 150)
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 24)


def model_of(*layers):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, [layer(ids) for layer in layers])


def saved(folder, *layers):
    save_checkpoint(model_of(*layers), folder)
    return read_checkpoint(folder)


def joined(parts):
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (101, {"num_shards": 3}),
        (79, {"num_shards": 3, "table_dtype": "bfloat16"}),
        (3, {"num_shards": 5}),
        (50, {"partition": [0, 7, 7], "table_dtype": "float16"}),
    ],
)
def test_a_fixed_table_comes_in_order_of_id(tmp_path, count, options):
    layer = DistEmbedding(count, 3, name="users", **options)
    reader, table = saved(tmp_path, layer), layer.get_table()
    ids, rows = joined(reader.rows("users"))
    np.testing.assert_array_equal(ids, np.arange(count), strict=True)
    np.testing.assert_array_equal(rows, table, strict=True)
    assert max(rows.size for _, rows in reader.rows("users")) <= 24
    ids, rows = joined(reader.rows("users", [count - 1, 0, 1, 0]))
    assert sorted(ids) == [0, 1, count - 1]
    np.testing.assert_array_equal(rows, table[ids])
    with pytest.raises(ValueError, match=f"'users' has no id {count}"):
        reader.row("users", count)
    with pytest.raises(TypeError, match="must be integers"):
        reader.row("users", "1")


def test_a_dynamic_table_has_its_keys_strings_and_unknown_row(tmp_path):
    options = {"keep_strings": True, "unknown": "learned", "num_shards": 2}
    layer = DynamicEmbedding(100, 3, name="words", **options)
    words = [b"", b"zero\0", *(f"größe {n}".encode() for n in range(30))]
    values = np.arange(96, dtype="float32").reshape(32, 3)
    layer.set_rows(tf.constant(words), values)
    reader = saved(tmp_path, layer)
    table = reader.tables["words"]
    assert (table.kind, table.rows, table.capacity) == ("dynamic", 32, 100)
    assert table.stats == layer.stats()
    keys, rows = joined(reader.rows("words"))
    np.testing.assert_array_equal(np.sort(keys), layer.keys())
    np.testing.assert_array_equal(rows, layer.get_rows(keys))
    strings, rows = joined(reader.rows("words", strings=True))
    np.testing.assert_array_equal(rows, values[[words.index(word) for word in strings]])
    np.testing.assert_array_equal(reader.row("words", "zero\0"), values[1])
    np.testing.assert_array_equal(reader.row("words", keys[5]), rows[5])
    assert reader.row("words", "never seen") is None
    for some in {int(keys[5])}, np.array([keys[5]], object):
        assert joined(reader.rows("words", some))[0].tolist() == [keys[5]]
    np.testing.assert_array_equal(reader.unknown_row("words"), layer.get_rows(["never seen"])[0])

    layer.set_rows([12345], [[1, 2, 3]])
    with pytest.raises(ValueError, match="key 12345 has no string"):
        list(saved(tmp_path, layer).rows("words", strings=True))


def test_one_row_costs_one_piece(tmp_path, monkeypatch):
    fixed, dynamic = DistEmbedding(99, 3, name="a", num_shards=2), DynamicEmbedding(99, 3, name="b")
    dynamic.set_rows(np.arange(50), np.ones((50, 3)))
    reader, read, names = saved(tmp_path, fixed, dynamic), checkpoint_reader.read_piece, []
    monkeypatch.setattr(checkpoint_reader, "read_piece", lambda *a: names.extend(a[3]) or read(*a))
    assert reader.row("a", 77) is not None and reader.row("b", 49) is not None
    assert [name for name in names if name != "records"] == ["model0", "model1"]


def test_tables_get_distinct_names(tmp_path):
    def tower(name, layer):
        ids = keras.Input((), dtype="int64")
        return keras.Model(ids, layer(ids), name=name)

    twins = [DistEmbedding(size, 2, name="users") for size in (3, 4)]
    keyed = [DynamicEmbedding(9, 2, name="tags", unknown=u) for u in ("zeros", "learned")]
    unnamed = DistEmbedding(5, 2)
    towers = map(tower, ("left", "right", None, None), twins + keyed)
    reader = saved(tmp_path, *towers, unnamed)
    assert {name: (table.rows, table.has_unknown_row) for name, table in reader.tables.items()} == {
        "left/users": (3, False),
        "right/users": (4, False),
        "tags#1": (0, False),
        "tags#2": (0, True),
        unnamed.name: (5, False),
    }
    assert list(reader.rows("tags#1")) == [] and reader.step is None
    for name, cause in [("users", "several tables"), ("tags", "several"), ("sers", "no table")]:
        with pytest.raises(ValueError, match=f"{cause} .*called '{name}'. Choose from"):
            reader.rows(name)


@pytest.mark.parametrize("version", ["1", "2"])
def test_earlier_formats_are_read(version):
    reader = read_checkpoint(FORMATS / version / "collection/checkpoint")
    assert list(reader.tables) == ["tables/a", "tables/b", "tables/half"]
    expected = np.load(FORMATS / version / "collection/contents.npz").values()
    for name, table in zip(("a", "b", "tables/half"), expected, strict=False):
        np.testing.assert_array_equal(joined(reader.rows(name))[1], table)
    assert read_checkpoint(FORMATS / version / "checkpoint").step == 5  # an epoch of five batches


@pytest.mark.parametrize("name", ["1/compression", "2/shipment"])
def test_a_check_reads_every_file(tmp_path, name):
    folder = shutil.copytree(FORMATS / name / "checkpoint", tmp_path / "copy")
    reader = read_checkpoint(folder)
    reader.check()
    for path in folder.glob("*/*.data-*"):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(ValueError, match=path.name):
            reader.check()
        path.write_bytes(content)


def test_damage_is_named_and_spares_other_tables(tmp_path):
    layers = [DistEmbedding(20, 3, name=name) for name in "ab"]
    reader = saved(tmp_path, *layers)
    (data,) = tmp_path.glob("tf_sparse-*")
    for suffix in (".index", ".data-00000-of-00001"):
        shutil.copy(data / f"model1-0-0{suffix}", data / f"model1-0-1{suffix}")
    with pytest.raises(ValueError, match=r"model1-0-1\.data.* not what its manifest describes"):
        list(reader.rows("b"))
    (data / "model1-0-1.index").unlink()
    with pytest.raises(FileNotFoundError, match=r"model1-0-1\.index is missing"):
        reader.rows("b")
    np.testing.assert_array_equal(joined(reader.rows("a"))[1], layers[0].get_table())


def test_an_open_reader_holds_up_no_save_and_notices_one(tmp_path):
    layer = DistEmbedding(40, 3, name="users")
    reader = saved(tmp_path, layer)
    parts = reader.rows("users")
    next(parts)
    saved(tmp_path, layer)
    for read in (lambda: list(parts), reader.check, lambda: reader.row("users", 0)):
        with pytest.raises(OSError, match="was replaced or deleted while it was being read"):
            read()


def test_another_file_system():
    layer = DistEmbedding(30, 3, name="users", num_shards=2)
    reader = saved("ram://read_checkpoint/monday", layer)
    reader.check()
    np.testing.assert_array_equal(joined(reader.rows("users"))[1], layer.get_table())


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("2/run", "a folder of checkpoints: checkpoint-000001"),
        ("1/model.keras", "a file of Keras's"),
        ("1/tf_checkpoint", "a checkpoint of TensorFlow's"),
        ("1/checkpoint/manifest.json", "Pass its folder"),
        ("3/strings/export", "a SavedModel"),
        ("nowhere", "does not exist"),
    ],
)
def test_other_things_are_called_what_they_are(path, message):
    with pytest.raises(FileNotFoundError, match=f"{path} .*{message}"):
        read_checkpoint(FORMATS / path)
