"""A kind of table that serving/ has never heard of is exported in the default served form."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import predict, update
from session import Session

import tf_sparse
from tf_sparse.tables.fixed.span import FixedSpan
from tf_sparse.tables.fixed.storage import FixedStorage
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import FlatIds

IDS = np.int64([0, 3, -1, 2**40 + 1, 12])
SIZES = {"small": 5, "large": 7}


class FoldedSpan(FixedSpan):
    served_array = Span.served_array


class FoldedStorage(FixedStorage):
    """Folds any int64 id onto a table's rows."""

    def span(self, table_index):
        return FoldedSpan(self, table_index)

    def served_ids(self, ids, size, options, name):
        return FlatIds(tf.reshape(ids, [-1]) % size, None, None, [])


class FoldedTable(tf_sparse.Table):
    storage_class = FoldedStorage


def build(**options):
    tables = {name: FoldedTable(size, 4, **options) for name, size in SIZES.items()}
    layer = tf_sparse.DistEmbeddingCollection(tables, {name: name for name in tables})
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in tables}
    return keras.Model(inputs, layer(inputs)), layer


def assert_serves(server, layer):
    answers = predict(server, dict.fromkeys(SIZES, IDS))
    for name, size in SIZES.items():
        np.testing.assert_array_equal(answers[name], layer.get_table(name)[IDS % size])


@pytest.mark.parametrize("shards", [1, 2])
def test_it_is_exported_and_updated(tmp_path, shards):
    model, layer = build(num_shards=shards)
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    server = Session(tmp_path / "export")
    assert_serves(server, layer)
    layer.set_table("large", np.arange(28).reshape(7, 4))
    tf_sparse.export_changes(model, tmp_path / "1.npz")
    update(server, tmp_path / "1.npz")
    assert_serves(server, layer)


def test_tracking_its_changes_is_refused_by_name(tmp_path):
    model, _ = build(track_changes=True)
    with pytest.raises(NotImplementedError, match=r"(small|large)' is a kind of table that cannot"):
        tf_sparse.export(model, tmp_path / "export", updatable=True)
    assert not (tmp_path / "export").exists()
