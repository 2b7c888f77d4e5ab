"""Pooled lookups against the float64 reference, with the kernels and in stock ops."""

import keras
import numpy as np
import pytest
import reference
import tensorflow as tf
import twins
from helpers import OPTIMIZERS, ops_of

import tf_sparse
from tf_sparse import DistEmbedding
from tf_sparse.ops import library

ROWS = 11
COMBINERS = ["sum", "mean", "sqrtn"]
BAGS = [[], [3, 3, 10, 1], [5], [], [2, 9], [1, 2, 3, 4, 5, 6, 7], []]
WEIGHTS = [[0.5 + 0.25 * ((3 * i + j) % 5) for j in range(len(bag))] for i, bag in enumerate(BAGS)]
ONES = [[1.0] * len(bag) for bag in BAGS]


@pytest.fixture(params=["kernels", "stock ops"])
def back_end(request, monkeypatch):
    if request.param == "stock ops":
        monkeypatch.setattr(library, "has_kernel", lambda *_: False)


def table_of(width=5):
    return np.random.default_rng(0).normal(size=(ROWS, width)).astype("float32")


def layer_with(combiner="sum", width=5, **options):
    return DistEmbedding(
        ROWS, width, combiner=combiner, weights=table_of(width), name="tags", **options
    )


def in_form(form, lists, dtype, padding=0):
    ragged = tf.ragged.constant(lists, dtype, ragged_rank=1)
    return {"ragged": ragged, "sparse": ragged.to_sparse(), "padded": ragged.to_tensor(padding)}[
        form
    ]


def check_against_reference(layer, ids, weights, mode="eager", bags=BAGS):
    table = layer.get_table().astype(np.float64)
    upstream = np.random.default_rng(1).normal(size=(len(bags), table.shape[1])).astype("float32")
    dense = isinstance(weights, tf.Tensor)

    def run(ids, weights):
        watched = [] if weights is None else [weights if dense else weights.values]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            pooled = layer(ids, weights)
        of_shards, of_weights = tape.gradient(
            pooled, [layer.weights, watched], tf.cast(upstream, pooled.dtype)
        )
        assert all(isinstance(gradient, tf.IndexedSlices) for gradient in of_shards)
        return pooled, [(g.indices, g.values) for g in of_shards], of_weights

    run = run if mode == "eager" else tf.function(run, jit_compile=mode == "xla", autograph=False)
    pooled, of_shards, of_weights = run(ids, weights)
    given = (table, bags, ONES if weights is None else WEIGHTS, layer.combiner)
    np.testing.assert_allclose(pooled, reference.pool(*given), atol=2e-6)
    expected_of_table, expected_of_weights = reference.pool_gradients(*given, upstream)
    of_table, counts = np.zeros_like(table), np.zeros(ROWS)
    for shard, (local, values) in enumerate(of_shards):
        rows = local.numpy() * len(of_shards) + shard
        np.add.at(of_table, rows[rows < ROWS], values.numpy()[rows < ROWS])  # XLA pads
        np.add.at(counts, rows[rows < ROWS], 1)
    np.testing.assert_allclose(of_table, expected_of_table, atol=2e-6)
    kept = [i for bag in bags for i in bag if i is not None]
    np.testing.assert_array_equal(counts, np.bincount(kept, minlength=ROWS))
    if weights is not None:
        actual = of_weights[0].numpy()
        if dense:
            real = in_form("padded", ONES, tf.float32).numpy() > 0
            assert not actual[~real].any()
            actual = actual[real]
        np.testing.assert_allclose(actual, expected_of_weights, atol=1e-5)


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("form", ["ragged", "sparse", "padded"])
@pytest.mark.parametrize("weighted", [False, True])
def test_outputs_and_gradients(back_end, combiner, form, weighted):
    weights = in_form(form, WEIGHTS, tf.float32, 7.0) if weighted else None
    layer = layer_with(combiner, mask_zero=form == "padded")
    check_against_reference(layer, in_form(form, BAGS, tf.int64), weights)


@pytest.mark.parametrize(
    "options",
    [
        {"width": 77},
        {"num_shards": 3},
        {"table_dtype": "bfloat16", "width": 77},
        {"table_dtype": "float16", "num_shards": 2},
        {"dtype": "float64"},
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.sampled(mode=["eager"])
def test_other_tables_and_modes(options, mode):
    layer = layer_with("sqrtn", mask_zero=True, out_of_range="zeros", **options)
    ids = in_form("padded", [[-4 if i == 3 else i for i in bag] for bag in BAGS], tf.int32)
    bags = [[None if i == 3 else i for i in bag] for bag in BAGS]
    check_against_reference(layer, ids, in_form("padded", WEIGHTS, tf.float32), mode, bags)


@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_zero_divisor_gives_zeros_and_extreme_weights_are_exact(back_end, combiner):
    layer, cancelling = layer_with(combiner), [1.0, -1.0] if combiner == "mean" else [0.0, 0.0]
    weights = tf.constant([cancelling, [1e-30, 1e-30], [1e30, 1e30]])
    with tf.GradientTape() as tape:
        tape.watch(weights)
        pooled = layer([[1, 2]] * 3, weights)
    even = reference.pool(table_of(), [[1, 2]], [[1, 1]], combiner)[0]
    np.testing.assert_allclose(pooled, [0 * even, even, even], atol=1e-6)
    np.testing.assert_array_equal(tape.gradient(pooled, weights)[0], 0)


def test_bags_run_along_the_last_axis_of_any_rank(back_end):
    layer, table = layer_with("mean"), table_of()
    for shape in [(), (0,), (4,), (0, 3), (2, 3, 4)]:
        ids = np.random.default_rng(0).integers(ROWS, size=shape)
        expected = table[ids].mean(-2) if len(shape) > 1 else table[ids]
        for given in (ids, ids.astype("uint8"), ids.astype("float32")):
            np.testing.assert_allclose(layer(given), expected, atol=1e-6, strict=True)
    np.testing.assert_array_equal(layer(np.zeros((2, 0), int)), np.zeros((2, 5)))

    nested = tf.ragged.constant([BAGS[:2], [], BAGS[2:]], row_splits_dtype=tf.int32)
    weights = tf.ragged.constant([WEIGHTS[:2], [], WEIGHTS[2:]], row_splits_dtype=tf.int32)
    pooled = layer(nested, weights)
    assert pooled.row_lengths().numpy().tolist() == [2, 0, 5]
    np.testing.assert_allclose(
        pooled.values, reference.pool(table, BAGS, WEIGHTS, "mean"), atol=1e-6
    )
    np.testing.assert_allclose(
        layer(nested.to_sparse(), weights.to_sparse()), pooled.to_tensor(), atol=1e-6
    )
    pairs = tf.RaggedTensor.from_row_lengths([[1, 2], [3, 4]], [0, 2])
    np.testing.assert_allclose(layer(pairs).values, table[1:5].reshape(2, 2, 5).mean(1), atol=1e-6)


def split(values, splits):
    return tf.RaggedTensor.from_row_splits(values, tf.constant(splits, tf.int64), validate=False)


SPLITS, OTHER_SHAPE = "the row splits must ascend", "the weights have (another )?shape"
BAD_INPUT = [
    *(
        (lambda s=s: [split([1, 2, 3], s)], SPLITS)
        for s in ([0, 2, 1, 3], [1, 3], [0, 2], [0, 9], [-1, 3])
    ),
    (lambda: [split(split([1, 2, 3], [0, 1, 3]), [0, 5])], SPLITS),
    (lambda: [split([1, 2, 3], [0, 1, 3]), split([1.0, 1, 1], [0, 2, 3])], OTHER_SHAPE),
    (lambda: [split([1, 2, 3], [0, 1, 3]), split([1.0, 1], [0, 1, 2])], OTHER_SHAPE),
    (lambda: [split([1, 2], [0, 2]), tf.ones([1, 2])], OTHER_SHAPE),
    (lambda: [tf.constant([[1, 2]]), tf.ones([2, 1])], OTHER_SHAPE),
    (lambda: [tf.SparseTensor([[1, 0], [0, 0]], [1, 2], [2, 1])], "the sparse indices.*reorder"),
    (lambda: [tf.SparseTensor([[2, 0]], [1], [2, 1])], "the sparse indices must lie within"),
    (
        lambda: [tf.constant([[1, 2], [ROWS, 0]])],
        r"id 11 \(at position 2\) is outside \[0, 11\).*zeros",
    ),
    (lambda: [split([1, -1], [0, 2])], r"id -1 \(at position 1\)"),
    (lambda: [tf.constant([[1.5]])], "id 1.5 .*not a whole number"),
]


@pytest.mark.parametrize(("inputs", "message"), BAD_INPUT)
def test_bad_input_names_the_feature(back_end, inputs, message):
    tables = {"items": tf_sparse.Table(ROWS, 2, combiner="mean"), "before": tf_sparse.Table(5, 2)}
    layer = tf_sparse.DistEmbeddingCollection(tables, {"history": "items", "good": "before"})

    def look_up(ids, weights=None):
        return layer({"good": [1], "history": ids}, {"history": weights})

    def any_size(tensor):
        spec = tf.type_spec_from_value(tensor)
        return (
            tf.TensorSpec([None] * spec.shape.rank, spec.dtype)
            if isinstance(tensor, tf.Tensor)
            else spec
        )

    traced = tf.function(look_up, [any_size(tensor) for tensor in inputs()], autograph=False)
    for run in (look_up, traced):
        with pytest.raises(
            (ValueError, tf.errors.InvalidArgumentError), match=f"Feature '?history'?: {message}"
        ):
            run(*inputs())


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="'tags': weights need a table with a `combiner`"):
        layer_with(None)([[1]], [[1.0]])
    with pytest.raises(ValueError, match="`combiner` must be one of"):
        layer_with("max")
    with pytest.raises(ValueError, match="`table_dtype` must be one of"):
        layer_with(table_dtype="int8")


def test_bad_id_reads_nan_under_xla():
    pooled = tf.function(layer_with("mean").call, jit_compile=True)(tf.constant([[1, 99], [1, 1]]))
    np.testing.assert_array_equal(pooled, [[np.nan] * 5, table_of()[1]])


@pytest.mark.parametrize(
    ("options", "shards", "fused"),
    [
        ({}, 1, "TfSparseApplySpread"),
        ({"duplicates": "mean"}, 2, "TfSparseApplySpread"),
        ({"clipnorm": 0.1}, 1, "TfSparseDeduplicateSpread"),
    ],
)
def test_step_updates_without_a_row_for_each_id(options, shards, fused):
    layer, optimizer = layer_with("mean", num_shards=shards), OPTIMIZERS["adam"](0.1, **options)
    expected = reference.Reference("adam", [table_of()], 0.1, **options)

    @tf.function
    def step(ids, weights, upstream):
        with tf.GradientTape() as tape:
            pooled = layer(ids, weights)
        optimizer.apply(tape.gradient(pooled, layer.weights, upstream), layer.weights)

    inputs = in_form("ragged", BAGS, tf.int64), in_form("ragged", WEIGHTS, tf.float32)
    for upstream in np.random.default_rng(0).normal(size=(5, len(BAGS), 5)).astype("float32"):
        step(*inputs, upstream)
        rows = [row * w / sum(bag) for row, bag in zip(upstream, WEIGHTS, strict=True) for w in bag]
        expected.apply([(inputs[0].values.numpy(), np.array(rows))])
    np.testing.assert_allclose(layer.get_table(), expected.weights[0], atol=2e-6)
    run = ops_of(step.get_concrete_function(*inputs, upstream))
    assert fused in run and "TfSparseSpread" not in run


def test_gradient_that_was_changed_or_added_up_is_applied_as_it_is():
    layer, optimizer = layer_with(), tf_sparse.SparseSGD(1.0)

    @tf.function
    def step():
        with tf.GradientTape(persistent=True) as tape:
            once = layer([[1, 2]])
            twice = once + layer([[2]])
        (slices,) = tape.gradient(once, layer.weights)
        optimizer.apply([tf.IndexedSlices(slices.values, slices.indices + 3)], layer.weights)
        optimizer.apply(tape.gradient(twice, layer.weights), layer.weights)

    step()
    moved = (table_of() - layer.get_table())[:, 0]
    np.testing.assert_allclose(moved, [0, 1, 2, 0, 1, 1, 0, 0, 0, 0, 0], atol=1e-6)


def test_gradient_through_a_function_and_of_a_gradient():
    layer = layer_with()
    scale = tf.constant(3.0)
    with tf.GradientTape() as outer:
        outer.watch(scale)
        with tf.GradientTape() as tape:
            loss = scale * tf.reduce_sum(tf.function(layer.call)(tf.constant([[1, 2, 2]])))
        total = tf.reduce_sum(tape.gradient(loss, layer.weights)[0].values)
    assert (total.numpy(), outer.gradient(total, scale).numpy()) == (45, 15)


@pytest.mark.parametrize("form", ["ragged", "sparse", "padded"])
def test_model_trains_saves_and_exports_as_stock_ops(tmp_path, form):
    kind = {"ragged": form == "ragged", "sparse": form == "sparse"}
    inputs = [keras.Input((None,), dtype=dtype, **kind) for dtype in ("int64", "float32")]
    layer = layer_with("mean", mask_zero=True, table_dtype="bfloat16")
    model = keras.Model(inputs, keras.layers.Dense(1)(layer(*inputs)))
    model.compile(tf_sparse.SparseAdagrad(0.1, row_wise=True), "mse")
    data = [in_form(form, BAGS, tf.int64), in_form(form, WEIGHTS, tf.float32)]
    losses = model.fit(data, np.arange(7.0) % 2, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert [(v.dtype, v.shape) for v in (*layer.weights, model.optimizer.variables[2])] == [
        ("bfloat16", (ROWS, 5)),
        ("float32", (ROWS,)),
    ]
    model.save(tmp_path / "m.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "m.keras")(data), model(data))
    tf_sparse.export(model, tmp_path / "export")
    twins.assert_plain_export(tmp_path / "export", data, model(data))


@pytest.mark.parametrize("form", ["dense", "ragged"])
@pytest.mark.parametrize("num_shards", [1, 2])
def test_a_long_bags_mean_is_right_to_rounding(back_end, form, num_shards):
    random = np.random.default_rng(0)
    table = random.uniform(0.5, 1, (1000, 8)).astype("float32")
    ids = random.zipf(1.2, (2, 50_000)) % 1000
    layer = DistEmbedding(1000, 8, combiner="mean", weights=table, num_shards=num_shards)
    bags = tf.RaggedTensor.from_tensor(ids) if form == "ragged" else ids
    np.testing.assert_allclose(layer(bags), table.astype("float64")[ids].mean(1), rtol=2e-6)
    np.testing.assert_array_equal(layer(bags)[1:], layer(bags[1:]))
