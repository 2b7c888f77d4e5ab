"""`push`, with exact weights. parameter_server/test_trainer.py runs this as the chief."""

import compressed
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import slices
from sampling import EVERY_CASE

import tf_sparse
from tf_sparse.distribute import ParameterServerTrainer
from tf_sparse.optimizers.state import state_of


class Plain(keras.Model):
    """Two shards of three rows, a vector and a scalar. All start at zero."""

    def __init__(self):
        super().__init__()
        self.table = tf_sparse.DistEmbedding(6, 2, "zeros", name="table")
        self.vector = self.add_weight((2,), "zeros", name="vector")
        self.scalar = self.add_weight((), "zeros", name="scalar")

    def call(self, ids):
        return tf.reduce_sum(self.table(ids) + self.vector) + self.scalar

    def state(self):
        return self.table.get_table()[:, 0].tolist(), self.vector.numpy().tolist()


def trainer_of(cluster, optimizer=lambda: tf_sparse.SparseSGD(1.0), **rules):
    with cluster.strategy.scope():
        model = Plain()
        model(tf.constant([0]))
        model.compile(optimizer())
    return ParameterServerTrainer(model, cluster.strategy, **rules), model


def gradients(even=(), odd=(), vector=None, scalar=None, size=1.0):
    """`even` and `odd` number the rows of the two shards."""
    rows = [slices(ids, np.full((len(ids), 2), size)) if ids else None for ids in (even, odd)]
    return [vector, scalar, *rows]


def test_places(cluster):
    trainer, model = trainer_of(cluster, tf_sparse.SparseAdam)
    tasks = [tf.DeviceSpec.from_string(weight.value.device).task for weight in model.weights]
    assert sorted(tasks[:2]) == tasks[2:] == [0, 1]
    for weight in model.weights:
        (target,) = state_of(model.optimizer).targets[model.optimizer.variable_key(weight)]
        assert [state.device for state in target.states] == [weight.value.device] * 2
        assert weight.value.device.startswith("/job:ps")
    assert trainer.version == 0


def test_asynchronous_pushes_are_modulated_and_limited(cluster):
    trainer, model = trainer_of(cluster, max_staleness=4, staleness_modulation=True)
    push = gradients([0, 0], [2], [3.0, 6.0], size=3.0)
    answers = [trainer.push(push, 0) for _ in range(6)]
    assert answers == [(True, 1), (True, 2), (True, 3), (True, 4), (True, 5), (False, 5)]
    total = 3 * (1 + 1 + 1 / 2 + 1 / 3 + 1 / 4)
    assert model.state() == ([-2 * total, 0, 0, 0, 0, -total], [-total, -2 * total])
    assert list(model.table.weights[0].storage.optimizers) == [model.optimizer]


def test_pushes_without_a_limit_are_modulated_and_follow_the_schedule(cluster):
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([1], [1.0, 6.0])
    trainer, model = trainer_of(
        cluster, lambda: tf_sparse.SparseSGD(schedule), staleness_modulation=True
    )
    assert [trainer.push(gradients([0], [2]), 0) for _ in range(4)] == [
        (True, n) for n in (1, 2, 3, 4)
    ]
    total = 1 + 1 + 6 / 2 + 6 / 3
    assert model.state() == ([-total, 0, 0, 0, 0, -total], [0, 0])


@pytest.mark.parametrize(("reduction", "rows"), [("mean", 1), ("sum", 2)])
def test_synchronous_pushes(cluster, reduction, rows):
    trainer, model = trainer_of(cluster, grads_to_wait=2, sparse_reduction=reduction)
    assert trainer.push(gradients([0, 1], [0], [2.0, 4.0], 8.0), 0) == (True, 0)
    assert model.state() == ([0] * 6, [0, 0])
    second = gradients([1, 1], (), [4.0, 0.0], 2.0)
    assert [trainer.push(second, 0) for _ in range(2)] == [(True, 1), (False, 1)]
    assert model.state() == ([-0.5 * rows, -0.5 * rows, -1.5 * rows, 0, 0, 0], [-3, -2])
    assert model.scalar.numpy() == -5

    # Nothing is left of the earlier pushes, and the last need not have what the first has.
    assert trainer.push(second, 1) == (True, 1)
    assert trainer.push(gradients(odd=[2]), 1) == (True, 2)
    assert model.state() == ([-0.5 * rows, -0.5 * rows, -2.5 * rows, 0, 0, -0.5 * rows], [-5, -2])


def test_waiting_pushes_reach_their_own_update_and_no_loaded_weights(cluster, tmp_path):
    trainer, model = trainer_of(cluster, grads_to_wait=2)
    tf_sparse.save_checkpoint(model, tmp_path)
    full, bare = gradients([0], [0], [2.0, 2.0], 8.0), gradients([2], size=0.0)
    assert [trainer.push(push, 0) for push in (full, bare)][-1] == (True, 1)
    assert model.scalar.numpy() == -4
    assert trainer.push(full, 1) == (True, 1)
    tf_sparse.load_checkpoint(model, tmp_path)
    assert [trainer.push(bare, 0) for _ in range(2)] == [(True, 0), (True, 1)]
    assert (model.state(), model.scalar.numpy()) == (([0] * 6, [0, 0]), 0)


def test_synchronous_pushes_may_be_allowed_some_staleness(cluster):
    trainer, _ = trainer_of(cluster, grads_to_wait=2, max_staleness=1)
    answers = [trainer.push(gradients([0]), 0) for _ in range(5)]
    assert answers == [(True, 0), (True, 1), (True, 1), (True, 2), (False, 2)]


@pytest.mark.parametrize("rules", [{}, {"max_staleness": 5}, {"grads_to_wait": 2}], ids=str)
def test_a_push_with_nan_is_accepted_counted_and_left_out(cluster, rules):
    trainer, model = trainer_of(
        cluster, lambda: tf_sparse.SparseSGD(1.0, skip_non_finite=True), **rules
    )
    good, steps = gradients([0], [1], [1.0, 1.0]), 2 // rules.get("grads_to_wait", 1)
    trainer.push(good, 0)
    for bad in gradients([0], [1], [1.0, np.nan]), gradients([0], [1], [1.0, 1.0], size=np.inf):
        assert trainer.push(bad, 0) == (True, steps - 1)
    assert trainer.push(good, 0) == (True, steps)
    assert model.state() == ([-steps, 0, 0, -steps, 0, 0], [-steps, -steps])
    assert model.optimizer.skipped_steps == 2


@pytest.mark.parametrize("grads_to_wait", [1, 2])
def test_a_bad_push_changes_nothing_anywhere(cluster, grads_to_wait):
    trainer, model = trainer_of(cluster, grads_to_wait=grads_to_wait)
    good = gradients([0], [1], [1.0, 1.0])
    wide = [*good[:3], slices([0], [[1.0, 1.0, 1.0]])]
    for bad, version, message in [
        (gradients([0], [3], [1.0, 1.0]), 0, r"table.*id 3 .* outside \[0, 3\)"),
        (gradients([-1], [1], [1.0, 1.0]), 0, "table.*id -1"),
        (gradients([0], [1], [1.0, 1.0, 1.0]), 0, "vector.*does not fit"),
        (wide, 0, "table.*does not fit"),
        (good[1:], 0, "3 gradients for 4 variables"),
        (good, 7, "version 7, but the servers are at 0"),
        (good, 0.5, "`version` must be an integer"),
    ]:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
            trainer.push(bad, version)
        assert (trainer.version, model.state()) == (0, ([0] * 6, [0, 0]))

    # Here the shapes are known only when the step runs.
    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None, None])])
    def step(vector, rows):
        return trainer.push([vector, None, good[2], tf.IndexedSlices(rows, [1])], 0)

    coordinator = tf.distribute.coordinator.ClusterCoordinator(cluster.strategy)
    for shapes in ([3], [1, 2]), ([2], [1, 3]), ([2], [2, 2]):
        coordinator.schedule(step, tuple(map(tf.ones, shapes)))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"does not fit|one row for each"):
            coordinator.join()
        assert (trainer.version, model.state()) == (0, ([0] * 6, [0, 0]))
    assert [trainer.push(good, 0) for _ in range(grads_to_wait)][-1] == (True, 1)
    assert model.state() == ([-1, 0, 0, -1, 0, 0], [-1, -1])


@pytest.mark.parametrize("constraint", [None, keras.constraints.NonNeg()], ids=["free", "in turn"])
def test_concurrent_pushes_add_up(cluster, constraint):
    """The constraint reads and writes outside the update's own op, and so needs the lock."""
    count = 1000 if EVERY_CASE else 100
    _, model = trainer_of(cluster)
    model.vector.constraint = constraint
    with cluster.strategy.scope():
        model.compile(tf_sparse.SparseSGD(1.0))
    trainer = ParameterServerTrainer(model, cluster.strategy)

    @tf.function
    def step():
        version = trainer.version
        with tf.GradientTape() as tape:
            loss = -model(tf.constant([0, 5, 0, 3]))
        return version, *trainer.push(tape.gradient(loss, model.trainable_weights), version)

    coordinator = tf.distribute.coordinator.ClusterCoordinator(cluster.strategy)
    answers = coordinator.fetch([coordinator.schedule(step) for _ in range(count)])
    read, accepted, versions = np.transpose(answers)
    assert accepted.all() and sorted(versions) == list(range(1, count + 1))
    assert np.any(versions - read > 1), "no two pushes overlapped"
    assert model.state() == ([2 * count, 0, 0, count, 0, count], [4 * count] * 2)
    assert (trainer.version, model.scalar.numpy()) == (count, count)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_wire_dtype(cluster, dtype):
    with cluster.strategy.scope():
        layer = tf_sparse.DistEmbedding(6, 3, weights=compressed.WIDE_RANGE, wire_dtype=dtype)
        model = keras.Sequential([keras.Input((), dtype="int32"), layer])
        model.compile(tf_sparse.SparseSGD(1.0))
    with tf.GradientTape() as tape:
        found = model(tf.range(6))
        loss = tf.reduce_sum(found * compressed.WIDE_RANGE[::-1])
    trainer = ParameterServerTrainer(model, cluster.strategy)
    assert trainer.push(tape.gradient(loss, model.trainable_weights), 0) == (True, 1)
    compressed.assert_rounded((found.numpy(), layer.get_table()), dtype, 1)


def test_a_push_warns_of_a_constraint_that_costs_the_whole_table(cluster):
    with cluster.strategy.scope():
        layer = tf_sparse.DistEmbedding(6, 2, embeddings_constraint=lambda rows: rows, num_shards=1)
        model = keras.Sequential([keras.Input((), dtype="int32"), layer])
        model.compile(tf_sparse.SparseSGD(1.0))
    trainer = ParameterServerTrainer(model, cluster.strategy)
    with pytest.warns(UserWarning, match="may look across rows"):
        assert trainer.push([slices([0], [[1.0, 1.0]])], 0) == (True, 1)


def test_refusals(cluster):
    strategy = cluster.strategy
    trainer, model = trainer_of(cluster)
    for action in (
        lambda: model.fit(np.zeros(4, "int64")),
        lambda: model.optimizer.apply(gradients([0]), model.trainable_weights),
    ):
        with pytest.raises(ValueError, match="ParameterServerTrainer"):
            action()
    with pytest.raises(ValueError, match=r"SparseAdagrad or SparseSGD.*Received: Adam"):
        trainer_of(cluster, keras.optimizers.Adam)
    with pytest.raises(ValueError, match=r"`grads_to_wait`.*in place of"):
        trainer_of(cluster, lambda: tf_sparse.SparseSGD(gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="`staleness_modulation` does not work with SparseFtrl"):
        trainer_of(cluster, tf_sparse.SparseFtrl, staleness_modulation=True)
    outside = Plain()
    outside.compile(tf_sparse.SparseSGD())
    with pytest.raises(ValueError, match=r"in `strategy.scope\(\)`"):
        ParameterServerTrainer(outside, strategy)
    with pytest.raises(ValueError, match="`steps_per_epoch` must be a positive integer"):
        trainer.fit(lambda: tf.data.Dataset.range(3))
    with pytest.raises(TypeError, match="`dataset_fn` must be a function"):
        trainer.fit(tf.data.Dataset.range(3), 1, 1)
