"""Writes a SavedModel for serving."""

import os
from collections.abc import Sequence
from typing import Any

import keras


def export(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    input_signature: Sequence[Any] | None = None,
) -> None:
    """Writes a SavedModel that holds only stock TensorFlow ops, and no optimizer state.

    It has the endpoints `serve` and `serving_default`, and treats bad ids as the model does.

    Args:
        model: A built Keras model.
        directory: Where to write; any path that `tf.io.gfile` takes.
        input_signature: A `tf.TensorSpec`, or a nest of them, for each argument of the model. A
            subclassed model needs it to take integer ids: Keras would assume float32.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    model.export(os.fspath(directory), verbose=False, input_signature=input_signature)
