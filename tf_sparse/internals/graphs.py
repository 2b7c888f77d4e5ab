"""Questions to TensorFlow about the graph that is being traced, and marks on that graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import record
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import handle_data_util


def compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _is_control_flow(graph: tf.Graph | None) -> bool:
    return getattr(graph, "is_control_flow_graph", False)


def in_control_flow() -> bool:
    """Whether the body of a `tf.while_loop` or a branch of a `tf.cond` is being traced."""
    return _is_control_flow(current_graph())


def enclosing_graphs() -> Iterator[tf.Graph]:
    """The current graph, those of the loops and branches around it, and last their function's."""
    graph = current_graph()
    while graph is not None:
        yield graph
        graph = graph.outer_graph if _is_control_flow(graph) else None


def is_reachable(graph: tf.Graph) -> bool:
    """Whether the current graph may use that graph's tensors."""
    own = current_graph()
    while own is not None and own is not graph:
        own = getattr(own, "outer_graph", None)
    return own is not None


def refuse_saving(reason: str) -> None:
    """Makes `tf.saved_model.save` raise on the function being traced, and on any that calls it."""
    for graph in enclosing_graphs():
        if graph.building_function:
            graph.mark_as_unsaveable(reason)


def declare_read_only(op: str) -> None:
    """Otherwise a `tf.function` runs it even if nothing needs it, and never beside another read."""
    auto_control_deps_utils.register_read_only_resource_op(op)


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def record_on_tapes(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Replaces whatever the tapes knew of where the outputs come from."""
    record.record_operation("tf_sparse", list(outputs), list(inputs), backward)


def describe_handle(handle: tf.Tensor, spec: tf.TensorSpec | None) -> None:
    """Tells the graph what kind of variable is behind a handle, or with None that it is unknown.

    From this TensorFlow makes the zeros that stand in for a missing gradient. It makes none for an
    unknown variable.
    """
    known = spec or tf.TensorSpec(None)
    data = handle_data_util.create_handle_data(known.shape, known.dtype)
    if spec is None:
        del data.shape_and_type[:]
    with handle.graph._c_graph.get() as graph:
        pywrap_tf_session.SetHandleShapeAndType(
            graph, handle._as_tf_output(), data.SerializeToString()
        )
