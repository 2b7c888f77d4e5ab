"""`skip_non_finite`, against twins that never saw the bad batches."""

from functools import partial
from itertools import product

import bad_batches
import clusters
import keras
import numpy as np
import pytest
import tensorflow as tf
from bad_batches import assert_as_if_never_seen, run_and_twin
from helpers import (
    OPTIMIZERS,
    fit,
    mirrored,
    noted_graphs,
    ops_of_fit,
    slices,
    small_model,
    stepper,
)
from sampling import EVERY_CASE

import tf_sparse
from tf_sparse import LossScaleOptimizer, SparseAdagrad, SparseAdam, SparseFtrl, SparseSGD
from tf_sparse.distribute import Float16, TopK

pytestmark = pytest.mark.filterwarnings("ignore:Optimizer .* skipped a step")

WITH_ALL_STATE = partial(
    SparseAdam,
    0.1,
    use_ema=True,
    gradient_accumulation_steps=2,
    global_clipnorm=1.0,
    compression=TopK(0.5),
)
CASES = {
    "all state": WITH_ALL_STATE,
    "schedule": partial(SparseAdagrad, keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)),
    "overwritten": partial(SparseFtrl, 0.1, use_ema=True, ema_overwrite_frequency=2),
    "half": partial(SparseSGD, 0.1, 0.5, clipvalue=0.1, compression=Float16()),
    "loss scale": lambda **options: LossScaleOptimizer(SparseSGD(0.1, 0.5, **options)),
}


@pytest.mark.parametrize(
    ("case", "replicas"), [*product(CASES, (1, 2))] if EVERY_CASE else [("loss scale", 1)]
)
def test_fit_goes_on_as_if_the_bad_batches_had_never_come(case, replicas):
    assert_as_if_never_seen(*run_and_twin(CASES[case], mirrored(2) if replicas > 1 else None))


def on_a_worker(strategy):
    """Also returns how many collectives were traced for the step, and for the twin's."""
    counts = []

    def counted_fit(model, batches):
        graphs = noted_graphs(model)
        bad_batches.fit(model, batches)
        whole = graphs[-1].as_graph_def()
        nodes = [*whole.node, *(node for f in whole.library.function for node in f.node_def)]
        counts.append(sum(node.op.startswith("Collective") for node in nodes))
        return model

    return run_and_twin(WITH_ALL_STATE, strategy, counted_fit), counts


def test_a_nan_on_one_of_two_workers_changes_nothing_on_either():
    for outcome, (collectives, of_twin) in clusters.on_workers(on_a_worker)[on_a_worker]:
        assert_as_if_never_seen(*outcome)
        assert collectives == of_twin > 0


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_loop_skips_nan_inf_and_sums_that_would_overflow(mode):
    variables = [tf.Variable(tf.zeros([3, 1])), tf.Variable(tf.zeros([], tf.float64))]
    optimizer = SparseSGD(1.0, skip_non_finite=True)
    step = stepper(optimizer, variables, mode)
    # The last is sound, though the squares of its numbers add up to more than a bad one's.
    pairs = [(np.nan, 1), (1, -np.inf), (3e38, 1), (1, 1e15), (2.0**49, 2.0**49)]
    for rows, scalar in pairs:
        step([slices([1, 1], [[rows], [rows]]), tf.constant(scalar, tf.float64)])
    assert (optimizer.skipped_steps, int(optimizer.iterations)) == (4, 1)
    assert variables[0].numpy().ravel().tolist() == [0, -(2.0**50), 0]
    assert variables[1].numpy() == -(2.0**49)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_only_the_first_skip_warns(mode):
    optimizer = SparseSGD(skip_non_finite=True, name="mine")
    step = stepper(optimizer, [tf.Variable(1.0)], mode)
    with pytest.warns(UserWarning, match="'mine' skipped a step.*skipped_steps") as caught:
        for _ in range(2):
            step([tf.constant(np.nan)])
    assert len(caught) == 1 and tf.function(lambda: optimizer.skipped_steps)() == 2


def test_a_gradient_that_reaches_no_row_costs_no_step():
    """A norm's gradient is NaN at zero, which a waiting key and a bag of padding read."""
    keys = tf_sparse.DynamicEmbedding(8, 2, "ones", min_count=2)
    bags = tf_sparse.DistEmbedding(4, 2, "ones", combiner="sum", mask_zero=True)
    keys.build(), bags.build()
    weights, optimizer = keys.weights + bags.weights, SparseSGD(1.0, skip_non_finite=True)

    @tf.function
    def step(factor):
        with tf.GradientTape() as tape:
            found = keys(tf.constant([7, 7])), factor * bags(tf.constant([[0], [1]]))
            loss = sum(tf.reduce_sum(tf.norm(rows, axis=1)) for rows in found)
        optimizer.apply(tape.gradient(loss, weights), weights)

    step(tf.constant(1.0))
    assert optimizer.skipped_steps == 0 and keys.keys().tolist() == [7]
    np.testing.assert_allclose(bags.get_table()[:2, 0], [1, 1 - 0.5**0.5], rtol=1e-6)
    step(tf.constant(np.nan))
    assert optimizer.skipped_steps == 1


def test_tables_are_judged_by_their_own_columns_of_a_concatenation():
    layers = [tf_sparse.DistEmbedding(2, 2, "zeros", combiner="sum") for _ in range(2)]
    for layer in layers:
        layer.build()
    weights, optimizer = [layer.weights[0] for layer in layers], SparseSGD(skip_non_finite=True)

    @tf.function
    def step(factors):
        with tf.GradientTape() as tape:
            found = [layer(tf.constant([[1]])) for layer in layers]
            loss = tf.concat([*found, tf.ones([1, 2])], 1) * factors
        optimizer.apply(tape.gradient(loss, weights), weights)

    counts = []
    for column in (1, 2, 4):  # the last is of no table
        step(tf.one_hot([column], 6, np.nan, 1.0))
        counts.append(optimizer.skipped_steps)
    assert counts == [1, 2, 2]


def test_a_score_is_judged_by_its_gradient_times_its_query():
    layer = tf_sparse.DistEmbedding(4, 2, "zeros")
    layer.build()
    optimizer = SparseSGD(1.0, skip_non_finite=True)

    @tf.function
    def step(query, factor):
        with tf.GradientTape() as tape:
            loss = factor * layer(tf.constant([[1]]), queries=tf.fill([1, 2], query))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    for pair in [(1.0, np.nan), (np.inf, 0.0), (1e10, 1e10), (2.0**70, 2.0**-70)]:
        step(*map(tf.constant, pair))
    assert optimizer.skipped_steps == 3 and layer.get_table()[:, 0].tolist() == [0, -1, 0, 0]


def test_the_check_copies_no_picked_rows():
    """It reads the gradients of the bags, of the kernel and of the bias, each once."""
    model = small_model(SparseSGD(skip_non_finite=True), combiner="sum", num_shards=2)
    ops = ops_of_fit(model, np.ones((4, 3), "int64"), np.ones((4, 1)))
    assert ops.count("L2Loss") == 3 and "TfSparseSpread" not in ops


@pytest.mark.parametrize("kind", OPTIMIZERS.values())
def test_the_option_is_in_the_config_only_when_it_is_on(kind):
    assert kind.from_config(kind(skip_non_finite=True).get_config()).skip_non_finite
    assert "skip_non_finite" not in kind().get_config() and kind().skipped_steps == 0


@pytest.mark.parametrize("was_on", [False, True])
def test_a_checkpoint_loads_when_the_option_is_turned_on_or_off(was_on, tmp_path):
    saved, loaded = (small_model(SparseAdam(skip_non_finite=on)) for on in (was_on, not was_on))
    saved.run_eagerly = True
    fit(saved, 1)
    tf_sparse.save_checkpoint(saved, tmp_path)
    tf_sparse.load_checkpoint(loaded, tmp_path)
    for pair in zip(saved.optimizer.variables, loaded.optimizer.variables, strict=True):
        np.testing.assert_array_equal(*(variable.numpy() for variable in pair))


def test_a_variable_that_is_overwritten_with_its_gradient_is_refused():
    scale = keras.Variable(1.0, name="scale")
    scale.overwrite_with_gradient = True
    with pytest.raises(ValueError, match=r"'scale'.*skip_non_finite"):
        SparseSGD(skip_non_finite=True).apply([tf.constant(np.nan)], [scale])
    assert scale.numpy() == 1
