"""floor.cc, compiled for this processor and this width, at its best prefetch distance."""

import ctypes
import mmap
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common.workloads import BATCHES, Workload

ENTRIES_PER_TASK = 2048


def _array(shape: tuple[int, ...], values: np.ndarray | float, huge_pages: bool) -> np.ndarray:
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(memory, np.float32).reshape(shape)
    array[...] = values
    return array


def _grouped(ids: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(ids, kind="stable")
    distinct, starts = np.unique(ids[order], return_index=True)
    cuts = np.searchsorted(starts, np.arange(0, len(ids), ENTRIES_PER_TASK))
    tasks = np.union1d(cuts, [len(distinct)])
    return [a.astype(np.int32) for a in (order, np.append(starts, len(ids)), distinct, tasks)]


def _compiled(workload: Workload) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(__file__).with_name("floor.cc"), f"{folder}/floor.so"
        flags = [
            "-O3",
            "-march=native",
            "-fopenmp",
            "-shared",
            "-fPIC",
            f"-DWIDTH={workload.width}",
        ]
        subprocess.run(["g++", *flags, source, "-o", output], check=True)
        return ctypes.CDLL(output)


def floor(rule: str, workload: Workload) -> Callable[[int], None]:
    add_to_rows = _compiled(workload).AddToRows
    # The same kinds of page as tf_sparse has: huge under tables, ordinary under gradients.
    shape = (workload.rows, workload.width)
    arrays = [_array(shape, 1.0, True) for _ in range(2 if rule == "adagrad" else 3)]
    gradients = [_array(g.shape, g, False) for g in workload.gradients()]
    groups = [_grouped(ids) for ids in workload.id_batches()]

    def step(ahead: int, batch: int) -> None:
        pointers = (ctypes.c_void_p * len(arrays))(*(a.ctypes.data for a in arrays))
        inputs = [ctypes.c_void_p(a.ctypes.data) for a in (gradients[batch], *groups[batch])]
        add_to_rows(pointers, len(arrays), *inputs, len(groups[batch][-1]) - 1, ahead)

    return _at_best_distance(step)


def lookup_floor(rule: str, workload: Workload) -> Callable[[int], None]:
    copy_rows, batches = _compiled(workload).CopyRows, workload.id_batches()
    table = _array((workload.rows, workload.width), 1.0, True)
    rows = _array((len(batches[0]), workload.width), 0.0, True)

    def step(ahead: int, batch: int) -> None:
        source, ids, target = (
            ctypes.c_void_p(a.ctypes.data) for a in (table, batches[batch], rows)
        )
        copy_rows(source, ids, ctypes.c_int64(len(rows)), target, ahead)

    return _at_best_distance(step)


def _at_best_distance(step: Callable[[int, int], None]) -> Callable[[int], None]:
    def seconds(ahead: int) -> float:
        start = time.perf_counter()
        for batch in range(BATCHES):
            step(ahead, batch)
        return time.perf_counter() - start

    return partial(step, min(3 * [2, 4, 8, 16, 32, 64], key=seconds))
