"""The two halves of a round trip, each for a process of its own."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import memory


class Case(NamedTuple):
    kind: str
    rows: int
    width: int
    path: Path


class Figures(NamedTuple):
    seconds: float
    added: int
    sample: bytes  # some rows from all over the table


def _layer(case: Case) -> Any:
    import tf_sparse  # here, so that the parent does not import TensorFlow

    if case.kind == "fixed":
        layer = tf_sparse.DistEmbedding(case.rows, case.width)
    else:
        keeps = case.kind == "strings"
        layer = tf_sparse.DynamicEmbedding(case.rows, case.width, keep_strings=keeps)
    layer.build(None)
    return layer


def _ids(case: Case, numbers: np.ndarray) -> Any:
    if case.kind == "fixed":
        return numbers
    keys = numbers * 0x2545F4914F6CDD1D  # which wraps around, and keeps them distinct
    return [f"id-{key % 2**64:016x}" for key in keys.tolist()] if case.kind == "strings" else keys


def _sample(case: Case, layer: Any) -> bytes:
    return layer.get_rows(_ids(case, np.linspace(0, case.rows - 1, 999, dtype=np.int64))).tobytes()


def exported(case: Case) -> tuple[int, Figures]:
    """Returns the peak memory of making and filling the table, and the figures of its export."""
    layer, random, step = _layer(case), np.random.default_rng(0), 2**19 // (case.width + 16)
    for start in range(0, case.rows, step) if case.kind != "fixed" else []:
        numbers = np.arange(start, min(start + step, case.rows))
        rows = random.random((len(numbers), case.width), np.float32) / 10 - 0.05
        layer.set_rows(_ids(case, numbers), rows)
    table = memory.peak()
    memory.reset_peak()
    before, began = memory.resident(), time.perf_counter()
    assert layer.export_rows(case.path) == case.rows
    seconds, added = time.perf_counter() - began, memory.peak() - before
    return table, Figures(seconds, added, _sample(case, layer))


def imported(case: Case, table: int) -> Figures:
    layer, began = _layer(case), time.perf_counter()
    assert layer.import_rows(case.path) == case.rows
    return Figures(time.perf_counter() - began, memory.peak() - table, _sample(case, layer))
