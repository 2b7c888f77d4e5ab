import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse.compat.tf.variables import OpaqueVariable, outside_tracing

probes = pytest.mark.probes


def refuse():
    raise PermissionError("refused")


@probes("OpaqueVariable")
def test_tapes_and_optimizers_take_it_for_the_original():
    original = tf.Variable([3.0])
    opaque = OpaqueVariable(original, refuse)
    with tf.GradientTape() as tape:
        loss = original * original
    assert tape.gradient(loss, opaque) == 6
    assert (opaque.shape, opaque.dtype, opaque.name) == ([1], tf.float32, original.name)
    key = keras.optimizers.SGD()._var_key
    assert key(opaque) == key(original) != key(tf.Variable([3.0]))


@probes("OpaqueVariable._unique_id")
def test_an_optimizer_without_state_asks_for_its_key_before_it_is_built():
    optimizer, built = keras.optimizers.SGD(), []
    opaque = OpaqueVariable(tf.Variable([3.0]), refuse, lambda: built.append(optimizer.built))
    optimizer.build([opaque])
    assert built and not any(built)


@probes("OpaqueVariable")
@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        tf.convert_to_tensor,
        tf.reduce_sum,
        lambda variable: variable + 1,
        lambda variable: tf.gather(variable, [0]),
        lambda variable: tf.raw_ops.Square(x=variable),
        lambda variable: variable.assign([1.0]),
        lambda variable: variable.scatter_add(tf.IndexedSlices([1.0], [0])),
        lambda variable: tf.function(lambda: tf.square(variable), autograph=False)(),
    ],
)
def test_every_read_and_write_is_refused(use):
    original = tf.Variable([3.0])
    with pytest.raises(PermissionError, match="refused"):
        use(OpaqueVariable(original, refuse))
    assert original == 3


@probes("outside_tracing")
@pytest.mark.parametrize(
    ("scope", "traces"),
    [(outside_tracing, 1), (tf.init_scope, 2), (contextlib.nullcontext, 2)],
    ids=["ours", "stock init_scope", "stock"],
)
def test_making_a_variable_costs_no_second_trace(scope, traces):
    variables, traced = [], []

    @tf.function(autograph=False)
    def step():
        traced.append(True)
        if not variables:
            with scope():
                variables.append(tf.Variable(2.0))
        return variables[0].assign_add(1.0)

    assert step() == 3 and step() == 4
    assert len(traced) == traces
