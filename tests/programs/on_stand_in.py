"""Whole models on the stand-in GPUs, beside the CPU. gpu/test_stand_in.py runs this with pytest."""

import functools
import warnings

import exported
import gpu_models as models
import keras
import numpy as np
import pytest
import searched
import stand_in
import tensorflow as tf
from gpu_models import (
    BATCH,
    FIXED_KINDS,
    KINDS,
    OPTIONS,
    ROWS,
    WIDTH,
    by_checkpoint,
    by_keras_file,
    by_weights_file,
    outcome,
)
from helpers import assert_refused_whole, mirrored
from tensorflow.python.framework.config import disable_op_determinism
from twins import assert_alike
from xla_programs import executed

import tf_sparse
from tf_sparse.ops import library

MIB = 2**20
# What a step copies to the host besides its learning rate and number, as docs/gpus.md lists it.
COPIES_OF_KINDS = {
    **dict.fromkeys(["scored", "sharded_scored", "joined"], 1),  # the model slices their ids
    **dict.fromkeys(["constrained", "host", "host_bags", "dynamic"], 1),
    "dynamic_collection": 2,
}
COPIES_OF_OPTIONS = {
    **dict.fromkeys(["clipnorm", "clipvalue", "global_clipnorm", "ema"], 1),
    "ema_overwrite": 2,
    "accumulation": 3,
}


@pytest.fixture(autouse=True)
def no_faults():
    """The counters name each input in the wrong memory, and each stock op that could overflow."""
    with stand_in.counting():
        yield


@pytest.fixture(params=["kernels", "portable"])
def form(request, monkeypatch):
    monkeypatch.setattr(library, "cuda_works", lambda: request.param == "kernels")
    return request.param


class Steps(keras.callbacks.Callback):
    """Has the counters of each step after the first two, which trace and start the state."""

    def __init__(self):
        self.counters = []

    def on_train_batch_begin(self, batch, logs=None):
        stand_in.take_counters()

    def on_train_batch_end(self, batch, logs=None):
        counters = stand_in.take_counters()
        self.counters += [counters] * (batch > 1)

    def most(self, name):
        return max(counters[name] for counters in self.counters)


def counted_fit(model):
    models.fit(model, callbacks=[steps := Steps()])
    return steps


@functools.cache
def on_cpu(kinds, option):
    with tf.device("CPU:0"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "sees_gpu", lambda: False)
        model = models.build(kinds, OPTIONS[option]())
        model.run_eagerly = True  # its few steps take less time than tracing would
        assert counted_fit(model).most("largest allocation") == 0
        return outcome(model)


@functools.cache
def copies_of_keras(scales_loss=False, mirrored=False):
    """It fetches the logs, and its own branches fetch their predicates."""
    with (stand_in.mirrored() if mirrored else tf.distribute.get_strategy()).scope():
        layers = [
            keras.layers.Embedding(ROWS, WIDTH),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((3,), dtype="int64"), *layers])
        optimizer = keras.optimizers.SGD()
        wrapped = keras.optimizers.LossScaleOptimizer(optimizer) if scales_loss else optimizer
        model.compile(wrapped, "mse", jit_compile=False)
    return counted_fit(model).most("copies to host")


def assert_nothing_follows_the_table(steps):
    """The smallest array that does has more than a byte for each row."""
    assert 0 < steps.most("largest allocation") < ROWS and steps.most("largest copy") < ROWS


def assert_took(form, steps):
    applied = [
        name for counts in steps.counters for name in counts if name.startswith("op TfSparseAppl")
    ]
    assert bool(applied) == (form == "kernels")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(form=["kernels"], kind=["plain", "sharded_bags", "half"])
def test_training_each_kind_of_table(kind, form):
    model = models.build([kind], OPTIONS["adam"]())
    steps = counted_fit(model)
    assert_took(form, steps)
    # The portable form rounds with other random bits: by up to bfloat16's spacing, at each step.
    rounds = kind == "half" and form == "portable"
    assert_alike(outcome(model), on_cpu((kind,), "adam"), models.STEPS * 2**-8 if rounds else 1e-5)
    assert_nothing_follows_the_table(steps)
    if form == "kernels" and kind != "double":
        assert steps.most("copies to host") <= copies_of_keras() + 1 + COPIES_OF_KINDS.get(kind, 0)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.sampled(form=["kernels"], option=["adam", "per_row"])
def test_training_with_each_option(option, form):
    kinds = "plain", "host_bags", "dynamic"
    model = models.build(kinds, OPTIONS[option]())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = counted_fit(model)
    assert_took(form, steps)
    assert_alike(outcome(model), on_cpu(kinds, option))
    warned = any("copies a whole array" in str(warning.message) for warning in caught)
    assert warned == (form == "portable" and option in models.WITH_INTEGER_STATE)
    if warned:
        assert steps.most("largest copy") == 8 * ROWS
    elif option != "ema_overwrite":  # which searches the table, and says so
        assert_nothing_follows_the_table(steps)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_training_step_seldom_waits_for_the_gpu(option):
    steps = counted_fit(models.build(["plain"], OPTIONS[option]()))
    ours = steps.most("copies to host") - copies_of_keras(option == "loss_scale")
    assert ours <= 1 + COPIES_OF_OPTIONS.get(option, 0)


@pytest.mark.parametrize(("clipping", "copies"), [("clipnorm", 2), ("global_clipnorm", 3)])
def test_a_host_table_waits_only_for_its_gradient_and_a_global_norm(clipping, copies):
    optimizer = tf_sparse.SparseSGD(use_ema=True, ema_overwrite_frequency=2, **{clipping: 0.1})
    steps = counted_fit(models.build(["host"], optimizer))
    assert steps.most("copies to host") == copies_of_keras() + copies


def stepping_in_a_loop(layer, optimizer, look_up):
    """Returns a step that looks up the first `count` of some batches, which are on the host."""
    layer.build(None)
    optimizer.build(layer.weights)
    batches = models.data()[0].reshape(-1, BATCH, 3)

    def body(index, total):
        with tf.device("CPU:0"):
            ids = tf.gather(batches, index)
        return index + 1, total + tf.reduce_sum(look_up(layer, ids) ** 2)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def step(count):
        with tf.GradientTape() as tape:
            _, loss = tf.while_loop(lambda index, _: index < count, body, (0, 0.0))
        optimizer.apply(tape.gradient(loss, layer.weights))

    return step


@pytest.mark.parametrize(
    ("options", "has_queries", "each_iteration"),
    [
        ({"combiner": "mean"}, False, 0),
        ({"combiner": "mean", "num_shards": 2}, False, 0),
        ({"placement": "host"}, False, 0),
        ({}, True, 1),
    ],
    ids=["bags", "sharded_bags", "host", "scored"],
)
def test_a_loop_waits_in_each_iteration_only_for_scores(options, has_queries, each_iteration):
    start = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
    queries = {"queries": tf.ones([BATCH, WIDTH])} if has_queries else {}
    layer = tf_sparse.DistEmbedding(ROWS, WIDTH, weights=start, **options)
    step = stepping_in_a_loop(layer, tf_sparse.SparseSGD(), lambda _, ids: layer(ids, **queries))
    copies = []
    for count in (1, 2, 5):
        with stand_in.counting() as counters:
            step(count)
        copies.append(counters["copies to host"])
    assert copies[2] - copies[1] == 3 * each_iteration

    def by_hand(stock, ids):
        if has_queries:
            return tf.reduce_sum(stock(ids), 2)
        return tf.reduce_mean(stock(ids), 1) if "combiner" in options else stock(ids)

    with tf.device("CPU:0"):
        stock = keras.layers.Embedding(ROWS, WIDTH, weights=start)
        stock_step = stepping_in_a_loop(stock, keras.optimizers.SGD(), by_hand)
        for count in (1, 2, 5):
            stock_step.python_function(count)
    assert_alike([layer.get_table()], stock.get_weights())


def test_a_short_gradient_in_a_loop_raises_and_writes_nothing():
    layer = tf_sparse.DistEmbedding(ROWS, WIDTH, "ones", combiner="sum")
    # Each entry of the gradient is 6, so 6 of its 8 rows are left, which tracing cannot know.
    cut = tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g[: tf.cast(g[0, 0], tf.int32)]))
    step = stepping_in_a_loop(layer, tf_sparse.SparseSGD(), lambda _, ids: cut(layer(ids)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="another shape than its output"):
        step(2)
    assert np.all(layer.get_table() == 1)


def test_more_layers_do_not_wait_more():
    copies = [
        counted_fit(models.build(kinds, OPTIONS["adam"]())).most("copies to host")
        for kinds in (["plain"], ["plain", "sharded", "zeros", "bags", "half", "collection"])
    ]
    assert copies == [copies_of_keras() + 1] * 2


def test_unpooled_lookups_only_copy_rows():
    """That is with padding and without. Only the table with a combiner has its bags summed."""
    counters = counted_fit(models.build(["plain", "padded", "bags"], OPTIONS["adam"]())).counters
    launches = [name for name in counters[-1].elements() if name.startswith("launch")]
    for kernel, count in {"GatherRows": 2, "SumBags": 1}.items():
        assert sum(kernel in name for name in launches) == count


def test_two_gpus(form):
    kinds = "plain", "sharded_bags", "host", "collection", "dynamic"
    with stand_in.mirrored().scope():
        model = models.build(kinds, OPTIONS["global_clipnorm"]())
    assert [w.value.device[-5:] for w in model.get_layer("plain").weights] == ["GPU:0", "GPU:1"]
    assert_nothing_follows_the_table(counted_fit(model))
    assert_alike(outcome(model), on_cpu(kinds, "global_clipnorm"))


@pytest.mark.parametrize("holds_a_shard", [True, False])
def test_a_second_gpu_that_cannot_run_the_kernels(holds_a_shard, monkeypatch):
    probe, tried = library.kernels.tf_sparse_cuda_problem, []

    def failing_on_the_second():
        problem = probe()
        tried.append(problem.device[-5:])
        return tf.constant("no kernel image") if tried[-1] == "GPU:1" else problem

    monkeypatch.setattr(library.kernels, "tf_sparse_cuda_problem", failing_on_the_second)
    monkeypatch.setattr(library, "_problems", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with (stand_in.mirrored() if holds_a_shard else tf.distribute.get_strategy()).scope():
            model = models.build(["plain"], OPTIONS["adam"]())
        steps = counted_fit(model)
    assert tried == ["GPU:0", "GPU:1"][: 1 + holds_a_shard]
    assert sum("GPU:1: no kernel image" in str(w.message) for w in caught) == holds_a_shard
    assert any(name.startswith("op TfSparse") for name in steps.counters[-1]) != holds_a_shard
    assert_alike(outcome(model), on_cpu(("plain",), "adam"))


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.sampled
def test_searches_and_negatives(gpus, form):
    strategy = stand_in.mirrored() if gpus == 2 else tf.distribute.get_strategy()
    searched.assert_right(searched.asked_in_a_step(strategy))
    searched.assert_negatives_expired(searched.trained(strategy))


def test_two_gpus_that_send_less_and_copy_small_tables():
    def trained(strategy):
        with strategy.scope():
            optimizer = tf_sparse.SparseSGD(0.1, compression=tf_sparse.distribute.TopK(0.5))
            model = models.build(["plain", "replicated"], optimizer, wire_dtype="float16")
        models.fit(model)
        return models.contents(model)

    assert_alike(trained(stand_in.mirrored()), trained(mirrored(2)))


@pytest.mark.parametrize("kind", ["plain", "bags"])
def test_two_gpus_wait_twice_each(kind):
    with stand_in.mirrored().scope():
        model = models.build([kind], OPTIONS["adam"]())
    assert counted_fit(model).most("copies to host") <= copies_of_keras(mirrored=True) + 2 + 2


@pytest.mark.parametrize("foreign", [0, 16, 64])
def test_a_gpu_is_sent_only_its_own_rows(foreign):
    """Each replica looks up 64 ids, and the other's GPU holds `foreign` of them."""
    strategy, width = stand_in.mirrored(), 1024
    with strategy.scope():
        layer, optimizer = tf_sparse.DistEmbedding(128, width), tf_sparse.SparseSGD()
        layer.build()
        optimizer.build(layer.weights)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(ids) ** 2)
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    def ids_of(context):
        places = np.arange(64)
        return tf.constant(2 * places + (context.replica_id_in_sync_group + (places < foreign)) % 2)

    ids = strategy.experimental_distribute_values_from_function(ids_of)
    with stand_in.counting() as counters:
        tf.function(strategy.run)(step, [ids])
    # The rows go one way, and their gradients the other.
    assert round(counters["bytes between devices"] / (4 * width)) == 2 * 2 * foreign


def by_arrays(model, fresh, folder):
    (copy := fresh()).set_weights(model.get_weights())
    copy.optimizer.set_weights([variable.numpy() for variable in model.optimizer.variables])
    return copy


def by_tensorflow(model, fresh, folder):
    path = tf.train.Checkpoint(model).write(folder / "tensorflow")
    tf.train.Checkpoint(copy := fresh()).read(path).assert_existing_objects_matched()
    return copy


def built(kinds):
    model = models.build(kinds, OPTIONS["adam"]())
    model.optimizer.build(model.trainable_weights)
    return model


def everything(model):
    state = [v for v in model.optimizer.variables if not v.name.startswith("dynamic")]
    return [*models.contents(model), *(variable.numpy() for variable in state)]


@pytest.mark.parametrize(
    ("kinds", "ways"),
    [
        (KINDS, [by_checkpoint, by_keras_file, by_weights_file]),
        (FIXED_KINDS, [by_arrays, by_tensorflow]),
    ],
    ids=["all", "fixed"],
)
@pytest.mark.sampled
def test_saving_and_loading(kinds, ways, form, tmp_path):
    model = built(kinds)
    models.fit(model)
    for way in ways:
        assert_alike(everything(way(model, lambda: built(kinds), tmp_path)), everything(model), 0)
    with tf.device("CPU:0"):
        twin = by_checkpoint(model, lambda: built(kinds), tmp_path)
        expected = twin(ids := models.data()[0])
    assert_alike(everything(twin), everything(model), 0)
    if kinds is KINDS:
        tf_sparse.export(model, tmp_path / "export")
        loaded = tf.saved_model.load(tmp_path / "export")
        assert_alike([loaded.serve(ids)], [expected])


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.sampled
def test_a_host_table_stays_off_the_gpu(shards, form, tmp_path):
    def fresh():
        start = keras.initializers.Orthogonal()  # which is called on the whole table
        table = tf_sparse.DistEmbedding(ROWS, 64, start, num_shards=shards, placement="host")
        model = keras.Sequential([keras.Input((3,), dtype="int64"), table, keras.layers.Flatten()])
        model.add(keras.layers.Dense(1))
        model.compile(tf_sparse.SparseAdam(use_ema=True), "mse")
        model.optimizer.build(model.trainable_weights)
        return model

    with stand_in.memory_limit(MIB), stand_in.counting() as counters:  # a shard has 3.7 or more
        model = fresh()
        table, ids = model.layers[0], models.data()[0]
        models.fit(
            model, callbacks=[keras.callbacks.EarlyStopping("loss", restore_best_weights=True)]
        )
        table.set_table(table.get_table())
        table.set_rows(ids, table.get_rows(ids))
        table.reset_rows(ids)
        assert repr(table.weights[0]) and np.asarray(table.weights[0]).any()
        for way in (by_checkpoint, by_keras_file, by_weights_file, by_arrays, by_tensorflow):
            assert_alike(way(model, fresh, tmp_path).get_weights(), model.get_weights(), 0)
        tf_sparse.export(model, tmp_path / "small", table_dtype="int8", updatable=True)
        tf_sparse.export_changes(model, tmp_path / "1.npz")
        tf_sparse.export(model, tmp_path / "export")
        with tf.device("CPU:0"):
            loaded = tf.saved_model.load(tmp_path / "export")
        assert_alike([loaded.serve(ids)], [model(ids)])
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tf_sparse.DistEmbedding(ROWS, 64).build()
    assert counters["largest allocation"] < MIB / 4


def test_changes_ship_from_the_gpus(tmp_path):
    exported.ship_for_two_days(exported.changing(stand_in.mirrored()), tmp_path)
    exported.assert_shipped(tmp_path)


def test_swapping_the_averages_of_a_host_table_warns():
    model = models.build(["host"], OPTIONS["ema"]())
    with pytest.warns(
        UserWarning, match="SwapEMAWeights takes all of 'host/embeddings' to the GPU"
    ):
        models.fit(model, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])


def test_determinism_moves_no_table():
    tf.config.experimental.enable_op_determinism()
    try:
        with stand_in.counting() as counters:
            layer = tf_sparse.DistEmbedding(8 * MIB // 64, 64)
            layer.build()
        assert counters["bytes to host"] < 10_000  # the seeds of a table of 32 MiB
        assert_nothing_follows_the_table(counted_fit(models.build(["plain"], OPTIONS["ema"]())))
    finally:
        disable_op_determinism()


@pytest.mark.parametrize("kind", ["plain", "sharded_bags", "host"])
@pytest.mark.sampled(form=["kernels"])
def test_a_bad_id_raises_and_writes_nothing(kind, form):
    model = models.build([kind], OPTIONS["adam"]())
    before, (ids, labels) = models.contents(model), models.data()
    ids[3, 1] = ROWS
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{kind}.*id {ROWS} .at position 10"):
        model.train_on_batch(ids, labels)
    assert_alike(models.contents(model), before, 0)


def test_by_default_the_dense_ops_are_marked_for_xla_and_ours_are_not(form):
    twin, model = (models.build(["plain", "host_bags"], OPTIONS["adam"]()) for _ in range(2))
    model.compile(OPTIONS["adam"](), "mse")
    nodes = executed(lambda: models.fit(model)).nodes
    marked = [node for node in nodes if node.attr["_XlaCompile"].b]
    assert {"MatMul", "BiasAdd", "BiasAddGrad"} <= {node.op for node in marked}
    assert all("GPU" in node.device for node in marked)
    assert not [node.name for node in marked if "/plain" in node.name or "/host_bags" in node.name]
    assert counted_fit(model).most("copies to host") == counted_fit(twin).most("copies to host")


def test_what_a_user_places_on_the_host_is_not_marked_for_xla():
    class OnHost(keras.Layer):
        def call(self, rows):
            with tf.device("CPU:0"):
                return tf.sin(tf.cos(rows) * 2 + 1)

    table, dense = tf_sparse.DistEmbedding(ROWS, WIDTH), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,), dtype="int64"), table, OnHost(), dense])
    model.compile(OPTIONS["adam"](), "mse")
    nodes = executed(lambda: model.train_on_batch(models.data()[0][:1], np.ones([1, 3, 1]))).nodes
    assert {node.device[-5:] for node in nodes if node.attr["_XlaCompile"].b} == {"GPU:0"}
    assert "CPU:0" in {node.device[-5:] for node in nodes if node.op == "Sin"}


def test_a_model_that_was_never_compiled_keeps_its_lookups_out_of_xla():
    whole = models.build(["plain", "host", "dynamic_on_gpu"], OPTIONS["adam"]())
    model, (ids, _) = keras.Model(whole.input, whole.output), models.data()
    assert_alike([model.predict(ids, verbose=0)], [whole(ids)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"id {ROWS}"):
        model.predict(np.full_like(ids, ROWS), verbose=0)


@pytest.mark.parametrize("device", ["CPU:0", "GPU:1"])
@pytest.mark.parametrize("kind", [tf_sparse.DistEmbedding, tf_sparse.DynamicEmbedding])
def test_state_goes_beside_a_table_that_was_built_under_a_device(kind, device):
    with tf.device(device):
        layer = kind(9, 2, "ones", placement="auto")
        layer.build()
    optimizer = tf_sparse.SparseSGD(0.25, momentum=0.5)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer([5]))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    assert layer.weights[0].value.device.endswith(device)
    assert layer.get_rows([5]).tolist() == [[0.375, 0.375]]


def test_a_stock_optimizer_warns_of_a_host_table():
    with pytest.warns(UserWarning, match="is on the host, but SGD keeps its state on the GPU"):
        models.fit(models.build(["host"], keras.optimizers.SGD()))


@pytest.mark.parametrize("options", [{"combiner": "sum"}, {"num_shards": 2}], ids=str)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_refused_step_writes_no_weight(options, mode):
    for fault in ("short gradient", "bad id"):
        assert_refused_whole(fault, options, mode)


def test_the_stand_in_notices_what_a_card_would_get_wrong():
    variable = tf.Variable(tf.zeros([5, 2]))
    for ids, values in (([1], [[1.0, 1.0]]), (np.array([1]), 1.0)):
        tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=ids, updates=values)
        with pytest.raises(AssertionError, match="would overflow"):
            stand_in.take_counters()
