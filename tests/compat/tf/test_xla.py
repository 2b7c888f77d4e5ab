import functools

import pytest
import tensorflow as tf
from xla_programs import executed

from tf_sparse.compat.tf import xla

probes = pytest.mark.probes
X = tf.eye(3)


def ran(body, wrap=lambda function: function):
    return executed(lambda: wrap(tf.function(body, autograph=False))(X))


@probes("withdraw")
def test_only_ops_that_keep_their_mark_are_compiled():
    """TensorFlow's manual says that ops without a mark, as in a nested function, may be too."""

    def body(x):
        with tf.xla.experimental.jit_scope():
            x = tf.sin(x @ x)
            xla.withdraw(x.op)
            return tf.function(lambda y: tf.math.erf(y), autograph=False)(x @ x) @ x

    assert {"Sin", "Erf", "MatMul"} & ran(body).ops.keys() == {"Sin", "Erf"}


@probes("without_rewrites")
@pytest.mark.parametrize(
    ("rewrite", "middle"),
    [
        ("remapping", lambda x: tf.nn.bias_add(x @ x, x[0])),
        ("arithmetic_optimization", lambda x: tf.exp(tf.sin(x))),
    ],
)
def test_a_rewrite_cuts_a_program_unless_it_is_off(rewrite, middle):
    def body(x):
        with tf.xla.experimental.jit_scope():
            return middle(x @ x) @ x

    without = functools.partial(xla.without_rewrites, passes=(rewrite,))
    assert len(ran(body, without).programs) == 1 < len(ran(body).programs)
