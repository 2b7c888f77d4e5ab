"""Whole models on the stand-in GPUs, beside the CPU. gpu/test_stand_in.py runs this."""

import functools
import warnings

import bad_batches
import gpu_models as models
import keras
import numpy as np
import pytest
import searched
import stand_in
import tensorflow as tf
from counted_steps import assert_nothing_follows_the_table, copies_of_keras, counted_fit
from gpu_models import (
    KINDS,
    OPTIONS,
    ROWS,
    outcome,
)
from helpers import assert_refused_whole, mirrored
from sampling import EVERY_CASE, also_in_ci
from tensorflow.python.framework.config import disable_op_determinism
from twins import assert_alike

import tf_sparse
from tf_sparse.ops import library

pytestmark = pytest.mark.usefixtures("no_faults")
MIB = 2**20
# What a step copies to the host besides its learning rate and number, as docs/gpus.md lists it.
COPIES_OF_KINDS = {
    **dict.fromkeys(["scored", "sharded_scored", "joined"], 1),  # the model slices their ids
    **dict.fromkeys(["constrained", "host", "host_bags", "dynamic"], 1),
    "dynamic_collection": 2,
}


@functools.cache
def on_cpu(kinds, option):
    with tf.device("CPU:0"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "sees_gpu", lambda: False)
        model = models.build(kinds, OPTIONS[option]())
        model.run_eagerly = True  # its few steps take less time than tracing would
        assert counted_fit(model).most("largest allocation") == 0
        return outcome(model)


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


@pytest.mark.parametrize("gpus", [1, 2] if EVERY_CASE else [1])
def test_bad_batches_are_skipped(gpus):
    strategy = stand_in.mirrored() if gpus > 1 else None
    outcomes = bad_batches.run_and_twin(functools.partial(tf_sparse.SparseSGD, 0.1), strategy)
    bad_batches.assert_as_if_never_seen(*outcomes)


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


def test_unpooled_lookups_only_copy_rows():
    """That is with padding and without. Only the table with a combiner has its bags summed."""
    counters = counted_fit(models.build(["plain", "padded", "bags"], OPTIONS["adam"]())).counters
    launches = [name for name in counters[-1].elements() if name.startswith("launch")]
    for kernel, count in {"GatherRows": 2, "SumBags": 1}.items():
        assert sum(kernel in name for name in launches) == count


def test_two_gpus(form):
    kinds = "plain", "sharded_bags", "host", "collection", "dynamic"
    if form == "portable" and not EVERY_CASE:  # which is slow to trace
        kinds = "plain", "host"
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


@pytest.mark.parametrize("gpus", [1, *also_in_ci(2)])  # keys_on_stand_in.py searches on two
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
