"""Changes to a model that no change file can bring are refused, and all others go on."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import update
from keras import layers
from shipped import around, server_of

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, Feature, Table, export_changes
from tf_sparse.saving import shipments


def test_what_only_the_graph_holds_needs_a_new_export(tmp_path):
    def build(vocabulary="ab", combiner="sum"):
        words, age = keras.Input((2,), dtype="string"), keras.Input((1,))
        ids = keras.layers.StringLookup(vocabulary=list(vocabulary), name="words")(words)
        rows = DistEmbedding(9, 1, combiner=combiner, name="bags")(ids)
        return keras.Model([words, age], rows + keras.layers.Normalization(name="ages")(age))

    (model := build()).get_layer("ages").adapt(np.float32([[10], [20]]))
    server = server_of(model, tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    (shipment,) = json.loads((tmp_path / "checkpoint/manifest.json").read_text())["shipments"]
    stored = {"words": "587b3f192575f56e", "ages": "d77928a6ab9f7f8d", "bags": "6f16d0c9c45aa150"}
    assert dict(shipment["constants"]) == stored  # which a later version must compute alike
    models = {"words": build("abc"), "bags": build(combiner="mean"), "ages": build(), None: build()}
    for rebuilt in models.values():
        tf_sparse.load_checkpoint(rebuilt, tmp_path / "checkpoint")
    models["ages"].get_layer("ages").adapt(np.float32([[0], [2]]))
    export_changes(models.pop(None), tmp_path / "1.npz")
    assert update(server, tmp_path / "1.npz") == (True, 1)
    for name, rebuilt in models.items():
        with pytest.raises(ValueError, match=rf"of \['{name}'\] have changed.*export again"):
            export_changes(rebuilt, tmp_path / "refused.npz")


class Scaled(keras.Layer):
    def __init__(self, factor, shards, words):
        super().__init__(name="scaled")
        self.factor, self.shards, self.calls = factor, shards, 0
        start = tf.lookup.KeyValueTensorInitializer(np.int64(words), np.float32([1, 2]))
        self.bonus = tf.lookup.StaticHashTable(start, 0)

    def call(self, rows, ids):
        self.calls += 1
        return self.scale(rows) + self.bonus.lookup(ids[:, :1])

    def scale(self, rows):
        return rows * self.factor


class Divided(Scaled):
    def scale(self, rows):
        return rows / self.factor


def ranker(**changes):
    """Returns a model of which each keyword changes one thing."""
    given = changes.get
    shape = [given("length", 3)]
    ids, others = (keras.Input(shape, dtype="int64", name=name) for name in ("ids", "others"))
    sharding = {"num_shards": given("shards"), "trainable": given("trainable", True)}
    features = {
        "x": Feature("a", given("pooling", "sum")),
        "y": Feature(given("table", "b"), "sum"),
    }
    tables = {"a": Table(9, 2, **sharding), "b": Table(9, 2)}
    found = tf_sparse.DistEmbeddingCollection(tables, features, name="c")({"x": ids, "y": others})
    bags = [
        layers.Rescaling(scale)(DistEmbedding(9, 2, combiner=combiner, name=name)(ids))
        for name, combiner, scale in zip(
            "pq", given("bags", ("sum", "mean")), given("scales", (1, 2)), strict=True
        )
    ]
    parts = [found[name] for name in given("order", "xy")] + [bags[0] * given("weight", 2), bags[1]]
    joined = layers.Dropout(given("rate", 0.1))(layers.Concatenate()(parts))
    head = layers.Dense(
        2,
        given("activation", "relu"),
        kernel_regularizer=given("regularizer"),
        dtype=given("dtype"),
        name="head",
    )
    shift = given("shift", 1)
    stack = [head, layers.Lambda(lambda x: x + shift, name="shift"), *given("more", [])]
    kind, words = given("kind", Scaled), given("words", [4, 5])
    score = kind(given("factor", 2), given("shards"), words)(keras.Sequential(stack)(joined), ids)
    names = layers.StringLookup(vocabulary=list(given("labels", "ab")), invert=True, name="labels")
    outputs = {given("output", "score"): score, "label": names(ids)}
    return keras.Model({"ids": ids, "others": others}, outputs, name="ranker")


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("ranker"), ranker()
    tf_sparse.export(model, folder / "export", updatable=True)
    tf_sparse.save_checkpoint(model, folder / "checkpoint")
    return folder


@pytest.mark.parametrize(
    ("change", "blamed"),
    [
        ({"pooling": "mean"}, "In 'c': combiner of feature 'x'"),
        ({"table": "a"}, "In 'c': table of feature 'y'"),
        ({"bags": ("mean", "sum")}, "In 'q': combiner. In 'p': combiner"),
        ({"scales": (2, 1)}, "In 'rescaling.*': scale"),
        ({"order": "yx"}, "In 'ranker': connections"),
        ({"weight": 3}, "In 'ranker': connections"),
        ({"output": "value"}, "In 'ranker': connections"),
        ({"activation": "tanh"}, "In 'head': activation"),
        ({"dtype": "mixed_float16"}, "In 'head': dtype"),
        ({"more": [layers.ReLU()]}, "In 'sequential.*': layers"),
        ({"shift": 2}, "In 'shift': shift"),
        ({"factor": 3}, "In 'scaled': factor"),
        ({"words": [5, 4]}, "In 'scaled': bonus"),
        ({"kind": Divided}, "In 'scaled': code"),
        ({"labels": "ba"}, "In 'labels': vocabulary"),
    ],
)
def test_a_change_to_what_the_model_computes_is_refused(shipped, tmp_path, change, blamed):
    tf_sparse.load_checkpoint(model := ranker(**change), shipped / "checkpoint")
    with pytest.raises(ValueError, match=f"{blamed}.*export again"):
        export_changes(model, tmp_path / "1.npz")


def test_a_change_to_how_the_model_trains_is_not(shipped, tmp_path):
    model = ranker(shards=2, trainable=False, rate=0.5, regularizer="l2", length=5)
    tf_sparse.load_checkpoint(model, shipped / "checkpoint")
    model.get_layer("scaled").calls += 1
    assert export_changes(model, tmp_path / "1.npz") == 1


def test_a_model_from_a_keras_file_is_the_same_model(tmp_path):
    ids = keras.Input((3,), dtype="int64")
    rows = layers.Dropout(0.1)(DistEmbedding(9, 2, mask_zero=True)(ids))
    rows = layers.MultiHeadAttention(1, 2)(rows, rows) + 1
    model = keras.Model(ids, layers.GlobalAveragePooling1D()(rows)[:, :1])
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model.save(tmp_path / "model.keras")
    for index, twin in enumerate(
        [keras.saving.load_model(tmp_path / "model.keras"), keras.models.clone_model(model)]
    ):
        tf_sparse.load_checkpoint(twin, tmp_path / "checkpoint")
        assert export_changes(twin, tmp_path / f"{index}.npz") == 1


def test_a_series_without_a_description_of_its_layers_goes_on_and_gains_one(tmp_path, shipped):
    """Such are the series that earlier versions began."""

    def resumed(**change):
        tf_sparse.load_checkpoint(model := ranker(**change), shipped / "checkpoint")
        weights = set(map(shipments.identity_of, model.get_layer("p")._tables.stacks[0].spans))
        (record,) = (record for record in shipments.all_records() if weights <= set(record.weights))
        record.shipment.layers.clear()
        return model

    with pytest.raises(ValueError, match=r"of \['p', 'q'\] have changed"):
        export_changes(resumed(bags=("mean", "sum")), tmp_path / "1.npz")
    model = resumed()
    assert export_changes(model, tmp_path / "1.npz") == 1
    model.get_layer("scaled").factor = 3
    with pytest.raises(ValueError, match="In 'scaled': factor"):
        export_changes(model, tmp_path / "2.npz")


def test_other_weights_or_another_name_are_blamed(tmp_path):
    def build(*heads, name="ranker"):
        dense = (layers.Dense(units, use_bias=False, name=head) for head, units in heads)
        return around(DynamicEmbedding(9, 1, name="users"), *dense, name=name)

    server_of(model := build(("head", 1)), tmp_path)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    for changed, blamed in [
        (build(("head", 1), ("extra", 1)), r"it has \['extra/kernel'\], which the export lacks"),
        (build(), r"nothing in it was loaded from the export's \['head/kernel'\]"),
        (build(("head", 2)), r"nothing in it was loaded from the export's \['head/kernel'\]"),
        (build(("head", 1), name="other"), "exported with weights of this one is 'ranker'"),
    ]:
        tf_sparse.load_checkpoint(changed, tmp_path / "checkpoint", skip_mismatch=True)
        with pytest.raises(ValueError, match=blamed):
            export_changes(changed, tmp_path / "1.npz")
    with pytest.raises(ValueError, match=r"it lacks the export's \['head/kernel'\]"):
        export_changes(around(model.get_layer("users"), name="ranker"), tmp_path / "1.npz")
