"""Merged change files, against servers that apply the files one by one."""

import itertools
import json
import re
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import EVERY_ID, KEYS, predict, update
from sampling import EVERY_CASE
from session import Session
from shipped import around, rows_of, server_of

import tf_sparse
from tf_sparse import DynamicEmbedding, DynamicTable, Table, export_changes, merge_changes
from tf_sparse.serving import change_file

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
DAYS, WIDTH = 5, 12
WORDS = np.array([f"<{number}ß{'x' * number}>".encode() for number in range(16)], object)
INPUTS = {"id": np.arange(16), "key": KEYS[:16], "word": WORDS}


def status(server):
    return {name: int(value) for name, value in server.run("status", {"unused": 0}).items()}


def random_series(folder, table_dtype):
    """Exports a model with every kind of entry, and ships random changes for some days."""
    random = np.random.default_rng(0)
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("id", "key")}
    inputs["word"] = keras.Input((), dtype="string", name="word")
    tables = {name: Table(16, WIDTH, track_changes=name != "whole") for name in ("a", "whole", "b")}
    tables["keys"] = DynamicTable(8, WIDTH)
    many = tf_sparse.DistEmbeddingCollection(tables, {name: name for name in tables})
    words = DynamicEmbedding(16, WIDTH, keep_strings=True, unknown="learned")
    outputs = many({name: inputs["key" if name == "keys" else "id"] for name in tables})
    model = keras.Model(inputs, {**outputs, "words": words(inputs["word"])})

    def some(name):
        return random.choice(INPUTS[name], random.integers(3, 9), replace=False)

    def change():
        for table in tables:
            ids = some("key" if table == "keys" else "id")
            many.set_rows(table, ids, random.normal(size=(len(ids), WIDTH)))
        many.reset_rows("keys", some("key"))
        words.set_rows(chosen := some("word"), random.normal(size=(len(chosen), WIDTH)))
        words.reset_rows(some("word"))
        words.weights[-1].assign(random.normal(size=(1, WIDTH)))
        return set(words.top_k(np.ones(WIDTH), 16)[0].numpy()) - {b""}

    @tf.function(input_signature=[tf.TensorSpec([WIDTH])], autograph=False)
    def best(query):
        return {"words": words.top_k(query, 16)[0], "keys": words.keys()}

    held, paths = [change()], [folder / f"{day}.npz" for day in range(1, DAYS + 1)]
    server = server_of(model, folder, table_dtype=table_dtype, endpoints={"best": best})
    answers = [answers_of(server)]
    for path in paths:
        held.append(change())
        export_changes(model, path)
        update(server, path)
        answers.append(answers_of(server))
    return paths, answers, held


def answers_of(server):
    return (
        predict(server, INPUTS),
        predict(server, {"query": np.ones(WIDTH)}, "best"),
        status(server),
    )


@pytest.mark.parametrize(
    "table_dtype", ["int8", *[None, "float16", "bfloat16", "int4"] * EVERY_CASE]
)
def test_any_run_merged_leaves_a_server_as_its_files_do(tmp_path, table_dtype):
    paths, answers, held = random_series(tmp_path, table_dtype)
    histories = ["".join("01"[word in words] for words in held) for word in WORDS]
    for pattern in "^1+0+1", "^0+1+0", "10+1+0":  # came back, came and went, and both
        assert any(re.search(pattern, history) for history in histories)

    # The runs are merged from the shortest on, so that a longer one can be made of merged files.
    random, runs = np.random.default_rng(1), {}
    for first, last in sorted(itertools.combinations(range(DAYS + 1), 2), key=np.ptp):
        path, again = (tmp_path / f"{first + 1}-{last}{end}.npz" for end in ("", "-again"))
        assert merge_changes(random.permutation(paths[first:last]), path) == last
        runs[first, last] = path
        assert {word for word in WORDS if word in path.read_bytes()} <= held[last]
        for name, rows in np.load(path).items():
            if name.endswith("_dropped"):
                assert not set(rows) & set(np.load(path)[name.replace("dropped", "ids")])
        if last - first > 1:
            middle = random.integers(first + 1, last)
            parts = [runs[first, middle], runs[random.integers(first + 1, middle + 1), last]]
            merge_changes(random.permutation([*parts, random.choice(paths[first:last])]), again)
            np.testing.assert_equal(dict(np.load(again)), dict(np.load(path)))

    # A session cannot go back, so each way through the days needs a new one.
    ways = [[(0, DAYS)], [(0, 1), (1, 3), (3, 4), (2, 5)]]
    for first, last in runs if EVERY_CASE and table_dtype == "int8" else []:
        at = random.integers(first, last)
        ways.append([*((day, day + 1) for day in range(at)), (first, last)])
    for way in ways:
        server = Session(tmp_path / "export")
        for first, last in way:
            path = paths[first] if last == first + 1 else runs[first, last]
            assert update(server, path) == (True, last)
            np.testing.assert_equal(answers_of(server), answers[last])
        for path in paths[0], paths[last - 1], runs[0, last], runs[0, 1]:
            assert update(server, path) == (False, last)
        np.testing.assert_equal(answers_of(server), answers[last])


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Day d writes d into the rows of the keys 0 and d. Another job writes day 3 differently."""
    folder = tmp_path_factory.mktemp("series")
    model, fork = (around(DynamicEmbedding(9, 1, name="t")) for _ in range(2))
    tf_sparse.export(model, folder / "export", updatable=True)
    for day in range(1, 5):
        model.get_layer("t").set_rows([0, day], [[day], [day]])
        export_changes(model, folder / f"{day}.npz")
        if day == 2:
            tf_sparse.save_checkpoint(model, folder / "checkpoint")
    tf_sparse.load_checkpoint(fork, folder / "checkpoint")
    export_changes(fork, folder / "fork.npz")

    def merged(*names, to):
        merge_changes([folder / f"{name}.npz" for name in names], to)
        return to

    return SimpleNamespace(folder=folder, export=folder / "export", merged=merged)


def test_status_names_the_export_and_its_last_file(series, tmp_path):
    export = int(np.load(series.folder / "1.npz")["export"])
    session, loaded = Session(series.export), tf.saved_model.load(series.export)
    assert status(session) == loaded.status() == {"export": export, "number": 0}
    entries = np.load(series.merged(1, 2, 3, to=tmp_path / "merged.npz"))
    session.run("update", json.loads(json.dumps({n: a.tolist() for n, a in entries.items()})))
    loaded.signatures["update"](**entries)
    assert status(session) == loaded.status() == {"export": export, "number": 3}
    assert loaded.signatures["status"](unused=0) == {"export": export, "number": 3}


def test_an_endpoint_named_status_stays_the_users(tmp_path):
    own = tf.function(lambda x: x + 1, [tf.TensorSpec([])], autograph=False)
    with pytest.warns(UserWarning, match="'status' takes the place of the export's own"):
        server = server_of(around(DynamicEmbedding(9, 1)), tmp_path, endpoints={"status": own})
    assert server.run("status", {"x": 1}) == {"output_0": 2}


def test_a_server_refuses_a_merged_file_that_does_not_go_on_from_its_own(series, tmp_path):
    server, merged = Session(series.export), series.merged(3, 4, to=tmp_path / "3-4.npz")

    def refused(entries, message):
        before = rows_of(server, range(5)), status(server)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            server.run("update", entries)
        np.testing.assert_equal((rows_of(server, range(5)), status(server)), before)

    update(server, series.folder / "1.npz")
    refused(np.load(merged), "merged file of 3 to 4 would leave a gap: this server needs file 2")
    update(server, series.folder / "2.npz")
    previous = np.load(merged)["previous"]
    for wrong in previous[1:], previous[:0], previous[None], previous[:, None], previous[0]:
        refused({**np.load(merged), "previous": wrong}, "damaged")
    update(server, series.folder / "fork.npz")
    for path in merged, series.merged(1, 2, 3, to=tmp_path / "1-3.npz"):
        refused(np.load(path), "does not follow from the files that this server has applied")


def test_a_half_applied_merged_file_needs_one_that_includes_it(series, tmp_path):
    server = tf.saved_model.load(series.export)
    (table,) = server._resources
    tf.raw_ops.DestroyResourceOp(resource=table.resource_handle)
    with pytest.raises(tf.errors.NotFoundError):
        update(server, series.merged(1, 2, to=tmp_path / "1-2.npz"))
    table._create_resource()
    assert server.status()["number"] == 0
    with pytest.raises(tf.errors.InvalidArgumentError, match="half applied"):
        update(server, series.folder / "1.npz")
    assert update(server, series.merged(1, 2, 3, to=tmp_path / "1-3.npz")) == (True, 3)
    assert rows_of(server, range(5)).ravel().tolist() == [3, 1, 2, 3, 0]


def test_files_that_form_no_run_are_refused_by_name(series, tmp_path):
    out = tmp_path / "out" / "merged.npz"
    shutil.copy(FORMATS / "3/strings/1.npz", series.folder / "foreign.npz")
    for names, message in {
        (4, 1): r"1\.npz and .*4\.npz leave a gap: `paths` lacks change files 2 to 3",
        (2, "foreign"): r"2\.npz and .*foreign\.npz were made for different exports",
        (3, "fork"): r"3\.npz and .*fork\.npz disagree about change file 3",
        (2, "fork", 4): r"fork\.npz and .*4\.npz disagree about change file 3",
        (): "`paths` must not be empty",
    }.items():
        with pytest.raises(ValueError, match=message):
            series.merged(*names, to=out)
    with pytest.raises(FileNotFoundError, match=r"5\.npz"):
        series.merged(4, 5, to=out)
    with pytest.raises(TypeError, match="must be a list"):
        merge_changes(series.folder / "1.npz", out)
    assert not out.parent.exists()


def test_a_damaged_file_is_named_or_does_no_harm(series, tmp_path):
    bad, out, good = tmp_path / "bad.npz", tmp_path / "out.npz", series.folder / "2.npz"
    paths = [series.folder / "1.npz", bad, series.folder / "3.npz"]
    expected = dict(np.load(series.merged(1, 2, 3, to=tmp_path / "expected.npz")))
    entries, content = dict(np.load(good)), good.read_bytes()
    edits = [{name: array + 1} for name, array in entries.items() if array.size]
    edits += [{name: array.reshape(1, 1, -1)} for name, array in entries.items()]
    edits += [{name: None} for name in entries]
    for edit in [*edits, {"table0_ids": np.int64([0])}, {"table0_rows": np.array(["a"])}]:
        np.savez(bad, **{name: a for name, a in (entries | edit).items() if a is not None})
        with pytest.raises(ValueError, match=r"bad\.npz"):
            merge_changes(paths, out)
    for place in range(0, len(content), 7 if EVERY_CASE else 47):
        flipped = content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]
        for damaged in content[:place], flipped:
            bad.write_bytes(damaged)
            try:
                merge_changes(paths, out)
            except ValueError as error:
                assert "bad.npz is damaged" in str(error) and not out.exists()
            else:  # a zip file has bytes that mean nothing to a reader
                np.testing.assert_equal(dict(np.load(out)), expected)
                out.unlink()


def test_only_a_merged_file_of_no_further_use_is_overwritten(series, tmp_path, monkeypatch):
    out = series.merged(2, 3, to=tmp_path / "merged.npz")
    (tmp_path / "link.npz").symlink_to(series.folder / "1.npz")
    (tmp_path / "notes").write_text("mine")
    shutil.copy(FORMATS / "3/strings/1.npz", tmp_path / "foreign.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for names, path, message in [
        ((1, 2), tmp_path / "link.npz", "one of the files to merge"),
        ((1, 2), series.folder / "3.npz", "change file 3 of this export"),
        ((1, 2), tmp_path / "notes", "not a change file"),
        ((1, 2), tmp_path / "foreign.npz", "another export"),
        ((3, 4), out, "change files 2 to 3 of this export"),
        ((2, "fork"), out, "change files 2 to 3 of this export"),
    ]:
        with pytest.raises(FileExistsError, match=message):
            series.merged(*names, to=path)
    with pytest.raises(FileExistsError, match="one of the files to merge"):
        merge_changes([out, series.folder / "4.npz"], out)

    def fail(file, **entries):
        file.write(b"PK")
        raise OSError("The disk is full.")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(np, "savez", fail)
        series.merged(1, 2, 3, 4, to=out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert np.load(series.merged(1, 2, 3, 4, to=out))["number"] == 4


def test_export_changes_respects_a_merged_file_in_its_folder(series, tmp_path):
    model = around(DynamicEmbedding(9, 1, name="t"))
    tf_sparse.load_checkpoint(model, series.folder / "checkpoint")  # whose next file is 3
    third = shutil.copy(series.folder / "3.npz", tmp_path)
    with pytest.raises(FileExistsError, match="change files 2 to 3 of this export"):
        export_changes(model, series.merged(2, 3, to=tmp_path / "2-3.npz"))
    later = series.merged(3, 4, to=tmp_path / "3-4.npz")
    with pytest.raises(FileExistsError, match=r"has gone on to .*3-4\.npz"):
        export_changes(model, third)
    later.unlink()
    assert export_changes(model, third) == 3


def test_too_large_a_result_is_refused_before_a_row_is_read(tmp_path, monkeypatch):
    paths = plain_files(tmp_path, [range(4), range(2, 6), range(6, 9), range(9)], width=2)
    read, original = [], change_file.ChangeFile.__getitem__
    monkeypatch.setattr(
        change_file.ChangeFile,
        "__getitem__",
        lambda f, name: read.append(name) or original(f, name),
    )
    monkeypatch.setattr(change_file, "MOST_BYTES", 9 * 16 - 1)
    with pytest.raises(
        ValueError, match=r"files 1 to 4 would .* room for change files 1 to 2, .*2\.npz"
    ):
        merge_changes(paths, tmp_path / "merged.npz")
    assert set(read) == {"table0_ids"}
    monkeypatch.setattr(change_file, "MOST_BYTES", 9 * 16)
    assert merge_changes(paths, tmp_path / "merged.npz") == 4


def plain_files(folder, days, width):
    """Writes a series for one tracked table, with these ids on each day."""
    checksum, paths = 0, [folder / f"{number + 1}.npz" for number in range(len(days))]
    for number, (ids, path) in enumerate(zip(days, paths, strict=True), 1):
        header = {"export": 1, "number": number, "previous": checksum, "table0_ids": ids}
        entries = {name: np.int64(value) for name, value in header.items()}
        entries["table0_rows"] = np.full((len(ids), width), number, np.float32)
        checksum = change_file.checksum(entries).numpy()
        np.savez(path, checksum=checksum, **entries)
    return paths


def test_memory_follows_the_result_and_not_the_files(tmp_path):
    paths = plain_files(tmp_path, [range(20_000)] * 40, width=4)
    tracemalloc.start()
    try:
        merge_changes(paths, tmp_path / "merged.npz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * (tmp_path / "merged.npz").stat().st_size


def test_files_of_an_earlier_version_merge_and_its_export_refuses_the_result(tmp_path):
    folder = FORMATS / "2/shipment"
    paths, merged = [folder / "1.npz", folder / "2.npz"], [tmp_path / name for name in "abc"]
    for run, path in zip([paths, paths[:1], paths[1:]], merged, strict=True):
        merge_changes(run, path)
    for table in "table0", "table1", "table3", "table4":
        np.testing.assert_equal(replayed(merged[:1], table), replayed(paths, table))

    server = Session(folder / "first")
    for number, path in enumerate(paths, 1):
        before = predict(server, EVERY_ID)
        for refused in merged:
            with pytest.raises(tf.errors.InvalidArgumentError, match="Shapes"):
                update(server, refused)
        np.testing.assert_equal(predict(server, EVERY_ID), before)
        assert update(server, path) == (True, number)


def replayed(paths, table):
    """Returns the last row of each id, or None if it was dropped."""
    rows = {}
    for entries in map(np.load, paths):
        rows |= dict.fromkeys(entries.get(f"{table}_dropped", []))
        rows |= zip(entries[f"{table}_ids"], entries[f"{table}_rows"], strict=True)
    return rows
