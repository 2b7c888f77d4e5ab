"""Keras's optimizer options, on merged gradients and touched rows."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    OPTIMIZERS,
    ROWS,
    as_gradient,
    assert_same_weights,
    examples,
    fit,
    slices,
    small_model,
    stepper,
)
from reference import Reference
from sampling import EVERY_CASE

from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    LossScaleOptimizer,
    SparseAdagrad,
    SparseAdam,
    SparseSGD,
    Table,
)

OPTIONS = {
    "plain": {},
    "clipvalue": {"clipvalue": 0.3, "loss_scale_factor": 2.0},
    "clipnorm": {"clipnorm": 0.5, "duplicates": "mean"},
    "global_clipnorm": {"global_clipnorm": 0.5, "weight_decay": 0.2},
    "accumulation": {"gradient_accumulation_steps": 3, "duplicates": "mean", "clipnorm": 0.7},
    "ema": {"use_ema": True, "ema_momentum": 0.8},
    "ema_overwrite": {"use_ema": True, "ema_overwrite_frequency": 4, "ema_momentum": 0.6},
    "ema_accumulation": {"use_ema": True, "ema_momentum": 0.8, "gradient_accumulation_steps": 2},
}


def our_warnings(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [
        str(w.message) for w in caught if "tf_sparse" in w.filename and w.category is UserWarning
    ]


@pytest.mark.filterwarnings("ignore:.*whole table")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(mode=["graph"])
def test_option_matches_the_reference(name, mode):
    random = np.random.default_rng(0)
    start = [random.normal(size=shape).astype("float32") for shape in [(30, 3), (9,), (2, 2), ()]]
    variables = [tf.Variable(w) for w in start]
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
    optimizer = SparseAdam(schedule, **OPTIONS[name])
    reference = Reference("adam", start, lambda calls: 0.05 * 0.9**calls, **OPTIONS[name])
    step = stepper(optimizer, variables, mode)
    for _ in range(14):
        sparse = [
            (random.zipf(1.3, 6) % (len(w) - 1), random.normal(size=(6, *w.shape[1:])))
            for w in start[:2]
        ]
        gradients = [*sparse, *(random.normal(size=w.shape) for w in start[2:])]
        reference.apply(gradients)
        step([as_gradient(g) for g in gradients])
    for variable, expected in zip(variables, reference.weights, strict=True):
        np.testing.assert_allclose(variable, expected, atol=5e-6)
    optimizer.finalize_variable_values(variables)
    for variable, expected in zip(
        variables, reference.averages if optimizer.use_ema else [], strict=False
    ):
        np.testing.assert_allclose(variable, expected, atol=5e-6)
    np.testing.assert_array_equal(variables[0][-1], start[0][-1])


def table_sized_ops(model, rows):
    """The ops of a training step, at any depth, that produce something with `rows` rows."""
    data = tuple(map(tf.constant, examples(8)))
    model.optimizer.build(model.trainable_weights)
    graph = (
        tf.function(model.train_step)
        .get_concrete_function(data)
        .graph.as_graph_def(add_shapes=True)
    )
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return [
        node.op
        for node in nodes
        for shape in node.attr["_output_shapes"].list.shape
        if shape.dim and shape.dim[0].size == rows
    ]


# Accumulation has a branch that scans the counts, once after loading.
@pytest.mark.parametrize("name", ["plain", "clipvalue", "clipnorm", "global_clipnorm", "ema"])
def test_no_op_of_a_step_has_the_size_of_the_table(name):
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = LossScaleOptimizer(SparseAdam(**OPTIONS[name]))
    options = {
        "embeddings_regularizer": "l2",
        "embeddings_constraint": keras.constraints.MaxNorm(1, 1),
    }
    assert table_sized_ops(small_model(optimizer, 10_007, **options), 10_007) == []


def test_stock_keras_has_such_ops():
    model = small_model(keras.optimizers.Adam(), 10_007, keras.layers.Embedding)
    assert table_sized_ops(model, 10_007)


def test_accumulation_visits_only_the_listed_rows():
    table = tf.Variable(tf.zeros([5, 1]))
    optimizer = SparseSGD(1.0, gradient_accumulation_steps=2)
    for step in range(4):
        if step == 2:  # a scan would find this
            for state in optimizer.variables[2:]:
                state.value.scatter_update(
                    tf.IndexedSlices(tf.ones([1, *state.shape[1:]], state.dtype), [4])
                )
        optimizer.apply([slices([step], [[2.0]])], [table])
    np.testing.assert_array_equal(table[:, 0], [-1, -1, -1, -1, 0])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("second", [None, np.ones((3, 1))])
def test_accumulated_rows_survive_a_missing_or_dense_gradient(second):
    variables = [tf.Variable(tf.zeros([3, 1])), tf.Variable(0.0)]
    optimizer = SparseSGD(1.0, gradient_accumulation_steps=2)
    reference = Reference("sgd", variables, 1.0, gradient_accumulation_steps=2)
    for gradient in [([1], [[2.0]]), second, second, ([2], [[4.0]])]:
        optimizer.apply([as_gradient(gradient), tf.ones([])], variables)
        reference.apply([gradient, 1.0])
    np.testing.assert_array_equal(variables[0], reference.weights[0])


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*whole table")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("name", ["plain", "global_clipnorm", "accumulation", "ema"])
@pytest.mark.sampled
def test_table_with_no_gradient_or_an_empty_one_stays(name, mode):
    variables = [tf.Variable(tf.ones([3, 2])) for _ in range(3)]
    step = stepper(SparseAdam(0.1, l2=0.1, **OPTIONS[name]), variables, mode)
    for _ in range(3):
        step([None, slices([], np.zeros((0, 2))), tf.ones([3, 2])])
    np.testing.assert_array_equal(variables[:2], 1)
    assert np.all(variables[2] < 1)


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*whole table")
@pytest.mark.parametrize("constraint", [keras.constraints.UnitNorm(axis) for axis in (0, 1)])
@pytest.mark.parametrize("name", ["global_clipnorm", "accumulation", "ema_overwrite"])
def test_a_resting_table_of_a_collection_stays(name, constraint):
    tables = {name: Table(5, 2, embeddings_constraint=constraint) for name in ("busy", "resting")}
    layer = DistEmbeddingCollection(tables)
    before = layer.get_table("resting")
    optimizer = LossScaleOptimizer(SparseAdam(0.1, l2=0.1, **OPTIONS[name]))
    for _ in range(4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer({"busy": [1]})["busy"])
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    optimizer.finalize_variable_values(layer.weights)
    np.testing.assert_array_equal(layer.get_table("resting"), before)


def test_a_frozen_table_is_not_overwritten_by_its_average():
    layer, optimizer = DistEmbedding(2, 1, weights=np.ones((2, 1))), SparseSGD(use_ema=True)
    for _ in range(2):
        optimizer.apply([slices([0], [[1.0]])], layer.weights)
    layer.set_table([[5.0], [6.0]])
    layer.trainable = False
    optimizer.finalize_variable_values(layer.trainable_weights)
    np.testing.assert_array_equal(layer.get_table(), [[5], [6]])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_scalar_without_a_gradient_under_accumulation():
    unused, used = tf.Variable(1.0), tf.Variable(1.0)
    optimizer = SparseSGD(1.0, gradient_accumulation_steps=2)
    for _ in range(2):
        optimizer.apply([None, tf.ones([])], [unused, used])
    assert (unused.numpy(), used.numpy()) == (1, 0)


def test_row_whose_gradients_cancel_is_touched():
    table = tf.Variable(tf.ones([2, 1]))
    SparseSGD(0.5, weight_decay=0.5).apply([slices([0, 0], [[1.0], [-1.0]])], [table])
    np.testing.assert_array_equal(table[:, 0], [0.75, 1])


def test_exclude_from_weight_decay():
    layer = DistEmbedding(4, 1, "ones", num_shards=2)
    layer.build(None)
    variables = [*layer.weights, tf.Variable([1.0])]
    optimizer = SparseSGD(0.5, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["embeddings"])
    optimizer.apply([slices([0], [[0.0]]), slices([0], [[0.0]]), tf.zeros([1])], variables)
    np.testing.assert_array_equal(layer.get_table(), 1)
    assert variables[-1][0] == 0.75


def test_per_row_correction_is_for_tables_only():
    model = keras.Sequential(
        [keras.Input((), dtype="int64"), keras.layers.Embedding(7, 3), keras.layers.Dense(2)]
    )
    optimizer = SparseAdam(bias_correction="per_row")
    optimizer.build([*model.weights, keras.Variable(np.ones((5, 1), "f"))])
    assert [v.shape for v in optimizer.variables if v.name.endswith("steps")] == [(7,), (5,)]


def test_swap_ema_weights_callback_sees_the_true_average():
    def history(embedding, optimizer):
        model = small_model(optimizer(0.1, use_ema=True, ema_momentum=0.7), embedding=embedding)
        model.get_layer("table").set_weights([np.linspace(-1, 1, ROWS * 4).reshape(ROWS, 4)])
        return fit(
            model, 3, validation_data=examples(), callbacks=[keras.callbacks.SwapEMAWeights()]
        ).history

    expected = history(keras.layers.Embedding, keras.optimizers.SGD)["val_loss"]
    np.testing.assert_allclose(history(DistEmbedding, SparseSGD)["val_loss"], expected, rtol=1e-5)


def test_row_constraint_acts_on_touched_rows_only():
    table = keras.Variable(np.full((3, 1), 5, "f"))
    table.constraint = keras.constraints.MaxNorm(1, axis=1)
    assert (
        our_warnings(lambda: SparseSGD(1.0).apply([slices([1, 1], [[1.0], [1.0]])], [table])) == []
    )
    np.testing.assert_allclose(table.numpy()[:, 0], [5, 1, 5], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*whole table")
def test_the_average_follows_rows_that_only_a_column_constraint_changes():
    table = keras.Variable(np.ones((2, 1), "f"))
    table.constraint = keras.constraints.UnitNorm()
    optimizer, average = SparseSGD(1.0, use_ema=True, ema_momentum=0.75), None
    for _ in range(4):
        optimizer.apply([slices([0], [[-1.0]])], [table])
        average = table.numpy() if average is None else 0.75 * average + 0.25 * table.numpy()
    optimizer.finalize_variable_values([table])
    np.testing.assert_allclose(table.numpy(), average, rtol=1e-6)


def test_column_constraint_acts_on_the_table_and_warns_once():
    model = small_model(SparseSGD(), embeddings_constraint=keras.constraints.UnitNorm())
    model.run_eagerly = True
    (message,) = our_warnings(lambda: fit(model, 1))
    assert "whole table" in message
    np.testing.assert_allclose(
        np.linalg.norm(model.get_layer("table").get_table(), axis=0), 1, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "layer", "xla", "cause"),
    [
        ({}, {"embeddings_regularizer": "l2"}, False, "regularizer"),
        (OPTIONS["ema_overwrite"], {}, False, "ema_overwrite_frequency"),
        (OPTIONS["accumulation"], {}, True, "XLA"),
    ],
)
def test_options_that_cost_the_table_warn_once(options, layer, xla, cause):
    model = small_model(embedding=keras.layers.Embedding, **layer)
    model.compile(SparseAdam(**options), "mse", jit_compile=xla)
    (message,) = our_warnings(lambda: fit(model))
    assert cause in message


def test_stock_embedding_under_jit_compile_matches_the_ops():
    models = [small_model(embedding=keras.layers.Embedding) for _ in range(2)]
    for model, xla in zip(models, [False, True], strict=True):
        model.compile(SparseAdam(0.05), "mse", jit_compile=xla)
        assert model.jit_compile == xla
        fit(model, data=examples(37))
    np.testing.assert_allclose(*(model.get_weights()[0] for model in models), atol=1e-5)


def test_loss_scale_skips_a_step_with_inf():
    table = tf.Variable(tf.zeros([3, 1]))
    optimizer = LossScaleOptimizer(SparseSGD(1.0), initial_scale=8.0, dynamic_growth_steps=2)
    step = stepper(optimizer, [table], "graph")
    for value, scale, weight in [(8.0, 8, -1), (np.inf, 4, -1), (8.0, 4, -3), (8.0, 8, -5)]:
        step([slices([1], [[value]])])
        assert (optimizer.dynamic_scale.numpy(), table[1, 0].numpy()) == (scale, weight)


def test_mixed_float16_warns_once_inside_keras_wrapper_and_not_inside_ours():
    twin = small_model(SparseAdagrad(0.1))
    fit(twin)
    keras.config.set_dtype_policy("mixed_float16")
    ours = small_model(LossScaleOptimizer(SparseAdagrad(0.1), initial_scale=64.0), num_shards=2)
    assert our_warnings(lambda: fit(ours)) == []
    assert ours.get_layer("table").get_table().dtype == np.float32
    assert_same_weights(ours, twin, 5e-3)
    automatic = small_model(SparseAdagrad(0.1), num_shards=2)
    (message,) = our_warnings(lambda: fit(automatic))
    assert "tf_sparse.LossScaleOptimizer(SparseAdagrad" in message


@pytest.mark.filterwarnings("ignore:.*tf_sparse.LossScaleOptimizer")
@pytest.mark.parametrize("wrap", [LossScaleOptimizer, keras.optimizers.LossScaleOptimizer])
def test_a_loss_scale_that_grows_changes_no_step(wrap):
    """The first trace of the step builds the optimizer, after it has scaled the loss."""
    scaled = small_model(wrap(SparseSGD(0.05), initial_scale=2.0, dynamic_growth_steps=2))
    fit(scaled), fit(twin := small_model(SparseSGD(0.05)))
    assert scaled.optimizer.dynamic_scale.numpy() == 64
    assert_same_weights(scaled, twin)


def test_a_step_that_builds_its_optimizer_is_traced_once():
    layer, bias = DistEmbedding(2, 1, weights=np.ones((2, 1))), tf.Variable(1.0)
    optimizer, traces = SparseAdam(use_ema=True), []

    @tf.function(autograph=False)
    def step():
        traces.append(optimizer.apply([slices([0], [[1.0]]), 1.0 * bias], [*layer.weights, bias]))

    step(), step()
    assert len(traces) == 1 and optimizer.iterations == 2


def test_multi_optimizer():
    mapping = keras.optimizers.OptimizerMap(
        keras.optimizers.Adagrad(0.1), {".*embeddings.*": SparseAdagrad(0.1)}
    )
    model = small_model(keras.optimizers.MultiOptimizer(mapping), num_shards=3)
    twin = small_model(SparseAdagrad(0.1))
    fit(model), fit(twin)
    assert_same_weights(model, twin, 1e-6)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.filterwarnings("ignore:.*whole table")
def test_sharded_table_matches_its_twin(name):
    model, twin = (small_model(SparseAdam(0.05, **OPTIONS[name]), num_shards=n) for n in (3, 1))
    twin.run_eagerly = not EVERY_CASE  # its few steps take less time than tracing would
    fit(model), fit(twin)
    assert_same_weights(model, twin, 1e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "adam",
            {"beta_1": 0.5, "amsgrad": True, "bias_correction": "per_row", "duplicates": "mean"},
        ),
        ("adagrad", {"initial_accumulator_value": 0.3, "epsilon_inside_sqrt": False, "l2": 0.1}),
        ("sgd", {"momentum": 0.5, "nesterov": True, "clipnorm": 2.0}),
    ],
)
def test_config_round_trip(kind, options):
    copy = keras.optimizers.deserialize(
        keras.optimizers.serialize(OPTIMIZERS[kind](0.25, **options))
    )
    assert type(copy) is OPTIMIZERS[kind]
    assert {name: getattr(copy, name) for name in options} == options
