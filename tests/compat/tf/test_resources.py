import pytest
import tensorflow as tf
from helpers import ops_of
from tensorflow.python.framework import auto_control_deps_utils

from tf_sparse.compat.tf import resources

probes = pytest.mark.probes


def function(body):
    return tf.function(body, autograph=False)


def read(handle):
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


@probes("declare_read_only")
def test_a_read_only_op_runs_only_if_it_is_needed(monkeypatch):
    variable, op = tf.Variable([1.0]), "ResourceGather"

    def is_run():
        def body():
            tf.raw_ops.ResourceGather(resource=variable.handle, indices=[0], dtype=tf.float32)

        return op in ops_of(function(body).get_concrete_function())

    undeclared = auto_control_deps_utils.RESOURCE_READ_OPS - {op}
    monkeypatch.setattr(auto_control_deps_utils, "RESOURCE_READ_OPS", undeclared)
    assert is_run()
    resources.declare_read_only(op)
    assert not is_run()


def hidden(handle):
    resources.clear_handle_data(handle := tf.identity(handle))
    return handle


@probes("clear_handle_data", "alias_without_gradient")
@pytest.mark.parametrize(
    ("copy", "has_gradient"),
    [(hidden, False), (resources.alias_without_gradient, False), (tf.identity, True)],
    ids=["hidden", "alias", "stock"],
)
def test_a_loop_makes_no_whole_gradient_for_a_hidden_variable(copy, has_gradient):
    variable = tf.Variable(tf.ones([7, 3]))

    def body():
        handle = copy(variable.handle)

        def step(total):
            return [total + tf.stop_gradient(tf.reduce_sum(read(handle)))]

        start = tf.constant(0.0)
        (total,) = tf.while_loop(lambda total: total < 30, step, [start])
        return total, tf.gradients(total, start)[0]

    traced = function(body).get_concrete_function()
    assert traced() == (42, 1)
    shapes = [tensor.shape for op in traced.graph.get_operations() for tensor in op.outputs]
    assert any(shape == [7, 3] for shape in shapes) == has_gradient


@probes("alias_without_gradient")
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_an_alias_keeps_program_order_in_a_loop(stock):
    variable, inner = tf.Variable(0.0), {}

    def body():
        make = tf.identity if stock else resources.alias_without_gradient
        alias = make(variable.handle)

        def step(i, total):
            inner["before"] = tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=1.0)
            inner["read"] = (value := read(alias)).op
            inner["after"] = tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=10.0)
            return i + 1, total + tf.reshape(value, [])

        return tf.while_loop(lambda i, _: i < 2, step, [0, 0.0])[1]

    traced = function(body).get_concrete_function()
    assert (inner["before"] in inner["read"].control_inputs) != stock
    assert (inner["read"] in inner["after"].control_inputs) != stock
    assert stock or traced() == 1 + 12


@probes("new_variable_at_each_run")
def test_each_run_and_each_call_has_a_new_variable():
    @function
    def body():
        first, second = (resources.new_variable_at_each_run(tf.float32) for _ in range(2))
        was_set = tf.raw_ops.VarIsInitializedOp(resource=first)
        tf.raw_ops.AssignVariableOp(resource=first, value=1.0)
        with tf.control_dependencies([value := read(first)]):
            return was_set, tf.raw_ops.VarIsInitializedOp(resource=second), value

    assert body() == body() == (False, False, 1)


@probes("new_variable_at_each_run")
def test_a_custom_gradient_does_not_take_it_for_a_weight():
    @tf.custom_gradient
    def double(x):
        handle = resources.new_variable_at_each_run(tf.float32)
        tf.raw_ops.AssignVariableOp(resource=handle, value=2.0)
        return x * read(handle), lambda gradient: 2 * gradient

    assert function(double)(tf.constant(3.0)) == 6
