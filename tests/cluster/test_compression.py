"""Compression within one process. transport/test_multi_worker.py runs it across processes."""

import collection_twins
import compressed
import keras
import numpy as np
import pytest
import tensorflow as tf
import twins
from compressed import MODES, Run, gradients
from helpers import assert_same_weights, fit, mirrored, small_model

import tf_sparse
from tf_sparse.distribute import Float16, Threshold, TopK


@pytest.mark.parametrize("mode", MODES)
def test_steps_match_numpy(mode):
    compressed.assert_as_expected(mode, [compressed.trajectory(mirrored(3), mode)], 3)


@pytest.mark.parametrize("mode", ["top", "threshold", "half"])
def test_nan(mode):
    compressed.assert_poison_is_seen_and_not_kept(compressed.poisoned(mirrored(2), mode))


def test_float16_rounds_but_neither_overflows_nor_underflows():
    given = [
        np.full(s, v, "float32") for s, v in zip(compressed.SHAPES, (6e4, 1e-20, 1e30), strict=True)
    ]
    given[0][0] = 1 + 2**-14
    (arrived, *_) = Run(mirrored(3), Float16()).step(lambda _: given)
    for total, one in zip(arrived, given, strict=True):
        np.testing.assert_allclose(total, 3 * one, rtol=2**-10)
    assert arrived[0][0, 0] == 3


@pytest.mark.parametrize("wire_dtype", ["float16", "bfloat16"])
def test_rows_are_rounded_once_each_way(wire_dtype):
    compressed.assert_rounded(compressed.rows_on_the_wire(mirrored(3), wire_dtype), wire_dtype, 3)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.only_in_ci
def test_a_collection_on_the_wire_stays_near_its_twin():
    model = collection_twins.build("adagrad", mirrored(2), wire_dtype="float16")
    collection_twins.fit(model, 2)
    outcome, twin = collection_twins.outcome(model), collection_twins.separate("adagrad", 2)
    twins.assert_alike(outcome, twin, 2e-3)
    assert np.abs(outcome[0] - twin[0]).max() > 1e-6


@pytest.mark.parametrize(
    ("compression", "collectives"), [(None, 2), (Float16(), 4), (TopK(0.5), 0)]
)
def test_many_weights_of_two_dtypes_travel_in_a_few_buffers(compression, collectives):
    strategy = mirrored(2)
    with strategy.scope():
        weights = [keras.Variable(np.zeros(2), dtype=d) for d in ["float32", "float64"] * 6]
        optimizer = tf_sparse.SparseSGD(1.0, compression=compression)

    def step():
        optimizer.apply([tf.constant([0, 3], w.dtype) for w in weights], weights)

    function = tf.function(lambda: strategy.run(step)).get_concrete_function()
    function()
    assert [weight.numpy().tolist() for weight in weights] == [[0, -6]] * 12
    types = [op.type for op in function.graph.get_operations()]
    assert types.count("CollectiveReduceV2") == 2 * collectives  # each replica has one op


def test_threshold_judges_the_unscaled_gradient_and_slices_are_sent_whole():
    strategy = mirrored(2)
    with strategy.scope():
        dense, table = tf.Variable([0.0, 0.0]), tf.Variable([[0.0], [0.0]])
        optimizer = tf_sparse.SparseSGD(1.0, compression=Threshold(2), loss_scale_factor=8.0)
    given = [tf.constant([8.0, 16.0]), tf.IndexedSlices(tf.constant([[8.0]]), tf.constant([1]))]
    tf.function(lambda: strategy.run(lambda: optimizer.apply(given, [dense, table])))()
    assert (dense.numpy().tolist(), table.numpy().tolist()) == ([0, -4], [[0], [-2]])


def test_top_k_counts_in_decimals():
    assert [len(TopK(f).choose(tf.ones(100), 1)) for f in (0.07, 0.071, 1e-9)] == [7, 8, 1]


def test_residuals_resume_exactly_and_their_sum_survives_anywhere(tmp_path):
    def fresh(count, compression=MODES["top"]):
        return Run(mirrored(count) if count else None, compression)

    run = fresh(2)
    run.step(lambda replica: gradients(replica, 3))
    total = [sum(parts) for parts in zip(*run.residuals(), strict=True)]
    assert np.any(total[0])
    tf_sparse.save_checkpoint(run.model, tmp_path / "checkpoint")
    run.model.save_weights(tmp_path / "model.weights.h5")

    for count in (2, None, 3):
        other = fresh(count)
        tf_sparse.load_checkpoint(other.model, tmp_path / "checkpoint")
        if count == 2:
            np.testing.assert_equal(other.residuals(), run.residuals())
        twins.assert_alike(map(sum, zip(*other.residuals(), strict=True)), total)
        tf_sparse.save_checkpoint(other.model, tmp_path / "checkpoint")
    other = fresh(3)
    other.model.load_weights(tmp_path / "model.weights.h5")
    twins.assert_alike(map(sum, zip(*other.residuals(), strict=True)), total)

    # A run may take compression up, but dropping it would lose gradients.
    plain = fresh(None, None)
    with pytest.raises(ValueError, match="_remainder' is not among the model's arrays"):
        tf_sparse.load_checkpoint(plain.model, tmp_path / "checkpoint")
    plain.step(lambda replica: gradients(replica, 4))
    tf_sparse.save_checkpoint(plain.model, tmp_path / "plain")
    tf_sparse.load_checkpoint(other.model, tmp_path / "plain")
    np.testing.assert_equal(other.arrived()[0], plain.arrived()[0])
    assert not any(np.any(residual) for parts in other.residuals() for residual in parts)


@pytest.mark.parametrize("compression", [Float16(), TopK(0.1, False), Threshold(0.5)])
def test_without_a_strategy_nothing_changes_and_all_is_saved(tmp_path, compression):
    model = small_model(tf_sparse.SparseAdam(0.1, compression=compression), wire_dtype=tf.bfloat16)
    twin = small_model(tf_sparse.SparseAdam(0.1))
    fit(model), fit(twin)
    assert_same_weights(model, twin)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.compression == compression
    assert loaded.get_layer("table").wire_dtype == "bfloat16"


def test_a_collection_keeps_its_wire_dtype():
    tables = {"a": tf_sparse.Table(2, 2)}
    layer = tf_sparse.DistEmbeddingCollection(tables, wire_dtype="float16")
    assert type(layer).from_config(layer.get_config()).wire_dtype == "float16"


def test_central_storage_says_that_it_does_not_compress():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:2")
    with pytest.warns(UserWarning, match="`compression` has an effect only"):
        run = Run(strategy, TopK(0.1))
    np.testing.assert_equal(run.step(lambda _: gradients(0, 3))[0][0], 2 * gradients(0, 3)[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *(
            (lambda f=f: TopK(f), r"`fraction` .* \(0, 1\]")
            for f in (0, -0.1, 1.01, np.nan, "1", True)
        ),
        *((lambda m=m: Threshold(m), "`magnitude` must be") for m in (-1e-9, np.nan, None)),
        (lambda: tf_sparse.SparseSGD(compression="float16"), "`compression` must be"),
        (lambda: tf_sparse.SparseSGD(compression=Float16), "`compression` must be"),
        (lambda: tf_sparse.DistEmbedding(2, 2, wire_dtype="int8"), "`wire_dtype` must be one of"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
