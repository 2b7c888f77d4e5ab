"""Copies the optimizer that a table was given, and keeps the original in touch with its copies.

A table's description may serve several models, and is often made outside the strategy's scope. So
its optimizer never trains the table itself: each layer makes a copy when it is built.
"""

import re
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras import hooks
from tf_sparse.optimizers.state import StatefulOptimizer

_MERGED = (
    "Optimizer '{}' equals that of another table in its layer, so one copy trains both tables, and "
    "a new `learning_rate` would change both. To keep them apart, give each a `name`. To change "
    "both, set `layer.optimizer_of(table).learning_rate`."
)


class CopiedOptimizer(StatefulOptimizer):
    """The part of our optimizers that lets one stand for the copies that layers have made of it."""

    def _latest_copy(self) -> Self | None:
        """Returns the copy that speaks for this optimizer, unless this one trains weights too."""
        return None if self.built else next(reversed(list(self._state.copies)), None)

    @property
    def iterations(self) -> Any:
        """How many steps have been taken. For a table's optimizer, by the latest layer's copy."""
        copy = self._latest_copy()
        return copy.iterations if copy else super().iterations

    @property
    def learning_rate(self) -> Any:
        """The current learning rate. Setting that of a table's optimizer sets its copies' too."""
        copy, are_merged = self._latest_copy(), list(self._state.copies.values())
        rate = copy.learning_rate if copy else super().learning_rate
        if not are_merged or (copy and are_merged == [False]):
            return rate
        return tf.convert_to_tensor(rate)  # which has no `assign`: that would miss some tables

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if any(self._state.copies.values()):
            raise ValueError(_MERGED.format(self.name))
        for optimizer in (self, *self._state.copies):
            keras.Optimizer.learning_rate.fset(optimizer, value)


def copy_of(optimizer: StatefulOptimizer) -> Any:
    """Returns an optimizer with the same settings and no state, made in the current scope."""
    copy = type(optimizer).from_config(hooks.settings_of(optimizer))
    if pattern := hooks.decay_exclusion(optimizer):
        copy.exclude_from_weight_decay(var_names=[pattern.pattern])
    return copy


def likeness_of(optimizer: StatefulOptimizer) -> object:
    """Returns a value that is equal for optimizers for which one copy can do the work."""
    settings = {**hooks.settings_of(optimizer), "name": given_name(optimizer)}
    return type(optimizer), hooks.decay_exclusion(optimizer), _comparable(settings)


def _comparable(value: Any) -> object:
    """Returns plain data as it is, and a schedule's attributes. Anything else is only itself."""
    if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
        return type(value), _comparable(vars(value))
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        value = np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value if isinstance(value, str | int | float | None) else (type(value), id(value))


def given_name(optimizer: keras.Optimizer) -> str | None:
    """Returns its name, unless that is a default one such as "adamw" or "sparse_adam_1"."""
    stem = re.sub(r"_\d+$|_", "", optimizer.name).lower()
    defaults = {kind.__name__.lower() for kind in type(optimizer).__mro__}
    return None if stem in defaults else optimizer.name
