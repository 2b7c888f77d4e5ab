"""Leaves out the steps whose gradients are not sound, for `skip_non_finite`, and counts them."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops.host import on_host, placed

_SKIPPED = (
    "Optimizer '{}' skipped a step, because a gradient held NaN, inf or a huge number. Its "
    "`skipped_steps` counts this and later ones. What the forward pass wrote is not undone, so the "
    "epoch's logged loss, or the statistics of a BatchNormalization, may now be NaN."
)


class Skipping:
    """One optimizer's count of skipped steps. It is not among the variables that files hold."""

    def __init__(
        self, optimizer: str, device: str, is_remote: bool, warn_once: Callable[[str], None]
    ) -> None:
        """`device` is that of the optimizer's step counter, which `is_remote` on a server."""
        zero = partial(tf.Variable, 0, trainable=False, dtype=tf.int64, name="skipped_steps")
        self.count = create_plainly(zero, device)
        self._message, self._is_remote = _SKIPPED.format(optimizer), is_remote
        self._warn = partial(warn_once, self._message)

    def note(self) -> None:
        """Counts a skipped step and warns. A server prints instead, and XLA can do neither."""
        with placed(self.count.device):
            count = self.count.assign_add(1)
        if tf.executing_eagerly():
            self._warn()
        elif self._is_remote:
            tf.cond(tf.equal(count, 1), self._print, lambda: None)
        elif not compiling_with_xla():
            with on_host():
                tf.numpy_function(self._warn, [], [])

    def _print(self) -> None:
        tf.print(self._message)


def step_if(
    is_sound: tf.Tensor | None, skipping: Skipping | None, step: Callable[[], None]
) -> None:
    """Takes the step, or else notes that it was skipped. Without the option it always takes it."""
    if skipping is None:
        step()
    else:
        tf.cond(is_sound, step, skipping.note)
