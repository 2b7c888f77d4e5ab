"""SparseFtrl beside Keras's own. The contract suite holds each back end to the formula."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import slices, stepper

from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicEmbedding,
    SparseAdagrad,
    SparseFtrl,
    Table,
    load_checkpoint,
    save_checkpoint,
)

OPTIONS = [
    {},
    {"learning_rate_power": -0.8},
    {"learning_rate_power": 0.0},
    {"initial_accumulator_value": 2.0},
    {"l1_regularization_strength": 1.5},
    {"l2_regularization_strength": 0.7},
    {"l2_shrinkage_regularization_strength": 0.3},
    {"beta": 1.0},
    {"weight_decay": 0.2, "clipnorm": 1.0},
]


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_touched_rows_get_the_step_of_keras(options, width):
    random = np.random.default_rng(0)
    start = random.normal(size=(7, width)).astype("float32")
    table, twin = keras.Variable(start), keras.Variable(start[:-1])
    ours, stock = SparseFtrl(0.3, **options), keras.optimizers.Ftrl(0.3, **options)
    for _ in range(8):
        ids = random.permutation([*range(6), *random.integers(0, 6, 9)])
        gradient = slices(ids, random.normal(size=(len(ids), width)))
        ours.apply([gradient], [table])
        stock.apply([tf.math.unsorted_segment_sum(gradient.values, ids, 6)], [twin])
        np.testing.assert_allclose(table.numpy()[:-1], twin.numpy(), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(table.numpy()[-1], start[-1])
    assert SparseFtrl.from_config(ours.get_config()).get_config() == ours.get_config()


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_row_with_no_history_and_no_gradient_is_zero(dtype):
    table = tf.Variable(tf.ones([1, 3], dtype))
    SparseFtrl(initial_accumulator_value=0).apply([slices([0], np.zeros((1, 3)), dtype)], [table])
    np.testing.assert_array_equal(table, 0)


@pytest.mark.parametrize("bad", [{"learning_rate": 0}, {"learning_rate_power": 0.1}, {"beta": -1}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be a number"):
        SparseFtrl(**bad)


# The kernel takes float32, and stock ops float64.
BACK_ENDS = pytest.mark.parametrize("dtype", ["float32", "float64"])
PENALTIES = {
    "l1_regularization_strength": 0.3,
    "l2_regularization_strength": 0.2,
    "l2_shrinkage_regularization_strength": 0.1,
    "beta": 0.5,
}
IDS = [0, 1, 2, 3]
GIVEN = np.linspace(-2, 2, 45)[:44].reshape(4, 11).astype("float32")  # one of which is 0


def train(layer, optimizer, gradient=0.0, ids=IDS):
    with tf.GradientTape() as tape:
        found = layer(np.array(ids), training=True)
        loss = tf.reduce_sum(found * gradient)
    optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    return layer.get_rows(IDS)


def table_of(kind, **options):
    layer = kind(4 if kind is DistEmbedding else 40, 11, "ones", num_shards=2, **options)
    layer.build()
    return layer


@BACK_ENDS
def test_a_step_at_rate_zero_changes_nothing(dtype):
    table, twin = tf.Variable(tf.ones([2, 11], dtype)), tf.Variable(tf.ones([2, 11], dtype))
    ours, stock = SparseFtrl(0.25, **PENALTIES), keras.optimizers.Ftrl(0.25, **PENALTIES)
    step, gradient = stepper(ours, [table], "graph"), tf.fill([2, 11], tf.cast(3, dtype))
    for rate in (0.0, 0.25, 0.0, 0.25):
        ours.learning_rate = rate
        step([gradient])
        if rate:
            stock.apply([gradient], [twin])
        np.testing.assert_allclose(table, twin, rtol=1e-5)
    ours.learning_rate = 0.0
    assert SparseFtrl.from_config(ours.get_config()).learning_rate == 0


@BACK_ENDS
def test_given_rows_take_the_step_of_the_formula_at_that_steps_rate(dtype):
    layer = DistEmbedding(4, 11, weights=GIVEN, dtype=dtype, learning_rate_scale=0.5)
    warm_up = keras.optimizers.schedules.PolynomialDecay(0.0, 4, 0.8)
    optimizer = SparseFtrl(warm_up, **PENALTIES)
    for ids in (IDS, [0], [1]):
        np.testing.assert_allclose(train(layer, optimizer, 0.0, ids), GIVEN, atol=1e-6)
    rate, w, g = 0.5 * 0.6, GIVEN[2:].astype("float64"), 0.7
    z = -w * ((0.1**0.5 + 0.5) / rate + 0.4) - np.sign(w) * 0.3 - 0.2 * w
    z += g + 0.2 * w - ((0.1 + g * g) ** 0.5 - 0.1**0.5) / rate * w
    expected = (np.clip(z, -0.3, 0.3) - z) / (((0.1 + g * g) ** 0.5 + 0.5) / rate + 0.4)
    np.testing.assert_allclose(train(layer, optimizer, g, [2, 3])[2:], expected, atol=1e-6)


@BACK_ENDS
def test_a_changing_rate_does_not_scale_given_rows(dtype):
    layer = DistEmbedding(4, 11, weights=GIVEN, dtype=dtype)
    optimizer = SparseFtrl(l1_regularization_strength=0.3, l2_regularization_strength=0.2)
    for rate in (0.001, 0.5, 0.01):
        optimizer.learning_rate = rate
        np.testing.assert_allclose(train(layer, optimizer), GIVEN, atol=1e-6)


@BACK_ENDS
def test_at_one_rate_given_rows_go_on_as_in_keras_from_their_linear_term(dtype):
    layer, twin = DistEmbedding(4, 11, weights=GIVEN, dtype=dtype), keras.Variable(GIVEN)
    optimizer, stock = SparseFtrl(0.5, **PENALTIES), keras.optimizers.Ftrl(0.5, **PENALTIES)
    stock.build([twin])
    keeping = -GIVEN * ((0.1**0.5 + 0.5) / 0.5 + 0.4) - np.sign(GIVEN) * 0.3 - 0.2 * GIVEN
    stock.variables[-1].assign(keeping)
    zeros = 0
    for gradient in (0.7, 0.7, 0.3, -0.2, -0.9, -0.9):
        stock.apply([tf.fill([4, 11], gradient)], [twin])
        np.testing.assert_allclose(train(layer, optimizer, gradient), twin.numpy(), atol=2e-6)
        zeros += np.sum(twin.numpy() == 0)
    assert zeros > 6  # so some weights have passed through 0


@BACK_ENDS
def test_a_given_row_with_no_history_waits_for_its_first_gradient(dtype):
    layer = DistEmbedding(4, 11, weights=GIVEN, dtype=dtype)
    optimizer = SparseFtrl(0.25, initial_accumulator_value=0)
    np.testing.assert_array_equal(train(layer, optimizer), GIVEN)
    np.testing.assert_allclose(train(layer, optimizer, 2.0), GIVEN - 0.25, atol=1e-6)


@pytest.mark.parametrize("trained_first", [False, True])
@pytest.mark.parametrize("kind", [DistEmbedding, DynamicEmbedding])
def test_only_the_rows_that_were_set_are_kept(kind, trained_first):
    layer, optimizer = table_of(kind), SparseFtrl(0.25, **PENALTIES)
    if trained_first:
        train(layer, optimizer, 2.0, [0, 1, 2])
    layer.set_rows([0, 1, 2], GIVEN[:3])
    layer.reset_rows([2])
    rows = train(layer, optimizer)
    np.testing.assert_allclose(rows[:2], GIVEN[:2], atol=1e-6)
    np.testing.assert_array_equal(rows[2:], 0)  # as in Keras


def test_one_table_of_a_stack_is_given():
    layer = DistEmbeddingCollection({name: Table(4, 11, "ones") for name in "ab"})
    layer.build()
    layer.set_table("b", GIVEN)
    layer.reset_rows("b", [3])
    SparseFtrl().apply([slices(range(8), np.zeros((8, 11)))], layer.weights)
    np.testing.assert_allclose(layer.get_table("b"), [*GIVEN[:3], [0] * 11], atol=1e-6)
    np.testing.assert_array_equal(layer.get_table("a"), 0)


@pytest.mark.parametrize("earlier", [SparseAdagrad, keras.optimizers.SGD])
def test_the_work_of_an_earlier_optimizer_is_kept(earlier):
    layer = DistEmbedding(4, 11, "ones")
    trained = train(layer, earlier(0.5), 1.0)
    np.testing.assert_allclose(train(layer, SparseFtrl(0.25)), trained, atol=1e-6)


class Holder(keras.Model):
    """Keras and TensorFlow come to its table before its optimizer, or with `late` after it."""

    def __init__(self, kind, late=False, **options):
        super().__init__(name="holder")
        optimizer, layer = SparseFtrl(0.25, **PENALTIES, **options), table_of(kind, name="table")
        parts = {"b": optimizer, "z" if late else "a": layer}
        for name in sorted(parts):
            setattr(self, name, parts[name])
        object.__setattr__(self, "parts", lambda: (layer, optimizer))
        self.built = True


def through_keras(old, new, folder):
    old.save_weights(folder / "model.weights.h5")
    new.load_weights(folder / "model.weights.h5")


def through_tensorflow(old, new, folder):
    tf.train.Checkpoint(new).read(tf.train.Checkpoint(old).write(str(folder / "c")))


def through_checkpoint(old, new, folder):
    save_checkpoint(old, folder / "checkpoint")
    load_checkpoint(new, folder / "checkpoint")


def through_arrays(old, new, folder):
    new.parts()[0].set_weights(old.parts()[0].get_weights())


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("kind", "copy"),
    [
        *((DistEmbedding, copy) for copy in (through_tensorflow, through_arrays)),
        *((kind, through_keras) for kind in (DistEmbedding, DynamicEmbedding)),
        *((kind, through_checkpoint) for kind in (DistEmbedding, DynamicEmbedding)),
    ],
)
def test_rows_that_are_loaded_without_state_are_kept(kind, copy, built, tmp_path):
    old, new = Holder(kind), Holder(kind)
    old.parts()[0].set_rows(IDS, GIVEN)
    if built:
        train(*new.parts(), 2.0)
    copy(old, new, tmp_path)
    np.testing.assert_allclose(train(*new.parts()), GIVEN, atol=1e-6)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("kind", "copy"),
    [
        (DistEmbedding, through_keras),
        (DynamicEmbedding, through_keras),
        (DistEmbedding, through_tensorflow),
    ],
)
def test_a_load_with_state_resumes_exactly_in_either_order(kind, copy, late, tmp_path):
    old, new = (Holder(kind, late, use_ema=True, ema_momentum=0.5) for _ in range(2))
    train(*new.parts(), 5.0)
    old.parts()[0].set_rows([3], GIVEN[3:])
    for ids in ([0, 1], [0, 1], [1], [1]):
        train(*old.parts(), 0.2, ids)
    copy(old, new, tmp_path)
    results = []
    for layer, optimizer in (old.parts(), new.parts()):
        rows = train(layer, optimizer, 0.2)
        optimizer.finalize_variable_values(layer.weights)
        results.append([rows, layer.get_rows(IDS)])
    np.testing.assert_array_equal(*results)
