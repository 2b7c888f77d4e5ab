"""Trains a model whose table and state have more than 2^31 elements each."""

import os
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.gpu import devices, machine
from benchmarks.gpu.part import Checks, NotRunError, Settings

WIDTH = 64
BOUNDARY = 2**31 // WIDTH  # the first row whose offset is no int32
MOST_PEAK = 1.1  # as a multiple of the table and its state


def _train(settings: Settings, lookup: str) -> str:
    boundary = 1024 if settings.stand_in else BOUNDARY
    rows = boundary + 1000
    size = 2 * 4 * rows * WIDTH
    machine.require_memory(settings, MOST_PEAK * size)
    layer = tf_sparse.DistEmbedding(rows, WIDTH, combiner="sum" if lookup == "pooled" else None)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layer])
    optimizer, jit = tf_sparse.SparseAdagrad(0.5), devices.default_jit(settings)
    model.compile(optimizer, lambda _, found: keras.ops.sum(found), jit_compile=jit)
    ids = np.array([3, rows - 1, boundary, boundary + 7], "int32")
    others = [0, 7, 999, rows - 2, boundary - 1]
    before, untouched = layer.get_rows(ids), layer.get_rows(others)
    np.testing.assert_array_less(0, np.abs(before).sum(1))
    model.train_on_batch(ids[:, None], np.zeros(len(ids)))
    np.testing.assert_allclose(layer.get_rows(ids), before - 0.5 / np.sqrt(1.1), atol=1e-5)
    np.testing.assert_array_equal(layer.get_rows(others), untouched)
    if settings.stand_in:
        raise NotRunError(f"The stand-in fills its memory, so only {rows:,} rows were tried.")
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] / size
    np.testing.assert_array_less(peak, MOST_PEAK)
    return f"The peak is {peak:.2f}x the table and its state."


def checks(settings: Settings, lookup: str) -> Checks:
    """Each lookup has a process to itself, so that no earlier table counts toward the peak."""
    # An allocator that grows would round each array up to twice its size.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false"
    devices.start_for_checks(settings)
    return {"one step of Adagrad": partial(_train, settings, lookup)}


unpooled, pooled = (partial(checks, lookup=lookup) for lookup in ("unpooled", "pooled"))
