"""TensorFlow Recommenders Addons, in an environment with tfra.txt installed."""

import os
from collections.abc import Callable

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding

from benchmarks.common.workloads import LEARNING_RATE, Workload
from benchmarks.dynamic.steps import random_keys, stepper, updater


def keyed(rule: str, workload: Workload) -> Callable[[int], None]:
    """The table is given its size in advance, and the layer merges repeated keys itself."""
    layer = dynamic_embedding.keras.layers.Embedding(
        workload.width,
        initializer=tf.keras.initializers.RandomUniform(),
        init_capacity=workload.rows,
        name=f"table_{rule}",
    )
    rules = tf.keras.optimizers.legacy
    optimizer = (rules.Adam if rule == "adam" else rules.Adagrad)(LEARNING_RATE)
    optimizer = dynamic_embedding.DynamicEmbeddingOptimizer(optimizer)
    update = updater(layer, lambda: layer.trainable_variables, optimizer, workload)
    return stepper(update, random_keys(workload.rows), workload)
