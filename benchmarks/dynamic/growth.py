"""Measures pauses and memory as a dynamic table grows. Each case needs a process of its own."""

import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

import tf_sparse
from benchmarks.common import memory
from benchmarks.common.workloads import WORKLOADS, Workload
from benchmarks.dynamic.ours import update_of
from benchmarks.dynamic.steps import random_keys

MIB = 2**20
WORKLOAD = WORKLOADS["zipf"]
_KEPT: list[object] = []  # freeing these would hide as much of the table's memory


def _start(capacity: int, rule: str, workload: Workload, **options: Any) -> tuple[Any, Any, int]:
    """Returns a layer, its step, and the process's memory without them.

    Steps on a table of one batch come first, so that a step's own memory is not counted.
    """
    assert workload.ids
    small = tf_sparse.DynamicEmbedding(workload.ids, workload.width, **options)
    warm_up = tf.function(update_of(small, rule, workload))
    _KEPT.append(warm_up)
    for number in range(20):
        warm_up(tf.constant(random_keys(workload.ids, number)))
    before = memory.resident()
    memory.reset_peak()
    layer = tf_sparse.DynamicEmbedding(capacity, workload.width, **options)
    return layer, tf.function(update_of(layer, rule, workload)), before


def _new_keys(count: int, workload: Workload) -> Iterator[tuple[int, tf.Tensor]]:
    """Yields batches of keys that occur once, each with the number of keys so far."""
    size = workload.ids or 1
    for number in range(1, -(-count // size) + 1):
        yield number * size, tf.constant(random_keys(size, number))


def pauses() -> None:
    _, update, _ = _start(2 * WORKLOAD.rows, "adam", WORKLOAD)
    times = []
    for _, keys in _new_keys(WORKLOAD.rows, WORKLOAD):
        start = time.perf_counter()
        update(keys)
        times.append(1000 * (time.perf_counter() - start))
    median, longest = statistics.median(times[1:]), max(times[1:])  # the first compiles the graph
    print(
        f"Filling to 4M keys: the median step takes {median:.0f} ms, the longest {longest:.0f} ms."
    )


def per_key(eviction: str) -> None:
    _, update, before = _start(20_000_000, "adagrad", WORKLOAD, eviction=eviction)
    row_and_state, overheads = 2 * 4 * WORKLOAD.width, []
    for held, keys in _new_keys(16_000_000, WORKLOAD):
        update(keys)
        if held >= 1_000_000:
            overheads.append((memory.peak() - before) / held - row_and_state)
    print(
        f"From 1M to 16M keys ({eviction}): at the peak, {min(overheads):.0f} to "
        f"{max(overheads):.0f} bytes a key above its row and state."
    )


def nearly_empty() -> None:
    workload = Workload(0, WORKLOAD.width, 10_000)
    _, update, before = _start(20_000_000, "adam", workload)
    update(tf.constant(random_keys(10_000)))
    print(f"10,000 keys in a capacity of 20M: {(memory.peak() - before) / MIB:.0f} MiB.")


def stream() -> None:
    layer, update, before = _start(1_000_000, "adam", WORKLOAD, min_count=2)
    sizes: dict[int, float] = {}
    for seen, keys in _new_keys(50_000_000, WORKLOAD):
        update(keys)
        sizes.setdefault(seen // 5_000_000 * 5, (memory.resident() - before) / MIB)
    text = ", ".join(f"{sizes[millions]:.0f} MiB after {millions}M" for millions in (5, 25, 50))
    print(f"Keys that occur once, with min_count=2 and a capacity of 1M: {text}.", layer.stats())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
