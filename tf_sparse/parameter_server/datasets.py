"""The forms in which `ParameterServerTrainer` takes data."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.cluster import shuffling

_KERAS_BATCH_SIZE = 32


def make_share(dataset_fn: Callable[..., Any], workers: int, index: tf.Tensor) -> tf.data.Dataset:
    """Makes one worker's dataset, in a graph that all workers run.

    If it shuffles without a seed before a `shard`, as `list_files` does, the shares would overlap.
    It is then made again with a seed.
    """
    dataset = _make(dataset_fn, workers, index)
    return make_seeded(dataset_fn, workers, index) if _shares_overlap(dataset) else dataset


@tf.autograph.experimental.do_not_convert  # AutoGraph warns of each `:=` that it meets
def _shares_overlap(dataset: tf.data.Dataset) -> bool:
    return shuffling.UNSEEDED in shuffling.seeds_in(shuffling.before_shards(dataset))


def make_seeded(
    dataset_fn: Callable[..., Any], workers: int = 1, index: int | tf.Tensor = 0
) -> tf.data.Dataset:
    """Makes a dataset in a graph, in the same order wherever and whenever that graph runs."""
    graph = tf.compat.v1.get_default_graph()
    given = graph.seed
    graph.seed = shuffling.new_seed() if given is None else given
    try:
        return _make(dataset_fn, workers, index)
    finally:
        graph.seed = given


def _make(dataset_fn: Callable[..., Any], workers: int, index: int | tf.Tensor) -> tf.data.Dataset:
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
    """Returns a dataset as it is, and a tuple of arrays in batches of Keras's default size."""
    if isinstance(data, tf.data.Dataset):
        return data
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        examples = tf.data.Dataset.from_tensor_slices(keras.tree.lists_to_tuples(data))
        return examples.batch(_KERAS_BATCH_SIZE)
    raise TypeError(
        "Data to evaluate on must be a function that makes a tf.data.Dataset, a dataset, or a "
        f"tuple of inputs, targets and perhaps weights. Received: {type(data).__name__}"
    )
