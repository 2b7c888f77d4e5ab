"""Writes a SavedModel for serving."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import keras

from tf_sparse.distribute.workers import is_chief, together
from tf_sparse.keras_private import all_layers
from tf_sparse.layers.embedding import DistEmbedding
from tf_sparse.saving.contents import workers_of


def export(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    input_signature: Sequence[Any] | None = None,
) -> None:
    """Writes a SavedModel that holds only stock TensorFlow ops, and no optimizer state.

    It has the endpoints `serve` and `serving_default`, and treats bad ids as the model does.
    Across workers, every worker must call this; the chief gathers the tables and writes.

    Args:
        model: A built Keras model.
        directory: Where to write; any path that `tf.io.gfile` takes.
        input_signature: A `tf.TensorSpec`, or a nest of them, for each argument of the model. A
            subclassed model needs it to take integer ids: Keras would assume float32.
    """
    workers = workers_of(model)
    layers = [
        layer for layer in all_layers(model) if isinstance(layer, DistEmbedding) and layer.built
    ]
    writes = is_chief(workers)
    with contextlib.ExitStack() as stack:
        for layer in layers if workers else []:
            stack.enter_context(layer._gathered(wanted=writes))
        with together(workers):
            if writes:
                model.export(os.fspath(directory), verbose=False, input_signature=input_signature)
