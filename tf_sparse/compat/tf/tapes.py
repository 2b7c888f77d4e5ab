"""Asks what TensorFlow's gradient tapes are doing, and gives them custom gradients."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import gradients_util

_gradient_numbers = itertools.count()


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether forward-mode differentiation follows any of the tensors."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def tapes_are_paused() -> bool:
    """Whether gradient tapes are paused, as in the forward pass of `tf.recompute_grad`."""
    return pywrap_tfe.TFE_Py_TapeSetIsStopped()


def is_at_most_first_order(source: tf.Tensor) -> bool:
    """Whether no tape records, or just one watches `source` and that one is not persistent."""
    first_order = gradients_util.POSSIBLE_GRADIENT_TYPES_FIRST_ORDER
    return (
        not tape_is_recording() or gradients_util.PossibleTapeGradientTypes([source]) == first_order
    )


def may_differentiate_again(sources: Sequence[tf.Tensor]) -> bool:
    """Whether several tapes watch some of the sources, or one that is persistent does."""
    kinds = gradients_util.PossibleTapeGradientTypes(list(sources))
    return bool(kinds == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER)


def record_on_tapes(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: Callable[..., Any]
) -> None:
    """Tells the tapes that `backward` alone takes the outputs' gradients to the inputs."""
    record.record_operation("tf_sparse", list(outputs), list(inputs), backward)


def register_while_alive(gradient: Callable[..., Any]) -> str:
    """Registers a gradient function under a new name, for as long as the caller keeps it alive.

    `gradient` takes the gradients of an op's outputs. TensorFlow has no public way to unregister.
    """
    name, weak = f"TfSparseGradient{next(_gradient_numbers)}", weakref.proxy(gradient)
    tf.RegisterGradient(name)(lambda _, *upstream: weak(*upstream))
    weakref.finalize(gradient, ops.gradient_registry._registry.pop, name, None).atexit = False
    return name
