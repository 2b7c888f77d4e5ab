import numpy as np
import pytest
import tensorflow as tf
from helpers import slices
from hypothesis import given
from hypothesis import strategies as st

from tf_sparse import deduplicate
from tf_sparse.ops.library import kernels

SOME_IDS = st.lists(
    st.integers(0, 5) | st.integers(0, 2**33) | st.integers(0, 2**63 - 1), max_size=40
)


def assert_merges(function, ids, values, dtype):
    merged = function(slices(ids, values, dtype))
    distinct, groups = np.unique(np.array(ids, np.int64), return_inverse=True)
    sums = np.zeros((len(distinct), *values.shape[1:]))
    np.add.at(sums, groups, values)
    assert merged.dtype == dtype
    np.testing.assert_array_equal(merged.indices, distinct)
    np.testing.assert_array_equal(np.asarray(merged.values, np.float64), sums, strict=True)


@given(
    ids=SOME_IDS,
    repeats=st.sampled_from([1, 3, 256, 257, 700]),
    row_shape=st.sampled_from([(), (0,), (1,), (19,), (2, 3)]),
    dtype=st.sampled_from([tf.float32, tf.float64]),
)
def test_matches_numpy(ids, repeats, row_shape, dtype):
    ids = ids * repeats
    values = np.random.default_rng(0).integers(-9, 10, (len(ids), *row_shape)).astype(float)
    assert_merges(deduplicate, ids, values, dtype)


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_inside_a_function(xla, dtype):
    function = tf.function(deduplicate, jit_compile=xla)
    assert_merges(function, [5, 2**40, 5, 0], np.arange(8.0).reshape(4, 2), dtype)
    assert_merges(function, [], np.zeros((0, 2)), dtype)


def test_keeps_id_dtype_and_dense_shape():
    merged = deduplicate(
        tf.IndexedSlices(tf.ones([2, 3]), tf.constant([1, 1]), tf.constant([4, 3]))
    )
    assert merged.indices.dtype == tf.int32
    np.testing.assert_array_equal(tf.convert_to_tensor(merged)[:, 0], [0, 2, 0, 0])


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(("bad", "shape"), [(-1, None), (-1, [4]), (4, [4]), (2**40, [4])])
def test_bad_id(dtype, bad, shape):
    ids = tf.constant([0, bad], tf.int64)
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"id {bad} \(at position 1\)"):
        deduplicate(tf.IndexedSlices(tf.ones([2], dtype), ids, shape and tf.constant(shape)))


def test_other_bad_input():
    with pytest.raises(TypeError, match="IndexedSlices"):
        deduplicate(tf.ones([2]))
    with pytest.raises(ValueError, match="one row for each id"):
        deduplicate(slices([1, 2], [1.0]))


@pytest.mark.parametrize(
    ("ids", "values", "rows", "message"),
    [
        ([1, 2], [1.0], 5, "1 rows for 2 ids"),
        (1, [1.0], 5, "vector"),
        ([1], 1.0, 5, "scalar"),
        ([1], [1.0], [5], "rows must be"),
    ],
)
def test_op_and_shape_function_refuse(ids, values, rows, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        kernels.tf_sparse_deduplicate(ids, values, rows)
    with pytest.raises(ValueError, match=message):
        tf.function(
            lambda: kernels.tf_sparse_deduplicate(ids, values, rows)
        ).get_concrete_function()
