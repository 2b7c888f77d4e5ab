"""The forms in which `ParameterServerTrainer` takes data."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

_KERAS_BATCH_SIZE = 32


def make_dataset(
    dataset_fn: Callable[..., Any], workers: int = 1, index: int | tf.Tensor = 0
) -> tf.data.Dataset:
    """Calls `dataset_fn`, with a `tf.distribute.InputContext` unless it has no use for one."""
    if not callable(dataset_fn):
        raise TypeError(
            "`dataset_fn` must be a function that makes a tf.data.Dataset, so that each worker can "
            f"make its own. Received: {type(dataset_fn).__name__}"
        )
    takes_context = any(
        p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        and (p.default is p.empty or p.default is None)
        for p in list(inspect.signature(dataset_fn).parameters.values())[:1]
    )
    context = tf.distribute.InputContext(workers, index)
    dataset = dataset_fn(context) if takes_context else dataset_fn()
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"`dataset_fn` must return a tf.data.Dataset. Received: {type(dataset).__name__}"
        )
    return dataset


def as_dataset(data: object) -> tf.data.Dataset:
    if isinstance(data, tf.data.Dataset):
        return data
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        return tf.data.Dataset.from_tensor_slices(keras.tree.lists_to_tuples(data)).batch(
            _KERAS_BATCH_SIZE
        )
    raise TypeError(
        "Data to evaluate on must be a function that makes a tf.data.Dataset, a dataset, or a "
        f"tuple of inputs, targets and perhaps weights. Received: {type(data).__name__}"
    )
