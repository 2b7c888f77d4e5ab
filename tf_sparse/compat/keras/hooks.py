"""Wraps the private methods and attributes of Keras's layers, variables and optimizers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import stateless_scope

_CHECKPOINT_KEY, _LABEL_KEY = "VARIABLE_VALUE", "LABEL"


class LayerHooks(keras.Layer):
    """A layer that is told when Keras clears its `losses`, and when Keras reads them."""

    def _begin_forward_pass(self) -> None:
        """Runs when the outermost layer or model is called."""

    def _complete_losses(self) -> None:
        """Runs when `losses` is about to be read, and may still call `add_loss`."""

    def _clear_losses(self) -> None:
        super()._clear_losses()
        self._begin_forward_pass()

    def _get_own_losses(self) -> list[tf.Tensor]:
        self._complete_losses()
        return super()._get_own_losses()


def begin_forward_pass(layer: LayerHooks) -> None:
    """Clears the layer's losses, as Keras does when it is the outermost one that is called."""
    layer._clear_losses()


class VariableHooks(keras.Variable):
    """Wraps an existing `tf.Variable`, and lets a subclass control assignment and checkpoints."""

    def __init__(self, variable: tf.Variable, name: str, trainable: bool) -> None:
        super().__init__(
            lambda shape, dtype: variable,
            shape=tuple(variable.shape),
            dtype=variable.dtype.name,
            trainable=trainable,
            autocast=False,  # or mixed precision would cast the whole table at every step
            name=name,
        )

    @property
    def is_stateless(self) -> bool:
        """Whether a `keras.StatelessScope` keeps what is assigned, and `store` is not called."""
        return stateless_scope.in_stateless_scope()

    def store(self, value: tf.Tensor) -> None:
        """Writes the value that `assign` was given."""
        raise NotImplementedError

    def checkpoint_value(self) -> tf.Tensor:
        """Returns what a `tf.train.Checkpoint` saves for this variable."""
        raise NotImplementedError

    def checkpoint_label(self) -> str | None:
        """Returns a text to save beside the value, which `restore_checkpoint_value` gets back."""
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
    """Gives an optimizer that replaces `apply` the private parts of Keras's base class."""

    def variable_key(self, variable: Any) -> Any:
        """Returns a key that a Keras variable shares with its `tf.Variable` and its replicas."""
        return self._var_key(variable)

    def track(self, variable: keras.Variable) -> None:
        """Adds to `variables`, which setting an attribute does not while a wrapper builds us."""
        self._track_variable(variable)

    def step_counter(self) -> tf.Variable:
        """Returns the count of calls of `apply`. `iterations` counts whole accumulated steps."""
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

    def with_gradients(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Returns the variables to update. Keras warns of the others, or assigns them (float8)."""
        present = self._filter_empty_gradients(gradients, variables)
        return list(self._overwrite_variables_directly_with_gradients(*present)[1])


def settings_of(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Returns the config, with a schedule or a callable as it is. Not all can be serialized."""
    rate = optimizer._learning_rate
    if isinstance(rate, keras.Variable):
        return optimizer.get_config()
    without_rate: Any = object.__new__(type(optimizer))
    vars(without_rate).update(vars(optimizer), _learning_rate=None)
    return {**without_rate.get_config(), "learning_rate": rate}


def decay_exclusion(optimizer: keras.Optimizer) -> re.Pattern[str] | None:
    """Returns the `var_names` of `exclude_from_weight_decay`, as one pattern."""
    return getattr(optimizer, "_exclude_from_weight_decay_pattern", None)


def mapped_optimizers(wrappers: Iterable[keras.Optimizer]) -> Iterator[tuple[str, keras.Optimizer]]:
    """Yields each pattern and its optimizer, from the wrappers that have an `OptimizerMap`."""
    for wrapper in wrappers:
        mapping = getattr(wrapper, "_optimizer_map", None)
        if isinstance(mapping, keras.optimizers.OptimizerMap):
            yield from mapping.items()
