"""Strategies within one process, on three logical CPUs."""

import collection_twins
import fused_twins
import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from helpers import cpus, examples, fit, mirrored, slices, small_model
from sampling import EVERY_CASE, also_in_ci
from twins import twin

import tf_sparse

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


STRATEGIES = {
    "mirrored1": lambda: mirrored(1),
    "mirrored2": lambda: mirrored(2),
    "mirrored3": lambda: mirrored(3),
    "one_device": lambda: tf.distribute.OneDeviceStrategy("CPU:1"),
    "central": lambda: tf.distribute.experimental.CentralStorageStrategy(cpus(2), "CPU:2"),
}


@pytest.mark.parametrize(
    ("strategy", "case"),
    [
        *((s, c) for s in ("mirrored2", "mirrored3") for c in twins.CASES),
        ("mirrored1", "adagrad"),
        ("one_device", "adam"),
        ("central", "adagrad"),
    ],
)
@pytest.mark.sampled
def test_fit_matches_its_twin(strategy, case):
    twins.assert_alike(twins.trained(case, STRATEGIES[strategy]()), twin(case))


@pytest.mark.parametrize(
    ("strategy", "case"),
    [
        (None, "adagrad"),
        ("mirrored2", "adam"),
        *also_in_ci(("one_device", "adam"), ("central", "adagrad")),
    ],
)
def test_collection_matches_separate_layers(strategy, case):
    model = collection_twins.build(case, strategy and STRATEGIES[strategy]())
    collection_twins.fit(model, 2)
    twins.assert_alike(collection_twins.outcome(model), collection_twins.separate(case, 2))


@pytest.mark.parametrize("strategy", [None, "central", *also_in_ci("mirrored3", "one_device")])
def test_joined_features_and_scores_match_separate_rows(strategy):
    model = fused_twins.build(strategy and STRATEGIES[strategy]())
    twins.assert_alike(fused_twins.trained(model), fused_twins.twin())


def test_slices_for_an_ordinary_variable_may_be_empty_on_every_replica():
    with (strategy := mirrored(3)).scope():
        variable, optimizer = tf.Variable(tf.ones([2, 1])), tf_sparse.SparseSGD(1.0, momentum=0.5)

    @tf.function
    def step(count):
        gradient = tf.IndexedSlices(tf.ones([count, 1]), tf.range(count), tf.constant([2, 1]))
        strategy.run(lambda: optimizer.apply([gradient], [variable]))

    for count in (1, 0):
        step(tf.constant(count))
        assert variable.numpy().tolist() == [[-2], [1]]


def test_collections_files_load_under_any_plan(tmp_path):
    model = collection_twins.build("adagrad", mirrored(3))
    plan = model.get_layer("tables").plan
    assert {plan[name].sharding for name in plan} == {"replicated", "whole", "rows"}
    collection_twins.fit(model, 1)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model.save_weights(tmp_path / "m.weights.h5")
    tf.train.Checkpoint(model).write(tmp_path / "tf")
    loaders = [
        (mirrored(2), lambda other: tf_sparse.load_checkpoint(other, tmp_path / "checkpoint")),
        (None, lambda other: other.load_weights(tmp_path / "m.weights.h5")),
        (None, lambda other: tf.train.Checkpoint(other).read(tmp_path / "tf").expect_partial()),
    ]
    for strategy, load in loaders:
        other = collection_twins.build("adagrad", strategy, replanned=True)
        other.run_eagerly = not (strategy or EVERY_CASE)  # which takes less time than tracing
        other.optimizer.build(other.trainable_weights)
        load(other)
        collection_twins.fit(other, 1)
        twins.assert_alike(collection_twins.outcome(other), collection_twins.separate("adagrad", 2))


def test_copies_of_a_half_precision_table_round_alike():
    with mirrored(2).scope():
        tables = {
            n: tf_sparse.Table(rows, 4, table_dtype="bfloat16")
            for n, rows in (("a", 3000), ("b", 20))
        }
        layer = tf_sparse.DistEmbeddingCollection(tables)
        ids = keras.Input((3,), dtype="int64")
        found = layer({"a": ids, "b": ids})
        model = keras.Model(ids, keras.ops.sum(found["a"] + found["b"], (1, 2)))
        model.compile(tf_sparse.SparseAdagrad(0.01, row_wise=True), "mse")
    before = layer.get_table("b")
    fit(model)
    assert np.any(layer.get_table("b") != before)
    for shard in layer.weights:
        np.testing.assert_array_equal(shard.numpy()[:20], layer.get_table("b"))


@pytest.mark.parametrize("case", ["sgd", *also_in_ci("adam")])
def test_custom_loop_matches_its_twin(case):
    twins.assert_alike(
        twins.custom_loop(case, STRATEGIES["mirrored2"]()), twins.custom_loop(case, None)
    )


@pytest.mark.parametrize(
    ("case", "strategy"),
    [
        ("adam", STRATEGIES["central"]),
        ("adagrad", lambda: mirrored(2)),
        *also_in_ci(("sgd", lambda: mirrored(3))),
    ],
)
def test_steps_per_execution(case, strategy):
    """Three does not divide the four batches, of which the last leaves replicas idle."""
    twins.assert_alike(twins.trained(case, strategy(), steps_per_execution=3), twin(case))


def test_each_device_holds_one_shard_and_its_state():
    with STRATEGIES["mirrored3"]().scope():
        model = small_model(tf_sparse.SparseAdagrad())
    model.optimizer.build(model.trainable_weights)
    for variables in (model.get_layer("table").weights, model.optimizer.variables[2:5]):
        assert [(v.shape, v.value.device[-5:]) for v in variables] == [
            ((8, 4), cpu) for cpu in cpus(3)
        ]


def test_host_placement_keeps_table_and_state_off_the_replicas():
    def train():
        model = small_model(tf_sparse.SparseAdagrad(0.1), placement="host")
        fit(model)
        return model

    tf.distribute.MirroredStrategy._collective_key_base += 10
    with tf.distribute.MirroredStrategy(["CPU:1", "CPU:2"]).scope():
        model = train()
        tables = {"big": tf_sparse.Table(4096, 64, placement="host")}
        plan = str(tf_sparse.DistEmbeddingCollection(tables).plan)
    (table,) = model.get_layer("table").weights
    assert {v.value.device[-5:] for v in (table, model.optimizer.variables[2])} == {"CPU:0"}
    twins.assert_alike(model.get_weights(), train().get_weights())
    assert plan.endswith("whole     host: 0\nMiB by host: 1.00")


def test_stock_embedding_is_mirrored_and_matches_its_twin():
    def train():
        optimizer = tf_sparse.SparseAdam(
            0.05, duplicates="mean", bias_correction="per_row", gradient_accumulation_steps=2
        )
        model = small_model(optimizer, embedding=keras.layers.Embedding)
        fit(model)
        return model.get_weights()

    with STRATEGIES["mirrored2"]().scope():
        mirrored = train()
    twins.assert_alike(mirrored, train())


def test_all_replicas_skip_a_step_when_one_sees_inf():
    with STRATEGIES["mirrored2"]().scope():
        model = small_model(tf_sparse.LossScaleOptimizer(tf_sparse.SparseSGD(), initial_scale=8.0))
    before = model.get_weights()
    ids, labels = examples(8)
    labels[-1] = np.inf
    fit(model, 1, (ids, labels))
    twins.assert_alike(model.get_weights(), before, 0)
    assert model.optimizer.dynamic_scale.numpy() == 4


def test_bad_id_raises_and_writes_nothing():
    model = twins.build("adam", STRATEGIES["mirrored2"]())
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="'main': id 99 "):
        model.fit(np.array([[1, 2, 3], [1, 2, 99]]), np.zeros((2, 1)), verbose=0)
    twins.assert_alike(model.get_weights(), before, 0)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (keras.optimizers.SGD, "SGD cannot train.*tf_sparse.SparseAdam"),
        (keras.optimizers.Adam, "Adam cannot train.*tf_sparse.SparseAdam"),
        (
            lambda: keras.optimizers.LossScaleOptimizer(tf_sparse.SparseSGD()),
            "tf_sparse.LossScaleOptimizer",
        ),
    ],
)
def test_optimizers_that_cannot_work_are_refused_by_name(optimizer, message):
    with STRATEGIES["mirrored2"]().scope():
        model = small_model(optimizer())
    with pytest.raises(ValueError, match=message):
        fit(model)


def test_swap_ema_weights_is_refused():
    with mirrored(2).scope():
        model = small_model(tf_sparse.SparseSGD(use_ema=True))
    with pytest.raises(ValueError, match="SwapEMAWeights cannot"):
        model.optimizer.build(model.trainable_weights)
        model.evaluate(*examples(8), verbose=0, callbacks=[keras.callbacks.SwapEMAWeights()])


def test_optimizer_outside_the_scope_or_the_run_is_refused():
    strategy = STRATEGIES["mirrored2"]()
    with strategy.scope():
        model, inside = small_model(), tf_sparse.SparseSGD()
    with pytest.raises(ValueError, match="same strategy's scope"):
        tf_sparse.SparseSGD().build(model.weights)
    with pytest.raises(ValueError, match=r"strategy\.run"):
        inside.apply([slices([0], np.ones((1, 4)))], model.weights[:1])


def test_files_move_between_strategies(tmp_path):
    model = twins.build("adagrad", STRATEGIES["mirrored3"]())
    twins.fit(model, "adagrad", 1)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model.save_weights(tmp_path / "m.weights.h5")
    for export, name in ((tf_sparse.export, "ours"), (keras.Model.export, "keras")):
        export(model, tmp_path / name)
        twins.assert_plain_export(
            tmp_path / name, twins.data("adagrad")[0], twins.outcome(model, "adagrad")[-1]
        )

    plain, central = twins.build("adagrad"), twins.build("adagrad", STRATEGIES["central"]())
    tf_sparse.load_checkpoint(plain, tmp_path / "checkpoint")
    central.optimizer.build(central.trainable_weights)
    central.load_weights(tmp_path / "m.weights.h5")
    tf_sparse.save_checkpoint(plain, tmp_path / "checkpoint")
    two = twins.build("adagrad", STRATEGIES["mirrored2"]())
    tf_sparse.load_checkpoint(two, tmp_path / "checkpoint")
    for resumed in (central, *also_in_ci(plain, two)):
        twins.fit(resumed, "adagrad", 2)
        twins.assert_alike(twins.outcome(resumed, "adagrad"), twin("adagrad"))


def test_keras_file_loads_on_another_number_of_replicas(tmp_path):
    with STRATEGIES["mirrored3"]().scope():
        model = small_model(tf_sparse.SparseAdam(0.05))
    model.fit(*examples(24), 12, verbose=0)
    model.save(tmp_path / "m.keras")
    with STRATEGIES["mirrored2"]().scope():
        loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert len(loaded.get_layer("table").weights) == 2
    for each in (model, loaded):
        each.fit(*examples(24), 12, shuffle=False, verbose=0)
    twins.assert_alike(*([each.get_layer("table").get_table()] for each in (model, loaded)))


@pytest.mark.parametrize(("rows", "warns"), [(1000, False), (5000, True)])
def test_a_large_replicated_table_warns(rows, warns, recwarn):
    with mirrored(2).scope():
        tables = {"wide": tf_sparse.Table(rows, 300, sharding="replicated")}
        tf_sparse.DistEmbeddingCollection(tables).build()
    assert any("'wide' is replicated" in str(warning.message) for warning in recwarn) == warns


@pytest.mark.parametrize("combiner", [None, "sum"])
@pytest.mark.parametrize("replicas", [1, 2])
def test_how_a_shards_gradient_is_numbered(combiner, replicas):
    """Alone, each shard gets its own rows. Among replicas, one gets the table's ids."""
    strategy = mirrored(2) if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        layer = tf_sparse.DistEmbedding(10, 2, num_shards=2, combiner=combiner)
        layer.build()
    numbered = []

    def step():
        with tf.GradientTape() as tape:
            found = layer([[9, 4, 7]])
        numbered.append(
            [g and g.indices.numpy().tolist() for g in tape.gradient(found, layer.weights)]
        )

    strategy.run(step)
    assert numbered == (
        [[[2], [4, 3]]] if replicas == 1 else [[[9, 4, 7], None], [None, [9, 4, 7]]]
    )


def test_a_loop_may_leave_out_the_shards_that_have_no_gradient():
    strategy = mirrored(2)
    with strategy.scope():
        layer, optimizer = (
            tf_sparse.DistEmbedding(4, 1, "zeros", num_shards=4),
            tf_sparse.SparseSGD(1.0),
        )
        layer.build()
        optimizer.build(layer.weights)

    def step():
        with tf.GradientTape() as tape:
            found = layer([3, 0, 3])
        pairs = zip(tape.gradient(found, layer.weights), layer.weights, strict=True)
        optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])

    strategy.run(step)
    assert layer.get_table().ravel().tolist() == [-2, 0, 0, -4]
