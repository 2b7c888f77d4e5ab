"""Writes a SavedModel for serving."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tf_sparse.internals.models import all_layers, export_signature, symbolic_inputs
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.layers.inputs.features import form_of
from tf_sparse.ops.back_end import for_export
from tf_sparse.saving.contents import check_built, transport_of
from tf_sparse.serving.draft import GRAPH_FILE, draft_of

# How the names of ops begin that a server lacks, or that wait for other workers.
_UNSERVABLE = ("TfSparse", "Collective")


def export(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    input_signature: Sequence[Any] | None = None,
) -> None:
    """Writes a SavedModel that holds only stock TensorFlow ops, and no optimizer state.

    It has the endpoints `serve` and `serving_default`, and treats bad ids as the model does.
    Across workers, every worker must call this; the chief gathers the tables and writes, as it
    does from parameter servers. An export that fails leaves the folder as it was.

    Args:
        model: A built Keras model.
        directory: Where to write; any path that `tf.io.gfile` takes.
        input_signature: A `tf.TypeSpec`, or a nest of them, for each argument of the model. A
            subclassed model needs it to take integer ids: Keras would assume float32.
    """
    check_built(model)
    transport = transport_of(model)
    transport.finish_steps()
    writes = transport.processes.is_chief
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, TableLayer):
                stack.enter_context(tables_of(layer).within_reach(wanted=writes))
        with transport.processes.together():
            if writes:
                with draft_of(os.fspath(directory)) as draft, for_export():
                    _archive(model, input_signature).write_out(
                        draft, transport.save_options(), False
                    )
                    _check_ops(draft)


def _archive(model: keras.Model, signature: Sequence[Any] | None) -> keras.export.ExportArchive:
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
    return archive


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


def _check_ops(directory: str) -> None:
    """A `tf.function` in the model may have been traced for training, and be used again."""
    with tf.io.gfile.GFile(tf.io.gfile.join(directory, GRAPH_FILE), "rb") as file:
        (meta_graph,) = saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs
    graph = meta_graph.graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    if found := sorted({node.op for node in nodes if node.op.startswith(_UNSERVABLE)}):
        raise ValueError(
            f"The export would hold the ops {found}, which a server cannot run, so it was not "
            "written. They come from a tf.function in the model that was traced before the export, "
            "or from a call of `tf_sparse.deduplicate`. Take the tf.function decorator off."
        )
