"""Joined features and scores in exports, change files and Keras's own files."""

import fused_twins
import keras
import numpy as np
import pytest
import twins
from exported import predict, update
from session import Session

import tf_sparse


@pytest.fixture(scope="module")
def model():
    fused_twins.trained(model := fused_twins.build())
    return model


def test_an_export_is_stock_ops_and_follows_its_changes(model, tmp_path):
    inputs, labels = fused_twins.data()
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    twins.assert_plain_export(tmp_path / "export", inputs, model(inputs))
    server = Session(tmp_path / "export")
    model.train_on_batch(inputs, labels)
    tf_sparse.export_changes(model, tmp_path / "1.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)
    for count in (len(labels), 1, 0):
        request = {name: ids[:count] for name, ids in inputs.items()}
        twins.assert_alike([predict(server, request)["output_0"]], [model(request)])


def test_a_keras_file_keeps_the_form_of_the_output_and_the_queries(model, tmp_path):
    model.save(tmp_path / "m.keras")
    loaded, inputs = keras.saving.load_model(tmp_path / "m.keras"), fused_twins.data()[0]
    np.testing.assert_array_equal(loaded(inputs), model(inputs))


@pytest.mark.parametrize(("output", "matrix"), [("concat", False), ("dict", True)])
def test_another_order_of_the_features_needs_a_new_export(tmp_path, output, matrix):
    def build(order):
        ids = keras.Input((2,), dtype="int64")
        tables = {name: tf_sparse.Table(5, 2) for name in order}
        layer = tf_sparse.DistEmbeddingCollection(tables, output=output, name="tables")
        return keras.Model(ids, layer(ids if matrix else {"a": ids[:, 0], "b": ids[:, 1]}))

    tf_sparse.export(first := build("ab"), tmp_path / "export", updatable=True)
    tf_sparse.save_checkpoint(first, tmp_path / "checkpoint")
    same, swapped = build("ab"), build("ba")
    for rebuilt in (same, swapped):
        tf_sparse.load_checkpoint(rebuilt, tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="order of the features"):
        tf_sparse.export_changes(swapped, tmp_path / "1.npz")
    assert tf_sparse.export_changes(same, tmp_path / "1.npz") == 1
