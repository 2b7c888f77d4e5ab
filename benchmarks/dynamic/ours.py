"""tf_sparse's contenders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.common.workloads import LEARNING_RATE, Workload
from benchmarks.dynamic.steps import Update, random_keys, stepper, updater

Step = Callable[[int], None]


def update_of(layer: Any, rule: str, workload: Workload) -> Update:
    layer.build()
    optimizer = (tf_sparse.SparseAdam if rule == "adam" else tf_sparse.SparseAdagrad)(LEARNING_RATE)
    optimizer.build(layer.weights)
    return updater(partial(layer, training=True), lambda: layer.weights, optimizer, workload)


def _dynamic(rule: str, workload: Workload, **options: Any) -> Update:
    layer = tf_sparse.DynamicEmbedding(workload.rows, workload.width, **options)
    return update_of(layer, rule, workload)


def plain(rule: str, workload: Workload) -> Step:
    layer = tf_sparse.DistEmbedding(workload.rows, workload.width)
    return stepper(update_of(layer, rule, workload), np.arange(workload.rows), workload)


def keyed(rule: str, workload: Workload) -> Step:
    return stepper(_dynamic(rule, workload), random_keys(workload.rows), workload)


def sequential(rule: str, workload: Workload) -> Step:
    return stepper(_dynamic(rule, workload), np.arange(workload.rows), workload)


def strided(rule: str, workload: Workload) -> Step:
    return stepper(_dynamic(rule, workload), np.arange(workload.rows) << 32, workload)


def churn(rule: str, workload: Workload, eviction: str = "lru") -> Step:
    """A tenth of each batch's distinct keys, with all their occurrences, are new at each step."""
    update, keys = _dynamic(rule, workload, eviction=eviction), random_keys(workload.rows)
    stepper(update, keys, workload)
    random, batches = np.random.default_rng(1), []
    for ids in workload.id_batches():
        distinct, places = np.unique(ids, return_inverse=True)
        is_new = random.permutation(len(distinct)) < len(distinct) / 10
        batches.append((tf.constant(keys[ids]), tf.constant(is_new[places], tf.int64)))
    steps = tf.Variable(0, dtype=tf.int64)
    function = tf.function(lambda old, is_new: update(old + is_new * steps.assign_add(1)))
    return lambda batch: function(*batches[batch])


churn_lfu = partial(churn, eviction="lfu")
