import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_refused_whole, slices, stepper

from tf_sparse import DistEmbedding, SparseAdagrad, SparseAdam, SparseSGD


def snapshot(optimizer, variables):
    return [v.numpy().tolist() for v in (*variables, *optimizer.variables)]


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2, "use_ema": True}])
def test_bad_id_leaves_every_variable_and_the_step_count(mode, dtype, others, options):
    variables = [tf.Variable([1.0])] * others + [tf.Variable(tf.ones([4, 2], dtype), name="items")]
    optimizer = SparseAdam(**options)
    optimizer.build(variables)
    before = snapshot(optimizer, variables)
    step = stepper(optimizer, variables, mode)
    for bad in (-1, 4, 2**40):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"items'?: id {bad} .*\[0, 4\)"):
            step([tf.ones([1])] * others + [slices([0, bad], np.ones((2, 2)), dtype)])
    assert snapshot(optimizer, variables) == before


def test_bad_id_writes_nothing_under_xla():
    table = tf.Variable(tf.zeros([4, 1]))
    stepper(SparseSGD(1.0), [table], "xla")([slices([-1, 1, 4, 2**40, 2**32 + 2], np.ones((5, 1)))])
    np.testing.assert_array_equal(table[:, 0], [0, -1, 0, 0])


MISFITS = [
    (lambda: ([0, 1], np.ones((3, 2))), "one row for each id"),
    (lambda: ([0, 1], np.ones((2, 1))), "does not fit"),
    (lambda: ([0, 1], np.ones(2)), "does not fit"),
    (lambda: ([0], np.float64(1)), "one row for each id|is a scalar"),
    (lambda: ([[0, 1]], np.ones((2, 2))), "must be a vector|one row for each id"),
    (lambda: (None, np.ones((1, 2))), "does not fit"),
    (lambda: (None, np.float64(1)), "does not fit"),
]


@pytest.mark.parametrize("known_shapes", [True, False])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(("make", "message"), MISFITS)
def test_gradient_that_does_not_fit(make, message, dtype, known_shapes):
    table = tf.Variable(tf.ones([4, 2], dtype))
    optimizer = SparseAdagrad()
    optimizer.build([table])
    ids, values = make()

    def step(given_ids, values):
        optimizer.apply([values if ids is None else tf.IndexedSlices(values, given_ids)])

    if not known_shapes:
        step = tf.function(step, [tf.TensorSpec(None, tf.int32), tf.TensorSpec(None, dtype)])
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        step(tf.constant(ids or 0), tf.constant(values, dtype))
    np.testing.assert_array_equal(table, 1)
    assert int(optimizer.iterations) == 0


def test_wrong_dtypes_counts_and_variables():
    table, scalar = tf.Variable(tf.ones([4, 2])), tf.Variable(1.0)
    optimizer = SparseSGD()
    optimizer.build([table, scalar])
    for gradients, variables, message in [
        ([tf.IndexedSlices(tf.ones([1, 2]), tf.ones([1]))], [table], "integer dtype"),
        ([tf.ones([4, 2], tf.int32)], [table], "float dtype"),
        ([slices([0], [1.0])], [scalar], "is a scalar"),
        ([tf.ones([4, 2])], None, "1 gradients for 2 variables"),
        ([tf.ones([])], [tf.Variable(1.0)], "Unknown variable"),
        ([tf.ones([])] * 2, [scalar] * 2, "passed twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply(gradients, variables)
    assert (table.numpy().min(), scalar.numpy()) == (1, 1)


def test_schedule_that_returns_a_vector():
    table = tf.Variable(tf.ones([4, 2], tf.float64))
    with pytest.raises(ValueError, match="`learning_rate` must be a scalar"):
        SparseSGD(lambda: tf.ones([2])).apply([tf.ones([4, 2], tf.float64)], [table])


def test_some_shards_without_the_others():
    layer = DistEmbedding(4, 1, num_shards=2)
    layer.build(None)
    with pytest.raises(ValueError, match="must train them all"):
        SparseSGD().build(layer.weights[1:])


@pytest.mark.parametrize(
    ("optimizer", "name", "value"),
    [
        (SparseAdam, "learning_rate", [0.1, 0.2]),
        (SparseAdam, "learning_rate", float("nan")),
        (SparseAdam, "beta_1", 1.0),
        (SparseAdam, "beta_2", -0.1),
        (SparseAdam, "epsilon", "1e-7"),
        (SparseAdam, "bias_correction", "row"),
        (SparseAdam, "weight_decay", [0.1]),
        (SparseAdam, "clipvalue", -1.0),
        (SparseAdam, "loss_scale_factor", 0.0),
        (SparseAdagrad, "initial_accumulator_value", -1),
        (SparseAdagrad, "duplicates", "max"),
        (SparseSGD, "momentum", 1.5),
        (SparseSGD, "l2", np.ones(2)),
    ],
)
def test_bad_argument(optimizer, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        optimizer(**{name: value})


@pytest.mark.parametrize("options", [{}, {"clipvalue": 3}, {"gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_shape_known_only_at_run_time_is_checked_before_any_write(options, dtype):
    optimizer = SparseSGD(1.0, **options)
    variables = [tf.Variable(tf.zeros(shape, dtype)) for shape in ([2], [2], [3, 2])]
    optimizer.build(variables)

    @tf.function(input_signature=[tf.TensorSpec([None], dtype), tf.TensorSpec([None, None], dtype)])
    def step(dense, rows):
        optimizer.apply([tf.ones(2, dtype), dense, tf.IndexedSlices(rows, [1])], variables)

    for shapes in ([3], [1, 2]), ([2], [1, 3]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit"):
            step(*(tf.ones(shape, dtype) for shape in shapes))
    assert not any(np.any(variable.numpy()) for variable in [*variables, *optimizer.variables[2:]])


@pytest.mark.parametrize("fault", ["short gradient", "bad id"])
@pytest.mark.parametrize(
    "options", [{}, {"combiner": "sum"}, {"num_shards": 2, "table_dtype": "bfloat16"}], ids=str
)
def test_a_gradient_that_is_not_checked_again_writes_nothing_if_its_step_fails(fault, options):
    assert_refused_whole(fault, options, "graph")
