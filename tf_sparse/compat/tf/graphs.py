"""Describes the graph that TensorFlow is tracing, and reaches out of its loops and branches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import config


def compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def determinism_is_on() -> bool:
    return config.is_op_determinism_enabled()


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def is_control_flow(graph: tf.Graph | None) -> bool:
    return getattr(graph, "is_control_flow_graph", False)


def in_control_flow() -> bool:
    """Whether the body of a `tf.while_loop` or a branch of a `tf.cond` is being traced."""
    return is_control_flow(current_graph())


def enclosing_graphs() -> Iterator[tf.Graph]:
    """Yields the current graph, those of the loops and branches around it, and the function's."""
    graph = current_graph()
    while graph is not None:
        yield graph
        graph = graph.outer_graph if is_control_flow(graph) else None


def directly_in_strategy_run() -> bool:
    """Whether the function being traced has itself called `Strategy.run`, as Keras's steps do.

    The answer is no in a `tf.function` that the step calls, whose trace may be used elsewhere.
    """
    *_, function = None, *enclosing_graphs()
    if function is None or not function.building_function:
        return False
    inner, outer = (g._distribution_strategy_stack for g in (function, function.outer_graph))
    return len(inner) > len(outer) and tf.distribute.get_replica_context() is not None


def is_nested_in_current(graph: tf.Graph | None) -> bool:
    """Whether `graph` is the current one, or a loop, a branch or a function traced inside it."""
    current = current_graph()
    while graph is not None and graph is not current:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def outside_control_flow() -> AbstractContextManager[object]:
    """Returns a context in which new ops go to the function around the loops and branches."""
    if not in_control_flow():
        return nullcontext()
    *_, function = enclosing_graphs()
    return function.as_default()


def captured_at_each_level(tensor: tf.Tensor) -> tf.Tensor:
    """Captures an outer tensor level by level, since a branch's gradient sees one level out."""
    for graph in reversed(list(enclosing_graphs())[:-1]):
        tensor = graph.capture(tensor)
    return tensor


def allow_calls_in_control_flow() -> None:
    """Lets a loop or a branch call the function being traced, though that has stock collectives.

    A collective takes a key that is made when the outermost function is called. TensorFlow passes
    such values on from function to function, but a branch, as in Keras's loop, leaves them unfed.
    """
    graph = current_graph()
    if graph is None or not graph.building_function:
        return
    values = graph.function_captures.by_ref_external
    for name, closure in list(values.items()):
        if not isinstance(closure, _MadeOutside):
            values[name] = _MadeOutside(closure)


class _MadeOutside:
    """Wraps the closure that makes such a key, so that it runs outside loops and branches."""

    def __init__(self, closure: Any) -> None:
        self.closure, self.output_spec = closure, closure.output_spec

    def __call__(self) -> Any:
        with outside_control_flow():
            return self.closure()


def opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a copy of a tensor, of which TensorFlow can infer neither value nor shape."""
    wrapped = tf.raw_ops.OptionalFromValue(components=[tensor])
    return tf.raw_ops.OptionalGetValue(
        optional=wrapped, output_types=[tensor.dtype], output_shapes=[None]
    )[0]
