"""Questions to TensorFlow about the graph that is being traced, and marks on that graph."""

import itertools
import weakref
from collections.abc import Callable, Iterator, MutableSet, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import auto_control_deps, auto_control_deps_utils, config, ops
from tensorflow.python.ops import gradients_util, handle_data_util
from tensorflow.python.saved_model import save_context

_gradient_numbers = itertools.count()


def compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def determinism_is_on() -> bool:
    return config.is_op_determinism_enabled()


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


def refuse_saving(reason: str) -> None:
    """Makes `tf.saved_model.save` raise on the function being traced, and on any that calls it."""
    for graph in enclosing_graphs():
        if graph.building_function:
            graph.mark_as_unsaveable(reason)


class _UnequalPolicy:
    """Acts as the default policy for saving variables, and is equal to nothing else."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.saved_model.experimental.VariablePolicy.NONE, name)


@contextmanager
def separate_traces() -> Iterator[None]:
    """A `tf.function` that is called in the block is traced anew, and no later call has that trace.

    TensorFlow keeps a function's traces apart by the variable policy of the save that made them.
    """
    state, options = save_context._save_context, tf.saved_model.SaveOptions()
    outer = state.options() if state.in_save_context() else None
    options.experimental_variable_policy = _UnequalPolicy()
    state.enter_save_context(options)
    try:
        yield
    finally:
        state.enter_save_context(outer) if outer else state.exit_save_context()


def new_trackable() -> Any:
    """Returns an object whose attributes are saved. That of a `tf.Module` cannot be `variables`."""
    return tf.__internal__.tracking.AutoTrackable()


def owners_of_captures(function: tf.types.experimental.ConcreteFunction) -> list[Any]:
    """Returns the variables and other resources, such as vocabularies, that a function uses."""
    references = (getattr(own, "_parent_trackable", None) for own in function.captured_inputs)
    return [owner for own in references if own and (owner := own()) is not None]


def declare_read_only(op: str) -> None:
    """Otherwise a `tf.function` runs it even if nothing needs it, and never beside another read."""
    auto_control_deps_utils.register_read_only_resource_op(op)


def opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor again, so that TensorFlow can infer neither its value nor its shape."""
    wrapped = tf.raw_ops.OptionalFromValue(components=[tensor])
    return tf.raw_ops.OptionalGetValue(
        optional=wrapped, output_types=[tensor.dtype], output_shapes=[None]
    )[0]


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether forward-mode differentiation follows any of them."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def tapes_are_paused() -> bool:
    """They are while the forward pass of something that will be recomputed runs."""
    return pywrap_tfe.TFE_Py_TapeSetIsStopped()


def is_at_most_first_order(source: tf.Tensor) -> bool:
    """Whether no tape records, or just one watches this and can be asked only once."""
    first_order = gradients_util.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER
    return (
        not tape_is_recording() or gradients_util.PossibleTapeGradientTypes([source]) == first_order
    )


def record_on_tapes(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Replaces whatever the tapes knew of where the outputs come from."""
    record.record_operation("tf_sparse", list(outputs), list(inputs), backward)


def register_while_alive(gradient: Callable[..., Any]) -> str:
    """Registers a gradient function under a new name, for as long as the caller keeps it alive.

    It takes the gradients of the op's outputs. TensorFlow has no public way to unregister one.
    """
    name, weak = f"TfSparseGradient{next(_gradient_numbers)}", weakref.proxy(gradient)
    tf.RegisterGradient(name)(lambda _, *upstream: weak(*upstream))
    weakref.finalize(gradient, ops.gradient_registry._registry.pop, name, None).atexit = False
    return name


def hide_variable_behind(handle: tf.Tensor) -> None:
    """TensorFlow makes no zeros for the missing gradient of a variable whose shape it lacks."""
    data = handle_data_util.create_handle_data(tf.TensorShape(None), tf.float32)
    del data.shape_and_type[:]
    with handle.graph._c_graph.get() as graph:
        pywrap_tf_session.SetHandleShapeAndType(
            graph, handle._as_tf_output(), data.SerializeToString()
        )


def alias_without_gradient(handle: tf.Tensor) -> tf.Tensor:
    alias = tf.raw_ops.Identity(input=handle)
    alias.tf_sparse_alias_of = handle
    hide_variable_behind(alias)
    return alias


@auto_control_deps.register_acd_resource_resolver
def _tf_sparse_aliases(op: tf.Operation, reads: MutableSet[Any], writes: object) -> bool:
    """Keeps reads through an alias in program order with the writes in the same loop or branch."""
    if not reads or not _is_control_flow(op.graph):
        return False
    inner = {id(outer): captured for outer, captured in op.graph.captures}
    for outer, captured in op.graph.captures:
        original = inner.get(id(getattr(outer, "tf_sparse_alias_of", None)))
        if original is not None and captured in reads:
            reads.discard(captured)
            reads.add(original)
            return True
    return False


def new_variable_at_each_run(dtype: tf.DType) -> tf.Tensor:
    """Returns the handle of a scalar without a value, which is freed with that handle."""

    # In a function, because `tf.custom_gradient` takes any such op that it sees for a weight.
    @tf.function(autograph=False)
    def create() -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=[], shared_name=context.anonymous_name())

    return create.get_concrete_function()()
