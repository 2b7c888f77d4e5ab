import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import KEYS, ROWS, without_the_plugin
from session import Session

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, DynamicTable, Feature, Table
from tf_sparse.tables import pieces
from tf_sparse.tables.served import ServedArray

DTYPES = [None, "float16", "bfloat16", "int8", "int4"]


def rounding_bound(rows, dtype):
    """For each row. In int4 the scale and the minimum are rounded outwards to 8 bits too."""
    largest, spread = np.abs(rows).max(-1), np.ptp(rows.astype("float64"), axis=-1)
    bound = {
        None: 0 * largest,
        "float16": largest * 2**-11 + 2**-25,
        "bfloat16": largest * 2**-8,
        "int8": spread / 255 / 2,
        "int4": (spread + largest * 2**-7) * (1 + 2**-7) / 15 / 2,
    }[dtype]
    return bound + largest * 2**-21  # float32's own arithmetic


def alone(rows, **options):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, DistEmbedding(*rows.shape, weights=rows, name="t", **options)(ids))


def test_every_kind_of_table_serves_without_the_plugin_within_its_bound(tmp_path):
    rows = np.random.default_rng(0).normal(size=(ROWS, 13)).astype("float32")
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("id", "key")}
    inputs["bag"] = keras.Input((None,), dtype="int64", ragged=True, name="bag")
    inputs["padded"] = keras.Input((3,), dtype="int64", name="padded")
    ids, keys, bag, padded = inputs.values()

    def fixed(**options):
        return DistEmbedding(ROWS, 13, weights=rows, **options)

    tables = {
        "unused": Table(10**5, 13),
        "first": Table(ROWS, 13, weights=rows),
        "second": Table(ROWS, 13, weights=-rows, num_shards=2),
        "keyed": DynamicTable(10**6, 13),
    }
    features = {name: name for name in tables} | {"history": Feature("second", "mean")}
    many = tf_sparse.DistEmbeddingCollection(tables, features)
    outputs = many({"first": ids, "second": ids, "history": bag, "keyed": keys})
    outputs["plain"], outputs["sharded"] = fixed()(ids), fixed(partition=[7, 30])(ids)
    outputs["half"] = fixed(table_dtype="bfloat16", num_shards=2)(ids)
    outputs["pooled"] = fixed(combiner="mean", mask_zero=True)(padded)
    outputs["dynamic"] = (dynamic := DynamicEmbedding(10**6, 13, num_shards=3))(keys)
    dynamic.set_rows(KEYS[:ROWS], rows), many.set_rows("keyed", KEYS[2 : ROWS + 2], rows)
    model = keras.Model(inputs, outputs)

    flat = {"id": np.arange(ROWS), "key": KEYS[1 : ROWS + 1]}
    flat["padded"] = np.arange(3 * ROWS).reshape(-1, 3) ** 2 % 9
    bags = tf.RaggedTensor.from_row_lengths(np.arange(ROWS), [0, 2] * (ROWS // 2))
    expected = model({**tf.nest.map_structure(tf.constant, flat), "bag": bags})
    expected = tf.nest.map_structure(np.asarray, expected)
    flat |= {"bag_values": bags.values.numpy(), "bag_row_splits": bags.row_splits.numpy()}
    for dtype in DTYPES:
        report = tf_sparse.export(model, tmp_path / str(dtype), table_dtype=dtype)
        assert len(report.tables) == 8
        stored = sum(path.stat().st_size for path in tmp_path.glob(f"{dtype}/variables/*.data*"))
        assert 0 < stored - sum(table.bytes for table in report.tables.values()) < 4000

    answers = without_the_plugin(tmp_path, [(tmp_path / str(dtype), [], flat) for dtype in DTYPES])
    for dtype, answer in zip(DTYPES, answers, strict=True):
        for name, exact in expected.items():
            pooled = name in ("history", "pooled")  # a mean errs no more than its worst row
            bound = rounding_bound(rows, dtype).max() if pooled else rounding_bound(exact, dtype)
            assert np.all(np.abs(answer[name] - exact).max(1) <= bound), (dtype, name)
        assert np.any(answer["plain"] != rows) == (dtype is not None)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 128), ("int8", 72), ("int4", 36)])
def test_the_report_has_the_real_size_and_error(tmp_path, monkeypatch, dtype, size):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 2**14)
    rows = np.random.default_rng(0).normal(size=(3000, 64)).astype("float32")
    model = alone(rows, num_shards=3)
    report = tf_sparse.export(model, tmp_path, table_dtype=dtype)
    loaded = tf.saved_model.load(tmp_path)
    error = np.abs(loaded.serve(np.arange(3000)) - rows).max()
    assert report.tables["t"] == ("t", dtype, 3000, 3000 * size, pytest.approx(error, rel=1e-4))
    assert sum(variable.numpy().nbytes for variable in loaded.variables) == 3000 * size
    assert str(report).splitlines()[1].split()[:4] == ["t", dtype, "3,000", f"{3000 * size:,}"]
    np.testing.assert_array_equal(model.get_layer("t").get_table(), rows)


@pytest.mark.parametrize("updatable", [False, True])
@pytest.mark.parametrize(("dtype", "width"), [("int8", 3), ("int4", 2), ("int4", 7)])
def test_awkward_rows(tmp_path, dtype, width, updatable):
    ramp = np.linspace(0, 1, width)
    constant = [0 * ramp + value for value in (0, 1.5, -0.3, 1e-30)]
    rows = np.float32([*constant, ramp * 1e30, ramp * -1e-30, 1000 + ramp / 100, ramp * 6e4 - 3e4])
    tf_sparse.export(alone(rows), tmp_path, table_dtype=dtype, updatable=updatable)
    loaded = tf.saved_model.load(tmp_path)
    served = loaded.serve(np.arange(len(rows))).numpy()
    assert np.all(np.abs(served - rows).max(1) <= rounding_bound(rows, dtype))
    np.testing.assert_array_equal(served[:2], rows[:2])
    assert loaded.serve(np.arange(0)).shape == (0, width)


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [
        ("int8", np.nan, "NaN or inf"),
        ("int4", -np.inf, "NaN or inf"),
        ("bfloat16", np.inf, "NaN or inf"),
        ("float16", 1e5, "values too large for float16"),
    ],
)
def test_a_row_that_cannot_be_stored_is_refused_by_name(tmp_path, dtype, value, cause):
    rows = np.ones((9, 8), "float32")
    rows[6, 2] = value
    with pytest.raises(ValueError, match=f"table 't', the row of id 6 holds {cause}"):
        tf_sparse.export(alone(rows, num_shards=2), tmp_path / "export", table_dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_each_table_has_its_own_dtype_and_a_narrow_one_is_left(tmp_path):
    tables = {"a": Table(5, 16), "b": Table(5, 16), "c": Table(5, 16), "bias": Table(5, 2)}
    ids = keras.Input((), dtype="int64")
    outputs = tf_sparse.DistEmbeddingCollection(tables, name="many")(dict.fromkeys(tables, ids))
    model = keras.Model(ids, {**outputs, "other": DistEmbedding(5, 16, name="other")(ids)})
    wanted = {"many": "int8", "b": np.float16, "many/c": "int4"}
    report = tf_sparse.export(model, tmp_path, table_dtype=wanted)
    assert {name: table.dtype for name, table in report.tables.items()} == {
        "many/a": "int8",
        "many/b": "float16",
        "many/c": "int4",
        "many/bias": "float32",
        "other": "float32",
    }
    loaded = tf.saved_model.load(tmp_path)
    for name, rows in loaded.serve(np.arange(5)).items():
        error = np.abs(rows - model(np.arange(5))[name]).max()
        assert error == pytest.approx(report.tables[f"many/{name}".replace("many/o", "o")][-1])

    with pytest.raises(ValueError, match=r"names \['typo'\], but the tables are .*'many/a'"):
        tf_sparse.export(model, tmp_path, table_dtype={"typo": "int8"})
    with pytest.raises(ValueError, match=r"table_dtype.*int8.*'int2'"):
        tf_sparse.export(model, tmp_path, table_dtype="int2")


def test_tied_weights_are_decoded_but_the_bare_variable_is_refused(tmp_path):
    class Tied(keras.Model):
        def __init__(self, bare):
            super().__init__()
            self.table, self.bare = DistEmbedding(20, 16, name="t"), bare

        def call(self, ids):
            if self.bare:
                return tf.matmul(self.table(ids), self.table.embeddings, transpose_b=True)
            return self.table(self.table(ids), reverse=True)

    options = {"input_signature": [tf.TensorSpec([None], tf.int64)], "table_dtype": "int8"}
    model, ids = Tied(False), np.arange(20)
    expected = model(ids)
    tf_sparse.export(model, tmp_path, **options)
    loaded = tf.saved_model.load(tmp_path)
    assert 0 < np.abs(loaded.serve(ids) - expected).max() < 2 * 16 * 0.05 * 0.1 / 255 / 2
    assert sum(variable.numpy().nbytes for variable in loaded.variables) == 20 * 24
    (model := Tied(True))(ids)
    with pytest.raises(ValueError, match="reads the variable of 't' directly"):
        tf_sparse.export(model, tmp_path, **options)


def products_before(op):
    earlier = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    return set([op] if op.type == "MatMul" else []).union(*map(products_before, earlier))


@pytest.mark.parametrize(
    ("dtype", "shards", "updatable"), [(None, 1, False), ("bfloat16", 2, False), ("int4", 3, True)]
)
def test_tied_logits_read_one_block_at_a_time(tmp_path, monkeypatch, dtype, shards, updatable):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 8 * 6)
    model = alone(np.random.default_rng(0).normal(size=(20, 6)), num_shards=shards)
    read, blocks = ServedArray.read, set()

    def noted(array, rows):
        blocks.add((len(products_before(rows.op)), int(tf.get_static_value(rows.op.inputs[1]))))
        return read(array, rows)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 6])])
    def logits(hidden):
        with monkeypatch.context() as patch:
            patch.setattr(ServedArray, "read", noted)
            return model.get_layer("t")(hidden, reverse=True)

    options = {"table_dtype": dtype, "updatable": updatable, "endpoints": {"logits": logits}}
    tf_sparse.export(model, tmp_path, **options)
    assert blocks == {(0, 8), (1, 16), (2, 20)}  # how many each block waits for, and where it ends
    server, hidden = Session(tmp_path), np.random.default_rng(1).normal(size=(2, 3, 6))
    rows = server.run("predict", {model.input.name: np.arange(20)})["output_0"]
    answer = server.run("logits", {"hidden": hidden})["output_0"]
    np.testing.assert_allclose(answer, hidden @ rows.T, atol=1e-5)


def test_the_pieces_of_a_table_do_not_stay_in_memory(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, DistEmbedding(2**19, 64, "ones")(ids))
    before = resident()
    tf_sparse.export(model, tmp_path, table_dtype="int8")
    assert resident() - before < 2**19 * 64 * 4
