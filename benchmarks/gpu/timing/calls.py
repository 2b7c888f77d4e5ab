"""The calls of the kernels that are timed, with their inputs on the card."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

from benchmarks.common.workloads import BATCHES, LEARNING_RATE, WORKLOADS, Workload
from benchmarks.gpu import machine
from benchmarks.gpu.core import RULES, SCRATCH_BYTES, Array, Core, Table
from benchmarks.gpu.part import Settings

Step = Callable[[int], object]  # takes a batch's number
BLOCK_ROWS = 1009  # Large arrays repeat this many random rows.
BAG = 20
SHRINKING = 2000  # of rows and ids, on the stand-in


class Distinct(Workload):
    def id_batches(self, seed: int = 0) -> list[np.ndarray]:
        random = np.random.default_rng(seed)
        return [random.permutation(self.rows)[: self.ids] for _ in range(BATCHES)]


class TenTables(Workload):
    """They are stacked, as a collection stacks them, and each gets a tenth of the ids."""

    def id_batches(self, seed: int = 0) -> list[np.ndarray]:
        one = Workload(self.rows // 10, self.width, (self.ids or 0) // 10, self.skew)
        by_table = [np.array(one.id_batches(seed + t)) + t * one.rows for t in range(10)]
        return list(np.concatenate(by_table, 1))


SETS = {
    # The workload for which NVIDIA has published FBGEMM's times on an H100.
    "published": TenTables(16_777_210, 128, 1_048_570, 1.05),
    **{name: WORKLOADS[name] for name in ("uniform", "zipf", "narrow", "small", "dense")},
    "1M distinct rows": Distinct(4_000_000, 128, 1_000_000),
    f"bags of {BAG}": Workload(10_000_000, 64, 26 * 4096 * BAG, 1.05),
}
_UPDATED = "uniform", "zipf", "narrow", "small", "1M distinct rows"
# Each is a kernel's work, and a workload. "step" is a lookup and then Adam.
WITH_PEERS = [
    ("lookup", "published"),
    ("adam", "published"),
    *((rule, name) for name in _UPDATED for rule in RULES),
    ("pooling", f"bags of {BAG}"),
]
CALLS = [
    ("step", "published"),
    *WITH_PEERS,
    ("scoring", f"bags of {BAG}"),
    ("adam", "dense"),
    ("merging", "zipf"),
    ("unique", "zipf"),
    *((work, "1M distinct rows") for work in ("writing", "reading keys", "starting keys")),
]


def block(seed: int, width: int) -> np.ndarray:
    """Of one sign: an adaptive rule would turn the rounding of a sum near 0 into a whole step."""
    return np.random.default_rng(seed).random((BLOCK_ROWS, width), np.float32) / 100 + 0.001


@functools.cache
def _id_batches(workload: Workload) -> list[np.ndarray]:
    return workload.id_batches()


class Call:
    """One kind of work on one workload. `copies` of its arrays must fit on the card."""

    def __init__(self, core: Core, settings: Settings, work: str, name: str, copies: float) -> None:
        workload = SETS[name]
        if settings.stand_in:
            ids = workload.ids and BAG * (1 + workload.ids // SHRINKING // BAG)
            workload = dataclasses.replace(workload, rows=workload.rows // SHRINKING, ids=ids)
        self.core, self.work, self.rows, self.width = core, work, workload.rows, workload.width
        self.count = workload.ids or workload.rows
        self.rule = "adam" if work == "step" else work
        self.updates = self.rule in RULES
        self.slots = RULES[self.rule][0] if self.updates else int(work == "starting keys")
        self.bag = BAG if work in ("pooling", "scoring") else 1
        takes_rows = self.updates or work in ("merging", "writing")
        rows_held = (1 + self.slots) * self.rows + (1 + BATCHES * takes_rows) * self.count
        machine.require_memory(settings, copies * 4 * self.width * rows_held + SCRATCH_BYTES)

        self.batches = _id_batches(workload) if workload.ids else []
        self.distinct = len(np.unique(self.batches[0])) if self.batches else self.rows
        id_type = "int32" if work == "reading keys" else "int64"
        self.ids = [core.send(batch.astype(id_type)) for batch in self.batches]
        starts = [block(BATCHES, self.width), *[np.zeros((1, self.width))] * self.slots]
        self.table = Table([self._tiled(self.rows, start) for start in starts])
        blocks = [block(seed, self.width) for seed in range(BATCHES if takes_rows else 0)]
        self.values = [self._tiled(self.count, rows) for rows in blocks]
        if work == "starting keys":
            self.starters = [self.table.starter(batch, -0.05, 0.05) for batch in self.batches]
        # An unpooled lookup also has bags, of one id each. Scoring reads `sums` as its queries.
        self.bags = core.send((np.arange(self.count) // self.bag).astype("int32"))
        self.sums = self._tiled(self.count // self.bag, starts[0])
        kinds = "float32", "int32", "int64", "int64"
        self.scores, self.places, *self.counted = (Array(core, (self.count,), k) for k in kinds)

    def _tiled(self, rows: int, block: np.ndarray) -> Array:
        return Array(self.core, (rows, self.width)).tile(block)

    def __call__(self, batch: int) -> None:
        if not self.ids:
            return self.table.update(self.rule, LEARNING_RATE, None, self.values[batch])
        table, ids, (distinct, counts) = self.table, self.ids[batch], self.counted
        if self.work in ("step", "lookup", "pooling"):
            table.look_up(ids, self.bags, self.sums)
        if self.updates:
            table.update(self.rule, LEARNING_RATE, ids, self.values[batch])
        elif self.work == "scoring":
            table.score(ids, self.sums, self.bags, self.scores)
        elif self.work == "merging":
            table.merge(ids, self.values[batch], distinct, counts, self.sums)
        elif self.work == "unique":
            table.unique(ids, distinct, self.places)
        elif self.work == "writing":
            table.write(ids, self.values[batch])
        elif self.work == "reading keys":
            table.read_keys(ids, self.sums)
        elif self.work == "starting keys":
            self.starters[batch]()

    def least_bytes(self) -> int:
        """Each distinct row of the table moves once, and so does each row of an input or output."""
        if self.work == "unique":
            return (8 + 4) * self.count + 8 * self.distinct
        if self.work == "starting keys":
            return 4 * self.width * (1 + self.slots) * self.count
        once = self.distinct + self.count // self.bag
        update = self.count + 2 * (1 + self.slots) * self.distinct
        rows = once + update if self.work == "step" else update if self.updates else once
        return 4 * self.width * rows


def medians(
    steps: Mapping[str, Step], wait: Callable[[], None], rounds: int, together: int = 1
) -> dict[str, float]:
    """Returns each step's milliseconds, waiting for the card after every `together` calls.

    The steps take turns, after a round that is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for timed in [False] + [True] * rounds:
        for name, step in steps.items():
            for first in range(0, BATCHES, together):
                wait()
                start = time.perf_counter()
                for batch in range(first, first + together):
                    step(batch)
                wait()
                times[name] += [1000 * (time.perf_counter() - start) / together] * timed
    return {name: statistics.median(samples) for name, samples in times.items()}
