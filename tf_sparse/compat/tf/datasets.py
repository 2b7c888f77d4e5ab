"""Looks into a `tf.data.Dataset`, which has no public way to say what it is made of."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, shard_op


def stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the dataset and all those that it draws from, each once."""
    found, pending = {}, [dataset]
    while pending:
        if id(stage := pending.pop()) not in found:
            found[id(stage)] = stage
            pending += stage._inputs()
    return list(found.values())


def is_shard(stage: tf.data.Dataset) -> bool:
    return isinstance(stage, shard_op._ShardDataset)


def is_opaque(stage: tf.data.Dataset) -> bool:
    """Whether a stage hides its inputs, as does a dataset that a `tf.function` has returned."""
    return isinstance(stage, dataset_ops._VariantDataset)


def seeds_of(stage: tf.data.Dataset) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns the two seeds of a stage that shuffles or samples. Zeros stand for no seed."""
    return (stage._seed, stage._seed2) if hasattr(stage, "_seed2") else None


def functions_of(stage: tf.data.Dataset) -> Iterator[Any]:
    """Yields the concrete functions of a stage such as `map` or `interleave`."""
    return (wrapper.function for wrapper in stage._functions())
