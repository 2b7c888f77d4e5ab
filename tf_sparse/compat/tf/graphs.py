"""Questions to TensorFlow about the graph that is being traced, and marks on that graph."""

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
    """The current graph, those of the loops and branches around it, and last their function's."""
    graph = current_graph()
    while graph is not None:
        yield graph
        graph = graph.outer_graph if is_control_flow(graph) else None


def directly_in_strategy_run() -> bool:
    """Whether the function being traced has itself called `Strategy.run`, as Keras's steps do.

    It is false in a `tf.function` that the step calls, whose trace may later be used elsewhere.
    """
    *_, function = None, *enclosing_graphs()
    if function is None or not function.building_function:
        return False
    inner, outer = (g._distribution_strategy_stack for g in (function, function.outer_graph))
    return len(inner) > len(outer) and tf.distribute.get_replica_context() is not None


def is_nested_in_current(graph: tf.Graph | None) -> bool:
    """Whether it is that of a loop, a branch or a function that the current graph has called."""
    current = current_graph()
    while graph is not None and graph is not current:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def outside_control_flow() -> AbstractContextManager[object]:
    """New ops go to the function around the current loops and branches."""
    if not in_control_flow():
        return nullcontext()
    *_, function = enclosing_graphs()
    return function.as_default()


def captured_at_each_level(tensor: tf.Tensor) -> tf.Tensor:
    """Brings a tensor in from there. The gradient of a branch may reach only one level out."""
    for graph in reversed(list(enclosing_graphs())[:-1]):
        tensor = graph.capture(tensor)
    return tensor


def allow_calls_in_control_flow() -> None:
    """Lets a loop or a branch call the function being traced, though that has stock collectives.

    Each takes a key that is made when the outermost function is called. TensorFlow passes such
    values on from function to function, but a loop or a branch would leave them unfed.
    """
    graph = current_graph()
    if graph is None or not graph.building_function:
        return
    values = graph.function_captures.by_ref_external
    for name, closure in list(values.items()):
        if not isinstance(closure, _MadeOutside):
            values[name] = _MadeOutside(closure)


class _MadeOutside:
    def __init__(self, closure: Any) -> None:
        self.closure, self.output_spec = closure, closure.output_spec

    def __call__(self) -> Any:
        with outside_control_flow():
            return self.closure()


def opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor again, so that TensorFlow can infer neither its value nor its shape."""
    wrapped = tf.raw_ops.OptionalFromValue(components=[tensor])
    return tf.raw_ops.OptionalGetValue(
        optional=wrapped, output_types=[tensor.dtype], output_shapes=[None]
    )[0]
