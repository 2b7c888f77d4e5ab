import contextlib

import keras
import pytest
import tensorflow as tf
from helpers import mirrored, run_python

from tf_sparse.compat.tf import strategies

probes = pytest.mark.probes


@probes("is_default")
def test_the_default_strategy_is_the_one_outside_any_scope():
    default = tf.distribute.get_strategy()
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        assert strategies.is_default(default)
        assert not strategies.is_default(tf.distribute.get_strategy())


@probes("has_several_workers")
def test_the_replicas_of_one_process_are_one_worker():
    assert not strategies.has_several_workers(mirrored(2))


ABORTED = """
import threading
import tensorflow as tf
from tf_sparse.compat.tf.strategies import abort_collectives

def wait_for_a_partner(instance):
    try:
        tf.raw_ops.CollectiveReduceV2(
            input=[1.0], group_size=2, group_key=1, instance_key=instance, ordering_token=[],
            merge_op="Add", final_op="Id",
        )
    except tf.errors.DeadlineExceededError as error:
        print("raised", instance, "the reason" in error.message)

tf.constant(0)
waiting = threading.Thread(target=wait_for_a_partner, args=[1], daemon=True)
waiting.start()
waiting.join(0.3)
print("waits", waiting.is_alive())
abort_collectives("the reason")
waiting.join(60)
if not waiting.is_alive():
    wait_for_a_partner(2)
"""


@probes("abort_collectives")
def test_an_abort_ends_waiting_and_later_collectives():
    """This has a process to itself, because an abort cannot be undone."""
    output = run_python("-c", ABORTED)
    assert all(line in output for line in ("waits True", "raised 1 True", "raised 2 True")), output


@probes("cluster_of", "partitions_variables")
@pytest.mark.parametrize("shards", [None, 2])
def test_a_parameter_server_strategy_keeps_its_arguments(monkeypatch, shards):
    """The strategy is kept from connecting, so nothing listens at these addresses."""
    kind = tf.distribute.ParameterServerStrategy
    monkeypatch.setattr(kind, "_connect_to_cluster", lambda *args, **kwargs: None)
    cluster = tf.train.ClusterSpec({"ps": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, num_accelerators={"GPU": 0}
    )
    partitioner = shards and tf.distribute.experimental.partitioners.FixedShardsPartitioner(shards)
    strategy = kind(resolver, partitioner)
    assert strategies.cluster_of(strategy) == cluster
    assert strategies.partitions_variables(strategy) == bool(shards)
    assert strategy.cluster_resolver is None  # once it is not, `cluster_of` can go


@probes("schedule_within")
def test_a_coordinator_schedules_inside_the_first_guard_that_it_was_given(monkeypatch):
    """This one has no cluster. test_probes.py names the test that has."""
    kind, events = tf.distribute.coordinator.ClusterCoordinator, []
    kind = type("Unconnected", (kind,), {"__del__": lambda _: None})
    monkeypatch.setattr(kind, "schedule", lambda _, fn, args: events.append(fn(*args)) or "value")

    @contextlib.contextmanager
    def guard():
        events.append("enter")
        yield
        events.append("leave")

    coordinator = object.__new__(kind)
    for _ in range(2):
        strategies.schedule_within(coordinator, guard)
    assert coordinator.schedule(abs, args=(-1,)) == "value"
    assert events == ["enter", 1, "leave"] and "schedule" not in vars(object.__new__(kind))


@probes("set_length")
def test_a_distributed_dataset_reports_the_length_that_is_set():
    strategy, data = mirrored(2), tf.data.Dataset.range(4).batch(2)
    for distributed, count in [
        (strategy.experimental_distribute_dataset(data), 2),
        (strategy.distribute_datasets_from_function(lambda _: data), 1),
    ]:
        strategies.set_length(distributed, 5)
        assert distributed.cardinality == 5 and len(list(distributed)) == count


@probes("set_length_in_keras_loop")
@pytest.mark.parametrize(("length", "steps"), [(None, 2), (3, 3), (-2, 4)])
def test_every_epoch_takes_the_length_that_the_strategy_sets(length, steps):
    class Strategy(tf.distribute.OneDeviceStrategy):
        def experimental_distribute_dataset(self, dataset):
            if length is not None:
                strategies.set_length_in_keras_loop(length)
            return super().experimental_distribute_dataset(dataset.repeat(2))

    class Model(keras.Sequential):
        def train_step(self, data):
            taken.append(data)
            return {}

    taken = []
    strategies.set_length_in_keras_loop(1)  # which does nothing outside a loop
    with Strategy("CPU:0").scope():
        model = Model([keras.Input((1,)), keras.layers.Identity()])
        model.compile(run_eagerly=True)
    model.fit(tf.data.Dataset.from_tensor_slices([[[1.0]]] * 2), epochs=2, verbose=0, shuffle=False)
    assert len(taken) == 2 * steps
