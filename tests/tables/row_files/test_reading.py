"""Files as other programs write them load, or are refused by line or column and change nothing."""

import codecs
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tf_sparse import DistEmbedding, DynamicEmbedding
from tf_sparse.tables.row_files import text

RECORDED = Path(__file__).parents[2] / "fixtures/row_files"
IDS = np.arange(40)[::-1] + 1
ROWS = np.random.default_rng(0).integers(-99, 99, (40, 3)) / 8
WORDS = [f"wört{number}" for number in IDS]
LINES = [f"{word} {a} {b} {c}" for word, (a, b, c) in zip(WORDS, ROWS, strict=True)]
NUMBERED = [line.removeprefix("wört") for line in LINES]


def assert_loads(path, ids, rows=ROWS):
    layer = DynamicEmbedding(99, 3)
    assert layer.import_rows(path) == len(ids) == len(layer.keys())
    np.testing.assert_array_equal(layer.get_rows(ids), rows)


def assert_refused(path, message, layer=None):
    layer = layer or DynamicEmbedding(99, 3, mask_zero=True)
    layer.set_rows([40], [[1, 2, 3]])
    layer.export_rows("before.npz")
    with pytest.raises(ValueError, match=message):
        layer.import_rows(path)
    layer.export_rows("after.npz")
    assert Path("after.npz").read_bytes() == Path("before.npz").read_bytes()


def changed(values, value, place=33):
    return [*values[:place], value, *values[place + 1 :]]


@pytest.mark.parametrize(
    "name",
    ["gensim.txt", "gensim_bare.vec", "fasttext.vec", "spark_arrays", "spark_vectors.parquet"],
)
def test_what_the_real_tools_wrote(name):
    expected = np.load(RECORDED / "expected.npz")
    assert_loads(RECORDED / name, expected[f"{name} ids"], expected[f"{name} rows"])


def test_what_the_real_tools_wrote_and_is_refused():
    assert_refused(RECORDED / "gensim_binary.vec", "Line 2 .* `binary=False`")
    assert_refused(RECORDED / "spark_sparse", "Row 0 .*part-.* `vector` .*vector_to_array")
    folder = shutil.copytree(RECORDED / "spark_arrays", Path("parts"))
    shutil.copy(max(folder.glob("part-*")), folder / "part-99999.parquet")
    assert_refused(folder, "Row . .*part-99999.* repeats the id .* Row . .*part-00002")
    (folder / "_temporary").mkdir()
    assert_refused(folder, "_temporary, so its job has not finished")
    assert_refused(folder / "_temporary", "no Parquet file")


def write_text(lines, end="\n", encoding="utf-8"):
    Path("rows.txt").write_bytes(end.join(lines).encode(encoding))
    return "rows.txt"


@pytest.mark.parametrize(
    ("lines", "end", "encoding"),
    [
        (["40 3", *LINES, ""], " \r\n", "utf-8-sig"),
        (LINES, "\n", "utf-8-sig"),
        (["", " " * 500, "40 3", *LINES, "", ""], "\n\n", "utf-8"),
        ([line.replace(" ", "\t") for line in LINES], "\r", "utf-8"),
        ([f" {line}".replace(" ", "   ") for line in LINES], "\n", "utf-8"),
    ],
    ids=["Windows", "no last line feed", "blank lines", "tabs", "aligned"],
)
def test_text_in_any_layout(lines, end, encoding):
    assert_loads(write_text(lines, end, encoding), WORDS)


@pytest.mark.parametrize("word", [". . .", "at name@domain.com", "1 a", "007", "12"])
def test_unusual_words(word):
    lines = changed(LINES, LINES[33].replace(WORDS[33], word))
    assert_loads(write_text(lines), changed(WORDS, word))


def test_an_exported_row_is_not_taken_for_the_numbers_of_columns():
    layer = DynamicEmbedding(9, 3, keep_strings=True)
    layer.set_rows(["word"], [[0, 1, 2]])
    layer.export_rows("rows.txt")
    assert_loads("rows.txt", ["word"], [[0, 1, 2]])


def test_unsigned_keys_in_text():
    lines = changed(NUMBERED, f"{2**64 - 2}{NUMBERED[33][1:]}")
    assert_loads(write_text(lines), changed(IDS, -2))


def test_a_repeated_word_keeps_its_first_row_as_in_gensim():
    lines = [LINES[0], f"{WORDS[0]} 1 1 1", *LINES[1:], f"{WORDS[5]} 1 1 1", f"{WORDS[0]} 2 2 2"]
    with pytest.warns(UserWarning, match="Line 2 of rows.txt repeats the word 'wört40'.* has 2 "):
        assert_loads(write_text(lines), WORDS)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["41 3", *LINES], "announces 41 rows, but 40 follow"),
        (["39 3", *LINES], "announces 39 rows, but 40 follow"),
        (["40 300", *LINES], "each row has 300 numbers, but .* output_dim=3"),
        (["100 3", *LINES], "has 100 rows, but .* capacity=99"),
        (["word x y z", *LINES], "Line 1 .* 'x' where a number should be"),
        (["word 0 1 2", *LINES], "Line 1 .* `header=False`"),
        (["101.0 1 2 3", "1.020000e+02 1 2 3"], "Line 1 .* '101.0', .* without a point"),
        ([f"{line} 1" for line in LINES], "Line 1 .* has 4 numbers"),
        (["", *changed(LINES, "a 1 2")], "Line 35 of rows.txt, after 'a', has 2 numbers"),
        (changed(LINES, "a"), "Line 34 .* has 0 numbers"),
        (changed(LINES, "a 1,5 2 3"), "Line 34 .* '1,5' where a number"),
        (changed(LINES, '"a b" 1 2 3'), "Line 34 .* quotes"),
        (changed(LINES, "a 1 nan 3"), "Line 34 .* has nan"),
        (changed(LINES, "a 1 -inf 3"), "Line 34 .* has -inf"),
        (changed(LINES, "a 1 1e39 3"), "Line 34 .* too large for float32"),
        (changed(NUMBERED, "7x 1 2 3"), "Line 34 .* '7x', .* `strings=True`"),
        (changed(NUMBERED, f"{2**64} 1 2 3"), "Line 34 .* 64 bits"),
        (changed(NUMBERED, "0 1 2 3"), "Line 34 .* padding"),
        (changed(NUMBERED, "40 1 2 3"), "Line 34 .* repeats the id 40. Line 1 "),
        ([f"w{number} 1 2 3" for number in range(99)], "no room for 99 new"),
    ],
)
def test_bad_text(lines, message):
    assert_refused(write_text(lines), message)


def test_text_that_is_not_utf8_or_has_no_lines(monkeypatch):
    assert_refused(write_text(changed(NUMBERED, LINES[0]), encoding="cp1252"), "Line 34 .* UTF-8")
    Path("rows.txt").write_bytes(codecs.BOM_UTF16 + LINES[0].encode("utf-16-le"))
    assert_refused("rows.txt", "Line 1 .* UTF-8")
    monkeypatch.setattr(text, "LONGEST_LINE", 100)
    assert_refused(write_text(LINES, " "), "no line feed")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("41 1 2 3", "Line 34 .* has no id 41"),
        ("-1 1 2 3", "Line 34 .* has no id -1"),
        ("cat 1 2 3", "Line 34 .* `vocabulary`"),
        ("7 1 2 70000", "Line 34 .* too large for float16"),
    ],
)
def test_text_that_does_not_fit_a_fixed_table(line, message):
    layer = DistEmbedding(41, 3, num_shards=2, table_dtype="float16")
    assert_refused(write_text(changed(NUMBERED, line)), message, layer)


@pytest.mark.sampled
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("ids", "rows"),
    [
        (IDS.astype(">i4"), ROWS.astype(">f4")),
        (IDS.astype(np.uint64) + 2**63, np.asfortranarray(ROWS)),
        (np.array(WORDS), ROWS.astype(np.float16)),
    ],
    ids=["big-endian", "Fortran", "str"],
)
def test_any_npz_file(save, ids, rows):
    save("rows.npz", rows=rows, other=[1], ids=ids)
    assert_loads("rows.npz", ids.tolist())


def test_an_npy_file_of_a_pandas_frame():
    np.save("rows.npy", rows := pd.DataFrame(dict(enumerate(ROWS.T))).to_numpy())
    assert np.isfortran(rows)
    (layer := DistEmbedding(40, 3, num_shards=3)).import_rows("rows.npy")
    np.testing.assert_array_equal(layer.get_table(), ROWS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"keys": IDS, "rows": ROWS}, r"needs the arrays .* \['keys', 'rows'\]"),
        ({"ids": IDS[1:], "rows": ROWS}, "`ids` .* each of the 40 rows"),
        ({"ids": IDS / 1, "rows": ROWS}, "`ids` .* float64"),
        ({"ids": IDS, "rows": ROWS[:, :2]}, "`rows` .* has 2 numbers"),
        ({"ids": IDS, "rows": ROWS * 1j}, "`rows` .* real numbers"),
        ({"ids": IDS, "rows": changed(ROWS, [np.nan] * 3)}, "Row 33 .* has nan"),
        ({"ids": changed(WORDS, WORDS[2]), "rows": ROWS}, "Row 33 .* repeats .*wört38.* Row 2 "),
    ],
)
def test_bad_npz_files(arrays, message):
    np.savez("rows.npz", **arrays)
    assert_refused("rows.npz", message)


def test_bad_npy_files():
    layer, stream = DistEmbedding(41, 3), io.BytesIO()
    np.save(stream, np.ones((41, 3)))
    for content, message in [
        (stream.getvalue()[:-1], "cut short"),
        (stream.getvalue() * 2, "more than its shape"),
        (stream.getvalue().replace(b"41", b"40"), "has 40 rows, but .* input_dim=41"),
        (b"", "not an array"),
    ]:
        Path("rows.npy").write_bytes(content)
        assert_refused("rows.npy", message, layer)


@pytest.mark.parametrize("path", ["rows.npz", "rows.parquet"])
def test_a_damaged_file(path):
    (layer := DynamicEmbedding(99, 3)).set_rows(IDS, np.random.default_rng(0).random((40, 3)))
    layer.export_rows(path)
    content, last = Path(path).read_bytes(), layer.get_rows([1]).tobytes()
    assert last in content
    for damaged in content[:-9], content.replace(last, bytes(12)), b"":
        Path(path).write_bytes(damaged)
        assert_refused(path, f"{path} is damaged")


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [(IDS, "int32"), (IDS, "Int64"), (IDS.astype("uint64") + 2**63, "uint64"), (IDS, "category")]
    + [(WORDS, dtype) for dtype in ("str", object, "category")],
)
def test_what_pandas_writes(ids, dtype):
    frame = pd.DataFrame({"vector": list(ROWS), "id": pd.Series(ids, dtype=dtype), "other": 1})
    frame.sample(frac=1, random_state=0).to_parquet("rows.parquet", row_group_size=25)
    assert_loads("rows.parquet", ids)
    frame.sample(frac=1, random_state=0).set_index("id").to_parquet("rows.parquet")
    assert_loads("rows.parquet", ids)


@pytest.mark.parametrize("kind", [pa.large_list(pa.float32()), pa.list_(pa.float16(), 3)])
def test_other_lists_of_arrow(kind):
    vectors = pa.array(list(ROWS.astype(np.float32))).cast(kind)
    pq.write_table(pa.table({"id": pa.array(WORDS, pa.binary()), "vector": vectors}), "a.parquet")
    assert_loads("a.parquet", WORDS)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": changed(WORDS, None)}, "Row 33 .* null as its `id`"),
        ({"id": pd.Categorical(changed(WORDS, None))}, "Row 33 .* null as its `id`"),
        ({"id": IDS / 1}, "column `id` .* holds double"),
        ({"vector": changed(ROWS, None)}, "Row 33 .* null as its `vector`"),
        ({"vector": changed(ROWS, [1, np.nan, 3])}, "Row 33 .* null in its `vector`"),
        ({"vector": changed(ROWS, [1.0, 2.0])}, "Row 33 .* has 2 numbers"),
        ({"vector": list(map(str, ROWS))}, "column `vector` .* lists of numbers, .*string"),
    ],
)
def test_bad_parquet_files(columns, message):
    pd.DataFrame({"id": IDS, "vector": list(ROWS)} | columns).to_parquet("rows.parquet")
    assert_refused("rows.parquet", message)


def test_parquet_with_other_columns_or_with_parts_that_differ():
    pd.DataFrame({"word": WORDS, "vector": list(ROWS)}).to_parquet("rows.parquet")
    assert_refused("rows.parquet", r"columns `id` and `vector`, but has \['word', 'vector'\]")
    Path("parts").mkdir()
    for name, ids in {"a": IDS, "b": WORDS}.items():
        pd.DataFrame({"id": ids, "vector": list(ROWS)}).to_parquet(f"parts/{name}")
    assert_refused("parts", "parts/b has the string .* earlier ids call for integers")
