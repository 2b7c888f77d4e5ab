"""Dynamic tables whose rows are on the stand-in GPUs. gpu/test_stand_in.py runs this."""

import dynamic_twins
import exported
import keras
import monitored
import numpy as np
import pytest
import searched
import stand_in
import tensorflow as tf
from dynamic_twins import step
from twins import assert_alike

import tf_sparse
from tf_sparse import DynamicEmbedding, DynamicTable, SparseAdagrad, SparseAdam
from tf_sparse.ops import library, search

pytestmark = [pytest.mark.usefixtures("no_faults"), pytest.mark.filterwarnings("ignore:.* is full")]


@pytest.fixture
def all_on_gpus(monkeypatch):
    """Moves the dynamic tables of models that other tests share."""
    monkeypatch.setattr(DynamicTable, "placement_among", lambda table, holders: "auto")


def devices_of(layer):
    return [weight.value.device[-5:] for weight in layer.weights]


def model_of(layer, optimizer):
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(optimizer, jit_compile=False)
    optimizer.build(model.trainable_weights)
    return model


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_key_starts_with_the_same_bits_as_on_the_host(dtype):
    keys = np.append(dynamic_twins.KEYS, np.arange(3, 300))
    for start in ("ones", "random_uniform", "random_normal", "truncated_normal"):
        found = []
        for placement in ("host", "auto"):
            keras.utils.set_random_seed(1)
            layer = DynamicEmbedding(999, 40, start, table_dtype=dtype, placement=placement)
            found.append(layer(keys, training=True).numpy())
            assert not layer(keys).numpy().any()
            step(layer, tf_sparse.SparseSGD(0.0), keys)
            found.append(layer.get_rows(keys))
        assert devices_of(layer) == ["GPU:0"] and found[0].all()
        assert_alike(found, [found[0]] * 4, 0)


@pytest.mark.parametrize(
    "rules", [{"ttl": 4}, {"min_count": 2, "eviction": "lfu", "num_shards": 2}], ids=str
)
def test_a_history_of_keys_is_as_on_the_host(rules, tmp_path):
    """The table fills and evicts. Twice the two change places through a file, and grow."""

    def fresh(placement, capacity):
        start = keras.initializers.RandomNormal(seed=1)
        layer = DynamicEmbedding(capacity, 6, start, placement=placement, name="keys", **rules)
        return model_of(layer, SparseAdam(0.1, bias_correction="per_row", name="adam"))

    random, capacity = np.random.default_rng(0), 40
    on_host, on_gpu = fresh("host", capacity), fresh("auto", capacity)
    for number in range(1, 46):
        keys = (random.zipf(1.2, 16) % 90 + number) * -(7**20)
        for model in (on_host, on_gpu):
            step(model.layers[0], model.optimizer, keys)
            if number % 7 == 0:
                model.layers[0].reset_rows(keys[:2])
                model.layers[0].set_rows([number], np.full([1, 6], number))
        host, gpu = on_host.layers[0], on_gpu.layers[0]
        assert (gpu.keys().tolist(), gpu.stats()) == (host.keys().tolist(), host.stats())
        assert_alike([gpu.get_rows(gpu.keys())], [host.get_rows(host.keys())], 1e-6)
        if number in (15, 30):
            saved, capacity = [on_gpu, on_host], capacity + 4
            on_host, on_gpu = fresh("host", capacity), fresh("auto", capacity)
            for source, target in zip(saved, [on_host, on_gpu], strict=True):
                if number == 15:
                    tf_sparse.save_checkpoint(source, tmp_path / "checkpoint", verbose=False)
                    tf_sparse.load_checkpoint(target, tmp_path / "checkpoint", verbose=False)
                else:
                    source.save_weights(tmp_path / "model.weights.h5")
                    target.load_weights(tmp_path / "model.weights.h5")
    assert set(devices_of(gpu)) == {"GPU:0"} and set(devices_of(host)) == {"CPU:0"}
    assert gpu.stats()["evicted"] and (gpu.stats()["expired"] or "ttl" not in rules)


def counted_steps(width, placement, **options):
    """Each step brings 30 new keys, so the table grows for 10 steps and then evicts."""
    layer = DynamicEmbedding(300, width, "uniform", placement=placement, **options)
    model = model_of(layer, SparseAdagrad(0.1))
    update, counted = tf.function(lambda keys: step(layer, model.optimizer, keys)), []
    for number in range(16):
        with tf.device("CPU:0"):
            keys = tf.constant(np.resize(np.arange(50) + 30 * number, [20, 5]))
        with stand_in.counting() as counters:
            update(keys)
        counted.append(counters)
    assert layer.stats()["evicted"]
    return counted[2:]


@pytest.mark.parametrize("options", [{}, {"min_count": 2, "combiner": "mean"}], ids=str)
def test_no_row_crosses_the_bus_and_growth_costs_nothing(options):
    def traffic(steps):
        return [(counters["bytes to host"], counters["bytes to device"]) for counters in steps]

    narrow, wide = (counted_steps(width, "auto", **options) for width in (4, 4096))
    assert traffic(wide) == traffic(narrow) and max(map(sum, traffic(wide))) < 4 * 4096
    assert min(map(sum, traffic(counted_steps(4096, "host", **options)))) > 20 * 4 * 4096
    assert len({*traffic(wide)}) == len({c["largest allocation"] for c in wide}) == 1
    assert wide[0]["largest allocation"] <= 100 * 4 * 4096
    # The learning rate, and with `min_count` which keys were held.
    assert {counters["copies to host"] for counters in wide} == {1 + len(options) // 2}


@pytest.mark.parametrize("optimizer", dynamic_twins.OPTIMIZERS)
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.sampled
def test_training_is_as_that_of_fixed_tables(gpus, optimizer):
    strategy = stand_in.mirrored() if gpus == 2 else None
    model = dynamic_twins.build(dynamic_twins.OPTIMIZERS[optimizer], strategy, placement="auto")
    assert devices_of(model.get_layer("plain")) == ["GPU:0", "GPU:1"][:gpus]
    model.jit_compile = False
    assert_alike(
        dynamic_twins.outcome(dynamic_twins.fit(model)), dynamic_twins.trained_twin(optimizer)
    )


def test_searches_and_negatives(all_on_gpus, monkeypatch):
    monkeypatch.setattr(search, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(search, "_FEWEST_ROWS", 7)
    layer, queries = DynamicEmbedding(99, searched.WIDTH), searched.vectors(3, 2)
    keys, rows = searched.KEYS, searched.vectors(searched.ROWS, 1)
    layer.set_rows(keys, rows)
    layer.reset_rows(keys[:30])  # which leaves some blocks empty
    searched.assert_same_top(
        layer.top_k(queries, 12), searched.top_k(keys[30:], rows[30:], queries, 12)
    )
    searched.assert_right(searched.asked_in_a_step(stand_in.mirrored()))
    searched.assert_negatives_expired(searched.trained(None))


def test_exports_and_change_files(all_on_gpus, monkeypatch, tmp_path):
    model = exported.changing()
    assert devices_of(model.get_layer("full")) == ["GPU:0"]
    exported.ship_for_two_days(model, tmp_path)
    monkeypatch.undo()
    exported.assert_shipped(tmp_path)


def test_without_the_kernels_the_table_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(library, "cuda_works", lambda *device: False)
    layer = DynamicEmbedding(9, 2, "ones", placement="auto")
    step(layer, tf_sparse.SparseSGD(0.25), [5, 5])
    assert devices_of(layer) == ["CPU:0"] and layer.get_rows([5]).tolist() == [[0.5, 0.5]]


def test_a_capacity_beyond_the_gpus_memory_is_refused():
    with stand_in.memory_limit(2**20):
        with pytest.raises(tf.errors.ResourceExhaustedError, match=r"=65,536.* 4 MiB .*host"):
            DynamicEmbedding(2**16, 16, placement="auto").build()
        DynamicEmbedding(2**16, 16).build()


def test_a_monitor_and_periods_work_on_a_gpu_and_a_fixed_table_there_is_named(tmp_path):
    users = DynamicEmbedding(9, 2, "ones", ttl=1, ttl_unit="periods", placement="auto", name="u")
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, users(ids) + tf_sparse.DistEmbedding(9, 2, "ones", name="i")(ids))
    model.compile(tf_sparse.SparseSGD(0.0), "mse", jit_compile=False)
    monitor = tf_sparse.callbacks.TableMonitor(tmp_path, projector=1)
    with pytest.warns(UserWarning, match="cannot count the ids of 'i', because it is on a GPU"):
        logs = model.fit(
            np.array([3, 5, 5]), np.ones([3, 2]), callbacks=[monitor], verbose=0
        ).history
    assert devices_of(model) == ["GPU:0"] * 2 and np.isnan(logs["i/distinct_ids"])
    assert logs["u/distinct_ids"] == [2] and logs["u/norm_max"] == logs["i/norm_max"] == [2**0.5]
    assert monitored.projected(tmp_path)["u"][0] == [["5", "2"]]
    assert [users.next_period(), users.next_period()] == [0, 2]
