"""What a dynamic table does with each kind of key, and what it refuses."""

import resource
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from dynamic_twins import KEYS, step

import tf_sparse
from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicEmbedding,
    DynamicTable,
    SparseAdam,
    SparseSGD,
    Table,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")
NOTHING = {"held": 0, "waiting": 0, "admitted": 0, "expired": 0, "evicted": 0}


def fingerprints(*strings):
    return sorted(tf.strings.to_hash_bucket_fast(strings, 2**63 - 1).numpy().tolist())


def model_of(layer, optimizer=None, dtype="int64", **options):
    keys = keras.Input((), dtype=dtype)
    model = keras.Model(keys, keras.layers.Dense(1)(layer(keys)))
    model.compile(optimizer or SparseSGD(), "mse", **options)
    return model


def test_only_an_applied_update_writes():
    layer = DynamicEmbedding(10, 2, min_count=2)
    model = model_of(layer, tf_sparse.LossScaleOptimizer(SparseSGD()))
    keys = np.array([4, 4, 4, 5])
    layer(keys, training=True)
    model.predict(keys, verbose=0)
    model.evaluate(keys, np.ones(4), verbose=0)
    model.fit(keys, np.full(4, np.inf), verbose=0)
    layer.trainable = False
    model.compile(SparseSGD(), "mse")
    model.fit(keys, np.ones(4), verbose=0)
    assert layer.stats() == NOTHING


def test_a_bad_id_for_another_table_admits_nothing():
    layer, other = DynamicEmbedding(10, 2), tf.Variable(tf.ones([3, 2]))
    layer.build()
    gradients = [tf.IndexedSlices(tf.ones([1, 2]), [key]) for key in (7, 3)]
    with pytest.raises(tf.errors.InvalidArgumentError, match="id 3"):
        SparseSGD().apply(gradients, [*layer.weights, other])
    assert layer.stats() == NOTHING


def test_an_update_that_one_shard_cannot_hold_writes_nothing():
    layer = DynamicEmbedding(10, 2, num_shards=2, name="users")
    model = model_of(layer)
    before = model.layers[-1].get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"users.*Raise its `capacity`"):
        model.fit(np.arange(11), np.ones(11), verbose=0)
    assert layer.stats() == NOTHING
    np.testing.assert_equal(model.layers[-1].get_weights(), before)


def test_a_key_that_is_not_held_reads_zeros_or_its_initial_row():
    eager, patient = (DynamicEmbedding(9, 1, "ones", min_count=n, combiner="mean") for n in (1, 2))
    for layer, in_training in ((eager, 3), (patient, 2.5)):
        layer.set_rows([1], [[5]])
        assert layer([[1, 2]]).numpy().item() == layer([[1, 2]], training=False) == 2.5
        assert layer([[1, 2]], training=True) == in_training
        assert tf.function(layer)([[1, 2]], training=tf.constant(True)) == in_training


@pytest.mark.parametrize(
    ("initializer", "deviation", "limit"),
    [
        (keras.initializers.RandomUniform(-2, 2, 1), 2 / 3**0.5, 2),
        (keras.initializers.RandomNormal(0, 2, 1), 2, np.inf),
        (keras.initializers.TruncatedNormal(0, 2, 1), 2 * 0.8796, 4),
        (keras.initializers.VarianceScaling(8, "fan_out", seed=1), 0.5, 1.14),
    ],
)
def test_initial_rows_follow_the_seed_and_the_key(initializer, deviation, limit):
    keys = np.arange(2000)
    rows = DynamicEmbedding(5000, 32, initializer)(keys, training=True).numpy()
    assert rows.std() == pytest.approx(deviation, rel=0.02) and abs(rows.mean()) < deviation / 50
    assert np.abs(rows).max() <= limit
    assert abs(np.corrcoef(rows[1:].ravel(), rows[:-1].ravel())[0, 1]) < 0.02
    other = DynamicEmbedding(9000, 32, initializer, num_shards=3, min_count=2)
    step(other, SparseSGD(0.0), np.repeat(keys[::-1], 2))
    np.testing.assert_array_equal(other.get_rows(keys), rows)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reused_row_starts_afresh(steps, dtype):
    def last_row(*earlier):
        layer = DynamicEmbedding(1, 4, "ones", table_dtype=dtype)
        options = {"use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": steps}
        optimizer = SparseAdam(0.25, bias_correction="per_row", amsgrad=True, **options)
        for keys in (*earlier, [2], [2]):
            for _ in range(steps or 1):
                step(layer, optimizer, tf.constant(keys, tf.int64))
        optimizer.finalize_variable_values(layer.weights)
        return layer.get_rows([2]).astype("float32")

    np.testing.assert_array_equal(last_row([1] * 9, [1]), last_row([], []))


def test_accumulated_steps_are_one_update():
    layer, optimizer = DynamicEmbedding(2, 1, ttl=2), SparseSGD(gradient_accumulation_steps=2)
    for key in (1, 2, 3):
        step(layer, optimizer, [key])
    step(layer, optimizer, [3])
    assert layer.keys().tolist() == [2, 3]
    step(layer, optimizer, [4])
    with pytest.raises(tf.errors.InvalidArgumentError, match="3 distinct keys"):
        step(layer, optimizer, [5, 6])


def test_the_first_eviction_warns_once():
    model = model_of(DynamicEmbedding(8, 2, num_shards=2, name="users"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(np.arange(4), np.ones(4), 2, verbose=0)
        assert not [w for w in caught if "full" in str(w.message)]
        model.fit(np.arange(60), np.ones(60), 2, verbose=0)
    assert len([w for w in caught if "'users/embeddings' is full" in str(w.message)]) == 1


@pytest.mark.parametrize("combiner", [None, "sum"])
@pytest.mark.parametrize("mask_zero", [False, True])
def test_strings(combiner, mask_zero):
    layer = DynamicEmbedding(10, 1, "zeros", combiner=combiner, mask_zero=mask_zero)
    step(layer, SparseSGD(1.0), [["é", ""], ["a\0", "é"]])
    assert layer.keys().tolist() == fingerprints("é", "a\0", *[""] * (not mask_zero))
    assert layer.get_rows(["é", "a\0", "a", ""])[:, 0].tolist() == [-2, -1, 0, mask_zero - 1]


@pytest.mark.parametrize("kind", [tf.constant, np.array, lambda words: np.array(words, object)])
def test_fit_takes_strings(kind):
    layer = DynamicEmbedding(10, 2)
    model_of(layer, dtype="string").fit(tf.constant(kind(["a", "b", "a"])), np.ones(3), verbose=0)
    assert layer.keys().tolist() == fingerprints("a", "b")
    np.testing.assert_array_equal(layer(kind(["b"])), layer.get_rows(kind(["b"])))


@pytest.mark.parametrize("keys", [[["a", "b", ""]], [[2**32, -(2**63), 0]]])
def test_padding_is_masked_in_a_model_that_is_saved(tmp_path, keys):
    keys, layer = (
        tf.constant(keys, None if "a" in keys[0] else tf.int64),
        DynamicEmbedding(9, 1, mask_zero=True),
    )
    given = keras.Input((3,), dtype=keys.dtype.name)
    model = keras.Model(given, keras.layers.GlobalAveragePooling1D()(layer(given)))
    layer.set_rows(keys[0, :2], [[1], [3]])
    model.save(tmp_path / "model.keras")
    assert model(keys) == keras.saving.load_model(tmp_path / "model.keras")(keys) == 2


def test_other_integers_and_exact_floats_are_the_same_keys():
    layer = DynamicEmbedding(9, 1)
    layer.set_rows([-3, -1], [[1], [2]])
    assert layer(np.int8([-3])) == layer([-3.0]) == 1 and layer(np.uint64([2**64 - 1])) == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="may have been rounded"):
        layer(np.float32([2**24]))
    for keys in ([2**64 - 1, 5], np.array([-1, 5], object), [-1.0, 5.0]):
        assert layer.get_rows(keys).tolist() == layer(keys).numpy().tolist() == [[2], [0]]
    with pytest.raises(TypeError, match="all strings, or all integers"):
        layer(["a", None])


@pytest.mark.parametrize("shards", [1, 3])
def test_row_functions(shards):
    layer, optimizer = DynamicEmbedding(90, 1, "zeros", num_shards=shards), SparseSGD(1.0, 0.5)
    step(layer, optimizer, KEYS[:3])
    layer.set_rows(KEYS[2:], np.arange(2, len(KEYS))[:, None])
    layer.reset_rows([KEYS[0], 12345])
    np.testing.assert_array_equal(layer.keys(), np.sort(KEYS[1:]))
    step(layer, optimizer, KEYS[:4])
    assert layer.get_rows(KEYS[:5])[:, 0].tolist() == [-1, -2.5, 0.5, 2, 4]
    with pytest.raises(ValueError, match="capacity=90"):
        layer.set_rows(np.arange(91), np.ones((91, 1)))
    np.testing.assert_array_equal(layer.keys(), np.sort(KEYS))


def test_a_key_that_is_set_starts_its_average_from_that_row():
    layer, optimizer = DynamicEmbedding(9, 1), SparseSGD(use_ema=True)
    step(layer, optimizer, [1])
    layer.set_rows([2], [[5]])
    step(layer, optimizer, [1])
    optimizer.finalize_variable_values(layer.weights)
    assert layer([2]) == 5


def test_a_capacity_beyond_memory_costs_nothing():
    layer = DynamicEmbedding(2**31 - 1, 128)  # a tebibyte, and four times that of state
    optimizer = SparseAdam(use_ema=True, gradient_accumulation_steps=2)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(2):
        step(layer, optimizer, KEYS)
    optimizer.finalize_variable_values(layer.weights)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20  # KiB
    assert layer.stats()["held"] == len(KEYS) and "by key" in repr(layer.weights)


def test_a_collection_takes_both_kinds_of_table():
    tables = {"words": DynamicTable(9, 2), "users": DynamicTable(9, 2), "days": Table(7, 2)}
    layer = DistEmbeddingCollection(tables)
    with tf.GradientTape() as tape:
        found = layer({"words": ["a", "b"], "users": [-1, -1], "days": [0, 6]}, training=True)
    SparseSGD().apply(tape.gradient(found, layer.weights), layer.weights)
    assert layer.keys("words").tolist() == fingerprints("a", "b")
    assert layer.stats("users")["held"] == 1 and "host" in repr(layer.plan)
    with pytest.raises(ValueError, match="is dynamic"):
        layer.get_table("words")
    with pytest.raises(ValueError, match="DynamicTable"):
        layer.keys("days")


def with_tape(function):
    def run(layer):
        with tf.GradientTape() as tape:
            found = function(layer)
        return tape.gradient(found, layer.weights)

    return run


def swapping_averages(layer):
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    model_of(layer, SparseSGD(use_ema=True)).fit(KEYS[:4], np.ones(4), callbacks=[swap], verbose=0)


def fitting(optimizer):
    return lambda layer: model_of(layer, optimizer()).fit(KEYS[:4], np.ones(4), verbose=0)


ONE = tf.constant([1], tf.int64)
REFUSALS = {
    "XLA cannot compile": lambda layer: tf.function(layer, jit_compile=True)(ONE),
    "Adam cannot train .* dynamic table": fitting(keras.optimizers.Adam),
    "tf_sparse.LossScaleOptimizer": fitting(
        lambda: keras.optimizers.LossScaleOptimizer(SparseSGD())
    ),
    "SwapEMAWeights": swapping_averages,
    "tf.vectorized_map": lambda layer: tf.vectorized_map(layer, ONE),
    "stateless_call": lambda layer: layer.stateless_call(
        [tf.zeros(layer.weights[0].shape)], [], ONE
    ),
    "keras.remat": with_tape(lambda layer: keras.remat(lambda: layer(ONE, training=True))()),
    "does not say which keys": lambda layer: SparseSGD().apply([tf.ones([9, 2])], layer.weights),
    "get_weights": lambda layer: layer.get_weights(),
    "set_weights": lambda layer: layer.set_weights([np.ones(layer.weights[0].shape)]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_work_is_refused_by_name(message):
    layer = DynamicEmbedding(9, 2)
    layer.build()
    with pytest.raises(ValueError, match=message):
        REFUSALS[message](layer)


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 2**64},
        {"min_count": 2**24},
        {"ttl": 0},
        {"eviction": "fifo"},
        {"num_shards": 10},
        {"embeddings_initializer": "orthogonal"},
        {"embeddings_constraint": "max_norm"},
        {"out_of_range": "zeros"},
        {"weights": np.ones((9, 2))},
    ],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        DynamicEmbedding(**{"capacity": 9, "output_dim": 2, **options})


@pytest.mark.parametrize(
    "use",
    [
        lambda: DistEmbedding(9, 2)(["a"]),
        lambda: DistEmbedding(9, 2)(keras.Input((), dtype="string")),
        lambda: DistEmbedding(2**63, 2),
        lambda: DistEmbedding(2**32, 2).build(),
        lambda: DistEmbedding(2**31 - 1, 2**20).build(),
    ],
)
def test_a_fixed_table_points_here_for_raw_ids(use):
    with pytest.raises((TypeError, ValueError, tf.errors.OpError), match="DynamicEmbedding"):
        use()
