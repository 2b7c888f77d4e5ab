"""Every question that only the call stack can answer. None assumes a fixed depth.

Keras and TensorFlow call our code in these situations exactly as they do in ordinary ones. They
pass no argument and set no state that tells them apart, and we patch none of their classes. Each
function says what would go wrong without it.
"""

import enum
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from tensorflow.python.data.ops import interleave_op, map_op

T = TypeVar("T")

_PICKING_WORDS = {
    *("concat", "gather", "lookup", "scatter", "segment", "slice", "take"),
    *("dot", "einsum", "matmul", "matvec", "tensordot"),
}


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _callers(kind: type[T]) -> Iterator[T]:
    """The objects of this class that have a method on the call stack, innermost first."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, kind):
                yield caller


def calling_optimizers() -> Iterator[keras.Optimizer]:
    """A variable is not told who updates it, nor an optimizer who wraps it.

    A stock class that trains a table wrongly or slowly would go unnoticed, and a checkpoint would
    lack the optimizer of a custom loop, or its wrapper.
    """
    return _callers(keras.Optimizer)


def optimizer_is_applying() -> bool:
    """An optimizer asks a variable the same questions when it is only built, as for a load."""
    calls = (frame for frame in _frames() if frame.f_code.co_name == "apply")
    return any(isinstance(frame.f_locals.get("self"), keras.Optimizer) for frame in calls)


def stock_optimizer_is_storing() -> bool:
    """`MultiOptimizer` stores its optimizers' variables, though those also store themselves.

    It would fail on a dynamic table's state, whose variable means nothing without the keys.
    """
    own = keras.Optimizer.save_own_variables.__code__, keras.Optimizer.load_own_variables.__code__
    return any(frame.f_code in own for frame in _frames())


def weights_being_set() -> list[tuple[keras.Variable, Any]]:
    """Returns each variable of a running `set_weights` with its value, or else nothing.

    Keras assigns them one by one, so an interrupt or a step could come between a table's shards.
    """
    for frame in _frames():
        if frame.f_code is keras.Layer.set_weights.__code__:
            given = frame.f_locals
            return list(zip(given["layer_weights"], given["weights"], strict=True))
    return []


def running_get_weights() -> tuple[object, keras.Layer] | None:
    """Returns something that stands for that call, and its layer. It too goes one by one."""
    calls = (frame for frame in _frames() if frame.f_code is keras.Layer.get_weights.__code__)
    return next(((frame, frame.f_locals["self"]) for frame in calls), None)


def called_by(owner: object) -> bool:
    """A sharded store of Keras's calls its own `close` at each change of file, as if at the end."""
    return any(caller is owner for caller in _callers(type(owner)))


def writing_legacy_file() -> bool:
    """Keras's old .h5 format reads variables as NumPy does, and never asks their layer."""
    return any(frame.f_code.co_name == "save_subset_weights_to_hdf5_group" for frame in _frames())


def drawing_for_tensorboard() -> bool:
    """The callback takes every weight for an array, and has no option to leave one out."""
    return next(_callers(keras.callbacks.TensorBoard), None) is not None


def drawing_an_image() -> bool:
    """That callback fails on a weight without rows, but only when it makes an image of it."""
    return any(frame.f_code.co_name == "_log_weight_as_image" for frame in _frames())


def function_that_picks_rows() -> str | None:
    """Names the function of TensorFlow's or Keras's that was called, if it goes by rows' numbers.

    These convert a variable just as a sum does. They would take a shard's row 1 for id 1, a product
    would give logits in that order, and `tf.nn.embedding_lookup` and `tf.concat` take a list of
    shards for consecutive runs of ids.
    """
    name = None
    for frame in _frames():
        if _module(frame).startswith(("keras.", "tensorflow.")):
            if _PICKING_WORDS.intersection(frame.f_code.co_name.split("_")):
                name = frame.f_code.co_name.removesuffix("_v2")
        elif not _module(frame).startswith("tf_sparse."):
            break
    return name


def calling_models() -> Iterator[keras.Model]:
    """A strategy is not told whose `fit` runs, and so could not refuse one that cannot work.

    Nor is a layer told whose weights are being saved or loaded. That decides which tables must be
    held still, and whether a stock file can be read.
    """
    return _callers(keras.Model)


def calling_epoch_iterator() -> TFEpochIterator | None:
    """Keras has counted a dataset's batches before it hands the dataset to the strategy."""
    return next(_callers(TFEpochIterator), None)


def exporting() -> bool:
    """Whether Keras or TensorFlow is writing a model for serving, which must not need our ops.

    TensorFlow's own `in_save_context` is not enough. Keras's exporters trace before it begins, or
    never enter it, and `tf.saved_model.save` reads the variables after it has ended.
    """
    writers = ("keras.src.export.", "tensorflow.python.saved_model.save")
    return any(_module(frame).startswith(writers) for frame in _frames())


class Mapping(enum.Enum):
    """How the caller stands to a `tf.vectorized_map`."""

    OUTSIDE = enum.auto()
    DIRECTLY_INSIDE = enum.auto()
    NESTED_INSIDE = enum.auto()  # with a function, a loop or a branch in between


def vectorized_mapping() -> Mapping:
    """`tf.vectorized_map` traces into the caller's graph, and then rewrites the new ops.

    It drops custom gradients as it does so, and cannot stack results whose sizes differ.
    """
    nested = False
    for frame in _frames():
        if frame.f_code.co_name == "_pfor_impl":
            return Mapping.NESTED_INSIDE if nested else Mapping.DIRECTLY_INSIDE
        nested |= frame.f_code.co_name == "func_graph_from_py_func"
    return Mapping.OUTSIDE


def recomputing() -> bool:
    """`tf.recompute_grad`, on which `keras.remat` rests, makes every gradient dense.

    That fails for a dynamic table, with a message that names neither.
    """
    return any(frame.f_code.co_name == "inner_recompute_grad" for frame in _frames())


def in_parallel_dataset_function() -> bool:
    """tf.data traces a function alike whether or not it will run several calls at once."""
    parallel = map_op._ParallelMapDataset | interleave_op._ParallelInterleaveDataset
    return any(isinstance(caller, parallel) for caller in _callers(tf.data.Dataset))


def _nearest_framework_frame() -> FrameType | None:
    """Our frames do not count, nor those of a user's subclass, nor AutoGraph's wrappers."""
    for frame in _frames():
        module = _module(frame)
        if module.startswith(("keras.", "tensorflow.")) and ".autograph." not in module:
            return frame
    return None


def called_by_keras_loop() -> bool:
    """Whether `fit`, `evaluate` or `predict` itself called the strategy, and not a user's step."""
    frame = _nearest_framework_frame()
    return frame is not None and _module(frame) == TFEpochIterator.__module__


def keras_is_peeking_at_a_batch() -> bool:
    """Keras asks the strategy for the mean of the first batch, of which it needs only the shapes.

    That mean does not exist for ragged or uneven batches, nor for a nest across workers.
    """
    frame = _nearest_framework_frame()
    return frame is not None and frame.f_code.co_name == "_maybe_symbolic_build"


def variable_of_fit(name: str) -> Any:
    """Returns a local variable of Keras's `fit`, or None outside it.

    A callback is not given the data, which an unbuilt model needs before a backup can be loaded. A
    strategy is not given the callbacks, of which some would fail only after a whole epoch.
    """
    fits = (
        f
        for f in _frames()
        if (_module(f), f.f_code.co_name) == (TFEpochIterator.__module__, "fit")
    )
    return next((frame.f_locals.get(name) for frame in fits), None)


def running_fits() -> list[object]:
    """Returns something that stands for each call of `fit`, Keras's or ours, innermost first.

    No callback is told when `fit` raises, so a signal's handler may outlive the call that set it.
    """
    fits = (frame for frame in _frames() if frame.f_code.co_name == "fit")
    return [frame for frame in fits if _module(frame).startswith(("keras.", "tf_sparse."))]
