"""Inspects, builds and resumes Keras models, where Keras has no public way to."""

import contextlib
import functools
import gc
import inspect
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from keras.src.export import export_utils
from keras.src.utils import naming

from tf_sparse.compat import call_stack

T = TypeVar("T")
_searching = threading.RLock()


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


def symbolic_inputs(model: keras.Model) -> Any:
    """Returns the nest of `keras.Input`s that the model was made from, or None."""
    return getattr(getattr(model, "_functional", model), "_inputs_struct", None)


def export_signature(model: keras.Model) -> Any:
    return export_utils.get_input_signature(model)


def as_tensor_spec(spec: Any) -> tf.TensorSpec:
    """Converts whatever `model.export` takes as an entry of an input signature."""
    return export_utils.make_tf_tensor_spec(spec)


def resume_fit_at(model: keras.Model, epoch: int | None) -> None:
    """Makes `fit` start at `epoch`, even from `on_train_begin`, until it is set to None."""
    model._initial_epoch = epoch


def resumed_epoch(model: keras.Model) -> int | None:
    """Returns the epoch that `resume_fit_at` or Keras's `BackupAndRestore` has set, or None."""
    return model._initial_epoch


def build_for(model: keras.Model, batch_spec: Any) -> None:
    """Builds whatever of the model, its loss, its metrics and its optimizer is not built."""
    model._symbolic_build(data_batch=batch_spec)


@contextlib.contextmanager
def held_in_tensors(
    variables: Sequence[keras.Variable], values: Sequence[tf.Tensor]
) -> Iterator[None]:
    """Replaces the variables' storage by tensors, which start as `values`, until the block ends.

    `keras.StatelessScope` would do so to all variables, and hide those not given to it from
    their regularizers.
    """

    def hold(variable: keras.Variable, value: tf.Tensor) -> None:
        variable._value = tf.cast(value, variable.dtype)

    originals = [variable._value for variable in variables]
    try:
        for variable, value in zip(variables, values, strict=True):
            variable._direct_assign = functools.partial(hold, variable)
            hold(variable, value)
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable._value = original
            vars(variable).pop("_direct_assign", None)


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def layers_after(layer: keras.Layer) -> Iterator[keras.Operation]:
    """Yields each operation that a layer's output reaches in a functional model, nearest first."""
    found = [layer]
    for earlier in found:
        for later in (node.operation for node in earlier._outbound_nodes):
            if later not in found:
                found.append(later)
                yield later


def was_called_symbolically(layer: keras.Layer) -> bool:
    """Whether a layer is part of a functional model's graph, and not only an attribute."""
    return hasattr(layer, "input")


def first_with_weights_after(layer: keras.Layer) -> Iterator[tuple[keras.Layer, list[str]]]:
    """Yields the layers with weights that a layer's output reaches first, in a functional model.

    With each come the keys under which it gets that output, if it is called on a dict or a list.
    The keys of a deeper nest are joined by dots.
    """
    passed = [layer]
    for earlier in passed:
        for node in earlier._outbound_nodes:
            if getattr(node.operation, "weights", None):
                given = next(iter(node.arguments.args), None)
                origins = {
                    ".".join(map(str, path)): getattr(value, "_keras_history", [None])[0]
                    for path, value in keras.tree.flatten_with_path(given)
                    if path
                }
                yield node.operation, [key for key in origins if origins[key] is earlier]
            elif node.operation not in passed:
                passed.append(node.operation)


def default_name(kind: type) -> str:
    """Returns Keras's name for the first layer of a class. Later ones get a number after it."""
    return naming.to_snake_case(kind.__name__)


def trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def alive(base: type[T]) -> list[T]:
    """Returns the live objects of a class and its subclasses, by a slow search of the heap."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # An eager tensor makes its `__dict__` when the search visits it. In Python 3.11 that can start
    # a collection, which relinks the lists under the search and so crashes the process.
    with _searching, contextlib.ExitStack() as afterwards:
        if gc.isenabled():
            afterwards.callback(gc.enable)
            gc.disable()
        referrers = gc.get_referrers(*kinds)  # an object refers to its class
    return [found for found in referrers if type(found) in kinds]


def compiled_with(optimizer: keras.Optimizer) -> list[keras.Model]:
    """Returns the calling models that were compiled with an optimizer, or else all that were."""

    def among(models: Iterable[keras.Model]) -> list[keras.Model]:
        return [model for model in models if vars(model).get("optimizer") is optimizer]

    return among(call_stack.calling_models()) or among(alive(keras.Model))


def vocabulary_of(lookup: keras.Layer) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns a lookup layer's tokens and ids, or None. `get_vocabulary` would make a list."""
    table = lookup.lookup_table
    return table.export() if table.size() > 0 else None


def constructor_attributes(layer: keras.Operation, kind: type) -> dict[str, Any]:
    """Returns the attribute, public or private, for each parameter of a class's constructors."""
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    names = {name for function in constructors for name in inspect.signature(function).parameters}
    names -= {"self", "args", "kwargs", "layers"}
    return {name: vars(layer).get(name, vars(layer).get(f"_{name}")) for name in sorted(names)}


def mode_of_metric(model: keras.Model, name: str) -> str:
    """Returns "min" if a metric should fall and "max" if it should rise, as Keras decides it."""
    judge = keras.callbacks.EarlyStopping(name)
    judge.set_model(model)
    try:
        judge._set_monitor_op()
    except ValueError:
        raise ValueError(
            f'Keras cannot tell whether \'{name}\' should rise or fall. Pass mode="max" or "min".'
        ) from None
    return "max" if judge.monitor_op(1, 0) else "min"


def has_call(model: keras.Model) -> bool:
    """Whether a model can be called. A subclass may have only a `train_step`."""
    return type(model).call is not keras.Model.call


def build_in_fit(model: keras.Model) -> None:
    """Builds the model as its first step would, from a callback of its `fit`. Trains nothing."""
    if (data := call_stack.variable_of_fit("epoch_iterator")) is None:
        return
    dataset = data._distributed_dataset
    if model.run_eagerly and has_call(model):
        model(keras.utils.unpack_x_y_sample_weight(next(iter(dataset)))[0])
    else:
        tf.function(model.train_step).get_concrete_function(dataset.element_spec)
