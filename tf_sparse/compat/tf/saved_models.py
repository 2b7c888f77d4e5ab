"""Wraps the private parts of `tf.saved_model` that an export needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.saved_model import save_context

from tf_sparse.compat.tf import graphs


def refuse_saving(reason: str) -> None:
    """Makes `tf.saved_model.save` raise on the function being traced, and on any that calls it."""
    for graph in graphs.enclosing_graphs():
        if graph.building_function:
            graph.mark_as_unsaveable(reason)


class _UnequalPolicy:
    """Acts as the default policy for saving variables, and is equal to nothing else."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.saved_model.experimental.VariablePolicy.NONE, name)


@contextmanager
def separate_traces() -> Iterator[None]:
    """Makes each `tf.function` in the block trace anew, and keeps that trace from later calls.

    TensorFlow keeps a function's traces apart by the variable policy of the save that made them.
    """
    state, options = save_context._save_context, tf.saved_model.SaveOptions()
    outer = state.options() if state.in_save_context() else None
    options.experimental_variable_policy = _UnequalPolicy()
    state.enter_save_context(options)
    try:
        yield
    finally:
        state.enter_save_context(outer) if outer else state.exit_save_context()


def parse_graphs(content: bytes) -> list[tf.compat.v1.MetaGraphDef] | None:
    """Returns the graphs in the content of a saved_model.pb, or None if it is something else."""
    try:
        return list(saved_model_pb2.SavedModel.FromString(content).meta_graphs)
    except DecodeError:
        return None


def new_trackable() -> Any:
    """Returns an object whose attributes are saved, even `variables`, unlike a `tf.Module`'s."""
    return tf.__internal__.tracking.AutoTrackable()


def owners_of_captures(function: tf.types.experimental.ConcreteFunction) -> list[Any]:
    """Returns the variables and other resources, such as vocabularies, that a function uses."""
    references = (getattr(tensor, "_parent_trackable", None) for tensor in function.captured_inputs)
    return [owner for reference in references if reference and (owner := reference()) is not None]
