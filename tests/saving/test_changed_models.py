"""Loading into a model that has changed since it was saved."""

import functools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from epochs import fit
from helpers import ROWS, model_for_formats, slices, small_model

import tf_sparse
from tf_sparse import DistEmbedding, SparseAdam, Table, load_checkpoint, save_checkpoint

VERSION_1 = Path(__file__).parents[1] / "fixtures/formats/1"


def towers(names, optimizer=SparseAdam, frozen=(), wrap=lambda layer: layer, **widths):
    """A table of equal shape for each name, whose values and gradients tell it from the others."""
    ids, total = keras.Input((3,), dtype="int64"), 0
    for name in names:
        table = DistEmbedding(ROWS, widths.get(name, 4), name=name, trainable=name not in frozen)
        total += keras.ops.sum(wrap(table)(ids), (1, 2)) * ord(name[0]) / 100
    model = keras.Model(ids, keras.layers.Dense(1)(total[:, None]))
    model.compile(optimizer(), "mse")
    return model


def saved(model, folder):
    fit(model, 1)
    save_checkpoint(model, folder)
    return model


def arrays(model, name):
    """The layer's table, and then its optimizer state."""
    (table,) = (weight for weight in model.weights if f"{name}/embeddings" in weight.path)
    state = [v for v in model.optimizer.variables if f"{name}_embeddings" in v.name]
    return [np.array(variable.numpy()) for variable in (table, *state)]


def multi():
    mapping = keras.optimizers.OptimizerMap(keras.optimizers.RMSprop(), {".*item.*": SparseAdam()})
    return keras.optimizers.MultiOptimizer(mapping)


@pytest.mark.parametrize("optimizer", [SparseAdam, keras.optimizers.Adam, multi])
def test_reordered_tables_keep_their_rows_and_state(tmp_path, optimizer):
    old, new = (
        saved(towers(["user", "item"], optimizer), tmp_path),
        towers(["item", "user"], optimizer),
    )
    report = load_checkpoint(new, tmp_path)
    assert report.skipped == report.unused == []
    for name in ("user", "item"):
        assert len(arrays(new, name)) > 1
        np.testing.assert_equal(arrays(new, name), arrays(old, name))


def test_a_named_model_identifies_its_unnamed_layers_and_a_layer_may_move_into_one(tmp_path):
    def tower(table):
        layers = [keras.Input((3,), dtype="int64"), table, keras.layers.Dense(4)]
        return keras.Sequential(layers, name=f"{table.name}_tower")

    old, new = (
        saved(towers(["user", "item"], wrap=tower), tmp_path),
        towers(["item", "user"], wrap=tower),
    )
    load_checkpoint(new, tmp_path)
    for name in ("user_tower", "item_tower"):
        np.testing.assert_equal(
            new.get_layer(name).get_weights(), old.get_layer(name).get_weights()
        )
    bare = towers(["item", "user"])
    load_checkpoint(bare, tmp_path, skip_mismatch=True)
    np.testing.assert_equal(arrays(bare, "user"), arrays(old, "user"))
    np.testing.assert_equal(bare.layers[-1].get_weights(), old.layers[-1].get_weights())


def test_different_given_names_are_refused_or_skipped(tmp_path):
    saved(towers(["user", "item"]), tmp_path)
    replaced = towers(["user", "film"])
    before = replaced.get_weights()
    with pytest.raises(ValueError, match="'item/embeddings' in place of 'film/embeddings'"):
        load_checkpoint(replaced, tmp_path)
    np.testing.assert_equal(replaced.get_weights(), before)
    initial = arrays(replaced, "film")[0]
    report = load_checkpoint(replaced, tmp_path, skip_mismatch=True)
    np.testing.assert_equal(arrays(replaced, "film"), [initial, 0 * initial, 0 * initial])
    assert report.skipped[0] == "film/embeddings" and report.unused[0] == "item/embeddings"


@pytest.mark.parametrize("optimizer", [SparseAdam, keras.optimizers.Adam])
def test_state_follows_its_weight_when_another_is_frozen(tmp_path, optimizer):
    old = saved(towers(["a", "b", "c"], optimizer, frozen=["a"]), tmp_path)
    new = towers(["a", "b", "c"], optimizer, frozen=["c"])
    report = load_checkpoint(new, tmp_path)
    np.testing.assert_equal(arrays(new, "b"), arrays(old, "b"))
    assert [np.any(state) for state in arrays(new, "a")[1:]] == [False, False]
    assert all("a_embeddings" in name for name in report.skipped) and len(report.skipped) == 2
    assert all("c_embeddings" in name for name in report.unused) and len(report.unused) == 2


def test_added_dropped_and_reshaped_tables(tmp_path):
    old, new = saved(towers(["a", "b", "c", "d"]), tmp_path), towers(["e", "c", "b"], c=5)
    before = new.get_weights()
    with pytest.raises(ValueError, match="skip_mismatch=True") as error:
        load_checkpoint(new, tmp_path)
    assert all(f"'{name}/embeddings'" in str(error.value) for name in "acde")
    np.testing.assert_equal(new.get_weights(), before)

    report = load_checkpoint(new, tmp_path, optimizer=False, skip_mismatch=True)
    head = new.layers[-1].name
    assert report.loaded == ["b/embeddings", f"{head}/kernel", f"{head}/bias"]
    assert report.skipped == ["e/embeddings", "c/embeddings"]
    assert report.unused[:3] == ["a/embeddings", "c/embeddings", "d/embeddings"]
    assert f"skipped  the checkpoint has float32 of shape ({ROWS}, 4)" in str(report)
    np.testing.assert_equal(
        new.get_weights(), [*before[:2], arrays(old, "b")[0], *old.get_weights()[4:]]
    )
    assert not new.optimizer.built


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ([7, 5, 1], [7, 6, 5, 1], {0: 0, 3: 2}),
        ([7, 6, 5, 1], [7, 5, 1], {0: 0, 2: 3}),
        ([7, 5, 1], [5, 5, 1], {2: 2}),
    ],
    ids=["added", "dropped", "reshaped"],
)
def test_unnamed_layers_around_a_change_still_load(tmp_path, before, after, kept):
    old, new = (
        keras.Sequential([keras.Input((2,)), *map(keras.layers.Dense, units)])
        for units in (before, after)
    )
    save_checkpoint(old, tmp_path)
    report = load_checkpoint(new, tmp_path, skip_mismatch=True)
    assert [i for i, layer in enumerate(new.layers) if layer.kernel.path in report.loaded] == list(
        kept
    )
    for target, source in kept.items():
        np.testing.assert_equal(new.layers[target].get_weights(), old.layers[source].get_weights())


def collection(**tables):
    ids = keras.Input((3,), dtype="int64")
    found = tf_sparse.DistEmbeddingCollection(tables, name="tables")(dict.fromkeys(tables, ids))
    model = keras.Model(ids, keras.ops.sum(sum(found.values()), 1))
    model.compile(tf_sparse.SparseAdagrad(0.1, row_wise=True), "mse")
    return model


def test_a_collection_of_version_1_gains_and_loses_tables_and_changes_dtypes():
    options = {"combiner": "sum", "table_dtype": "float16"}
    model = collection(
        new=Table(5, 4, **options), half=Table(ROWS, 4, **options), b=Table(ROWS, 4, combiner="sum")
    )
    report = load_checkpoint(model, VERSION_1 / "collection/checkpoint", skip_mismatch=True)
    _, b, half, stacked_state, half_state = np.load(VERSION_1 / "collection/contents.npz").values()
    layer = model.get_layer("tables")
    np.testing.assert_equal(
        [layer.get_table("b"), layer.get_table("half")], [b, half.astype("float16")]
    )
    state = [variable.numpy() for variable in model.optimizer.variables[2:]]
    np.testing.assert_equal([state[0], state[1][:ROWS]], [stacked_state[ROWS + 1 :], half_state])
    assert [name.split("/")[-1] for name in report.skipped + report.unused] == [
        "new",
        "new",
        "a",
        "a",
    ]


def test_version_1_goes_by_name_and_follows_frozen_weights():
    ids = keras.Input((3,), dtype="int64")
    other = DistEmbedding(ROWS, 4, name="other")(ids)
    rows = DistEmbedding(ROWS, 4, name="table", trainable=False)(ids)
    model = keras.Model(
        ids, keras.layers.Dense(1, name="head")(keras.layers.Flatten()(other + rows))
    )
    options = {"bias_correction": "per_row", "gradient_accumulation_steps": 3, "use_ema": True}
    model.compile(tf_sparse.LossScaleOptimizer(SparseAdam(0.05, amsgrad=True, **options)), "mse")
    report = load_checkpoint(model, VERSION_1 / "checkpoint", skip_mismatch=True)
    assert all("other" in name for name in report.skipped) and all(
        "table_" in n for n in report.unused
    )
    whole = model_for_formats()
    load_checkpoint(whole, VERSION_1 / "checkpoint")
    np.testing.assert_equal(*(loaded.get_layer("table").get_table() for loaded in (model, whole)))
    np.testing.assert_equal(
        *(
            [v.numpy() for v in loaded.optimizer.variables if "head" in v.name]
            for loaded in (model, whole)
        )
    )


def test_another_table_dtype_just_loads_unless_it_would_overflow(tmp_path):
    old = saved(small_model(SparseAdam()), tmp_path)
    table, new = (
        old.get_layer("table").get_table(),
        small_model(SparseAdam(), table_dtype="float16"),
    )
    load_checkpoint(new, tmp_path)
    np.testing.assert_array_equal(new.get_layer("table").get_table(), table.astype("float16"))
    old.get_layer("table").set_table(table * 1e9)
    save_checkpoint(old, tmp_path)
    with pytest.raises(ValueError, match="too large for float16"):
        load_checkpoint(new, tmp_path)
    np.testing.assert_array_equal(new.get_layer("table").get_table(), table.astype("float16"))


def test_the_saved_rate_wins_but_a_schedule_may_come_or_go(tmp_path):
    old = saved(small_model(SparseAdam(0.5)), tmp_path)
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 5, 0.25)
    fixed, scheduled = small_model(SparseAdam(0.125)), small_model(SparseAdam(schedule))
    for model, rate in ((fixed, 0.5), (scheduled, 0.25)):
        load_checkpoint(model, tmp_path)
        assert float(model.optimizer.learning_rate) == rate
        np.testing.assert_equal(arrays(model, "table"), arrays(old, "table"))
    save_checkpoint(scheduled, tmp_path)
    fixed = small_model(SparseAdam(0.125))
    assert load_checkpoint(fixed, tmp_path).skipped == [fixed.optimizer.variables[1].path]
    assert float(fixed.optimizer.learning_rate) == 0.125


def test_another_optimizer_is_skipped_on_request(tmp_path):
    old, new = saved(small_model(SparseAdam()), tmp_path), small_model(tf_sparse.SparseAdagrad())
    with pytest.raises(ValueError, match="optimizer=False"):
        load_checkpoint(new, tmp_path)
    assert len(load_checkpoint(new, tmp_path, skip_mismatch=True).loaded) == 3
    np.testing.assert_equal(new.get_weights(), old.get_weights())
    assert int(new.optimizer.iterations) == 0


def encoded(*encoders, names=None):
    values = [keras.Input((1,), dtype=dtype) for _, dtype in encoders]
    names = names or [None] * len(encoders)
    parts = zip(encoders, names, values, strict=True)
    return keras.Model(values, [DistEmbedding(300, 2, name=n)(e[0](x)) for e, n, x in parts])


L = keras.layers
ENCODERS = {
    "Hashing": lambda **options: (L.Hashing(**{"num_bins": 100, **options}), "int64"),
    "StringLookup": lambda words="abc", **options: (
        L.StringLookup(vocabulary=list(words), **options),
        "string",
    ),
    "IntegerLookup": lambda ids=(7, 5), **options: (
        L.IntegerLookup(vocabulary=list(ids), **options),
        "int64",
    ),
    "TextVectorization": lambda words="abc", **options: (
        L.TextVectorization(vocabulary=list(words), output_sequence_length=2, **options),
        "string",
    ),
    "Discretization": lambda cuts=(1.0, 2.0), **options: (
        L.Discretization(list(cuts), **options),
        "float32",
    ),
}


@pytest.mark.parametrize(
    ("kind", "change", "is_refused"),
    [
        ("Hashing", {}, False),
        ("Hashing", {"num_bins": 200}, True),
        ("Hashing", {"salt": 1}, True),
        ("StringLookup", {"words": "abcde"}, False),
        ("StringLookup", {"words": "bacde"}, True),
        ("StringLookup", {"words": "ab"}, True),
        ("StringLookup", {"num_oov_indices": 2}, True),
        ("IntegerLookup", {"ids": (7, 5, 1)}, False),
        ("IntegerLookup", {"ids": (1, 5, 7)}, True),
        ("TextVectorization", {"words": "abcd"}, False),
        ("TextVectorization", {"words": "cba"}, True),
        ("Discretization", {"cuts": (0.0, 1.0, 2.0)}, True),
    ],
    ids=str,
)
def test_preprocessing_that_sends_old_values_to_other_rows(tmp_path, kind, change, is_refused):
    save_checkpoint(old := encoded(ENCODERS[kind](name="codes")), tmp_path)
    model = encoded(ENCODERS[kind](name="codes", **change))
    expected = (model if is_refused else old).get_weights()
    if is_refused:
        with pytest.raises(ValueError, match=r"Layer 'codes.* old ids"):
            load_checkpoint(model, tmp_path)
    assert len(load_checkpoint(model, tmp_path, skip_mismatch=is_refused).skipped) == is_refused
    np.testing.assert_equal(model.get_weights(), expected)


class Tower(keras.Layer):
    def __init__(self, lookup, table):
        super().__init__()
        self.lookup, self.table = lookup, table

    def call(self, words):
        return self.table(self.lookup(words))


def nested(lookup, table):
    return lambda words: table(keras.Sequential([keras.Input((), dtype="string"), lookup])(words))


@pytest.mark.parametrize("join", [Tower, nested, None], ids=["subclass", "nested", "collection"])
def test_only_the_table_of_a_rebuilt_vocabulary_is_skipped(join, tmp_path):
    def build(vocabularies, start):
        words = keras.Input((), dtype="string")
        lookups = {n: L.StringLookup(vocabulary=list(v), name=n * 2) for n, v in vocabularies}
        if join:
            rows = [join(lookups[n], DistEmbedding(4, 1, start, name=n))(words) for n in "ab"]
            return keras.Model(words, rows)
        tables = tf_sparse.DistEmbeddingCollection({n: Table(4, 1, start) for n in "ab"})
        return keras.Model(words, [*tables({n: lookups[n](words) for n in "ab"}).values()])

    save_checkpoint(build([("a", "xy"), ("b", "xy")], "ones"), tmp_path)
    model = build([("a", "xy"), ("b", "yx")], "zeros")
    report = load_checkpoint(model, tmp_path, skip_mismatch=True)
    assert np.ravel(model(tf.constant(["x"]))).tolist() == [1, 0]
    assert "bb' has a vocabulary that does not begin" in str(report)


def test_a_vocabulary_that_the_model_holds_for_its_input_pipeline_counts(tmp_path):
    def build(words):
        model = side_by_side((4, "table"))
        model.lookup = L.StringLookup(vocabulary=list(words))
        return model

    save_checkpoint(build("ab"), tmp_path)
    with pytest.raises(ValueError, match="other rows of 'table/embeddings'"):
        load_checkpoint(build("ba"), tmp_path)


def test_a_layer_that_takes_one_hot_words_is_refused_too(tmp_path):
    def build(words):
        lookup = L.StringLookup(vocabulary=list(words), output_mode="one_hot")
        return keras.Sequential([keras.Input((), dtype="string"), lookup, L.Dense(1, name="head")])

    save_checkpoint(build("ab"), tmp_path)
    with pytest.raises(ValueError, match=r"other rows of '.*head/kernel'"):
        load_checkpoint(build("ba"), tmp_path)


@pytest.mark.parametrize("names", ["ab", None])
def test_unnamed_encoders_go_with_their_tables(tmp_path, names):
    def model(bins, names):
        return encoded(*(ENCODERS["Hashing"](num_bins=count) for count in bins), names=names)

    save_checkpoint(model([100, 50], names), tmp_path)
    if names:
        load_checkpoint(model([50, 100], "ba"), tmp_path)
    with pytest.raises(ValueError) as error:
        load_checkpoint(model([50, 100], names), tmp_path)
    assert str(error.value).count("old ids") == 2


def test_a_name_that_looks_like_a_default_still_counts(tmp_path):
    class UserTower(keras.Sequential):
        pass

    class ItemTower(keras.Sequential):
        pass

    def wrap(_, kinds):
        kind = next(kinds)
        layers = [keras.Input((3,), dtype="int64"), DistEmbedding(ROWS, 4)]
        return kind(layers, name=f"{kind.__name__[:4].lower()}_tower")

    old, new = (
        towers("ab", wrap=functools.partial(wrap, kinds=iter(kinds)))
        for kinds in ([UserTower, ItemTower], [ItemTower, UserTower])
    )
    saved(old, tmp_path)
    load_checkpoint(new, tmp_path)
    np.testing.assert_equal(*(model.get_layer("user_tower").get_weights() for model in (old, new)))


def side_by_side(*tables):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, [DistEmbedding(rows, 2, name=name)(ids) for rows, name in tables])


def test_skip_mismatch_does_not_guess_among_unnamed_tables_of_one_shape(tmp_path):
    save_checkpoint(side_by_side((9, None), (9, None)), tmp_path)
    report = load_checkpoint(side_by_side((9, None)), tmp_path, skip_mismatch=True)
    assert report.loaded == [] and "unclear: name it" in str(report)
    named = side_by_side((9, "u"), (9, "i"), (7, "new"))
    assert load_checkpoint(named, tmp_path, skip_mismatch=True).loaded == []


@pytest.mark.parametrize("kind", [DistEmbedding, tf_sparse.DynamicEmbedding])
@pytest.mark.parametrize(
    ("before", "after", "loads"),
    [
        ([20, 50], [20, 50], True),
        ([20, 50], [20, 80], True),
        ([20], [30], True),
        ([20, 50], [50, 80], False),
        ([20, 50], [55, 80], False),
        ([20, 50], [50, 20], False),
        ([20, 20], [20, 80], False),
        ([20, 50], [50], False),
        ([20, 50], [20, 50, 9], False),
    ],
    ids=str,
)
def test_unnamed_tables_load_only_in_a_whole_order(tmp_path, kind, before, after, loads):
    def build(sizes, first_mark):
        ids, tables = keras.Input((), dtype="int64"), [kind(size, 1) for size in sizes]
        model = keras.Model(ids, [table(ids) for table in tables])
        for mark, table in enumerate(tables, first_mark):
            table.set_rows([3], [[mark]])
        return model, lambda: [table.get_rows([3]).item() for table in tables]

    (old, saved_marks), (new, marks) = build(before, 1), build(after, 10)
    save_checkpoint(old, tmp_path)
    expected = saved_marks() if loads else marks()
    if not loads:
        with pytest.raises(ValueError, match="does not fit the model"):
            load_checkpoint(new, tmp_path)
    load_checkpoint(new, tmp_path, skip_mismatch=not loads)
    assert marks() == expected


def test_a_layer_is_renamed_by_way_of_no_name(tmp_path):
    def build(name):
        (model := side_by_side((9, name))).compile(tf_sparse.SparseAdagrad(), "mse")
        return model

    (old := build("city")).optimizer.apply([slices([1], [[1, 2]])], old.weights)
    save_checkpoint(old, tmp_path)
    for name in (None, "town"):
        load_checkpoint(new := build(name), tmp_path)
        save_checkpoint(new, tmp_path)
    np.testing.assert_equal(arrays(new, "town"), arrays(old, "city"))


def test_version_1_says_when_names_overrule_order():
    ids = keras.Input((3,), dtype="int64")
    head = keras.layers.Dense(1, name="head")(
        keras.ops.tile(keras.ops.cast(ids, "float32"), [1, 4])
    )
    rows = DistEmbedding(ROWS, 4, name="table")(keras.ops.cast(head * 0, "int64"))
    with pytest.warns(UserWarning, match="matched by their layers' names"):
        assert len(load_checkpoint(keras.Model(ids, rows), VERSION_1 / "checkpoint").loaded) == 3
