"""Converts exports as docs/serving.md says, and holds that page's table to be true."""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from exported import predict
from session import Session
from tf2onnx import convert

import tf_sparse
from tf_sparse.tables import pieces

IDS = np.int64([[3, 0, 8], [0, 0, 0], [1, 1, 5]])
SPLITS = {3: [0, 0, 4, 9], 1: [0, 3], 0: [0, 0]}  # for that many of those rows, as ragged bags


def in_litert(folder, monkeypatch):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder), signature_keys=["predict"])
    return Interpreter(model_content=converter.convert()).get_signature_runner("predict")


def in_onnx(folder, monkeypatch):
    path = str(folder / "model.onnx")
    options = ["--saved-model", str(folder), "--signature_def", "predict", "--output", path]
    monkeypatch.setattr(sys, "argv", ["convert", *options])
    convert.main()
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))


def build(ragged, **options):
    """Its outputs are those of a layer, and of two tables of a collection."""
    ids = keras.Input((None,) if ragged else (3,), dtype="int64", ragged=ragged, name="ids")
    tables = {"a": tf_sparse.Table(9, 16, **options), "b": tf_sparse.Table(20, 16, **options)}
    outputs = tf_sparse.DistEmbeddingCollection(tables)({"a": ids, "b": ids})
    return keras.Model(ids, {**outputs, "c": tf_sparse.DistEmbedding(20, 16, **options)(ids)})


def request(ids, ragged):
    if ragged:
        return {"ids_values": ids.ravel(), "ids_row_splits": np.int64(SPLITS[len(ids)])}
    return {"ids": ids}


BOTH = [in_litert, in_onnx]
CASES = {
    "plain": (BOTH, False, {}, None),
    "sharded": (BOTH, False, {"num_shards": 3, "out_of_range": "zeros"}, None),
    "padded": (BOTH, False, {"combiner": "mean", "mask_zero": True}, "int8"),
    "ragged": (BOTH, True, {"combiner": "sqrtn", "num_shards": 2}, None),
    "float16": ([in_litert], False, {"table_dtype": "float16"}, None),
    "bfloat16": ([in_litert], False, {"combiner": "sum"}, "bfloat16"),
    "int4": ([in_litert], False, {}, "int4"),
    "widened": ([in_onnx], False, {"table_dtype": "bfloat16"}, "float32"),
}


@pytest.mark.parametrize("case", CASES)
def test_converted_exports_answer_alike(tmp_path, monkeypatch, case):
    runtimes, ragged, options, table_dtype = CASES[case]
    tf_sparse.export(build(ragged, **options), tmp_path, table_dtype=table_dtype)
    server = Session(tmp_path)
    for runtime in runtimes:
        assert_answers_alike(server, runtime(tmp_path, monkeypatch), ragged, options)


def assert_answers_alike(server, run, ragged, options):
    def assert_alike(ids):
        answers = run(**request(ids, ragged))
        for name, expected in predict(server, request(ids, ragged)).items():
            np.testing.assert_allclose(answers[name], expected, atol=1e-6, strict=True)

    assert_alike(IDS)
    assert_alike(IDS[:1])
    if ragged:
        assert_alike(IDS[:0])
    for bad in (-1, 9, 2**32):  # only table "a" lacks 9, and the row after its last is b's
        ids = np.where(IDS == 8, bad, IDS)
        if "out_of_range" in options:
            assert_alike(ids)
        else:
            with pytest.raises(Exception, match=r"out of (data )?bounds"):
                run(**request(ids, ragged))


def test_joined_features_and_scores_convert(tmp_path, monkeypatch):
    ids = keras.Input((3,), dtype="int64", name="ids")
    tables = {name: tf_sparse.Table(9, 2) for name in "cab"}
    queries = tf_sparse.DistEmbeddingCollection(tables, output="concat")(ids)
    model = keras.Model(ids, tf_sparse.DistEmbedding(9, 6, mask_zero=True)(ids, queries=queries))
    tf_sparse.export(model, tmp_path)
    for runtime in BOTH:
        answer = runtime(tmp_path, monkeypatch)(ids=IDS)["output_0"]
        np.testing.assert_allclose(answer, model(IDS), atol=1e-7)


def test_tied_logits_convert(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 24)  # which makes two blocks
    ids, table = keras.Input((3,), dtype="int64", name="ids"), tf_sparse.DistEmbedding(9, 4)
    tf_sparse.export(keras.Model(ids, table(table(ids), reverse=True)), tmp_path)
    rows = table.get_table()
    for runtime in BOTH:
        answer = runtime(tmp_path, monkeypatch)(ids=IDS)["output_0"]
        np.testing.assert_allclose(answer, rows[IDS] @ rows.T, atol=1e-7)
