"""Changes how TensorFlow orders and differentiates the ops that take a variable's handle."""

from collections.abc import MutableSet
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils
from tensorflow.python.ops import handle_data_util

from tf_sparse.compat.tf import graphs


def declare_read_only(op: str) -> None:
    """Declares that an op only reads variables, so a `tf.function` may prune or overlap it."""
    auto_control_deps_utils.register_read_only_resource_op(op)


def clear_handle_data(handle: tf.Tensor) -> None:
    """Erases a handle's shape and dtype, or TensorFlow would make table-sized zero gradients."""
    data = handle_data_util.create_handle_data(tf.TensorShape(None), tf.float32)
    del data.shape_and_type[:]
    with handle.graph._c_graph.get() as graph:
        pywrap_tf_session.SetHandleShapeAndType(
            graph, handle._as_tf_output(), data.SerializeToString()
        )


def alias_without_gradient(handle: tf.Tensor) -> tf.Tensor:
    """Returns a second handle, for which `tf.while_loop` and `tf.cond` make no dense gradient."""
    alias = tf.raw_ops.Identity(input=handle)
    alias.tf_sparse_alias_of = handle
    clear_handle_data(alias)
    return alias


@auto_control_deps.register_acd_resource_resolver
def _tf_sparse_resolve_alias(op: tf.Operation, reads: MutableSet[Any], writes: object) -> bool:
    """Counts a read through an alias as one of the original, so that it keeps program order."""
    if not reads or not graphs.is_control_flow(op.graph):
        return False
    inner = {id(outer): captured for outer, captured in op.graph.captures}
    for outer, captured in op.graph.captures:
        original = inner.get(id(getattr(outer, "tf_sparse_alias_of", None)))
        if original is not None and captured in reads:
            reads.discard(captured)
            reads.add(original)
            return True  # so that TensorFlow asks again
    return False


def new_variable_at_each_run(dtype: tf.DType) -> tf.Tensor:
    """Returns the handle of a scratch variable, which each run of the graph makes and frees."""

    # In a function, because `tf.custom_gradient` mistakes any VarHandleOp for a weight.
    @tf.function(autograph=False)
    def create() -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=[], shared_name=context.anonymous_name())

    return create.get_concrete_function()()
