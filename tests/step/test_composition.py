"""Each kind of table beside `keras.layers.Embedding`, in the ways that users compose layers."""

import functools
import gc
import itertools
import weakref

import compositions
import keras
import numpy as np
import pytest
import tensorflow as tf
from compositions import DENSE_WAYS, IDS, KINDS, START, WAYS
from helpers import mirrored

import tf_sparse

OURS = [kind for kind in KINDS if kind != "stock"]
every_kind = pytest.mark.parametrize("kind", OURS)
expected = functools.cache(compositions.expected)


def check(kind, way, **options):
    if kind == "regularized" and way in (
        "vectorized_map",
        "nested function",
        "loop in a nested function",
    ):
        with pytest.raises(ValueError, match=r"`embeddings_regularizer`.*optimizer's `l2`"):
            compositions.one_step(kind, way, **options)
        return
    output, table, types = compositions.one_step(kind, way, **options)
    stock_output, stock_table = expected(kind if kind == "regularized" else "stock", way)
    assert np.any(stock_table != START)
    assert output == stock_output
    np.testing.assert_array_equal(table, stock_table)
    assert types == {tf.IndexedSlices}, "the step costs the whole table"


@every_kind
@pytest.mark.parametrize("way", [way for way in WAYS if way not in DENSE_WAYS])
@pytest.mark.sampled(kind=["plain"], way=["cond in a loop"])
def test_one_step(kind, way):
    check(kind, way)


@pytest.mark.parametrize("kind", ["plain", "weighted", "half", "regularized", "collection"])
@pytest.mark.parametrize("way", ["rnn cell", "cond in a loop", "untaken branch", "vectorized_map"])
@pytest.mark.sampled
def test_one_step_on_two_replicas(kind, way):
    check(kind, way, strategy=mirrored(2))


@pytest.mark.parametrize("kind", ["plain", "sharded", "pooled", "half", "regularized"])
def test_one_step_under_xla(kind):
    check(kind, "twice", jit_compile=True)


@pytest.mark.parametrize("way", ["while_loop", "cond"])
@pytest.mark.parametrize("kind", ["plain", "sharded", "pooled"])
@pytest.mark.parametrize("option", ["jit_compile", "persistent"])
@pytest.mark.sampled
def test_where_control_flow_costs_the_whole_table_it_warns(kind, way, option):
    with pytest.warns(UserWarning, match="updates the whole table"):
        output, table, _ = compositions.one_step(kind, way, **{option: True})
    np.testing.assert_equal((output, table), expected("stock", way))


@pytest.mark.parametrize(
    ("kind", "option", "remedy"),
    [
        ("half", "jit_compile", "jit_compile=False"),
        ("half", "persistent", "one ordinary tape"),
        ("regularized", "jit_compile", "`l2`"),
    ],
)
def test_where_control_flow_cannot_work_it_is_refused(kind, option, remedy):
    with pytest.raises(ValueError, match=remedy):
        compositions.one_step(kind, "while_loop", **{option: True})


@pytest.mark.parametrize("kind", ["plain", "weighted", "half"])
def test_a_traced_loop_under_an_eager_tape_that_is_asked_twice(kind):
    lookup = KINDS[kind]()
    traced = tf.function(WAYS["while_loop"](lookup)).get_concrete_function(IDS)
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_sum(traced(IDS) * tf.range(1.0, 5))
    tape.gradient(loss, lookup.weights)
    tf_sparse.SparseSGD(1.0).apply(tape.gradient(loss, lookup.weights), lookup.weights)
    np.testing.assert_array_equal(lookup.rows(), expected("stock", "while_loop")[1])


@pytest.mark.parametrize("kind", ["plain", "weighted", "half"])
@pytest.mark.parametrize("way", ["twice", "cond in a loop"])
@pytest.mark.sampled
def test_whole_steps_inside_a_loop(kind, way):
    """Lookups before and after an update, on which it does not depend, keep their order with it."""
    lookup, optimizer = KINDS[kind](), tf_sparse.SparseSGD(0.5)
    model = WAYS[way](lookup)
    optimizer.build(lookup.weights)
    many = np.tile(IDS, (5000, 1))

    @tf.function
    def steps():
        moved = tf.zeros([*IDS.shape, 4])
        for _ in tf.range(2):
            before = lookup(many)[-len(IDS) :]
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(IDS) * tf.range(1.0, 5))
            optimizer.apply(tape.gradient(loss, lookup.weights))
            moved += lookup(IDS) - before
        return moved

    table = expected("stock", way)[1]
    np.testing.assert_array_equal(steps(), (table - START)[IDS])
    np.testing.assert_array_equal(lookup.rows(), table)


@every_kind
def test_fit_through_a_cell(kind):
    lookup, steps = KINDS[kind](), keras.Input((3, 1))
    model = keras.Model(steps, keras.layers.RNN(compositions.Cell(lookup))(steps))
    factors = tf.range(1.0, 5) * len(IDS)
    model.compile(tf_sparse.SparseSGD(1.0), lambda _, output: tf.reduce_sum(output * factors, 1))
    model.fit(IDS[..., None].astype("float32"), np.zeros(len(IDS)), verbose=0)
    np.testing.assert_array_equal(lookup.rows(), expected(kind, "rnn cell")[1])


@every_kind
def test_forward_only_uses(kind):
    lookup = KINDS[kind]()
    batches = tf.data.Dataset.from_tensor_slices(IDS).map(lookup, num_parallel_calls=3)
    np.testing.assert_array_equal(list(batches), START[IDS])
    np.testing.assert_array_equal(tf.vectorized_map(lookup, tf.constant(IDS)), START[IDS])
    if kind != "sharded":
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"id .10 12 10. .* is outside"):
            tf.vectorized_map(lookup, tf.constant(IDS + 5))


@every_kind
@pytest.mark.parametrize("way", ["twice", "rnn cell"])
@pytest.mark.sampled
def test_a_deleted_model_frees_its_table(kind, way):
    def trained():
        lookup = KINDS[kind]()
        model = keras.Sequential([WAYS[way](lookup)])
        model.compile(tf_sparse.SparseAdagrad(), lambda _, output: tf.reduce_sum(output))
        model.train_on_batch(IDS, np.zeros(len(IDS)))
        return weakref.ref(lookup.weights[0].value)

    table = trained()
    keras.backend.clear_session()
    gc.collect()
    assert table() is None


def test_an_untaken_branch_leaves_momentum_alone():
    layer, optimizer = KINDS["plain"](), tf_sparse.SparseSGD(1.0, momentum=0.5)

    @tf.function
    def step(taken):
        with tf.GradientTape() as tape:
            loss = tf.cond(taken, lambda: tf.reduce_sum(layer(IDS)), lambda: 0.0)
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    step(tf.constant(True))
    moved = layer.rows()
    step(tf.constant(False))
    assert np.any(moved != START)
    np.testing.assert_array_equal(layer.rows(), moved)


def test_a_regularizer_in_a_loop_refuses_the_mean_of_duplicates():
    model = keras.Sequential([WAYS["while_loop"](KINDS["regularized"]())])
    model.compile(tf_sparse.SparseSGD(duplicates="mean"), "mse")
    with pytest.raises(ValueError, match='does not work with duplicates="mean"'):
        model.train_on_batch(IDS, np.zeros((len(IDS), 4)))


@pytest.mark.parametrize(
    ("kind", "way", "replicas"),
    [
        *itertools.product(["plain", "sharded", "pooled"], DENSE_WAYS, [1]),
        ("plain", "recomputed", 2),
    ],
)
@pytest.mark.sampled(kind=["plain"])
def test_ways_that_tensorflow_makes_dense_are_right_and_warn(kind, way, replicas, recwarn):
    output, table, types = compositions.one_step(kind, way, mirrored(2) if replicas > 1 else None)
    np.testing.assert_equal((output, table), expected("stock", way))
    warned = any("updates the whole table" in str(warning.message) for warning in recwarn)
    assert warned == (types != {tf.IndexedSlices})


def test_a_penalty_that_cannot_reach_the_loss_is_refused():
    with pytest.raises(ValueError, match=r"inside `keras\.remat`"):
        compositions.one_step("regularized", "recomputed")
    lookup = KINDS["regularized"]()
    in_own_loop = tf.function(lambda: (tf.map_fn(lookup, IDS, tf.float32), lookup.losses))
    with pytest.raises(ValueError, match="function of the caller"):
        in_own_loop()


@every_kind
def test_stateless_call_reads_and_differentiates_the_given_values(kind):
    lookup = KINDS[kind]()
    values = [2 * weight.value for weight in lookup.trainable_variables]
    with tf.GradientTape() as tape:
        tape.watch(values)
        rows, _ = lookup.stateless_call(values, [], IDS)
    np.testing.assert_array_equal(rows, 2 * START[IDS])
    gradients = map(tf.convert_to_tensor, tape.gradient(rows, values))
    assert (
        sum(float(tf.reduce_sum(gradient)) for gradient in gradients) == rows.shape.num_elements()
    )


def test_bag_weights_may_be_a_tensorflow_variable():
    layer, weights = KINDS["weighted"]().table, tf.Variable(tf.ones(IDS.shape))
    with tf.GradientTape() as tape:
        pooled = layer(IDS, weights)
    np.testing.assert_array_equal(tape.gradient(pooled, weights), START[IDS].sum(-1))


def test_second_derivative_when_two_features_share_a_gradient():
    tables = {name: tf_sparse.Table(10, 4, weights=START) for name in "ab"}
    layer, scale = tf_sparse.DistEmbeddingCollection(tables), tf.constant(1.0)
    with tf.GradientTape() as outer:
        outer.watch(scale)
        with tf.GradientTape() as inner:
            loss = tf.add_n(list(layer({"a": IDS, "b": IDS}).values())) * scale
        total = tf.reduce_sum(inner.gradient(loss, layer.weights)[0].values)
    assert outer.gradient(total, scale) == total == 2 * 4 * IDS.size


def test_a_penalty_from_before_the_tape_is_a_constant():
    lookup = KINDS["regularized"]()
    lookup(np.array([1, 1]))
    with tf.GradientTape():
        assert lookup.losses == [compositions.L2 * np.sum(START[1] ** 2)]


def test_means_refuse_a_regularizer_in_a_loop_until_the_next_forward_pass():
    layer = tf_sparse.DistEmbedding(6, 2, "ones", embeddings_regularizer="l2")
    optimizer, ids = tf_sparse.SparseSGD(1.0, duplicates="mean"), tf.constant([1, 1])
    layer.build()

    class Model(keras.Model):
        def call(self, ids, loops):
            return (
                tf.map_fn(self.layer, ids, fn_output_signature="float32") if loops else layer(ids)
            )

    model = Model()
    model.layer, model.built = layer, True

    def gradients(loops):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(ids, loops=loops)) + sum(model.losses)
        return tape.gradient(loss, layer.weights)

    in_a_loop = tf.function(lambda: gradients(True))
    for _ in range(2):
        with pytest.raises(ValueError, match='does not work with duplicates="mean"'):
            optimizer.apply(in_a_loop(), layer.weights)
    assert np.all(layer.get_table() == 1)
    optimizer.apply(gradients(False), layer.weights)
    assert np.all(layer.get_rows([1]) < 1)


def test_a_users_function_that_calls_a_strategy_is_not_taken_for_a_step(tmp_path):
    """Its trace may later be differentiated forwards, or saved for a server without our ops."""
    strategy, module = tf.distribute.OneDeviceStrategy("CPU:0"), tf.Module()
    with strategy.scope():
        module.layer = tf_sparse.DistEmbedding(6, 2, weights=np.ones((6, 2)))
    run = tf.function(lambda ids: strategy.run(module.layer, (ids,)))
    traced, table = run.get_concrete_function(tf.constant([1, 4])), module.layer.embeddings.value
    with tf.autodiff.ForwardAccumulator(table, tf.reshape(tf.range(12.0), [6, 2])) as accumulator:
        rows = run(tf.constant([1, 4]))
    assert accumulator.jvp(rows).numpy().tolist() == [[2, 3], [8, 9]]
    tf.saved_model.save(module, tmp_path, signatures=traced)
