"""A last batch that leaves one of two mirrored replicas without examples."""

import idle_models
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored

from tf_sparse.compat.keras import idle_replicas

probes = pytest.mark.probes


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}])
def test_an_idle_replica_spoils_nothing(options):
    data = idle_models.batches(range(5), 4)
    found = idle_models.outcome(mirrored(2), data, **options)
    idle_models.assert_sound(found, [[[0, 1], [2, 3]], [[4]]])


class Model(keras.Model):
    """Writes the mean of its batch to a log, a metric, a statistic and a gradient."""

    def __init__(self):
        super().__init__()
        self.weight = self.add_weight((), "zeros")
        self.statistic = self.add_weight((), "zeros", trainable=False, aggregation="sum")
        self.total = keras.metrics.Sum()
        self.compile(keras.optimizers.SGD(1.0))
        self.optimizer.build([self.weight])

    def train_step(self, data):
        mean = tf.reduce_mean(data)
        self.total.update_state(mean)
        self.statistic.assign(mean)
        self.optimizer.apply([-mean], [self.weight])
        return {"mean": mean, "finite": idle_replicas.finite_if_idle([mean[None]])[0]}


def step_with_an_idle_replica(run_step):
    """Returns what the step wrote, and what `finite_if_idle` gave on the idle replica."""
    strategy, parts = mirrored(2), [tf.constant([2.0, 4.0]), tf.zeros([0])]
    with strategy.scope():
        model = Model()
    batch = strategy.experimental_distribute_values_from_function(
        lambda context: parts[context.replica_id_in_sync_group]
    )
    logs = run_step(strategy, lambda step: strategy.run(step, [batch]), model.train_step, batch)
    assert "assign" not in vars(model.statistic) and "apply" not in vars(model.optimizer)
    log = strategy.experimental_local_results(logs["mean"])[-1]
    written = [log, model.total.result(), model.statistic.numpy(), model.weight.numpy()]
    return written, logs["finite"].values[1]


@probes("run_step", "finite_if_idle")
def test_only_the_replica_with_examples_counts():
    written, finite = step_with_an_idle_replica(idle_replicas.run_step)
    assert written == [3, 3, 3, 3] and finite == 0


@probes("finite_if_idle")
def test_a_stock_step_writes_the_nan_of_an_idle_replica():
    written, finite = step_with_an_idle_replica(lambda strategy, run, step, batch: run(step))
    assert np.isnan(written).all() and np.isnan(finite)
