"""Shuffles, second threads, keys that change rows and a monitor, on the chief of a cluster."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import keras
import monitored
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse
from tf_sparse.distribute import ParameterServerTrainer
from tf_sparse.parameter_server.datasets import make_share
from tf_sparse.tables import turns


@pytest.fixture(autouse=True)
def unseeded():
    tf.random.set_seed(None)


def trainer_of(cluster, table, **options):
    """A step on one example makes its row its label."""
    with cluster.strategy.scope():
        ids, layer = keras.Input((), dtype="int64"), table()
        model = keras.Model(ids, layer(ids))
        model.compile(tf_sparse.SparseSGD(0.5, **options), keras.losses.MeanSquaredError("sum"))
    return ParameterServerTrainer(model, cluster.strategy), layer


def test_workers_shuffle_alike_before_a_shard_and_only_then(cluster):
    def shares(dataset_fn):
        share = tf.function(lambda index: next(iter(make_share(dataset_fn, 2, index).batch(64))))
        return [share(tf.constant(index, tf.int64)).numpy().tolist() for index in range(2)]

    def shuffled():
        return tf.data.Dataset.range(64).shuffle(64)

    first, second = shares(lambda context: shuffled().shard(2, context.input_pipeline_id))
    assert sorted(first + second) == list(range(64))
    first, second = shares(shuffled)
    assert first != second


def test_each_shuffled_example_is_evaluated_once(cluster):
    trainer, _ = trainer_of(cluster, lambda: tf_sparse.DistEmbedding(1, 1, "zeros"))
    labels = np.arange(64, dtype=np.float32)[:, None]

    def data():
        examples = np.zeros(64, np.int64), labels
        return tf.data.Dataset.from_tensor_slices(examples).shuffle(64).batch(8)

    assert trainer.evaluate(data, verbose=0) == pytest.approx(np.sum(labels**2) / 8, 1e-6)


def test_no_step_is_scheduled_or_pushed_during_another_threads_turn(cluster):
    trainer, layer = trainer_of(cluster, lambda: tf_sparse.DistEmbedding(2, 1, "zeros"))
    coordinator = tf.distribute.coordinator.ClusterCoordinator(cluster.strategy)
    gradients = [tf.IndexedSlices(tf.ones([1, 1]), tf.constant([0]))] * 2
    step = tf.function(lambda: trainer.push(gradients, trainer.version))
    actions = [lambda: trainer.push(gradients, 0), lambda: coordinator.schedule(step).fetch()]
    with ThreadPoolExecutor(2) as threads:
        for action in actions:  # so that nothing is left to trace
            action()
        with turns.between_steps([layer.weights[0].storage]):
            held_off = [threads.submit(action) for action in actions]
            assert not wait(held_off, 0.5).done and trainer.version == 2
    assert trainer.version == 4


def test_fit_skips_a_bad_batch_and_admits_none_of_its_keys(cluster):
    table = partial(tf_sparse.DynamicEmbedding, 16, 1, "zeros")
    trainer, layer = trainer_of(cluster, table, skip_non_finite=True)
    examples = np.array([3, 4]), np.array([[3.0], [np.nan]], "float32")
    trainer.fit(lambda: tf.data.Dataset.from_tensor_slices(examples).batch(1), 1, 6, verbose=0)
    skipped = trainer.model.optimizer.skipped_steps  # which depends on each worker's share
    assert skipped in (2, 3) and trainer.version == 6 - skipped
    assert layer.keys().tolist() == [3] and np.isfinite(layer.get_rows([3]))


def test_asynchronous_pushes_reach_no_other_keys_row(cluster):
    """Rows change hands at every step, and each key's label is the key itself."""
    trainer, layer = trainer_of(cluster, lambda: tf_sparse.DynamicEmbedding(16, 1, "zeros"))

    def data(context):
        keys = tf.data.Dataset.range(2 * 10**6).shard(2, context.input_pipeline_id)
        return keys.map(lambda key: (key, [tf.cast(key, tf.float32)])).batch(4)

    trainer.fit(data, steps_per_epoch=40, verbose=0)
    assert layer.stats()["evicted"] == 160 - 16
    np.testing.assert_array_equal(layer.get_rows(layer.keys())[:, 0], layer.keys())


def test_a_monitors_figures_are_a_dictionarys(cluster, tmp_path):
    """A day's batches are all the same, since the workers' pushes come in any order."""
    model, layer = monitored.build(cluster.strategy)
    trainer = ParameterServerTrainer(model, cluster.strategy)

    def fit(ids, monitor):
        return trainer.fit(lambda: monitored.dataset(ids), 1, len(ids), [monitor], verbose=0)

    monitored.check_days(
        layer, fit, tmp_path, lambda day, n: monitored.batches(day, 1).repeat(n, 0)
    )
