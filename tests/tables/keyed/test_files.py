"""Keys and rows stay together in every kind of file."""

import functools
import json

import dynamic_twins as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from dynamic_twins import churning, contents, train_on
from helpers import mirrored
from sampling import EVERY_CASE, also_in_ci

import tf_sparse
from tf_sparse.saving import contents as saved_contents
from tf_sparse.tables.keyed import restoration

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")


def through_checkpoint(model, make, folder):
    tf_sparse.save_checkpoint(model, folder)
    tf_sparse.load_checkpoint(other := make(), folder)
    return other


def through_weights(model, make, folder):
    model.save_weights(folder / "model.weights.h5")
    (other := make()).optimizer.build(other.trainable_weights)
    other.load_weights(folder / "model.weights.h5")
    return other


def through_keras(model, make, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(saved_contents, "PIECE_BYTES", 500)


def accumulating():
    options = {"gradient_accumulation_steps": 5, "clipnorm": 1.0, "use_ema": True}
    rules = {"capacity": 56, "min_count": 2, "ttl": 3, "eviction": "lfu", "num_shards": 2}
    optimizer = lambda: tf_sparse.SparseAdam(0.02, **options)  # noqa: E731
    return cases.build(optimizer, table_dtype="bfloat16", **rules)


def test_a_resumed_run_ends_bit_for_bit(tmp_path):
    """It stops in the middle of an accumulated update."""
    model = train_on(train_on(accumulating(), 0), 1)
    routes = through_checkpoint, through_keras, *also_in_ci(through_weights)
    resumed = {route.__name__: route(model, accumulating, tmp_path) for route in routes}
    for day in (2, 3):
        expected = contents(train_on(model, day))
        for route, other in resumed.items():
            np.testing.assert_equal(contents(train_on(other, day)), expected, route)
    assert all(stats["evicted"] for stats in contents(model)[2][:3])


def test_training_goes_on_under_another_sharding_and_capacity(tmp_path):
    model = train_on(churning(capacity=300, num_shards=2), 0)
    make = functools.partial(churning, mirrored(2), capacity=400, num_shards=3)
    others = [through(model, make, tmp_path) for through in (through_checkpoint, through_weights)]
    np.testing.assert_equal([contents(other) for other in others], [contents(model)] * 2)
    keys, rows, stats = contents(train_on(model, 1))
    for other in others if EVERY_CASE else others[1:]:
        other_keys, other_rows, other_stats = contents(train_on(other, 1))
        assert other_stats == stats
        twins.assert_alike(other_keys + other_rows, keys + rows)


def lone(capacity, initializer="uniform", kind=tf_sparse.DynamicEmbedding, width=2, **options):
    layer = kind(capacity, width, initializer, name="table", **options)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(tf_sparse.SparseAdagrad(), "mse")
    return model, layer


def filled(count, **options):
    """Its keys were updated in ascending order."""
    model, layer = lone(count, **options)
    model.fit(np.arange(count), np.ones((count, 2)), 5, shuffle=False, verbose=0)
    return model, layer


@pytest.mark.parametrize("shards", [2, 7])
def test_a_full_table_loads_whole_under_any_sharding(tmp_path, shards):
    model, layer = filled(200)
    other = through_checkpoint(model, lambda: lone(200, num_shards=shards)[0], tmp_path)
    np.testing.assert_array_equal(other(np.arange(200)), layer(np.arange(200)))


def test_a_smaller_capacity_is_refused_or_keeps_the_freshest(tmp_path):
    (model, layer), (other, smaller) = filled(50), lone(20)
    smaller.set_rows([-1], [[1, 2]])
    for through in (through_checkpoint, through_weights):
        with pytest.raises(ValueError, match=r"capacity=20, which cannot hold .* 50 keys"):
            through(model, lambda: other, tmp_path)
    assert smaller.keys().tolist() == [-1]
    with pytest.warns(UserWarning, match="The 30 stalest are left out"):
        report = tf_sparse.load_checkpoint(other, tmp_path, skip_mismatch=True)
    assert "the freshest 20 of 50 keys" in repr(report)
    assert smaller.keys().tolist() == list(range(30, 50))
    for twin in (model, other):
        twin.fit(np.arange(30, 50), np.ones((20, 2)), verbose=0)
    np.testing.assert_array_equal(smaller(np.arange(30, 50)), layer(np.arange(30, 50)))


@pytest.mark.parametrize("through", [through_checkpoint, through_weights])
def test_keys_that_lay_far_apart_are_loaded_close_together(tmp_path, through, monkeypatch):
    """Memory is taken by the page, so it follows the places that are used."""
    monkeypatch.setattr(restoration, "_FIRST_BYTES", 0)
    (model, layer), keys = lone(2000), np.arange(2000)
    layer.set_rows(keys, np.stack([keys, -keys], 1))
    cases.step(layer, model.optimizer, [0, 1999, 1999])
    layer.reset_rows(keys[5:1995])
    other = through(model, lambda: lone(2000)[0], tmp_path)
    assert other.weights[0].storage.index.held_rows(0).numpy().tolist() == list(range(10))
    for twin in (model, other):
        cases.step(twin.layers[0], twin.optimizer, [0, 1998, 1999])
    np.testing.assert_array_equal(other(keys), model(keys))


def test_a_key_that_was_reset_is_in_no_later_checkpoint(tmp_path):
    held, waiting = 0x1122334455667788, 0x2233445566778811
    model, layer = lone(9, min_count=2, num_shards=2)
    model.compile(tf_sparse.SparseAdam(gradient_accumulation_steps=2, use_ema=True))
    for keys in ([held, held, waiting, 5, 5], [held, 5], [held]):
        cases.step(layer, model.optimizer, keys)
    secrets = [np.int64(held).tobytes(), np.int64(waiting).tobytes()]
    secrets.append(layer.get_rows([held]).tobytes())

    def found():
        tf_sparse.save_checkpoint(model, tmp_path)
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return [secret in stored for secret in secrets]

    assert all(found())
    layer.reset_rows([held, waiting])
    assert not any(found())


def test_the_seed_is_saved_unless_the_user_chose_one(tmp_path):
    model, layer = lone(9)
    chosen = keras.initializers.RandomUniform(seed=3)
    for initializer, like in (("uniform", layer), (chosen, lone(9, chosen)[1])):
        other = through_checkpoint(model, lambda i=initializer: lone(9, i)[0], tmp_path)
        np.testing.assert_array_equal(other.layers[0]([4], training=True), like([4], training=True))


@pytest.mark.parametrize("options", [{"kind": tf_sparse.DistEmbedding}, {"width": 3}])
def test_other_tables_do_not_take_the_rows(tmp_path, options):
    dynamic, other = filled(10)[0], lone(10, **options)[0]
    for source, target in ((dynamic, other), (other, dynamic)):
        with pytest.raises(ValueError, match="rows by key"):
            through_checkpoint(source, lambda target=target: target, tmp_path)
        with pytest.raises(ValueError, match="could not be loaded"):
            through_weights(source, lambda target=target: target, tmp_path)


def test_a_damaged_piece_leaves_the_table_as_it_was(tmp_path):
    tf_sparse.save_checkpoint(train_on(churning(), 0), tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert any(len(list(tmp_path.glob(f"*/{a['key']}-0-*.index"))) > 2 for a in manifest["model"])
    model = train_on(churning(), 1)
    before = contents(model)
    for pattern in ("model*-waiting-*.data*", "optimizer*-0-1.data*"):
        whole = (path := max(tmp_path.glob(f"*/{pattern}"))).read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(ValueError, match="damaged"):
            tf_sparse.load_checkpoint(model, tmp_path)
        path.write_bytes(whole)
    np.testing.assert_equal(contents(model), before)


@pytest.mark.parametrize(
    ("save", "remedy"),
    [
        (lambda model, path: tf.train.Checkpoint(model).write(path), "save_checkpoint"),
        (lambda model, path: model.export(path, verbose=False), "tf_sparse.export"),
        (tf.saved_model.save, "tf_sparse.export"),
    ],
)
def test_files_without_keys_are_refused(tmp_path, save, remedy):
    with pytest.raises(ValueError, match=remedy):
        save(filled(5)[0], str(tmp_path / "file"))


@pytest.mark.parametrize("replicas", [2, *also_in_ci(1)])
def test_an_export_serves_the_held_keys(tmp_path, replicas):
    strategy = mirrored(replicas) if replicas > 1 else None
    model = cases.build(tf_sparse.SparseAdam, strategy, capacity=10**7, num_shards=replicas)
    keys = cases.data()[0]
    tf_sparse.export(model, tmp_path / "empty")
    twins.assert_plain_export(tmp_path / "empty", keys, model(keys))
    cases.fit(model, 1).get_layer("bags").reset_rows([2**63 - 1])
    keys[-5:, :3] = np.arange(100, 115).reshape(5, 3)
    tf_sparse.export(model, tmp_path / "export")
    twins.assert_plain_export(tmp_path / "export", keys, model(keys))
    assert sum(path.stat().st_size for path in tmp_path.glob("export/variables/*")) < 20_000
    cases.fit(model, 1)


def test_an_export_takes_ragged_strings(tmp_path):
    words = keras.Input((None,), dtype="string", ragged=True)
    layer = tf_sparse.DynamicEmbedding(9, 1, combiner="mean", mask_zero=True, table_dtype="float16")
    model = keras.Model(words, layer(words))
    layer.set_rows(["a", "b"], [[2], [8]])
    tf_sparse.export(model, tmp_path)
    bags = tf.ragged.constant([["a", "", "b"], [], ["b", "new"]])
    twins.assert_plain_export(tmp_path, bags, [[5], [0], [4]])


class Early(keras.Model):
    """Keras goes through attributes in alphabetical order, and so loads this optimizer first."""

    def __init__(self):
        super().__init__()
        self.table, self.a_optimizer = (
            tf_sparse.DynamicEmbedding(9, 1),
            tf_sparse.SparseAdagrad(1.0),
        )
        self.built = True
        cases.step(self.table, self.a_optimizer, [5])


def test_state_that_is_loaded_before_its_table_is_kept(tmp_path):
    model, other = Early(), Early()
    cases.step(model.table, model.a_optimizer, [5, 5, 6])
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    for twin in (model, other):
        cases.step(twin.table, twin.a_optimizer, [5, 6])
    np.testing.assert_array_equal(other.table([5, 6]), model.table([5, 6]))


def test_loading_drops_the_accumulated_gradients_of_other_keys(tmp_path):
    model, layer = lone(9, "zeros", width=1)
    model.compile(
        optimizer := tf_sparse.SparseSGD(1.0, clipnorm=1.0, gradient_accumulation_steps=2)
    )
    optimizer.build(layer.weights)
    tf_sparse.save_checkpoint(model, tmp_path)
    cases.step(layer, optimizer, [1, 2, 3] * 5)
    tf_sparse.load_checkpoint(model, tmp_path)
    for _ in range(2):
        cases.step(layer, optimizer, [4])
    assert (layer.keys().tolist(), layer([4]).numpy().item()) == ([4], -1)


@pytest.mark.parametrize("through", [through_weights, through_keras])
def test_state_inside_a_multi_optimizer_is_saved(tmp_path, through):
    def make():
        keys, rules = keras.Input((), dtype="int64"), {"table/.*": tf_sparse.SparseAdagrad(1.0)}
        by_name = keras.optimizers.OptimizerMap(keras.optimizers.SGD(), rules)
        rows = tf_sparse.DynamicEmbedding(9, 2, name="table")(keys)
        model = keras.Model(keys, keras.layers.Dense(1)(rows))
        model.compile(keras.optimizers.MultiOptimizer(by_name), "mse")
        return model

    keys, model = np.arange(4), make()
    model.fit(keys, keys * 1.0, verbose=0)
    other = through(model, make, tmp_path)
    for twin in (model, other):
        twin.fit(keys, keys * 1.0, verbose=0, shuffle=False)
    np.testing.assert_array_equal(other(keys), model(keys))
