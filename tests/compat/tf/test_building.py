import contextlib

import pytest
import tensorflow as tf

from tf_sparse.compat.tf.building import outside_tracing

probes = pytest.mark.probes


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
