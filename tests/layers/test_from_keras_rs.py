"""Holds `from_keras_rs` to keras-rs itself."""

import collections
import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored
from keras import optimizers
from keras_rs.layers import DistributedEmbedding, FeatureConfig, TableConfig
from sampling import also_in_ci

import tf_sparse

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
convert = tf_sparse.DistEmbeddingCollection.from_keras_rs


def feature(table, *lengths):
    return FeatureConfig("f", table, (2, *lengths), (2, *lengths[:-1], table.embedding_dim))


def twins(configs, ids, **options):
    """Returns keras-rs's layer, and its conversion with the same rows."""
    theirs, ours = DistributedEmbedding(configs), convert(configs, **options)
    theirs(ids)
    for name, rows in theirs.get_embedding_tables().items():
        ours.set_table(name, rows)
    return theirs, ours


def assert_alike(found, expected):
    """Compares the containers' types and order too."""
    if isinstance(expected, dict | list | tuple):
        assert type(found) is type(expected)
        if isinstance(expected, dict):
            assert list(found) == list(expected)
            found, expected = found.values(), expected.values()
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)


def tables_of(ours, theirs):
    expected = {name: rows.numpy() for name, rows in theirs.get_embedding_tables().items()}
    return {name: ours.get_table(name) for name in expected}, expected


NESTS = {
    "lone": lambda a, b, c: b,
    "list": lambda a, b, c: [c, a, b],
    "tuple of one": lambda a, b, c: (a,),
    "dict": lambda a, b, c: {"z": a, "class_name": b, "config": c},
    "ordered": lambda a, b, c: collections.OrderedDict(z=a, y=b),
    "deep": lambda a, b, c: {"user": a, "item": {"seen": (b, c)}},
}
IDS = np.array([0, 5]), np.array([[1, 0, 2], [3, 4, 5]]), np.array([6, 7])


def three_features(first="adam", second="adam"):
    users = TableConfig("users", 6, 4, optimizer=first)
    items = TableConfig("items", 8, 4, optimizer=second, combiner="sqrtn")
    return feature(users), feature(items, 3), feature(items)


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
def test_outputs_come_in_the_same_nest(nest):
    ids, weights = nest(*IDS), nest(*(np.float32(part + 1) for part in IDS))
    theirs, ours = twins(nest(*three_features()), ids)
    assert_alike(ours(ids), theirs(ids))
    assert_alike(ours(ids, weights), theirs(ids, weights))
    assert_alike(ours(nest(*(part.tolist() for part in IDS))), theirs(ids))
    assert ours.compute_output_shape(nest((2,), (2, 3), (2,))) == nest((2, 4), (2, 4), (2, 4))
    copy = type(ours).from_config(json.loads(json.dumps(ours.get_config())))
    copy.build()
    copy.set_weights(ours.get_weights())
    assert_alike(copy(ids), theirs(ids))


@pytest.mark.parametrize("combiner", ["mean", "sum", "sqrtn"])
def test_each_form_of_ids_is_pooled_alike(combiner):
    """With id 0, empty bags, and weights that are 0 or negative."""
    table = TableConfig("t", 6, 3, combiner=combiner)
    bags, scales = tf.ragged.constant([[0, 5, 5], [], [2]]), tf.constant([2.0, -1.0, 0.5, 0.0])
    ids = [tf.constant([0, 3, 4, 1]), bags.to_tensor(), bags, bags.to_sparse()]
    ids += [bags.to_tensor()[..., None]]
    ragged = bags.with_values(scales)
    weights = [scales, ragged.to_tensor(), ragged, ragged.to_sparse(), None]
    configs = [feature(table), *(feature(table, 3) for _ in range(3)), feature(table, 3, 1)]
    theirs, ours = twins(configs, ids)
    assert_alike(ours(ids), theirs(ids))
    assert_alike(ours(ids, weights), theirs(ids, weights))


def test_padding_of_minus_one_can_be_let_through():
    ids, weights = tf.constant([[1, 2], [3, -1]]), tf.constant([[1.0, 2.0], [3.0, 0.0]])
    theirs, ours = twins(feature(TableConfig("t", 6, 3), 2), ids, out_of_range="zeros")
    assert_alike(ours(ids, weights), theirs(ids, weights))


def test_initializers_are_kept():
    default = TableConfig("default", 2000, 16)
    tables = [default, TableConfig("ones", 3, 2, "ones"), TableConfig("none", 2000, 4, None)]
    configs = list(map(feature, tables))
    theirs, ours = DistributedEmbedding(configs), convert(configs)
    theirs([np.zeros(2, "int64")] * 3)
    found, expected = tables_of(ours, theirs)
    for name, rows in found.items():
        for measure in (np.std, np.max):
            np.testing.assert_allclose(measure(rows), measure(expected[name]), rtol=0.03)


def train(layer, batches, update):
    for ids in batches:
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.sin(rows + 1)) for rows in tf.nest.flatten(layer(ids)))
        update(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)


class Halving(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.5 ** tf.cast(step, "float32")


DECAY = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
STOCK = {
    **{name: lambda name=name: name for name in ("sgd", "adagrad", "adam")},
    "nesterov": lambda: optimizers.SGD(DECAY, 0.9, nesterov=True, clipvalue=0.3),
    "Adagrad": lambda: optimizers.Adagrad(0.1, 0.3, 0.01, weight_decay=0.1, clipnorm=0.5),
    "Adam": lambda: optimizers.Adam(DECAY, 0.8, 0.9, 0.01, amsgrad=True),
    "AdamW": lambda: optimizers.AdamW(0.1, beta_2=0.75),  # Keras rounds 1 - 0.999 coarsely
    "a schedule without a config": lambda: optimizers.SGD(Halving()),
    "a function": lambda: optimizers.SGD(lambda: 0.1),
    "accumulating": lambda: optimizers.SGD(0.1, gradient_accumulation_steps=3),
}


@pytest.mark.parametrize("make", STOCK.values(), ids=STOCK)
def test_a_table_is_trained_as_by_its_stock_optimizer(make):
    """Each step has every id once, because Keras's rules move the rows that are left out."""
    configs = feature(TableConfig("t", 6, 4, optimizer=make()), 3)
    batches = [np.roll(np.arange(6), step).reshape(2, 3) for step in range(3)]
    theirs, ours = twins(configs, batches[0], table_optimizers=True)
    start = ours.get_table("t")
    train(theirs, batches, optimizers.get(make()).apply)
    train(ours, batches, tf_sparse.SparseSGD(9.0).apply)
    assert np.abs(ours.get_table("t") - start).max() > 1e-4
    assert_alike(*tables_of(ours, theirs))


def test_ftrl_is_alike_from_the_same_initializer():
    def ftrl():
        return optimizers.Ftrl(0.1, -0.4, 0.2, 0.01, 0.02, 0.03, 0.04)

    configs = feature(TableConfig("t", 6, 4, "ones", ftrl()), 3)
    theirs, ours = DistributedEmbedding(configs), convert(configs)
    train(theirs, [IDS[1]] * 3, ftrl().apply)
    train(ours, [IDS[1]] * 3, tf_sparse.SparseSGD(9.0).apply)
    assert_alike(*tables_of(ours, theirs))


def test_each_table_has_its_own_optimizer():
    def both():
        return optimizers.SGD(0.3), optimizers.Adagrad(0.1)

    nest = NESTS["deep"]
    theirs, ours = twins(nest(*three_features(*both())), nest(*IDS))
    by_table = dict(zip(("users", "items"), both(), strict=True))

    def update(gradients, weights):
        for gradient, weight in zip(gradients, weights, strict=True):
            by_table[weight.path.split("/")[-2]].apply([gradient], [weight])

    train(theirs, [nest(*IDS)] * 3, update)
    train(ours, [nest(*IDS)] * 3, tf_sparse.SparseAdam().apply)
    assert_alike(*tables_of(ours, theirs))


def model_around(layer, nest, optimizer):
    inputs = nest(*(keras.Input(ids.shape[1:], dtype="int64") for ids in IDS))
    joined = keras.layers.Concatenate()(keras.tree.flatten(layer(inputs)))
    model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(joined))
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize(
    ("named", "own"),
    [("adam", None), *also_in_ci(("sgd", False), (optimizers.Adagrad(0.1), None))],
    ids=lambda value: getattr(value, "name", None),
)
def test_fit_ends_on_the_same_rows(named, own):
    """Off TPUs, keras-rs trains with the compiled optimizer whatever its tables say."""
    nest = NESTS["deep"]
    theirs, ours = twins(nest(*three_features(named, named)), nest(*IDS), table_optimizers=own)
    start = ours.get_table("items")
    for layer, optimizer in (theirs, optimizers.Adagrad), (ours, tf_sparse.SparseAdagrad):
        model = model_around(layer, nest, optimizer(0.1))
        model.fit(nest(*IDS), np.array([1.0, -1.0]), batch_size=1, epochs=2, shuffle=False)
    assert np.abs(ours.get_table("items") - start).max() > 0.05
    assert_alike(*tables_of(ours, theirs))


class Scorer(keras.Model):
    """Keeps its configs as an attribute, which Keras wraps in containers of its own."""

    def __init__(self, make_layer):
        super().__init__()
        configs = NESTS["deep"](*three_features(optimizers.SGD(0.1), optimizers.SGD(0.1)))
        self.configs = configs  # which keras-rs cannot take once they are wrapped
        self.tables = make_layer(self.configs if make_layer == convert else configs)

    def call(self, ids):
        rows = self.tables(ids)
        return tf.reduce_sum(rows["user"] * sum(rows["item"]["seen"]), 1, keepdims=True)


@pytest.mark.only_in_ci
def test_a_subclassed_model_trains_alike_on_two_replicas_and_ragged_ids():
    ids = NESTS["deep"](IDS[0], tf.ragged.constant([[1, 0, 2], []], "int64"), IDS[2])
    data = tf.data.Dataset.from_tensors((ids, [1.0, -1.0]))
    theirs = Scorer(DistributedEmbedding)
    theirs(ids)
    theirs.compile(optimizers.SGD(0.1), "mse")
    with mirrored(2).scope():
        ours = Scorer(convert)
        ours.compile(tf_sparse.SparseSGD(9.0), "mse")
        for name, rows in theirs.tables.get_embedding_tables().items():
            ours.tables.set_table(name, rows)
    start = ours.tables.get_table("items")
    for model in (theirs, ours):
        model.fit(data, epochs=2, shuffle=False, verbose=0)
    assert np.abs(ours.tables.get_table("items") - start).max() > 0.01
    assert_alike(*tables_of(ours.tables, theirs.tables))


@pytest.mark.parametrize("kind", ["deep", *also_in_ci("lone", "list")])
def test_the_nest_survives_each_way_of_saving(kind, tmp_path):
    nest = NESTS[kind]

    def make():
        ids = nest(*(keras.Input(part.shape[1:], dtype="int64") for part in IDS))
        weights = nest(*(keras.Input(part.shape[1:]) for part in IDS))
        layer = convert(nest(*three_features()), name="tables")
        return keras.Model({"ids": ids, "weights": weights}, layer(ids, weights))

    model = make()
    batch = {"ids": nest(*IDS), "weights": nest(*(np.float32(part + 1) for part in IDS))}
    expected = model(batch)
    assert_alike(expected, model.get_layer("tables")(batch["ids"], batch["weights"]))

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_alike(loaded.get_layer("tables")(batch["ids"], batch["weights"]), expected)
    assert_alike(keras.tree.flatten(loaded(batch)), keras.tree.flatten(expected))

    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    other = make()
    other.set_weights([0 * weight for weight in other.get_weights()])
    tf_sparse.load_checkpoint(other, tmp_path / "checkpoint")
    assert_alike(other(batch), expected)

    tf_sparse.export(model, tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export")
    assert_alike(keras.tree.flatten(served.serve(batch)), keras.tree.flatten(expected))
    if kind == "deep":
        paths = keras.tree.flatten_with_path(batch)
        named = {"_".join(map(str, path)): tf.constant(part) for path, part in paths}
        found = served.signatures["serving_default"](**named)
        assert sorted(found) == ["item_seen_0", "item_seen_1", "user"]
        assert_alike(found["item_seen_1"], expected["item"]["seen"][1])


def test_a_changed_vocabulary_is_traced_into_the_nest(tmp_path):
    def make(vocabulary):
        words = keras.Input((), dtype="string")
        ids = keras.layers.StringLookup(vocabulary=list(vocabulary), name="words")(words)
        a, b, c = (feature(TableConfig(name, 3, 2, "ones")) for name in "abc")
        layer = convert({"top": a, "inner": [b, c]}, name="tables")
        other = keras.Input((), dtype="int64")
        return keras.Model([words, other], layer({"top": ids, "inner": [ids, other]}))

    saved, model = make("xy"), make("yx")
    for name in "abc":
        saved.get_layer("tables").set_table(name, np.zeros([3, 2]))
    tf_sparse.save_checkpoint(saved, tmp_path)
    tf_sparse.load_checkpoint(model, tmp_path, skip_mismatch=True)
    assert [model.get_layer("tables").get_table(name).max() for name in "abc"] == [1, 1, 0]


class OtherSgd(optimizers.SGD):
    pass


TABLE = TableConfig("t", 6, 4)
GOOD = feature(TABLE)


def with_table(**options):
    return [feature(dataclasses.replace(TABLE, **options))]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_table(placement="sparsecore"), "'t'.*placement='sparsecore'"),
        (lambda: with_table(optimizer="rmsprop"), "'t'.*`optimizer`.*RMSprop"),
        (lambda: with_table(optimizer="nothing"), "'t'.*nothing"),
        (lambda: with_table(optimizer=OtherSgd()), "'t'.*`optimizer`.*OtherSgd"),
        (lambda: with_table(optimizer=optimizers.SGD(global_clipnorm=1)), "'t'.*`global_clipnorm`"),
        (lambda: with_table(combiner="max"), "'t'.*`combiner`"),
        (lambda: with_table(combiner=None), "'t'.*`combiner`"),
        (lambda: [GOOD, *with_table()], "Two TableConfigs have the name 't'"),
        (lambda: {"a": FeatureConfig("f", TABLE, (2, 3), (2, 3, 4))}, "'a' has output_shape"),
        (lambda: FeatureConfig("f", TABLE, (2,), (2, 5)), "'f' has output_shape"),
        (lambda: {"a.b": GOOD, "a": {"b": GOOD}}, "Two features have the path 'a.b'"),
        (lambda: {"a": {1: GOOD}}, r"keys are strings.*at 'a'"),
        (lambda: collections.namedtuple("Pair", "a b")(GOOD, GOOD), "plain tuples.*Pair"),
        (lambda: {"a": []}, "has no feature"),
        (lambda: {"a": TABLE}, "'a' must be a keras_rs.layers.FeatureConfig.*TableConfig"),
        (lambda: {"a": GOOD, "b": None}, "'b' must be a keras_rs.layers.FeatureConfig"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert(make())


def test_a_call_in_another_nest_is_refused():
    configs, ids = {"a": [GOOD, GOOD], "b": GOOD}, {"a": [IDS[0]] * 2, "b": IDS[0]}
    theirs, layer = twins(configs, ids)
    for wrong, message in [
        ({**ids, "a": IDS[0]}, "a list of length 2 at 'a'. Received: ndarray"),
        ({**ids, "a": ids["a"][:1]}, "Received: a list of length 1"),
        ({"a": ids["a"]}, "a tensor at 'b'. Received: nothing"),
        (theirs.preprocess(ids), "preprocessed_inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(wrong)
    with pytest.raises(ValueError, match=r"needs `weights`.*keys \['c'\]"):
        layer(ids, {"c": IDS[0]})
    with pytest.raises(ValueError, match="takes no `queries`"):
        layer(ids, queries={"b": np.ones([2, 4])})
    with pytest.raises(ValueError, match="takes no `output`"):
        convert(configs, output="concat")
