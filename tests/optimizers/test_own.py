"""Tables with their own optimizers, against separate layers under `MultiOptimizer`."""

import warnings

import keras
import numpy as np
import own_twins
import pytest
import tensorflow as tf
from helpers import mirrored
from own_twins import NAMES, assert_alike, batches, build, fit, loop, outcome, tables, twin
from sampling import also_in_ci

import tf_sparse
from tf_sparse import DistEmbeddingCollection, DynamicTable, SparseAdagrad, SparseAdam, Table
from tf_sparse.tables.shard import Shard

Adam = keras.optimizers.Adam


def multi(**options):
    by_path = keras.optimizers.OptimizerMap(keras.optimizers.SGD(9.0), {"head/.*": Adam(0.1)})
    return keras.optimizers.MultiOptimizer(by_path, **options)


MODELS = {
    "ours": lambda: SparseAdam(0.1),
    "stock": lambda: Adam(0.1),
    "ours with a factor": lambda: SparseAdam(0.1, loss_scale_factor=64),
    "stock with a factor": lambda: Adam(0.1, loss_scale_factor=64),
    "ours scaled": lambda: tf_sparse.LossScaleOptimizer(SparseAdam(0.1), 64.0),
    "stock scaled": lambda: tf_sparse.LossScaleOptimizer(Adam(0.1), 64.0),
    "multi": lambda: multi(loss_scale_factor=64),
}


def steps_of(model):
    return [int(model.get_layer("tables").optimizer_of(name).iterations.numpy()) for name in NAMES]


def lone_table(optimizer, **options):
    layer = DistEmbeddingCollection({"t": Table(3, 1, "zeros", optimizer=optimizer, **options)})
    layer.build()
    return layer


def step(layers, optimizer, gradient=1.0):
    """Gives row 1 of each table this gradient."""
    weights = [weight for layer in layers for weight in layer.trainable_weights]
    with tf.GradientTape() as tape:
        found = [layer({name: [1] for name in layer.plan}) for layer in layers]
        loss = optimizer.scale_loss(gradient * tf.reduce_sum(tf.nest.flatten(found)))
    optimizer.apply(tape.gradient(loss, weights), weights)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("ours with a factor", "stock with a factor", "stock scaled"),
        *also_in_ci("ours", "stock", "ours scaled", "multi"),
    ],
)
def test_a_loop_with_any_optimizer_matches_the_twin(name):
    optimizer = MODELS[name]()
    model = loop(build(None, given=tables(shards=2)), optimizer)
    assert_alike(outcome(model), twin())
    assert steps_of(model) == [3] * 4
    assert all("head" in v.name for v in optimizer.variables if v.ndim)


@pytest.mark.parametrize(
    ("name", "replicas", "compiling"),
    [
        ("stock", 1, {"jit_compile": True, "steps_per_execution": 2}),
        *also_in_ci(
            ("stock scaled", 2, {}),
            ("ours", 1, {"jit_compile": True}),
            ("multi", 1, {}),
        ),
    ],
    ids=str,
)
def test_fit_matches_the_twin(name, replicas, compiling):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Gradients do not exist")
        model = fit(build(MODELS[name], mirrored(2) if replicas > 1 else None, **compiling))
    assert_alike(outcome(model), twin())
    assert steps_of(model) == [3] * 4


@pytest.mark.parametrize(
    "options",
    [
        {"clipnorm": 0.05, "weight_decay": 0.5},
        *also_in_ci({"use_ema": True, "ema_momentum": 0.5}, {"gradient_accumulation_steps": 2}),
    ],
    ids=str,
)
def test_each_optimizers_options_apply_to_its_own_weights(options):
    def head():
        return SparseAdam(0.1, **{"clipvalue": 0.01} if "clipnorm" in options else options)

    optimizer = head()
    model = loop(build(None, given=tables(**options)), optimizer)
    optimizer.finalize_variable_values(model.trainable_weights)
    assert_alike(outcome(model), twin(head=head, **options))


def test_a_table_without_one_is_left_to_the_models_optimizer():
    own, plain = Table(3, 1, "zeros", optimizer=tf_sparse.SparseSGD(1.0)), Table(3, 1, "zeros")
    layer = DistEmbeddingCollection({"own": own, "plain": plain})
    layer.build()
    step([layer], keras.optimizers.SGD(0.5))
    assert (layer.get_rows("own", 1), layer.get_rows("plain", 1)) == (-1, -0.5)
    assert layer.optimizer_of("plain") is None


def test_the_variables_behind_the_weights_reach_it_or_are_refused():
    model = build(None, given=tables(shards=2))
    variables, optimizer = [weight.value for weight in model.trainable_weights], SparseAdam(0.1)
    for ids, labels in zip(*batches(), strict=True):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids) - labels) ** 2)
        optimizer.apply(gradients := tape.gradient(loss, variables), variables)
    for stock in (Adam(), keras.optimizers.SGD()):
        with pytest.raises(ValueError, match=r"tf\.Variable behind .* its own optimizer"):
            stock.apply(gradients, variables)
    assert_alike(outcome(model), twin())


@pytest.mark.parametrize(
    ("own", "message"),
    [(SparseAdam, r"tf_sparse.LossScaleOptimizer\(SGD"), (lambda: None, "Use tf_sparse.Sparse")],
)
def test_keras_loss_scaling_of_a_rule_without_state_is_refused_by_name(own, message):
    layer = DistEmbeddingCollection({"t": DynamicTable(3, 1, optimizer=own())})
    layer.build()
    with pytest.raises(ValueError, match=message):
        step([layer], keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))


STOCK = [
    kind
    for kind in vars(keras.optimizers).values()
    if isinstance(kind, type) and "update_step" in vars(kind) and kind is not keras.Optimizer
]


@pytest.mark.parametrize("kind", STOCK)
def test_no_stock_optimizer_keeps_state_for_it_or_writes_it(kind):
    layer, optimizer = lone_table(tf_sparse.SparseSGD(1.0)), kind(weight_decay=0.5)
    step([layer], optimizer)
    step([layer], optimizer)
    assert layer.get_table("t").ravel().tolist() == [0, -2, 0]
    assert [variable for variable in optimizer.variables if variable.ndim] == []


def test_keras_loss_scaling_unscales_and_skips():
    layer = lone_table(tf_sparse.SparseSGD(1.0))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    with pytest.warns(UserWarning, match=r"allocates a whole table.*LossScaleOptimizer\(SGD"):
        step([layer], optimizer)
    step([layer], optimizer, np.inf)
    assert layer.get_rows("t", 1) == -1 and layer.optimizer_of("t").iterations == 1


@pytest.mark.parametrize("bad", ["table", "dense"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tf_sparse.SparseSGD(1.0, skip_non_finite=True),
        lambda: tf_sparse.LossScaleOptimizer(keras.optimizers.SGD(1.0)),
    ],
    ids=["skip_non_finite", "loss scaling"],
)
def test_a_skipped_step_is_skipped_by_all(make, bad):
    layer, scalar, optimizer = lone_table(SparseAdam()), keras.Variable(0.0), make()
    of_table, of_scalar = (np.nan, 1.0) if bad == "table" else (1.0, np.nan)
    gradients = [
        tf.IndexedSlices(tf.constant([[of_table]]), tf.constant([1])),
        tf.constant(of_scalar),
    ]
    with warnings.catch_warnings(action="ignore"):
        optimizer.apply(gradients, [*layer.weights, scalar])
    assert not layer.get_table("t").any() and scalar.numpy() == 0
    assert layer.optimizer_of("t").iterations == 0


def test_a_bad_gradient_of_one_table_stops_all_the_optimizers():
    layers, scalar = [lone_table(SparseAdam()), lone_table(SparseAdam())], keras.Variable(0.0)
    gradients = [tf.IndexedSlices(tf.ones([1, 1]), tf.constant([id])) for id in (1, 3)]
    weights = [scalar, *(layer.weights[0] for layer in layers)]
    with pytest.raises(tf.errors.InvalidArgumentError):
        SparseAdam().apply([tf.constant(1.0), *gradients], weights)
    assert not layers[0].get_table("t").any() and scalar.numpy() == 0


def test_equal_optimizers_share_a_stack_and_others_do_not():
    def stacks(*optimizers):
        layer = DistEmbeddingCollection(
            {str(i): Table(3, 1, optimizer=one) for i, one in enumerate(optimizers)}
        )
        layer.build()
        return len(layer.weights)

    class Halving(keras.optimizers.schedules.ExponentialDecay):
        def __init__(self, floor):
            super().__init__(1.0, 1, 0.5)
            self.floor = floor  # which its config lacks

    excluding = SparseAdagrad()
    excluding.exclude_from_weight_decay(var_names=["0"])
    assert stacks(*(SparseAdagrad(Halving(0.1)) for _ in range(3))) == 1
    assert stacks(SparseAdagrad(Halving(0.1)), SparseAdagrad(Halving(0.2))) == 2
    assert stacks(*(SparseAdagrad(Halving(tf.constant(x))) for x in (0.1, 0.1, 0.2))) == 2
    assert stacks(SparseAdagrad(lambda: 1.0), SparseAdagrad(lambda: 2.0)) == 2
    others = SparseAdam(), SparseAdagrad(0.5), SparseAdagrad(row_wise=True), excluding
    assert stacks(None, SparseAdagrad(), SparseAdagrad(name="mine"), *others) == 7


def test_one_instance_serves_several_layers_and_steers_them():
    own, optimizer = tf_sparse.SparseSGD(1.0), keras.optimizers.SGD()
    wide = DistEmbeddingCollection({n: Table(3, 1, optimizer=own, num_shards=2) for n in "ab"})
    layers = [lone_table(own), wide, lone_table(own)]
    wide.build()
    step(layers, optimizer)
    own.learning_rate = 0.5
    step(layers, optimizer)
    assert [layer.get_rows("t", 1) for layer in layers[::2]] == [-1.5, -1.5]
    assert own.iterations == wide.optimizer_of("a").iterations == 2 and own.learning_rate == 0.5


def test_the_rate_of_a_merged_optimizer_is_set_only_through_the_layer():
    given = tables()
    layer = build(None, given=given).get_layer("tables")
    with pytest.raises(ValueError, match="give each a `name`"):
        given["item"].optimizer.learning_rate = 0.5
    layer.optimizer_of("shop").learning_rate = 0.5
    assert given["item"].optimizer.learning_rate == 0.5
    given["word"].optimizer.learning_rate.assign(0.25)
    assert layer.optimizer_of("word").learning_rate == 0.25


def test_frozen_tables_have_no_state():
    assert lone_table(SparseAdam(), trainable=False).optimizer_of("t") is None
    model = build(None)
    layer = model.get_layer("tables")
    layer.trainable, before = False, outcome(model)[:4]
    assert_alike(outcome(loop(model, SparseAdam(), 1))[:4], before, 0)
    assert not any(isinstance(v, Shard) for v in layer.optimizer_of("user").variables)


@pytest.mark.only_in_ci
def test_a_subclassed_model_that_fit_builds_and_that_has_only_tables():
    class Sum(keras.Model):
        def build(self, shape):
            self.tables = DistEmbeddingCollection({"t": table}, output="concat")

        def call(self, ids):
            return self.tables(ids)

    table, model = DynamicTable(9, 1, "zeros", optimizer=tf_sparse.SparseSGD(0.25)), Sum()
    model.compile("adam", "mse")
    model.fit(np.full((3, 1), 7), np.ones((3, 1)), 1, verbose=0)
    assert model.tables.get_rows("t", 7) == 0.875


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "adagrad", "instance of tf_sparse.SparseAdam, SparseAdagrad"),
        (Adam, "instance of tf_sparse.SparseAdam"),
        (lambda: SparseAdam, "must be an instance"),
        (lambda: tf_sparse.LossScaleOptimizer(SparseAdam()), "without a wrapper"),
        (lambda: SparseAdam(skip_non_finite=True), "cannot have `skip_non_finite`"),
        (lambda: SparseAdam(loss_scale_factor=2), "cannot have `loss_scale_factor`"),
        (lambda: SparseAdam(global_clipnorm=1), "cannot have `global_clipnorm`"),
    ],
)
def test_what_a_table_refuses(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Table(3, 1, optimizer=make())


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Adam(use_ema=True), {}, "Adam cannot have `use_ema`"),
        (lambda: Adam(gradient_accumulation_steps=2), {}, "cannot have `gradient_accumulation"),
        (Adam, {"use_ema": True}, "would never give them their averages"),
        (lambda: SparseAdam(gradient_accumulation_steps=2), {}, "the same number"),
    ],
)
def test_what_cannot_go_together(make, options, message):
    layer = lone_table(SparseAdam(**options))
    with pytest.raises(ValueError, match=message):
        step([layer], make())
    assert not layer.get_table("t").any()


@pytest.mark.parametrize("kind", [Adam, SparseAdam])
def test_tables_that_share_an_optimizer_are_applied_together(kind):
    layer = DistEmbeddingCollection(
        {n: Table(3, len(n), optimizer=SparseAdam()) for n in ("a", "bb")}
    )
    layer.build()
    with pytest.raises(ValueError, match=r"\['a', 'bb'\] share their own optimizer"):
        kind().apply([tf.IndexedSlices(tf.ones([1, 1]), tf.constant([1]))], layer.weights[:1])


@pytest.mark.only_in_ci
def test_swapping_averages_is_refused():
    model = build(lambda: SparseAdam(use_ema=True))
    with pytest.raises(ValueError, match=r"SwapEMAWeights cannot swap .* its own optimizer"):
        fit(model, callbacks=[keras.callbacks.SwapEMAWeights()])


def test_ftrl_starts_from_given_rows_and_reset_rows_clears_the_state():
    layer, optimizer = lone_table(tf_sparse.SparseFtrl(0.1)), Adam()
    layer.set_rows("t", [1], [[5.0]])
    step([layer], optimizer, 0.0)
    assert layer.get_rows("t", 1) == pytest.approx(5)
    fresh = lone_table(tf_sparse.SparseFtrl(0.1))
    step([layer], optimizer)
    layer.reset_rows("t", [1])
    step([layer], optimizer)
    step([fresh], Adam())
    assert layer.get_rows("t", 1) == fresh.get_rows("t", 1) != 0


@pytest.mark.only_in_ci
def test_lookups_in_a_loop():
    model, optimizer = build(None, given=tables(shards=2)), Adam(0.1)

    @tf.function
    def train(ids, labels):
        with tf.GradientTape() as tape:
            found = tf.map_fn(model, tf.reshape(ids, [2, -1, 4]), fn_output_signature=tf.float32)
            loss = tf.reduce_mean((tf.reshape(found, [own_twins.BATCH, 1]) - labels) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for batch in zip(*batches(), strict=True):
        train(*batch)
    assert_alike(outcome(model), twin())
