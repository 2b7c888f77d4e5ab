"""Writes a SavedModel for serving."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.distribute.servers import finish_scheduled_steps, has_servers
from tf_sparse.distribute.workers import is_chief, together
from tf_sparse.keras_private import all_layers, export_signature, symbolic_inputs
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.features import form_of
from tf_sparse.saving.contents import workers_of


def export(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    input_signature: Sequence[Any] | None = None,
) -> None:
    """Writes a SavedModel that holds only stock TensorFlow ops, and no optimizer state.

    It has the endpoints `serve` and `serving_default`, and treats bad ids as the model does.
    Across workers, every worker must call this; the chief gathers the tables and writes, as it
    does from parameter servers.

    Args:
        model: A built Keras model.
        directory: Where to write; any path that `tf.io.gfile` takes.
        input_signature: A `tf.TypeSpec`, or a nest of them, for each argument of the model. A
            subclassed model needs it to take integer ids: Keras would assume float32.
    """
    workers = workers_of(model)
    finish_scheduled_steps(model.distribute_strategy)
    layers = [layer for layer in all_layers(model) if isinstance(layer, TableLayer) and layer.built]
    writes = is_chief(workers)
    with contextlib.ExitStack() as stack:
        for layer in layers if workers else []:
            stack.enter_context(layer._gathered(wanted=writes))
        with together(workers):
            if writes:
                _write(model, os.fspath(directory), input_signature)


def _write(model: keras.Model, directory: str, signature: Sequence[Any] | None) -> None:
    specs = signature or keras.tree.map_structure(_spec_of, [symbolic_inputs(model)])
    composite = tf.RaggedTensorSpec | tf.SparseTensorSpec
    archive = keras.export.ExportArchive()
    if any(isinstance(spec, composite) for spec in keras.tree.flatten(specs)):
        # Keras would make every input dense.
        serve = tf.function(lambda *inputs: model(*inputs, training=False), specs, autograph=False)
        archive.track(model)
        serve.get_concrete_function()
        archive.add_endpoint("serve", serve)
    else:
        archive.track_and_add_endpoint("serve", model, signature or export_signature(model))
    # Or each parameter server would write its variables into a folder of its own machine.
    writer = "/job:chief" if has_servers(model.distribute_strategy) else None
    archive.write_out(directory, tf.saved_model.SaveOptions(experimental_io_device=writer), False)


def _spec_of(tensor: keras.KerasTensor | None) -> tf.TypeSpec | None:
    if tensor is None:
        return None
    shape = [None, *tensor.shape[1:]]
    if form_of(tensor) == "ragged":
        return tf.RaggedTensorSpec(
            shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits_dtype or tf.int64
        )
    if form_of(tensor) == "sparse":
        return tf.SparseTensorSpec(shape, tensor.dtype)
    return tf.TensorSpec(shape, tensor.dtype, tensor.name)
