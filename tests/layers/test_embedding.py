import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROWS, assert_same_weights, examples, fit, small_model

from tf_sparse import DistEmbedding, SparseAdam, SparseSGD

TABLE = np.arange(30, dtype="float32").reshape(10, 3) + 1
SHARDINGS = [
    {},
    {"num_shards": 3},
    {"num_shards": 4, "partition": "range"},
    {"partition": [1, 1, 7]},
    {"partition": [0, 4, 10], "num_shards": 2},
    {"num_shards": 13},
]
every_sharding = pytest.mark.parametrize("sharding", SHARDINGS, ids=str)


def layer_with(**options):
    return DistEmbedding(10, 3, weights=[TABLE], name="items", **options)


def in_mode(function, mode):
    return (
        function
        if mode == "eager"
        else tf.function(lambda ids: function(ids), jit_compile=mode == "xla")
    )


@every_sharding
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.sampled
def test_ids_of_any_rank(sharding, mode):
    look_up = in_mode(layer_with(**sharding), mode)
    for shape in [(), (0,), (7,), (2, 3, 4)]:
        ids = np.random.default_rng(0).integers(10, size=shape)
        np.testing.assert_array_equal(look_up(tf.constant(ids)), TABLE[ids], strict=True)


@pytest.mark.parametrize(
    "dtype", ["int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64", "float16", "float64"]
)
def test_ids_of_any_type(dtype):
    ids = np.array([[9, 0]], dtype)
    for given in (ids, tf.constant(ids), ids.tolist()):
        np.testing.assert_array_equal(layer_with()(given), TABLE[[[9, 0]]])


def test_ragged_ids():
    found = layer_with(num_shards=2, mask_zero=True)(tf.ragged.constant([[1, 2], [], [9]]))
    assert found.to_list() == [TABLE[[1, 2]].tolist(), [], TABLE[[9]].tolist()]


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("shards", [1, 3])
def test_id_out_of_range_names_table_value_and_remedy(mode, shards):
    look_up = in_mode(layer_with(num_shards=shards), mode)
    for bad in (np.int8(-1), np.int32(10), np.int64(2**40), np.int64(2**32), np.uint64(2**64 - 1)):
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=rf"items'?: id {bad} .*\[0, 10\).*zeros"
        ):
            look_up(tf.constant(np.array([1, bad], bad.dtype)))


@pytest.mark.parametrize("out_of_range", ["error", "zeros"])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, tf.float32),
        (np.nan, tf.float32),
        (np.inf, tf.float32),
        (2**24, tf.float32),
        (-(2**24), tf.float32),
        (2**53, tf.float64),
        (2**11, tf.float16),
        (2**8, tf.bfloat16),
    ],
)
def test_float_that_may_be_inexact(value, dtype, out_of_range):
    with pytest.raises(tf.errors.InvalidArgumentError, match='dtype="int64"'):
        layer_with(out_of_range=out_of_range)(tf.constant([1.0, float(value)], dtype))


@pytest.mark.parametrize(
    ("bits", "dtype"), [(53, tf.float64), (24, tf.float32), (11, tf.float16), (8, tf.bfloat16)]
)
def test_largest_exact_float_passes(bits, dtype):
    np.testing.assert_array_equal(
        layer_with(out_of_range="zeros")(tf.constant([2.0**bits - 1], dtype)), 0
    )


def test_ids_that_are_not_numbers():
    for ids in (["a"], [2**70], [True], tf.constant(["a"]), keras.Input((), dtype="string")):
        with pytest.raises(TypeError, match="'items': ids must be integers"):
            layer_with()(ids)
    with pytest.raises(ValueError, match="differ in length"):
        layer_with()([[1], [2, 3]])


@every_sharding
@pytest.mark.parametrize(
    ("mode", "out_of_range", "filler"),
    [("graph", "zeros", 0), ("xla", "zeros", 0), ("xla", "error", np.nan)],
)
@pytest.mark.sampled
def test_dropped_ids_touch_no_row(sharding, mode, out_of_range, filler):
    layer = layer_with(out_of_range=out_of_range, **sharding)
    optimizer = SparseSGD(0.5, weight_decay=1.0)

    def step(ids):
        with tf.GradientTape() as tape:
            found = layer(ids)
        optimizer.apply(tape.gradient(found, layer.weights), layer.weights)
        return found

    found = in_mode(step, mode)(tf.constant([-1, 5, 10, 2**40], tf.int64))
    np.testing.assert_array_equal(found, [[filler] * 3, TABLE[5], [filler] * 3, [filler] * 3])
    expected = TABLE.copy()
    expected[5] = TABLE[5] / 2 - 0.5
    np.testing.assert_array_equal(layer.get_table(), expected)


def test_bad_id_in_fit_leaves_the_model():
    model, twin = small_model(SparseAdam()), small_model()
    ids, labels = examples(8)
    ids[3, 1] = ROWS
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"table'?: id {ROWS}"):
        fit(model, data=(ids, labels))
    assert_same_weights(model, twin)


def test_mask_reaches_later_layers():
    model = keras.Sequential(
        [layer_with(mask_zero=True, num_shards=2), keras.layers.GlobalAveragePooling1D()]
    )
    np.testing.assert_allclose(model(np.array([[1, 3, 0, 0]])), TABLE[[2]])


@every_sharding
def test_set_and_get_table(sharding):
    layer = DistEmbedding(10, 3, **sharding)
    layer.set_table(TABLE.tolist())
    layer.set_table(layer.get_table().astype("float64") * 2)
    with pytest.raises(ValueError, match=r"shape \(10, 3\)"):
        layer.set_table(TABLE[:9])
    np.testing.assert_array_equal(layer.get_table(), TABLE * 2, strict=True)
    assert layer.built and layer.count_params() == 30


def test_embeddings_attribute():
    np.testing.assert_array_equal(layer_with().embeddings, TABLE)
    with pytest.raises(AttributeError, match="get_table"):
        _ = layer_with(num_shards=2).embeddings


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "rmsprop"])
def test_one_shard_trains_under_stock_optimizers_as_the_stock_layer_does(optimizer):
    model, stock = small_model(optimizer), small_model(optimizer, embedding=keras.layers.Embedding)
    stock.set_weights(model.get_weights())
    fit(model), fit(stock)
    np.testing.assert_allclose(model.get_weights()[0], stock.get_weights()[0], atol=1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_stock_optimizer_on_shards_names_ours(optimizer):
    model = small_model(optimizer, num_shards=2)
    with pytest.raises(ValueError, match=r"cannot train 'table/embeddings'.*tf_sparse.SparseAdam"):
        fit(model)
    assert_same_weights(model, small_model())


def test_frozen_layer_stays_and_can_be_thawed():
    model = small_model(SparseSGD(0.1), num_shards=2, trainable=False, embeddings_regularizer="l2")
    before = model.get_layer("table").get_table()
    fit(model)
    np.testing.assert_array_equal(model.get_layer("table").get_table(), before)
    model.get_layer("table").trainable = True
    assert len(model.trainable_weights) == 4


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_regularizer_counts_each_row_once_in_a_pass(mode):
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layer_with(
                embeddings_regularizer=keras.regularizers.L2(0.25),
                num_shards=2,
                out_of_range="zeros",
            )

        def call(self, ids):
            return self.table(ids[0]) + self.table(ids[1])

    model, optimizer = Twice(), SparseSGD(1.0)

    def step(ids):
        with tf.GradientTape() as tape:
            model(ids)
            loss = tf.add_n(model.losses)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    expected = TABLE.copy()
    for _ in range(2):
        loss = in_mode(step, mode)(tf.constant([[1, 1, 4], [4, 99, 7]]))
        assert loss == 0.25 * np.sum(expected[[1, 4, 7]] ** 2)
        expected[[1, 4, 7]] /= 2
    np.testing.assert_array_equal(model.table.get_table(), expected)


def test_config_round_trip():
    layer = layer_with(
        partition=np.array([3, 5]),
        mask_zero=True,
        out_of_range="zeros",
        embeddings_constraint="non_neg",
    )
    copy = keras.layers.deserialize(keras.layers.serialize(layer))
    assert copy.get_config() == layer.get_config()
    assert copy.partition == [3, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_dim": 0}, "`input_dim` must be"),
        ({"output_dim": 2.5}, "`output_dim` must be"),
        ({"num_shards": 0}, "`num_shards` must be"),
        ({"partition": "hash"}, "`partition` must be"),
        ({"partition": [5, 3]}, "`partition` must be"),
        ({"partition": [11]}, "`partition` must be"),
        ({"partition": [2.5]}, "`partition` must be"),
        ({"partition": 3}, "`partition` must be"),
        ({"partition": [5], "num_shards": 3}, "makes 2 shards"),
        ({"out_of_range": "clip"}, "`out_of_range` must be"),
        ({"weights": TABLE.T}, "shape"),
        ({"num_shards": 2, "embeddings_constraint": "unit_norm"}, "treats each row"),
    ],
)
def test_bad_argument(options, message):
    with pytest.raises(ValueError, match=message):
        DistEmbedding(**{"input_dim": 10, "output_dim": 3, **options})
