"""Measures the cost of writing exports and change files. Each case needs a process of its own."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.common import memory
from benchmarks.common.contender import turn
from benchmarks.common.workloads import TABLE_SETS
from benchmarks.dynamic.ours import update_of
from benchmarks.serving.model import WORKLOAD, around

MIB = 2**20
ROUNDS = 5


def _table(tracked: bool = True) -> tf_sparse.DistEmbedding:
    return tf_sparse.DistEmbedding(WORKLOAD.rows, WORKLOAD.width, track_changes=tracked)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_memory(folder: Path, kind: str) -> None:
    model = around(_table())
    before = memory.resident()
    memory.reset_peak()
    tf_sparse.export(model, folder, table_dtype="int8", updatable=kind == "updatable")
    added, size = memory.peak() - before, _size(folder)
    print(
        f"{kind} int8 export: {size / MIB:.0f} MiB; adds {added / MIB:.0f} MiB, {added / size:.2f}x"
    )


def changes(folder: Path) -> None:
    model, random = around(table := _table()), np.random.default_rng(0)
    export, path, times = folder / "export", folder / "changes.npz", []
    for _ in range(ROUNDS):
        whole = _seconds(
            partial(tf_sparse.export, model, export, table_dtype="int8", updatable=True)
        )
        server = tf.saved_model.load(export)
        ids = random.choice(WORKLOAD.rows, WORKLOAD.rows // 100, replace=False)
        table.set_rows(ids, random.normal(size=(len(ids), WORKLOAD.width)))
        writing = _seconds(partial(tf_sparse.export_changes, model, path))
        applying = _seconds(partial(server.signatures["update"], **np.load(path)))
        times.append((whole, writing, applying))
    whole, writing, applying = np.median(times, 0)
    size = path.stat().st_size
    print(f"1% of the rows: {size / MIB:.1f} MiB, {size / _size(export):.2%} of the export")
    print(f"export {whole:.2f} s; export_changes {writing:.3f} s, {writing / whole:.3f}x")
    print(f"the server's first update {applying:.3f} s")


def tracking(folder: Path) -> None:
    batches = list(map(tf.constant, WORKLOAD.id_batches()))
    steps: list[Callable[[int], None]] = []
    for tracked in (False, True):
        model = around(table := _table(tracked))
        if tracked:
            tf_sparse.export(model, folder, table_dtype="int8", updatable=True)
        update = tf.function(update_of(table, "adagrad", WORKLOAD))
        steps.append(partial(lambda update, batch: update(batches[batch]), update))
        turn(steps[-1], 0)
    times = [[turn(step, 0) for step in steps] for _ in range(10 * ROUNDS)]
    plain, tracked_ms = (
        statistics.median(np.concatenate(samples)) for samples in zip(*times, strict=True)
    )
    print(f"a step: {plain:.2f} ms, and {tracked_ms:.2f} ms tracked, {tracked_ms / plain:.3f}x")


def many_tables(folder: Path, kind: str) -> None:
    shape, bags = TABLE_SETS[f"260 {kind}"], kind == "bags"
    tables = {
        f"table{number}": tf_sparse.Table(rows, shape.width, combiner="mean" if bags else None)
        for number, rows in enumerate(shape.rows)
    }
    inputs = {
        name: keras.Input((None,) if bags else (), dtype="int64", ragged=bags, name=name)
        for name in tables
    }
    found = tf_sparse.DistEmbeddingCollection(tables)(inputs)
    head = keras.layers.Dense(1)(keras.layers.Concatenate()(list(found.values())))
    seconds = _seconds(partial(tf_sparse.export, keras.Model(inputs, head), folder))
    print(f"260 tables, {kind}: {_size(folder) / memory.GIB:.2f} GiB exported in {seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        globals()[sys.argv[1]](Path(directory), *sys.argv[2:])
