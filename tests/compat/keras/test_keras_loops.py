"""`fit` on batches of which TensorFlow's strategies cannot take a mean, or that leave one idle."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from helpers import cpus, mirrored

import tf_sparse
from tf_sparse.compat.keras import keras_loops

probes = pytest.mark.probes

BAGS = tf.ragged.constant([[1, 2], [3], [], [5, 6, 1], [4]], tf.int64)


def trained(strategy, form, count):
    with strategy.scope() if strategy else contextlib.nullcontext():
        ids = keras.Input((None,), dtype="int64", **{form: True} if form != "dense" else {})
        layer = tf_sparse.DistEmbedding(10, 2, "ones", combiner="mean", mask_zero=True)
        model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer="ones")(layer(ids)))
        model.compile(tf_sparse.SparseAdagrad(0.1), keras.losses.MeanSquaredError("sum"))
    bags = {"ragged": BAGS, "sparse": BAGS.to_sparse(), "dense": BAGS.to_tensor()}[form]
    data = tf.data.Dataset.from_tensor_slices((bags, tf.zeros([5, 1]))).take(count).batch(3)
    history = model.fit(data, epochs=2, verbose=0, shuffle=False).history
    assert np.all(np.isfinite(history["loss"]))
    return layer.get_table()


# One example leaves a replica idle, which TensorFlow cannot do with sparse tensors.
@pytest.mark.parametrize(
    ("form", "count"), [("ragged", 1), ("dense", 1), ("ragged", 4), ("sparse", 5), ("dense", 4)]
)
@pytest.mark.sampled
def test_fit_on_two_replicas_matches_its_twin(form, count):
    twins.assert_alike([trained(mirrored(2), form, count)], [trained(None, form, count)])


def test_central_storage_takes_ragged_bags():
    central = tf.distribute.experimental.CentralStorageStrategy(cpus(2), "CPU:2")
    twins.assert_alike([trained(central, "ragged", 4)], [trained(None, "ragged", 4)])


def evaluated(strategy, count, batch_size, **options):
    """Returns the loss of a stock model, which is 1 for each example."""
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
        model.compile(loss="mse", **options)
    data = tf.data.Dataset.from_tensor_slices((tf.ones([count, 1]), tf.zeros([count, 1])))
    return model.evaluate(data.batch(batch_size), verbose=0)


def prepared(strategy):
    keras_loops.prepare(strategy)
    return strategy


@probes("prepare")
def test_a_first_batch_may_be_uneven():
    assert evaluated(prepared(mirrored(2)), 5, 5) == 1


def test_stock_keras_fails_on_an_uneven_first_batch():
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        evaluated(mirrored(2), 5, 5)


@probes("run_step")
def test_a_replica_may_be_known_to_be_idle():
    assert evaluated(prepared(mirrored(2)), 1, 2) == 1


def test_a_stock_run_logs_nan_for_such_a_replica():
    del (strategy := prepared(mirrored(2))).run
    assert np.isnan(evaluated(strategy, 1, 2))


def evaluated_with_a_key(mend):
    """Each step takes a value that is made at each call, as the key of a collective is."""

    class Strategy(tf.distribute.OneDeviceStrategy):
        def run(self, fn, args):
            graph = tf.compat.v1.get_default_graph()
            key = graph.capture_call_time_value(lambda: tf.ones([]), tf.TensorSpec([]))
            return mend({"loss": key * super().run(fn, args)["loss"]})

    return evaluated(Strategy("CPU:0"), 2, 1, steps_per_execution=2, jit_compile=False)


@probes("for_any_steps_per_execution")
def test_several_steps_per_execution_may_take_keys():
    assert evaluated_with_a_key(keras_loops.for_any_steps_per_execution) == 1


def test_stock_keras_leaves_those_keys_unfed():
    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed a value"):
        evaluated_with_a_key(lambda logs: logs)


@probes("prepare", "MendsKerasLoops")
def test_only_one_instance_is_patched_and_only_once():
    class Mending(tf.distribute.OneDeviceStrategy, keras_loops.MendsKerasLoops):
        pass

    strategy = prepared(mirrored(2))
    patched = strategy.run
    assert "run" in vars(strategy) and prepared(strategy).run is patched
    assert "run" not in {*vars(mirrored(2)), *vars(prepared(Mending("CPU:0")))}
    assert strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None) == 2


@probes("is_mirroring")
def test_only_mirrored_replicas_have_copies_of_a_variable():
    central = tf.distribute.experimental.CentralStorageStrategy(cpus(2), "CPU:2")
    for strategy, copies in [(mirrored(2), 2), (mirrored(1), 1), (central, 1)]:
        with strategy.scope():
            assert len(strategy.experimental_local_results(tf.Variable(1.0))) == copies
        assert keras_loops.is_mirroring(strategy) == (copies > 1)


@probes("refuse_under")
def test_only_keras_loops_are_refused_under_one_strategy():
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    assert evaluated(strategy, 2, 2) == 1
    for remedy in ("the remedy", "a second patch"):
        keras_loops.refuse_under(strategy, remedy)
    with pytest.raises(ValueError, match="the remedy"):
        evaluated(strategy, 2, 2)
    assert list(strategy.experimental_distribute_dataset(tf.data.Dataset.range(2))) == [0, 1]
    assert evaluated(tf.distribute.OneDeviceStrategy("CPU:0"), 2, 2) == 1
