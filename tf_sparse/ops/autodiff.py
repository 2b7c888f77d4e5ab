"""Gives variables the gradients of results that TensorFlow cannot differentiate by itself.

`tf.custom_gradient` does not serve. It registers its closure for the life of the process, so a
table would never be freed, and it fails on a variable's handle inside a loop or a branch.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse.internals import graphs
from tf_sparse.ops.rows import compute_dtype

# From the gradients of the outputs to those of the sources.
Backward = Callable[[list[Any]], Sequence[Any]]

_numbers = itertools.count()


def attach_gradient(
    outputs: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], backward: Backward
) -> list[tf.Tensor]:
    """Returns the outputs again. Their gradient goes to the sources, and nowhere else."""
    count = len(outputs)

    def of_sources(*upstream: Any) -> list[Any]:
        return list(backward(list(upstream[:count])))

    graph = graphs.current_graph()
    if graph is None:
        if not graphs.tape_is_recording():
            return list(outputs)
        results = tf.identity_n(outputs)
    else:
        name, weak = f"TfSparseGradient{next(_numbers)}", weakref.proxy(of_sources)
        tf.RegisterGradient(name)(lambda _, *upstream: [None] * count + weak(*upstream))
        with graph.gradient_override_map({"IdentityN": name}):
            passed = tf.identity_n([*outputs, *sources])
        passed[0].op.tf_sparse_backward = of_sources  # so it lives as long as the graph
        results = passed[:count]
        for unused in passed[count:]:
            if unused.dtype == tf.resource:
                graphs.describe_handle(unused, None)
    graphs.record_on_tapes(results, sources, of_sources)
    return list(results)


def _watch(variable: tf.Variable) -> None:
    """A tape watches a variable, and a function lists it, only once a stock op has read it."""
    tf.gather(variable, tf.zeros([0], tf.int64))


def handle_for_reading(variable: tf.Variable) -> tf.Tensor:
    """A handle to read rows through, which must not get a gradient.

    A loop gives each variable that it reads a gradient, if need be a whole table of zeros. So there
    this is an alias, of which TensorFlow knows too little to make zeros.
    """
    if not graphs.in_control_flow():
        return variable.handle
    *_, function = graphs.enclosing_graphs()
    with function.as_default(), tf.device(variable.device):
        _watch(variable)
        alias = tf.raw_ops.Identity(input=variable.handle)
    graphs.describe_handle(alias, None)
    return alias


def handle_for_gradient(variable: tf.Variable) -> tf.Tensor:
    """The source for `attach_gradient` that stands for the variable. It takes `tf.IndexedSlices`.

    A branch that is not taken gives zeros of the variable's shape, which would touch every row, and
    a loop wants its gradients in the variable's dtype. So there this is an alias that claims to
    have no rows, and the dtype of the arithmetic.
    """
    if not graphs.in_control_flow():
        _watch(variable)
        return variable.handle

    def with_true_shape(upstream: list[Any]) -> list[tf.IndexedSlices | None]:
        (slices,) = upstream
        if not isinstance(slices, tf.IndexedSlices):
            return [None]  # the loop's zeros: the loss does not depend on this lookup
        return [tf.IndexedSlices(slices.values, slices.indices, tf.constant(shape, tf.int64))]

    shape = variable.shape.as_list()
    *_, function = graphs.enclosing_graphs()
    with function.as_default(), tf.device(variable.device):
        _watch(variable)
        handle = tf.raw_ops.Identity(input=variable.handle)
        (alias,) = attach_gradient([handle], [handle], with_true_shape)
    graphs.describe_handle(alias, tf.TensorSpec([0, *shape[1:]], compute_dtype(variable.dtype)))
    return alias


def dense_shape(shape: Sequence[int]) -> tf.Tensor:
    """For slices that are made here. Both branches of a `tf.cond` must give TensorFlow's int32."""
    if graphs.in_control_flow():
        return tf.constant([min(size, tf.int32.max) for size in shape])
    return tf.constant(list(shape), tf.int64)
