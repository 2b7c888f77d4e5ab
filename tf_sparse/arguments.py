"""Checks constructors' arguments, and passes them on."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

DTypeLike: TypeAlias = str | tf.DType | np.dtype | type | None
# An initializer, regularizer or constraint as Keras takes it: a name, a config, or itself.
Identifier: TypeAlias = str | dict[str, Any] | Callable[..., Any]


def taken_by(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Picks from a constructor's `locals()` the arguments that the class `kind` takes too."""
    return {name: given[name] for name in inspect.signature(kind).parameters if name in given}


def number(name: str, value: Any, below: float = math.inf, at_most: float = math.inf) -> float:
    """Returns `value` as a float if it is a real number from 0 up to the given limit."""
    if not (is_real(value) and 0 <= value < below and value <= at_most):
        interval = f"[0, {at_most:g}]" if at_most < below else f"[0, {below:g})"
        raise ValueError(f"`{name}` must be a number in {interval}. Received: {name}={value!r}")
    return float(value)


def positive_number(name: str, value: Any) -> float:
    if not (is_real(value) and 0 < value < math.inf):
        raise ValueError(f"`{name}` must be a number above 0. Received: {name}={value!r}")
    return float(value)


def real_array(subject: str, array: Any, shape: tuple[int, ...], note: str = "") -> np.ndarray:
    """Returns the array if it holds real numbers and has this shape. `subject` begins the error."""
    values = np.asarray(array)
    if values.shape != shape or values.dtype.kind in "OSUcMm":
        raise ValueError(
            f"{subject} needs real numbers of shape {shape}{note}. "
            f"Received: {values.dtype} of shape {values.shape}"
        )
    return values


def is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def positive_integer(name: str, value: Any, at_most: float = math.inf) -> int:
    if not is_integer(value) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    if value > at_most:
        raise ValueError(f"`{name}` may be at most {at_most:,}. Received: {name}={value!r}")
    return int(value)


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}")
    return value


def dtype_name(name: str, value: DTypeLike, choices: Sequence[str]) -> str | None:
    if value is None:
        return None
    return one_of(name, getattr(value, "name", getattr(value, "__name__", value)), choices)
