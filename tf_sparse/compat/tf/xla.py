"""What `tf.xla.experimental.jit_scope` needs beside it to give few and large programs."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import attributes


def withdraw(op: tf.Operation) -> None:
    """Takes back the mark that a `jit_scope` gave an op of the graph that is being traced."""
    op._set_attr(attributes.XLA_COMPILE_OPTIONAL, tf.compat.v1.AttrValue(b=False))


def without_rewrites(function: Callable[..., Any], passes: tuple[str, ...]) -> Callable[..., Any]:
    """Wraps a function, so that the graphs it calls skip these passes of TensorFlow's optimizer.

    They are fields of `RewriterConfig`. The public switch is for all threads and all functions.
    """

    @tf.autograph.experimental.do_not_convert
    def call(*args: Any, **kwargs: Any) -> Any:
        runtime = context.context()
        usual = runtime.function_call_options
        changed = _options(usual.executor_type, usual.config_proto_serialized, passes)
        runtime.function_call_options = changed
        try:
            return function(*args, **kwargs)
        finally:
            runtime.function_call_options = usual

    return call


@functools.lru_cache(maxsize=8)
def _options(executor: str | None, usual_config: bytes, passes: tuple[str, ...]) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(usual_config)
    for name in passes:
        setattr(config.graph_options.rewrite_options, name, "OFF")
    return context.FunctionCallOptions(executor, config)
