"""Finds out who is calling, where only the call stack can tell. No function counts frames.

Keras and TensorFlow call our code in these situations exactly as they do in ordinary ones: they
pass no argument and set no state that tells them apart. Each thread has a separate stack, so a
replica of `MirroredStrategy` does not see the calls that led to its step.
"""

import enum
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from tensorflow.python.data.ops import interleave_op, map_op

T = TypeVar("T")

_FRAMEWORKS = ("keras.", "tensorflow.")
_KERAS_LOOPS = TFEpochIterator.__module__  # the module of `fit`, `evaluate` and `predict`
_PICKING_WORDS = {
    *("concat", "gather", "lookup", "scatter", "segment", "slice", "take"),
    *("dot", "einsum", "matmul", "matvec", "tensordot"),
}


def _frames(thread: int | None = None) -> Iterator[FrameType]:
    frame = inspect.currentframe() if thread is None else sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _frames_named(name: str) -> Iterator[FrameType]:
    return (frame for frame in _frames() if frame.f_code.co_name == name)


def _frame_of(function: Callable[..., Any]) -> FrameType | None:
    return next((frame for frame in _frames() if frame.f_code is function.__code__), None)


def _callers(kind: type[T]) -> Iterator[T]:
    """Yields the objects of this class that have a method on the call stack, innermost first."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, kind):
                yield caller


def calling_optimizers() -> Iterator[keras.Optimizer]:
    """Yields the optimizer of each running method, innermost first, so a wrapper comes last.

    Keras tells neither a variable who updates it, nor an optimizer who wraps it.
    """
    return _callers(keras.Optimizer)


def optimizer_is_applying() -> bool:
    """Whether an optimizer's `apply` is running, and not just its `build`, as for a load."""
    callers = (frame.f_locals.get("self") for frame in _frames_named("apply"))
    return any(isinstance(caller, keras.Optimizer) for caller in callers)


def overwriting_with_gradients(
    variable: keras.Variable,
) -> tuple[keras.Optimizer, list[tuple[Any, Any]]] | None:
    """If an optimizer is assigning the variable its gradient, returns it and all its gradients.

    Each gradient is paired with its variable. Keras assigns them one by one, from the last, with
    the `assign` that anyone else calls.
    """
    frame = _frame_of(keras.Optimizer._overwrite_variables_directly_with_gradients)
    if frame is None or (names := frame.f_locals).get("v") is not variable:
        return None
    return names["self"], list(zip(names["grads"], names["vars"], strict=True))


def stock_optimizer_is_storing() -> bool:
    """Whether Keras's base class is saving or loading an optimizer's variables, as plain arrays.

    `MultiOptimizer` does so with its optimizers' variables, though those also store themselves.
    """
    methods = keras.Optimizer.save_own_variables, keras.Optimizer.load_own_variables
    return any(map(_frame_of, methods))


def weights_being_set() -> list[tuple[keras.Variable, Any]]:
    """Returns each variable of a running `set_weights` with its new value, or an empty list.

    Keras assigns them one by one, so an interrupt or a step could come between a table's shards.
    """
    if (frame := _frame_of(keras.Layer.set_weights)) is None:
        return []
    return list(zip(frame.f_locals["layer_weights"], frame.f_locals["weights"], strict=True))


def running_get_weights() -> tuple[object, keras.Layer] | None:
    """Returns a token that identifies the running `get_weights`, and its layer, or else None."""
    frame = _frame_of(keras.Layer.get_weights)
    return None if frame is None else (frame, frame.f_locals["self"])


def called_by(owner: object) -> bool:
    """Whether a method of `owner` is running, as when a store closes itself to change files."""
    return any(caller is owner for caller in _callers(type(owner)))


def running_file_operation() -> Callable[[], bool] | None:
    """Returns a function by which any thread can ask if the calling save or load still runs.

    The result is None unless the caller is inside Keras's saving or loading of a file.
    """
    thread = threading.get_ident()
    calls = [frame for frame in _frames() if _module(frame) == "keras.src.saving.saving_lib"]
    return (lambda: calls[-1] in _frames(thread)) if calls else None


def writing_legacy_file() -> bool:
    """Whether Keras is writing its old .h5 format, which reads variables and not their layers."""
    return any(_frames_named("save_subset_weights_to_hdf5_group"))


def drawing_for_tensorboard() -> bool:
    """Whether the `TensorBoard` callback is running. It reads every weight, and can omit none."""
    return any(_callers(keras.callbacks.TensorBoard))


def projecting_for_tensorboard() -> bool:
    """Whether a `TensorBoard` callback with `embeddings_freq` is running. It asks no layer."""
    return any(board.embeddings_freq for board in _callers(keras.callbacks.TensorBoard))


def drawing_an_image() -> bool:
    """Whether `TensorBoard` is making an image of a weight, which fails for one without rows."""
    return any(_frames_named("_log_weight_as_image"))


def function_that_picks_rows() -> str | None:
    """Returns the name of the stock function that the user called, if the order of rows matters.

    Examples are `gather`, `matmul` and `concat`. For `reduce_sum` the result is None, though all
    convert a variable to a tensor alike. A shard's row 1 need not be that of id 1.
    """
    name = None
    for frame in _frames():
        if _module(frame).startswith(_FRAMEWORKS):
            if _PICKING_WORDS.intersection(frame.f_code.co_name.split("_")):
                name = frame.f_code.co_name.removesuffix("_v2")
        elif not _module(frame).startswith(("tf_sparse.", "optree.")):  # which Keras maps with
            break
    return name


def calling_models() -> Iterator[keras.Model]:
    """Yields the model of each running method, such as `fit` or `save`, innermost first.

    Keras tells neither a strategy whose `fit` runs, nor a layer whose weights are being stored.
    """
    return _callers(keras.Model)


def model_asking_about_xla() -> keras.Model | None:
    """Returns the model for which Keras is reading each layer's `supports_jit`, or None.

    A layer does not know its models, and `compile` tells it nothing else.
    """
    return next((frame.f_locals["model"] for frame in _frames_named("model_supports_jit")), None)


def making_predict_function() -> bool:
    """Whether Keras is making it. For a model that was never compiled, it asks about XLA there."""
    return any(_frames_named("make_predict_function"))


class Origin(NamedTuple):
    """What is making an op."""

    is_ours: bool
    is_backward: bool  # whether a tape is taking a gradient
    forward_scope: str | None  # for the registered gradient of an op, the name scope of that op


def origin_of_op(asker: str) -> Origin:
    """Describes the calls since the module `asker` began a step, when it is asked about an op.

    TensorFlow shows a `jit_scope` each new op, but not what the op is for.
    """
    is_ours, is_backward, forward_scope = False, False, None
    frames = itertools.dropwhile(lambda frame: _module(frame) in (__name__, asker), _frames())
    for frame in itertools.takewhile(lambda frame: _module(frame) != asker, frames):
        is_ours |= _module(frame).startswith("tf_sparse.")
        is_backward |= frame.f_code.co_name == "imperative_grad"
        if frame.f_code.co_name == "_gradient_function" and forward_scope is None:
            forward_scope = frame.f_locals["forward_pass_name_scope"] or ""
    return Origin(is_ours, is_backward, forward_scope)


def calling_epoch_iterator() -> TFEpochIterator | None:
    """Returns the iterator of the Keras loop that is handing its data to a strategy, or None."""
    return next(_callers(TFEpochIterator), None)


def exporting() -> bool:
    """Whether Keras or TensorFlow is writing a model for serving, which must not need our ops.

    TensorFlow's `in_save_context` is not enough. Keras's exporters trace before it begins, or
    never enter it, and `tf.saved_model.save` reads the variables after it has ended.
    """
    writers = ("keras.src.export.", "tensorflow.python.saved_model.save")
    return any(_module(frame).startswith(writers) for frame in _frames())


class Mapping(enum.Enum):
    """Where the caller is, relative to a `tf.vectorized_map`."""

    OUTSIDE = enum.auto()
    DIRECTLY_INSIDE = enum.auto()
    NESTED_INSIDE = enum.auto()  # with a function, a loop or a branch in between


def vectorized_mapping() -> Mapping:
    """Returns whether, and how directly, `tf.vectorized_map` is tracing the caller.

    It then rewrites the new ops, drops custom gradients, and cannot stack results of unequal size.
    """
    nested = False
    for frame in _frames():
        if frame.f_code.co_name == "_pfor_impl":
            return Mapping.NESTED_INSIDE if nested else Mapping.DIRECTLY_INSIDE
        nested |= frame.f_code.co_name == "func_graph_from_py_func"
    return Mapping.OUTSIDE


def recomputing() -> bool:
    """Whether `tf.recompute_grad` or `keras.remat` is repeating a forward pass for its gradient."""
    return any(_frames_named("inner_recompute_grad"))


def in_parallel_dataset_function() -> bool:
    """Whether tf.data is tracing a function for `map` or `interleave` with `num_parallel_calls`."""
    parallel = map_op._ParallelMapDataset | interleave_op._ParallelInterleaveDataset
    return any(isinstance(caller, parallel) for caller in _callers(tf.data.Dataset))


def _nearest_framework_frame() -> FrameType | None:
    """Returns the innermost frame of Keras or TensorFlow, apart from AutoGraph's wrappers."""
    frames = (frame for frame in _frames() if _module(frame).startswith(_FRAMEWORKS))
    return next((frame for frame in frames if ".autograph." not in _module(frame)), None)


def called_by_keras_loop() -> bool:
    """Whether `fit`, `evaluate` or `predict` itself called the strategy, and not a user's step."""
    frame = _nearest_framework_frame()
    return frame is not None and _module(frame) == _KERAS_LOOPS


def in_keras_loop() -> bool:
    """Whether this thread is anywhere inside `fit`, `evaluate`, `predict` or one of their steps."""
    return any(_module(frame) == _KERAS_LOOPS for frame in _frames())


def keras_is_peeking_at_a_batch() -> bool:
    """Whether Keras called the strategy in order to build a model from the first batch's shapes.

    It asks for that batch's mean, which ragged or uneven batches lack, as do nests across workers.
    """
    frame = _nearest_framework_frame()
    return frame is not None and frame.f_code.co_name == "_maybe_symbolic_build"


def variable_of_fit(name: str) -> Any:
    """Returns a local variable of Keras's running `fit`, or None outside it.

    Keras gives neither the data to a callback, nor the callbacks to a strategy or an optimizer.
    """
    fits = (frame for frame in _frames_named("fit") if _module(frame) == _KERAS_LOOPS)
    return next((frame.f_locals.get(name) for frame in fits), None)


def callbacks_of_fit() -> list[Any]:
    """Returns the callbacks of Keras's running `fit`, whether or not it has wrapped them yet."""
    given = variable_of_fit("callbacks")
    return keras.tree.flatten(getattr(given, "callbacks", given) or [])


def running_fits() -> list[object]:
    """Returns a token that identifies each running `fit`, Keras's or ours, innermost first.

    No callback is told when `fit` raises, so a signal's handler may outlive the call that set it.
    """
    return [f for f in _frames_named("fit") if _module(f).startswith(("keras.", "tf_sparse."))]
