"""Bundles: TensorFlow's checkpoint files, each an index and a data file with checksums."""

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

# Each bundle holds its own folder's and file's name, so that one from elsewhere is noticed.
_LABEL = "label"


def paths(folder: str, bundle: str) -> list[str]:
    prefix = tf.io.gfile.join(folder, bundle)
    return [f"{prefix}.index", f"{prefix}.data-00000-of-00001"]


def _label(folder: str, bundle: str) -> str:
    return f"{os.path.basename(folder)}/{bundle}"


def flush(*names: str) -> None:
    """Waits for the disk, so that a power cut cannot keep the manifest and lose the data."""
    for name in filter(os.path.exists, names):  # an object store has it once it is closed
        descriptor = os.open(name, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write(folder: str, bundle: str, tensors: Mapping[str, Any]) -> None:
    labelled = {_LABEL: tf.constant(_label(folder, bundle)), **tensors}
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=tf.io.gfile.join(folder, bundle),
            tensor_names=list(labelled),
            shape_and_slices=[""] * len(labelled),
            tensors=list(labelled.values()),
        )
    flush(*paths(folder, bundle))


def read(folder: str, bundle: str, key: str, dtype: str, shape: tuple[int, ...]) -> tf.Tensor:
    index, data = paths(folder, bundle)
    for name in (index, data):
        if not tf.io.gfile.exists(name):
            raise FileNotFoundError(f"The checkpoint's file {name} is missing.")
    try:
        with tf.device("CPU:0"):
            label, tensor = tf.raw_ops.RestoreV2(
                prefix=tf.io.gfile.join(folder, bundle),
                tensor_names=[_LABEL, key],
                shape_and_slices=["", ""],
                dtypes=[tf.string, tf.as_dtype(dtype)],
            )
    except tf.errors.OpError as error:
        raise ValueError(
            f"The checkpoint's file {data}, or its index {index}, is cut short, damaged or from "
            f"another checkpoint: {error.message}"
        ) from None
    if label != _label(folder, bundle) or tensor.shape != shape:
        raise ValueError(
            f"The checkpoint's files {data} and {index} do not belong there: they were written as "
            f"{label.numpy().decode()} with shape {tensor.shape}, and should have shape {shape}."
        )
    return tensor
