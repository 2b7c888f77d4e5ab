"""The forms in which `ParameterServerTrainer` takes data."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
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
    dataset = make_dataset(dataset_fn, workers, index)
    if not shuffling.is_unseeded(shuffling.seeds_in(shuffling.before_shards(dataset))):
        return dataset
    with _seeded():
        return make_dataset(dataset_fn, workers, index)


def make_in_one_order(dataset_fn: Callable[..., Any]) -> tf.data.Dataset:
    """Makes a whole dataset in a graph, in the same order wherever and whenever that runs."""
    with _seeded():
        return make_dataset(dataset_fn)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    given = graph.seed
    graph.seed = shuffling.new_seed() if given is None else given
    try:
        yield
    finally:
        graph.seed = given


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
