"""Applies an update rule to one variable, by the custom op or by the portable form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import tensorflow as tf

from tf_sparse.ops import checks, library, rows
from tf_sparse.ops.host import on_host
from tf_sparse.ops.merge import merge_portably
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import round_stochastically


class Rule(Protocol):
    """An update rule of cc/core/rules.h, with the same arithmetic in stock ops."""

    @property
    def name(self) -> str:
        """The `kName` of the C++ rule."""

    @property
    def hyperparameters(self) -> Sequence[float | tf.Tensor]:
        """Numbers or float64 scalars, in the order that the C++ rule reads them."""

    def update(
        self, g: tf.Tensor, w: tf.Tensor, state: list[tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the new rows of the weights and of each state. `learning_rate` is float64."""


@dataclass(frozen=True)
class Step:
    """All that one update needs besides the variables."""

    rule: Rule
    learning_rate: float | tf.Tensor  # a float64 scalar
    gradient_scale: float = 1.0
    weight_decay: float = 0.0
    l2: float = 0.0
    duplicates: str = "sum"
    table: str = ""  # for messages
    mode: Mode = Mode(BackEnd.KERNEL)  # noqa: RUF009
    # For a half-precision variable: the four int64 of RoundingNoise::Make in cc/core/storage.h.
    rounding: tf.Tensor | None = None
    checked: bool = False  # whether the gradient has passed its checks, so that a GPU need not wait
    counted_rows: Sequence[int] = ()  # the first row and the end of each table that it updates


def apply(
    step: Step, variable: tf.Variable, states: Sequence[tf.Variable], gradient: rows.Gradient
) -> tf.Operation | None:
    """Updates the rows that a standardized gradient touches, and their state. Returns the op."""
    in_form = apply_kernel if step.mode.has_kernel else apply_portably
    return in_form(step, variable, states, gradient)


@dataclass(frozen=True)
class SgdRule:
    """Gradient descent as a `Rule`, for `SparseSGD` and for `write_rounded`."""

    momentum: float = 0.0
    nesterov: bool = False

    @property
    def name(self) -> str:
        return "sgd" if not self.momentum else "nesterov" if self.nesterov else "momentum"

    @property
    def hyperparameters(self) -> list[float]:
        return [self.momentum] if self.momentum else []

    def update(
        self, g: tf.Tensor, w: tf.Tensor, state: list[tf.Tensor], learning_rate: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        descent = g * tf.cast(learning_rate, g.dtype)
        if not self.momentum:
            return w - descent, []
        velocity = state[0] * self.momentum - descent
        return w + (velocity * self.momentum - descent if self.nesterov else velocity), [velocity]


def write_rounded(
    variable: tf.Variable, ids: tf.Tensor | None, values: tf.Tensor, rounding: tf.Tensor | None
) -> tf.Operation | None:
    """Writes distinct rows, or all. With a `rounding` key it rounds them as a step does.

    It takes a step of the whole difference, so that the noise is the same under any sharding.
    """
    if rounding is None:
        return rows.write(variable, ids, values)
    difference = tf.cast(rows.read(variable, ids), tf.float32) - tf.cast(values, tf.float32)
    gradient = difference if ids is None else tf.IndexedSlices(difference, ids)
    mode = Mode.of_update().at(variable)
    step = Step(SgdRule(), 1.0, mode=mode, rounding=rounding, checked=True)
    return apply(step, variable, [], gradient)


def apply_kernel(
    step: Step, variable: tf.Variable, states: Sequence[tf.Variable], gradient: rows.Gradient
) -> tf.Operation | None:
    """Does the work of `apply` with one op of ours, which also checks and merges."""
    scalars = step.learning_rate, step.gradient_scale, step.weight_decay, step.l2
    with on_host():
        learning_rate, gradient_scale, weight_decay, l2, *hyperparameters = (
            tf.convert_to_tensor(value, tf.float64)
            for value in (*scalars, *step.rule.hyperparameters)
        )
    common = {
        "variable": variable.handle,
        "states": [state.handle for state in states],
        "learning_rate": learning_rate,
        "gradient_scale": gradient_scale,
        "weight_decay": weight_decay,
        "l2": l2,
        "hyperparameters": hyperparameters,
        "rounding": [] if step.rounding is None else [step.rounding],
        "rule": step.rule.name,
        "table": step.table,
        "counted_rows": list(step.counted_rows),
        "name": step.rule.name,
    }
    if not isinstance(gradient, tf.IndexedSlices):
        return library.kernels.tf_sparse_apply_dense(gradient=gradient, **common)
    common.update(ids=gradient.indices, duplicates=step.duplicates, checked=step.checked)
    if picked := Picked.behind(gradient, variable.shape[0]):
        return library.kernels.tf_sparse_apply_spread(
            gradients=picked.matrices, **picked.op_inputs(), **common
        )
    return library.kernels.tf_sparse_apply_rows(gradient=gradient.values, **common)


def apply_portably(
    step: Step, variable: tf.Variable, states: Sequence[tf.Variable], gradient: rows.Gradient
) -> tf.Operation | None:
    """Does the work of `apply` in stock ops."""
    checked = checks.enforce(checks.check_gradient(gradient, variable.shape, step.table))
    if 0 in variable.shape or rows.values_of(gradient).shape.num_elements() == 0:
        return tf.group(checked)  # XLA cannot gather from an empty array
    with tf.control_dependencies(checked):
        if isinstance(gradient, tf.IndexedSlices):
            merged = merge_portably(gradient, variable.shape[0], step.table)
            gradient = merged.slices(step.duplicates)
        ids, g = rows.ids_of(gradient), rows.values_of(gradient)

        def scalar(value: float | tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.convert_to_tensor(value, tf.float64), g.dtype)

        learning_rate = tf.convert_to_tensor(step.learning_rate, tf.float64)
        w = tf.cast(rows.read(variable, ids), g.dtype)
        g *= scalar(step.gradient_scale)
        if step.weight_decay:
            w -= w * scalar(learning_rate * step.weight_decay)
        if step.l2:
            g += w * scalar(step.l2)
        w, state = step.rule.update(g, w, [rows.read(s, ids) for s in states], learning_rate)
        if step.rounding is not None:
            w = round_stochastically(w, variable.dtype, step.rounding)
        written = zip([variable, *states], [w, *state], strict=True)
        return tf.group([rows.write(target, ids, values) for target, values in written])
