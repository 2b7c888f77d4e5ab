"""Every use of a private name of Keras or TensorFlow, behind names of our own.

tests/test_keras_private.py fails by name when one of them moves.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from keras.src.export import export_utils
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"tf_sparse needs Keras's TensorFlow back end, but it is {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing Keras."
    )

_CHECKPOINT_KEY, _LABEL_KEY = "VARIABLE_VALUE", "LABEL"
KERAS_EXPORT, TENSORFLOW_EXPORT = "keras.src.export", "tensorflow.python.saved_model"
PEEKING_METHOD, AVERAGING_FUNCTION = "_maybe_symbolic_build", "reduce_per_replica"


def compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def abort_collectives(message: str) -> None:
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def cluster_of(strategy: tf.distribute.ParameterServerStrategy) -> tf.train.ClusterSpec:
    """Its public `cluster_resolver` is None."""
    return strategy._cluster_resolver.cluster_spec()


def partitions_variables(strategy: tf.distribute.ParameterServerStrategy) -> bool:
    return strategy.extended._variable_partitioner is not None


def declare_read_only(op: str) -> None:
    """Otherwise a `tf.function` runs it even if nothing needs it, and never beside another read."""
    auto_control_deps_utils.register_read_only_resource_op(op)


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


def symbolic_inputs(model: keras.Model) -> Any:
    """The nest of `keras.Input`s that the model was made from, or None."""
    return getattr(getattr(model, "_functional", model), "_inputs_struct", None)


def export_signature(model: keras.Model) -> Any:
    """The one that `model.export` would choose."""
    return export_utils.get_input_signature(model)


def resume_fit_at(model: keras.Model, epoch: int | None) -> None:
    """Takes effect if called from `on_train_begin`, and lasts until it is called with None."""
    model._initial_epoch = epoch


def resumed_epoch(model: keras.Model) -> int | None:
    return model._initial_epoch


def build_for(model: keras.Model, batch_spec: Any) -> None:
    """Builds whatever of the model, its loss, its metrics and its optimizer is not built."""
    model._symbolic_build(data_batch=batch_spec)


@contextlib.contextmanager
def held_in_tensors(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Iterator[None]:
    """While this lasts, the variables start from `values`, and assigning to them writes nothing.

    `keras.StatelessScope` would do that to all variables, and hide those not given to it from
    their regularizers.
    """

    def hold(variable: keras.Variable, value: Any) -> None:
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


# Keras does not tell a variable who updates it, an optimizer who wraps it, a layer that it is being
# exported or a strategy what a reduction is for. The call stack does.


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def callers(kind: type) -> Iterator[Any]:
    """The objects of this class that have a method on the call stack, innermost first."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            frame.f_locals.get("self"), kind
        ):
            yield frame.f_locals["self"]


def exporting() -> bool:
    packages = (f"{KERAS_EXPORT}.", f"{TENSORFLOW_EXPORT}.", "tf_sparse.saving.export")
    return any(frame.f_globals.get("__name__", "").startswith(packages) for frame in _frames())


def keras_is_peeking_at_a_batch() -> bool:
    """Whether the caller was called by Keras itself, to learn the shapes of the first batch."""
    return next(itertools.islice(_frames(), 3, None)).f_code.co_name == PEEKING_METHOD


def keras_is_averaging_logs() -> bool:
    return any(frame.f_code.co_name == AVERAGING_FUNCTION for frame in _frames())


class VariableHooks(keras.Variable):
    """A Keras variable around an existing `tf.Variable`, which decides how it is stored."""

    def __init__(self, variable: tf.Variable, name: str, trainable: bool) -> None:
        super().__init__(
            lambda shape, dtype: variable,
            shape=tuple(variable.shape),
            dtype=variable.dtype.name,
            trainable=trainable,
            autocast=False,  # or mixed precision would cast the whole table at every step
            name=name,
        )

    def store(self, value: tf.Tensor) -> None:
        raise NotImplementedError

    def checkpoint_value(self) -> tf.Tensor:
        raise NotImplementedError

    def checkpoint_label(self) -> str | None:
        """What must be the same where the value is restored, besides its shape."""
        raise NotImplementedError

    def restore_checkpoint_value(self, value: tf.Tensor, label: tf.Tensor | None) -> None:
        raise NotImplementedError

    def check_exportable(self) -> None:
        raise NotImplementedError

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> Any:
        self.check_exportable()
        return super()._export_to_saved_model_graph(*args, **kwargs)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        self._initialize(initializer(self.shape, self.dtype))

    def _direct_assign(self, value: tf.Tensor) -> None:
        self.store(value)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        with tf.device("CPU:0"):
            tensors = {_CHECKPOINT_KEY: tf.identity(self.checkpoint_value())}
            label = self.checkpoint_label()
            return {**tensors, _LABEL_KEY: tf.constant(label)} if label else tensors

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        self.restore_checkpoint_value(
            restored_tensors[_CHECKPOINT_KEY], restored_tensors.get(_LABEL_KEY)
        )
        return tf.no_op()

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        # An asynchronous checkpoint writes from these copies.
        with tf.device("CPU:0"):
            if self in object_map:
                object_map[self].assign(self.checkpoint_value())
            else:
                object_map[self] = tf.Variable(self.checkpoint_value(), trainable=False)


class OptimizerHooks(keras.Optimizer):
    """What an optimizer that replaces `apply` still needs from Keras's base class."""

    def variable_key(self, variable: Any) -> Any:
        """The same for a Keras variable, its `tf.Variable` and each replica's copy of that."""
        return self._var_key(variable)

    def track(self, variable: keras.Variable) -> None:
        """Adds to `variables`. Assigning would too, but not while a wrapper builds us."""
        self._track_variable(variable)

    def step_counter(self) -> tf.Variable:
        """Counts calls of `apply`, whereas `iterations` counts whole accumulated steps."""
        return self._iterations.value

    def decays(self, variable: Any) -> bool:
        return self.weight_decay is not None and self._use_weight_decay(variable)

    def gradient_sums(self) -> Sequence[keras.Variable]:
        return self._accumulated_gradients

    def moving_averages(self) -> Sequence[keras.Variable]:
        return self._model_variables_moving_average

    def built_variables(self) -> Sequence[Any]:
        return self._trainable_variables

    def expose(self, variables: Sequence[Any], averages: Iterable[Any] | None) -> None:
        """Sets the lists that `SwapEMAWeights` reads, and leaves what is checkpointed as it is."""
        object.__setattr__(self, "_trainable_variables", list(variables))
        if averages is not None:
            object.__setattr__(self, "_model_variables_moving_average", averages)

    def without_missing(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Pairs of gradient and variable, less those that Keras warns of or assigns (float8)."""
        present = self._filter_empty_gradients(gradients, variables)
        return list(zip(*self._overwrite_variables_directly_with_gradients(*present), strict=True))
