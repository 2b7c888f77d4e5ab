"""Subclasses of the layers and of the tables keep what they add."""

import json

import keras
import numpy as np
import pytest

from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicEmbedding,
    DynamicTable,
    Table,
    save_checkpoint,
)

ARGUMENTS = {
    DistEmbedding: (5, 2),
    DynamicEmbedding: (5, 2),
    DistEmbeddingCollection: ({"a": Table(5, 2), "b": DynamicTable(5, 2)},),
}


def model_of(kind, with_bias=True):
    class Subclass(kind):
        def __init__(self):
            super().__init__(*ARGUMENTS[kind])
            self.head = keras.layers.Dense(1)
            self.head.build((None, 2))
            if with_bias:
                self.bias = self.add_weight(shape=(2,), initializer="zeros")
            self.build()

    model = keras.Model()
    model.layer, model.built = Subclass(), True
    return model


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_the_weights_of_a_subclass_are_listed_and_saved(kind, tmp_path):
    model, loaded = model_of(kind), model_of(kind)
    assert set(map(id, model.trainable_variables)) == set(map(id, model.trainable_weights))
    model.layer.bias.assign([3, 4])
    model.save_weights(tmp_path / "a.weights.h5")
    loaded.load_weights(tmp_path / "a.weights.h5")
    assert loaded.layer.bias.numpy().tolist() == [3, 4]
    np.testing.assert_array_equal(loaded.layer.head.kernel, model.layer.head.kernel)


def test_a_checkpoint_gives_those_weights_no_names(tmp_path):
    """Released versions stored none, and weights whose names differ are never paired."""
    save_checkpoint(model_of(DistEmbedding), tmp_path)
    arrays = json.loads((tmp_path / "manifest.json").read_text())["model"]
    assert [array["layers"] for array in arrays] == [[], ["<subclass>"], [], []]


def test_a_file_that_has_only_the_tables_loads_with_a_warning(tmp_path):
    model, loaded = model_of(DistEmbeddingCollection, False), model_of(DistEmbeddingCollection)
    model.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match="only the tables"):
        loaded.load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_array_equal(loaded.layer.get_table("a"), model.layer.get_table("a"))


@pytest.mark.parametrize("kind", [Table, DynamicTable])
def test_a_subclass_of_a_table_is_stored_as_its_kind(kind):
    class Tagged(kind):
        def __init__(self, rows):
            super().__init__(rows, 2, combiner="mean")
            self.tag, self.input_dim = "x", rows

        def get_config(self):
            return {"rows": self.input_dim}

    config = DistEmbeddingCollection({"a": Tagged(5)}).get_config()
    assert config["tables"] == [["a", kind(5, 2, combiner="mean").get_config()]]
    assert DistEmbeddingCollection.from_config(config).get_config() == config
