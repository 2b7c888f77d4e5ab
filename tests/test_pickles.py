"""Pickles of earlier releases open, and new ones name only public things."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import collection_for_formats, run_python, small_model

import tf_sparse
from tf_sparse import DistEmbeddingCollection, DynamicTable, Feature, Table
from tf_sparse.distribute import Float16, Threshold, TopK

FORMATS = Path(__file__).parent / "fixtures/formats"


def stored_by(version):
    return pickle.loads((FORMATS / version / "weights.pickle").read_bytes())


@pytest.mark.parametrize("version", ["1", "2"])
def test_weights_and_settings_open(version):
    stored = stored_by(version)
    model, collection = small_model(partition=[5]), collection_for_formats()
    model.get_layer("table").set_table(0 * stored["table"])
    model.set_weights(stored["weights"])
    np.testing.assert_array_equal(model.get_layer("table").get_table(), stored["table"])
    collection.set_weights(stored["collection weights"])
    table = collection.get_layer("tables").get_table("b")
    np.testing.assert_array_equal(table, stored["collection table"])
    assert stored["compression"] == TopK(0.25)


def test_tables_features_and_models_open():
    stored = stored_by("2")
    assert stored["other compressions"] == [Float16(), Threshold(0.5, False)]
    np.testing.assert_array_equal(stored["model"].get_layer("table").get_table(), stored["table"])
    fixed, dynamic = stored["tables"].values()
    assert (type(fixed), type(dynamic)) == (Table, DynamicTable)
    expected = DynamicTable(50, 2, "ones", min_count=2, ttl=7, eviction="lfu")
    assert dynamic.get_config() == expected.get_config()
    assert fixed.learning_rate_scale == 0.5
    collection = DistEmbeddingCollection(stored["tables"], stored["features"])
    found = collection({"a": [[0, 2]], "b": [[1]], "c": ["new"]})
    assert [rows.numpy().tolist() for rows in found.values()] == [[[2, 3]], [[[2, 3]]], [[0, 0]]]


def test_a_table_of_the_first_release_gets_the_later_options():
    table = Table(3, 2)
    del table.learning_rate_scale, table.trainable, table.track_changes
    earlier = pickle.dumps(table, 2).replace(b"tf_sparse\n", b"tf_sparse.layers.table\n")
    collection = DistEmbeddingCollection({"a": pickle.loads(earlier)})
    assert collection({"a": [1]})["a"].shape == (1, 2) and len(collection.trainable_weights) == 1


@pytest.mark.parametrize(
    ("module", "optimizer"),
    [
        (b"optimizers.adagrad", tf_sparse.SparseAdagrad),
        (b"optimizers.adam", tf_sparse.SparseAdam),
        (b"optimizers.sgd", tf_sparse.SparseSGD),
        (b"optimizers.rules.ftrl", tf_sparse.SparseFtrl),
        (
            b"optimizers.options.loss_scale",
            lambda: tf_sparse.LossScaleOptimizer(tf_sparse.SparseSGD()),
        ),
    ],
)
def test_optimizers_open_under_the_names_of_their_earlier_modules(module, optimizer):
    today = pickle.dumps(original := optimizer(), 2)
    earlier = today.replace(b"ctf_sparse\n", b"ctf_sparse." + module + b"\n")
    assert earlier != today and type(pickle.loads(earlier)) is type(original)


def test_an_earlier_pickle_imports_the_package_itself():
    """The first thing that this one names is in a module that is gone."""
    path = FORMATS / "2/weights.pickle"
    program = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb'))['weights'][0].held)"
    assert "range(0, 5)" in run_python("-c", program)


def test_new_pickles_name_only_public_things():
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    stored = stored_by("2")
    stored["others"] = [tf_sparse.LossScaleOptimizer(tf_sparse.SparseAdam()), tf_sparse.SparseSGD()]
    stored["others"] += [tf_sparse.DistEmbedding(3, 2), tf_sparse.callbacks.ModelCheckpoint]
    again = Recorder(io.BytesIO(pickle.dumps(stored))).load()
    assert again["weights"][0].held == stored["weights"][0].held
    ours = {(module, name) for module, name in named if module.startswith("tf_sparse")}
    assert {("tf_sparse", kind.__name__) for kind in (Feature, tf_sparse.ShardValues)} <= ours
    assert all(
        module in ("tf_sparse", "tf_sparse.callbacks", "tf_sparse.distribute") for module, _ in ours
    )
    assert all(name in sys.modules[module].__all__ for module, name in ours)
