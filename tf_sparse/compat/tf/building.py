"""Lets an optimizer make its variables during a trace without causing a second one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Makes variables eagerly, unseen by a `tf.function`, which would otherwise trace again.

    This suits only variables that nothing earlier in the step reads. A loss scale is not one: until
    it exists, Keras's `scale_loss` uses a constant, which only the second trace replaces.
    """

    def create(next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        return next_creator(**{**options, "experimental_enable_variable_lifting": False})

    with tf.init_scope(), tf.variable_creator_scope(create):
        yield
