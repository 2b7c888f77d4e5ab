"""Steps with compression, and what NumPy says that they should do. Any number of replicas."""

import math

import keras
import numpy as np
import tensorflow as tf
import twins

import tf_sparse
from tf_sparse.distribute import Float16, Threshold, TopK

SHAPES = [(4, 5), (3,), ()]
STEPS = 5
MODES = {
    "top": TopK(0.15),
    "forgetful": TopK(0.15, error_feedback=False),
    "threshold": Threshold(6),
    "everything": TopK(1.0),
    "zero": Threshold(0),
    "half": Float16(),
}


def gradients(replica, step):
    """Small integers, so that there are ties and sums are exact. Some are all zeros."""
    random = np.random.default_rng([replica, step])
    silent = step == 0 or (step, replica) == (1, 1)
    return [np.float32(random.integers(-9, 10, shape) * (not silent)) for shape in SHAPES]


def is_sent(mode, total):
    compression, magnitudes = MODES[mode], np.abs(total).ravel()
    if isinstance(compression, TopK):
        ranks = np.argsort(np.argsort(-magnitudes, kind="stable"))
        return (ranks < math.ceil(round(compression.fraction * total.size, 9))).reshape(total.shape)
    return np.abs(total) >= getattr(compression, "magnitude", 0)


def expected(mode, replicas):
    """After each step, the sum of all that was sent; and each replica's residuals at the end."""
    sent, trail = [np.zeros(shape) for shape in SHAPES], []
    kept = [[np.zeros(shape) for shape in SHAPES] for _ in range(replicas)]
    for step in range(STEPS):
        for replica, residuals in enumerate(kept):
            for i, gradient in enumerate(gradients(replica, step)):
                total = gradient + residuals[i]
                sent[i] = sent[i] + total * is_sent(mode, total)
                residuals[i] = total * ~is_sent(mode, total) * (mode != "forgetful")
        trail.append(list(sent))
    return trail, kept


class Run:
    """SGD with a rate of 1 from zeros, so that a weight is minus the sum of what has arrived."""

    def __init__(self, strategy, compression, wrap=lambda optimizer: optimizer):
        self.strategy = strategy or tf.distribute.get_strategy()
        with self.strategy.scope():
            self.model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
            self.weights = [self.model.add_weight(shape, "zeros") for shape in SHAPES]
            self.optimizer = tf_sparse.SparseSGD(1.0, compression=compression)
            self.model.compile(wrap(self.optimizer))
            self.model.optimizer.build(self.weights)
        self._step = tf.function(self.eager_step)

    def eager_step(self, grads):
        self.strategy.run(lambda part: self.model.optimizer.apply(part, self.weights), (grads,))

    def step(self, of_replica, eagerly=False):
        grads = self.strategy.experimental_distribute_values_from_function(
            lambda context: list(map(tf.constant, of_replica(context.replica_id_in_sync_group)))
        )
        (self.eager_step if eagerly else self._step)(grads)
        return self.arrived()

    def _local(self, variables):
        copies = (self.strategy.experimental_local_results(v.value) for v in variables)
        return [[copy.numpy() for copy in of_replica] for of_replica in zip(*copies, strict=True)]

    def arrived(self):
        """For each replica of this process."""
        return [[0 - weight for weight in weights] for weights in self._local(self.weights)]

    def residuals(self):
        return self._local(self.optimizer.variables[2:])


def trajectory(strategy, mode):
    run = Run(strategy, MODES[mode])
    trail = [run.step(lambda r, s=s: gradients(r, s), eagerly=s == 2) for s in range(STEPS)]
    return trail, run.residuals()


def assert_as_expected(mode, processes, replicas):
    """`processes` has what `trajectory` returned in each."""
    trail, kept = expected(mode, replicas)
    for found_trail, _ in processes:
        for copies, sent in zip(found_trail, trail, strict=True):
            for arrived in copies:
                twins.assert_alike(arrived, sent, 0)
    residuals = [of_replica for _, local in processes for of_replica in local]
    if mode in ("forgetful", "half"):
        assert not residuals
    else:
        for of_replica, reference in zip(residuals, kept, strict=True):
            twins.assert_alike(of_replica, reference, 0)

    total = sum(gradients(replica, step)[0] for replica in range(replicas) for step in range(STEPS))
    arrived = processes[0][0][-1][0][0]
    assert np.array_equal(arrived, total) == (mode in ("everything", "zero", "half"))
    if residuals:
        np.testing.assert_equal(arrived + sum(of_replica[0] for of_replica in residuals), total)


def poisoned(strategy, mode):
    """The last replica has more NaNs than TopK sends. Without loss scaling, and with it."""

    def of_replica(replica):
        arrays = gradients(replica, 3)
        if replica == strategy.num_replicas_in_sync - 1:
            arrays[0][2:] = np.nan
        return arrays

    plain = Run(strategy, MODES[mode])
    scaled = Run(strategy, MODES[mode], tf_sparse.LossScaleOptimizer)
    arrived = [run.step(of_replica) for run in (plain, scaled)]
    scale = scaled.model.optimizer.dynamic_scale.numpy()
    return *arrived, plain.residuals() + scaled.residuals(), scale


def assert_poison_is_seen_and_not_kept(outcome):
    plain, scaled, residuals, scale = outcome
    assert all(np.isnan(weights[0]).any() and np.isfinite(weights[1]).all() for weights in plain)
    assert not any(np.any(weight) for weights in scaled for weight in weights) and scale == 2**14
    assert all(np.isfinite(residual).all() for kept in residuals for residual in kept)


def rows_on_the_wire(strategy, wire_dtype):
    """Every replica reads and updates every row, whose magnitudes float16 could not hold."""
    with strategy.scope():
        layer = tf_sparse.DistEmbedding(6, 3, weights=WIDE_RANGE, wire_dtype=wire_dtype)
        optimizer = tf_sparse.SparseSGD(1.0)

    def step():
        with tf.GradientTape() as tape:
            found = layer(tf.range(6))
            loss = tf.reduce_sum(found * WIDE_RANGE[::-1])
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        return found

    (found, *_) = strategy.experimental_local_results(tf.function(strategy.run)(step))
    return found.numpy(), layer.get_table()


WIDE_RANGE = np.float32(np.outer([1e-12, 1e-6, 1, 3, 1e6, 1e12], [1.2345678, -0.7654321, 0.3]))


def assert_rounded(outcome, wire_dtype, replicas):
    bits = {"float16": 11, "bfloat16": 8}[wire_dtype]
    mantissas, exponents = np.frexp(np.float64(WIDE_RANGE))
    rounded = np.ldexp(np.round(mantissas * 2**bits) / 2**bits, exponents)
    np.testing.assert_array_equal(outcome[0], rounded)
    np.testing.assert_allclose(outcome[1], WIDE_RANGE - replicas * rounded[::-1], rtol=5e-7)
