import numpy as np
import pytest
import tensorflow as tf

from tf_sparse.compat.tf.concatenation import columns_behind

probes = pytest.mark.probes


def traced(shapes, axis, look):
    """Calls `look` on the gradient of each input of a concatenation, and returns its results."""

    def function(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.nn.l2_loss(tf.concat(inputs, axis))
        return [look(gradient) for gradient in tape.gradient(loss, inputs)]

    inputs = [tf.random.normal([size or 4 for size in shape]) for shape in shapes]
    return inputs, tf.function(function, list(map(tf.TensorSpec, shapes)), False)(*inputs)


@probes("columns_behind", "Columns")
@pytest.mark.parametrize("count", [2, 17])
@pytest.mark.parametrize("batch", [4, None])
@pytest.mark.parametrize("axis", [1, -1])
def test_each_inputs_gradient_is_found_within_the_whole(count, batch, axis):
    def cut_out(gradient):
        whole, total, first, length = columns_behind(tf.reshape(gradient, [-1]))
        return tf.reshape(whole, [-1, total])[:, first : first + length]

    sizes = [1 + n % 3 for n in range(count)]
    shapes = [[batch, size, 2] if axis == 1 else [batch, 2, size] for size in sizes]
    for given, found in zip(*traced(shapes, axis, cut_out), strict=True):
        np.testing.assert_array_equal(np.ravel(found), np.ravel(given))


@probes("columns_behind")
def test_nothing_is_found_for_unknown_sizes_or_other_ops():
    assert traced([[4, None], [4, 2]], 1, columns_behind)[1] == [None, None]
    assert traced([[4, 2], [4, 2]], 1, lambda g: columns_behind(2 * g))[1] == [None, None]
    for cut in (lambda g: tf.split(g, [1, 1], 1)[0], lambda g: tf.slice(g, [0, 0], [4, 1])):
        assert traced([[4, 2]] * 2, 1, lambda g, cut=cut: columns_behind(cut(g)))[1] == [None] * 2
    assert columns_behind(tf.ones([2])) is None
