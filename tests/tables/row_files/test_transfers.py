"""What `import_rows` and `export_rows` do to tables, and what other programs read in the files."""

import os
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding
from tf_sparse.tables import turns
from tf_sparse.tables.row_files import formats, importing
from tf_sparse.tables.row_files.repeats import SortedRuns

RANDOM = np.random.default_rng(0)
ROWS = (RANDOM.normal(size=(30, 3)) ** 9).astype(np.float32)
KEYS = [-(2**63), 2**63 - 1, 0, *RANDOM.integers(-(2**63), 2**63, 27).tolist()]
WORDS = [f"größe\N{NO-BREAK SPACE}{'!' * n}" for n in range(27)] + ["7", "nan", "#"]
KINDS = {
    "fixed": (range(30), lambda shards: DistEmbedding(30, 3, num_shards=shards)),
    "keys": (KEYS, lambda shards: DynamicEmbedding(30, 3, num_shards=shards, min_count=3)),
    "words": (WORDS, lambda shards: DynamicEmbedding(30, 3, num_shards=shards, keep_strings=True)),
}


def read(path, are_words=False):
    """Returns a file's rows by id, as NumPy, pandas or plain Python reads them."""
    if path.endswith(".npy"):
        return dict(enumerate(np.load(path).tolist()))
    if path.endswith(".npz"):
        ids, rows = np.load(path)["ids"].tolist(), np.load(path)["rows"]
        ids = [word.decode() for word in ids] if are_words else ids
    elif path.endswith(".parquet"):
        frame = pd.read_parquet(path)
        ids, rows = frame["id"].tolist(), np.stack(frame["vector"])
    else:
        lines = [line.split(" ") for line in Path(path).read_text("utf-8").split("\n")[:-1]]
        assert not path.endswith(".vec") or lines.pop(0) == [str(len(lines)), "3"]
        ids = [line[0] if are_words else int(line[0]) for line in lines]
        rows = np.array([line[1:] for line in lines], np.float32)
    assert rows.dtype == np.float32 and len(set(ids)) == len(ids)
    return dict(zip(ids, rows.tolist(), strict=True))


@pytest.mark.sampled(kind=["fixed", "words"])
@pytest.mark.parametrize("suffix", ["parquet", "npz", "npy", "vec", "txt"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_full_table_makes_a_round_trip_to_other_shards(kind, suffix):
    (ids, make), path = KINDS[kind], f"rows.{suffix}"
    first, second = make(1), make(3)
    first.set_rows(list(ids), ROWS)
    if suffix == "npy" and kind != "fixed":
        with pytest.raises(ValueError, match="need their keys"):
            first.export_rows(path)
        return
    assert first.export_rows(path) == 30 and second.import_rows(Path(path)) == 30
    np.testing.assert_array_equal(second.get_rows(list(ids)), ROWS)
    assert second.export_rows(f"again.{suffix}") == 30
    expected = dict(zip(ids, ROWS.tolist(), strict=True))
    assert read(path, kind == "words") == read(f"again.{suffix}", kind == "words") == expected


@pytest.mark.parametrize("suffix", ["parquet", "npz", "vec", "txt"])
def test_an_empty_table_and_one_of_width_one_on_another_file_system(suffix, tmp_path):
    path = f"ram://{tmp_path.name}/rows.{suffix}"
    first, second = DynamicEmbedding(9, 1), DynamicEmbedding(9, 1)
    assert first.export_rows(path) == 0
    if suffix == "txt":  # which has no header to say that it is whole
        with pytest.raises(ValueError, match="is empty"):
            second.import_rows(path)
    else:
        assert second.import_rows(path) == 0
    first.set_rows([2, 5, 6], [[1], [2], [3]])  # whose first line must not read "2 1"
    assert first.export_rows(path) == second.import_rows(path) == 3
    assert second.get_rows([2, 5, 6]).tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_rows_take_the_tables_dtype_and_leave_as_float32(dtype):
    options = {"dtype" if dtype == "float64" else "table_dtype": dtype}
    layer, rows = DistEmbedding(30, 3, **options), RANDOM.normal(size=(30, 3))
    np.save("rows.npy", rows)
    layer.import_rows("rows.npy")
    stored = rows.astype(tf.as_dtype(dtype).as_numpy_dtype)
    assert layer.get_table().tolist() == stored.tolist()
    layer.export_rows("rows.parquet")
    assert list(read("rows.parquet").values()) == stored.astype(np.float32).tolist()


def test_a_collection_changes_only_the_named_rows_of_the_named_table():
    tables = {name: tf_sparse.Table(5, 3, "ones") for name in "ab"}
    tables |= {name: tf_sparse.DynamicTable(5, 3) for name in "cd"}
    layer = tf_sparse.DistEmbeddingCollection(tables)
    np.savez("rows.npz", ids=[4, 1], rows=ROWS[:2])
    assert layer.import_rows("b", "rows.npz") == layer.import_rows("d", "rows.npz") == 2
    ones, given = {i: [1, 1, 1] for i in range(5)}, {4: ROWS[0].tolist(), 1: ROWS[1].tolist()}
    for name, expected in {"a": ones, "b": ones | given, "c": {}, "d": given}.items():
        layer.export_rows(name, "out.npz")
        assert read("out.npz") == expected


@pytest.mark.parametrize("kind", ["fixed", "keys"])
def test_training_goes_on_as_after_set_rows(kind):
    """FTRL would otherwise replace the rows by what its state implies."""

    def run(give):
        layer, optimizer = KINDS[kind][1](2), tf_sparse.SparseFtrl(0.1)
        layer.set_rows(range(9), np.ones((9, 3)))
        for step in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(np.arange(7), training=True) ** 2)
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            if step == 0:
                give(layer)
        return layer.get_rows(range(9))

    np.savez("rows.npz", ids=[1, 8], rows=np.full((2, 3), 5))
    found = run(lambda layer: layer.import_rows("rows.npz"))
    np.testing.assert_array_equal(found, run(lambda layer: layer.set_rows([1, 8], [[5] * 3] * 2)))
    assert 4.5 < found[1, 0] < 5


def test_a_vocabulary_chooses_rows_and_gives_them_their_ids():
    np.savez("words.npz", ids=["[UNK]", *WORDS[1:]], rows=ROWS)
    Path("numbers.txt").write_text("7 1 2 3\n-8 4 5 6\n")
    lookup = keras.layers.StringLookup(vocabulary=[WORDS[20], "new", "7"], num_oov_indices=2)
    layer = DistEmbedding(lookup.vocabulary_size(), 3, "ones")
    assert layer.import_rows("words.npz", vocabulary=lookup.get_vocabulary()) == 4
    np.testing.assert_array_equal(layer.get_table(), [*ROWS[[0, 0, 20]], [1, 1, 1], ROWS[27]])
    assert layer.import_rows("numbers.txt", vocabulary=tf.constant(["a", "7"])) == 1
    assert layer.import_rows("numbers.txt", vocabulary=np.array([-8, 3])) == 1
    assert layer.get_rows([0, 1]).tolist() == [[4, 5, 6], [1, 2, 3]]
    for vocabulary, error, message in [
        ({"7": 1}, TypeError, "in the order of their ids"),
        (["x"], ValueError, "None of the ids"),
        ([7], ValueError, "call for integers"),
        (WORDS, ValueError, "has 30 words, but .* input_dim=5"),
        (None, ValueError, "has 30 rows, but .* `vocabulary`"),
    ]:
        with pytest.raises(error, match=message):
            layer.import_rows("words.npz", vocabulary=vocabulary)
    with pytest.raises(ValueError, match="takes no `vocabulary`"):
        DynamicEmbedding(99, 3).import_rows("words.npz", vocabulary=WORDS)


@pytest.mark.parametrize(
    ("keeps", "strings", "key"),
    [(False, None, 7), (False, True, "7"), (True, None, "7"), (True, False, 7)],
)
def test_whether_digits_in_text_are_a_key_or_a_string(keeps, strings, key):
    Path("rows.txt").write_text("7 1 2\n")
    layer = DynamicEmbedding(9, 2, keep_strings=keeps)
    layer.import_rows("rows.txt", strings=strings)
    assert layer.get_rows([key]).tolist() == [[1, 2]]


def test_an_import_evicts_nothing():
    layer = DynamicEmbedding(30, 3)
    layer.set_rows(KEYS[:20], ROWS[:20])
    np.savez("rows.npz", ids=[*KEYS[10:], 5], rows=np.ones((21, 3)))
    with pytest.raises(ValueError, match="holds 20 keys, so it has no room for 11 new"):
        layer.import_rows("rows.npz")
    np.testing.assert_array_equal(layer.get_rows(KEYS), [*ROWS[:20], *np.zeros((10, 3))])
    np.savez("rows.npz", ids=KEYS[10:], rows=np.ones((20, 3)))
    layer.import_rows("rows.npz")
    np.testing.assert_array_equal(layer.get_rows(KEYS), [*ROWS[:10], *np.ones((20, 3))])


@pytest.mark.parametrize(
    ("last", "value", "path", "message"),
    [
        ("x", np.nan, "rows.parquet", "holds NaN for the id .* `reset_rows`"),
        ("x", np.inf, "rows.npz", "holds inf"),
        ("a b", 1, "rows.vec", "'a b' .* white space"),
        (b"\xe9", 1, "rows.txt", "only UTF-8"),
        (b"\xe9", 1, "rows.parquet", "only UTF-8"),
        (5, 1, "rows.npz", "key 5 has no string"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file(last, value, path, message):
    layer = DynamicEmbedding(99, 3, keep_strings=True)
    layer.set_rows(WORDS, ROWS)
    layer.set_rows([last], [[value] * 3])
    Path(path).write_text("earlier")
    with pytest.raises(ValueError, match=message):
        layer.export_rows(path)
    assert os.listdir() == [path] and Path(path).read_text() == "earlier"
    if value == 1:
        layer.export_rows(path, strings=False)
        assert sorted(read(path)) == layer.keys().tolist()


def test_both_hold_the_turn_from_start_to_end(monkeypatch):
    layer, owners = DistEmbedding(30, 3), []

    def watch(owner, name):
        def watched(*arguments, **keywords):
            owners.extend(turns._threads.values())
            return original(*arguments, **keywords)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    for owner, name in [(formats, "write"), (formats, "opened"), (importing._Import, "write")]:
        watch(owner, name)
    layer.export_rows("rows.npz")
    layer.import_rows("rows.npz")
    assert owners == [threading.get_ident()] * 3 and not turns._threads


def test_a_file_that_changes_between_the_passes(monkeypatch):
    layer, write = DistEmbedding(3000, 3), importing._Import.write
    np.save("rows.npy", np.ones((3000, 3)))
    monkeypatch.setattr("tf_sparse.tables.pieces.PIECE_ELEMENTS", 20_000)

    def changing(path):
        def changed(*arguments):
            np.save(path, np.full((3000, 3), len(path)))
            os.replace(path, "rows.npy")
            return write(*arguments)

        monkeypatch.setattr(importing._Import, "write", changed)

    changing("new.npy")
    layer.import_rows("rows.npy")
    assert (layer.get_table() == 1).all()
    changing("rows.npy")
    with pytest.raises(OSError, match="changed while"):
        layer.import_rows("rows.npy")
    with pytest.raises(ValueError, match="half written"):
        layer.export_rows("out.npy")


def test_wrong_calls(monkeypatch):
    layer = DynamicEmbedding(9, 3)
    np.save("rows.npy", ROWS[:9])
    np.savez("objects.npz", ids=np.array(["a"], object), rows=ROWS[:1])
    Path("rows.bin").touch()
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    for call, error, message in [
        (lambda: layer.import_rows("none.npz"), FileNotFoundError, "none.npz"),
        (lambda: layer.import_rows("rows.bin"), ValueError, "must end in .* gensim"),
        (lambda: layer.import_rows("rows.npy"), ValueError, "rows without ids"),
        (lambda: layer.import_rows("objects.npz"), ValueError, r"`ids` in .* `.astype\(str\)`"),
        (lambda: layer.import_rows(ROWS), TypeError, "needs the path"),
        (lambda: layer.export_rows("a.npz", strings=True), ValueError, "keep_strings=True"),
        (lambda: layer.export_rows("a.parquet"), ImportError, "pip install pyarrow"),
        (tf.function(lambda: layer.export_rows("a.npz"), autograph=False), ValueError, "tf.func"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert len(os.listdir()) == 3


def test_sorted_runs_agree_with_numpy(tmp_path):
    ids = np.concatenate([RANDOM.integers(-2000, 2000, 3000), np.full(900, 7), KEYS])
    with (tmp_path / "runs").open("w+b") as file:
        runs = SortedRuns(file)
        for part in np.array_split(ids, 70):
            runs.add(part)
        distinct, repeated = map(list, zip(*runs.groups(), strict=True))
    values, counts = np.unique(ids, return_counts=True)
    np.testing.assert_array_equal(np.sort(np.concatenate(distinct)), values)
    np.testing.assert_array_equal(np.sort(np.concatenate(repeated)), values[counts > 1])
    assert max(map(len, distinct)) < 300
