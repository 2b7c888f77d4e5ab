"""The custom ops themselves: what they refuse, and how they share variables."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st

from tf_sparse.ops import _core
from tf_sparse.ops.library import kernels


def variable(shape=(4, 2), dtype=tf.float32):
    return tf.Variable(tf.ones(shape, dtype))


def adagrad_inputs(**changes):
    return {
        "variable": variable(),
        "states": [variable()],
        "gradient": tf.ones([2, 2]),
        "ids": tf.constant([0, 3], tf.int64),
        "learning_rate": np.float64(0.5),
        "gradient_scale": np.float64(1),
        "weight_decay": np.float64(0),
        "l2": np.float64(0),
        "hyperparameters": [np.float64(0), np.float64(0)],
        "rounding": [],
        "rule": "adagrad",
        "table": "items",
        **changes,
    }


def call(inputs):
    inputs = dict(inputs)
    inputs["variable"] = getattr(inputs["variable"], "handle", inputs["variable"])
    inputs["states"] = [getattr(state, "handle", state) for state in inputs["states"]]
    if inputs["ids"] is None:
        del inputs["ids"]
        return kernels.tf_sparse_apply_dense(**inputs)
    return kernels.tf_sparse_apply_rows(**inputs)


def assert_refused(inputs, error, message, run=call):
    with pytest.raises(error, match=message):
        run(inputs)
    for untouched in (inputs["variable"], *inputs["states"]):
        if isinstance(untouched, tf.Variable):
            np.testing.assert_array_equal(untouched.numpy(), 1)


PER_ROW = {"rule": "adam_per_row", "hyperparameters": [np.float64(0.5)] * 4}
MISFITS = [
    (lambda: {"gradient": tf.ones([3, 2])}, "3 rows for 2 ids"),
    (lambda: {"gradient": tf.ones([2, 3])}, r"shape \[2,3\] does not fit .* \[4,2\]"),
    (lambda: {"gradient": tf.ones([2, 2, 1])}, "does not fit"),
    (lambda: {"gradient": tf.ones([2])}, "does not fit"),
    (lambda: {"gradient": tf.ones([])}, "is a scalar"),
    (lambda: {"ids": None}, "does not fit"),
    (lambda: {"ids": tf.constant(1)}, "ids must be a vector"),
    (lambda: {"ids": tf.constant([[0, 1]])}, "ids must be a vector"),
    (lambda: {"variable": variable([]), "states": [variable([])]}, "variable is a scalar"),
    (
        lambda: {"variable": variable(dtype=tf.float64)},
        "variable must have dtype float, but has double",
    ),
    (lambda: {"states": [variable(dtype=tf.int64)]}, "state variable 0 must have dtype float"),
    (lambda: {"states": [variable([3, 2])]}, r"state variable 0 must have shape \[4,2\]"),
    (lambda: {"states": [variable([8])]}, "state variable 0 must have shape"),
    (lambda: {"states": []}, "takes 1 state variables"),
    (lambda: {**PER_ROW, "states": [variable(), variable(), variable([4])]}, "dtype int64"),
    (
        lambda: {**PER_ROW, "states": [variable(), variable(), variable([3], tf.int64)]},
        r"shape \[4\]",
    ),
    (lambda: {"learning_rate": np.ones(2)}, "learning_rate must be a scalar"),
    (lambda: {"l2": np.ones(0)}, "l2 must be a scalar"),
    (
        lambda: {"hyperparameters": [np.float64(0), np.ones([1])]},
        "hyperparameter 1 must be a scalar",
    ),
    (lambda: {"hyperparameters": []}, "2 hyperparameters"),
    (lambda: {"rule": "lion"}, "no update rule named 'lion'"),
]


@pytest.mark.parametrize(("changes", "message"), MISFITS)
def test_kernel_refuses(changes, message):
    assert_refused(
        adagrad_inputs(**changes()), tf.errors.InvalidArgumentError, "'items'.*" + message
    )


@pytest.mark.parametrize(("changes", "message"), MISFITS)
def test_shape_function_refuses(changes, message):
    def trace(inputs):
        tf.function(lambda: call(inputs), autograph=False).get_concrete_function()

    assert_refused(adagrad_inputs(**changes()), ValueError, message, trace)


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [
        (-1, tf.int32),
        (4, tf.int32),
        (-1, tf.int64),
        (4, tf.int64),
        (2**40, tf.int64),
        (2**32, tf.int64),
        (-(2**63), tf.int64),
    ],
)
def test_bad_id_after_many_good_ones_writes_nothing(bad, dtype):
    ids = tf.constant([1] * 50_000 + [bad], dtype)
    inputs = adagrad_inputs(ids=ids, gradient=tf.ones([50_001, 2]))
    message = rf"'items': id {bad} \(at position 50000\) is outside \[0, 4\)"
    assert_refused(inputs, tf.errors.InvalidArgumentError, message)


def test_table_without_rows_has_no_valid_id():
    inputs = adagrad_inputs(variable=variable([0, 2]), states=[variable([0, 2])])
    assert_refused(inputs, tf.errors.InvalidArgumentError, "id 0")


def test_aliased_state_is_refused():
    shared = variable()
    inputs = adagrad_inputs(variable=shared, states=[shared])
    assert_refused(inputs, tf.errors.InvalidArgumentError, "passed twice")


def test_uninitialised_state_is_refused():
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[4, 2], shared_name="never_assigned")
    message = "state variable 0 is uninitialised"
    assert_refused(adagrad_inputs(states=[handle]), tf.errors.FailedPreconditionError, message)


def test_resource_that_is_no_variable_is_refused():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    assert_refused(
        adagrad_inputs(states=[table.resource_handle]), tf.errors.OpError, "state variable 0"
    )


@pytest.mark.parametrize("ids", [None, [0, 1, 2, 3]])
def test_earlier_and_later_reads_keep_their_values(ids):
    ones = tf.ones([4, 2])  # both variables start on this one buffer
    inputs = adagrad_inputs(
        variable=tf.Variable(ones), states=[tf.Variable(ones)], ids=ids, gradient=ones * 2
    )
    call(inputs)
    between = inputs["variable"].read_value()
    call(inputs)
    np.testing.assert_array_equal(ones, 1)
    np.testing.assert_allclose(between, 1 - 1 / np.sqrt(5), rtol=1e-6)
    np.testing.assert_array_equal(inputs["states"][0], 9)


def test_concurrent_updates_lose_nothing_and_do_not_deadlock():
    a, b = variable([64, 32]), variable([64, 32])
    common = {
        "rule": "momentum",
        "hyperparameters": [np.float64(1)],
        "learning_rate": np.float64(0),
    }
    common |= {"ids": tf.range(64), "gradient": tf.zeros([64, 32])}
    still = variable([64, 32])
    # The first two lock the same pair in opposite orders and change nothing; the third adds 1.
    jobs = [
        adagrad_inputs(
            variable=a,
            states=[b],
            **{**common, "rule": "adagrad", "hyperparameters": [np.float64(0)] * 2},
        ),
        adagrad_inputs(
            variable=b,
            states=[a],
            **{**common, "rule": "adagrad", "hyperparameters": [np.float64(0)] * 2},
        ),
        adagrad_inputs(variable=a, states=[still], **common),
    ]

    def traced(job):
        """On a GPU, TensorFlow mixes up the host inputs of eager ops that run at once."""
        return tf.function(lambda: call(job) and None, autograph=False).get_concrete_function()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda function: function(), list(map(traced, jobs)) * 300))
    np.testing.assert_array_equal(a, 301)
    np.testing.assert_array_equal(b, 1)


@given(
    rows=st.integers(1, 70_000),
    width=st.integers(0, 40),
    count=st.integers(0, 20_000),
    skew=st.floats(1.01, 4),
    dtype=st.sampled_from([np.int32, np.int64]),
)
def test_every_occurrence_is_applied_once(rows, width, count, skew, dtype):
    random = np.random.default_rng(count)
    ids = (random.zipf(skew, count) % rows * 7919 % rows).astype(dtype)
    gradient = random.integers(-8, 9, (count, width)).astype(np.float32)
    table = variable([rows, width])
    sgd = {"rule": "sgd", "states": [], "hyperparameters": []}
    call(adagrad_inputs(variable=table, ids=ids, gradient=gradient, **sgd))
    expected = np.ones((rows, width))
    np.subtract.at(expected, ids, gradient / 2)
    np.testing.assert_array_equal(table, expected)


def spread(matrices, picks, scales=(), ids=None):
    picks = tf.constant(picks, tf.int32)
    with tf.device("CPU"):
        return kernels.tf_sparse_spread(
            matrices, picks if ids is None else ids, picks, tf.constant(scales, tf.float32)
        )


def address(tensor):
    return np.asarray(memoryview(tensor)).ctypes.data


@pytest.mark.parametrize(
    ("picks", "scales", "shared"),
    [
        ([0, 1, 2, 3, 4, 5], [], True),
        ([0, 1, 2, 3, 5, 4], [], False),
        ([0, 1, 2, 3, 4], [], False),
        ([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6], False),
    ],
    ids=["identity", "permuted", "too short", "scaled"],
)
@pytest.mark.parametrize("shape", [(6, 4), (2, 3, 4)])
def test_spread_copies_unless_it_picks_every_row_in_order(shape, picks, scales, shared):
    rows = np.arange(24, dtype=np.float32).reshape(6, 4)
    with tf.device("CPU"):
        matrix = tf.constant(rows.reshape(shape))
    values = spread([matrix], picks, scales)
    expected = rows[picks] * np.float32(scales or [1])[:, None]
    np.testing.assert_array_equal(values.numpy(), expected, strict=True)
    assert (address(values) == address(matrix)) == shared


def test_spread_with_picks_in_order_reads_and_checks_all_its_inputs():
    rows = tf.reshape(tf.range(6.0), [3, 2])
    np.testing.assert_array_equal(spread([rows[:1], rows[1:]], [0, 1, 2]), rows)
    assert spread([rows[:0]], []).shape == (0, 2)
    for message, refused in {
        "out of range": lambda: spread([rows], [0, 1, 2, 3]),
        "need a pick and a scale each": lambda: spread([rows], [0, 1, 2], ids=tf.range(2)),
        "one width above 0": lambda: spread([rows, tf.ones([1, 3])], [0, 1, 2]),
    }.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            refused()


BITS = """
import hashlib, sys, numpy as np, tensorflow as tf, tf_sparse
tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
random = np.random.default_rng(0)
table = tf.Variable(random.random((3000, 37), np.float32))
optimizer = tf_sparse.SparseAdam(0.1)
for scale in (1e-19, 1.0, 1e-3):  # the first makes denormals
    values = random.standard_normal((60_000, 37), np.float32) * np.float32(scale)
    optimizer.apply([tf.IndexedSlices(values, random.zipf(1.1, 60_000) % 3000)], [table])
    for variable in (table, *optimizer.variables):
        print("bits", hashlib.sha256(np.asarray(variable.numpy()).tobytes()).hexdigest())
"""


def test_same_bits_at_any_thread_count():
    one, seven = (
        [line for line in run_python("-c", BITS, n).splitlines() if line.startswith("bits")]
        for n in (1, 7)
    )
    assert len(one) == 15
    assert one == seven


def test_core_module_refuses_an_array_that_it_would_have_to_copy():
    with pytest.raises(ValueError, match="weights must be a contiguous float32 array"):
        _core.apply(
            "sgd",
            np.ones((2, 2)),
            [],
            np.ones((2, 2), "f"),
            None,
            hyperparameters=[],
            learning_rate=1,
        )
