"""The models whose whole step is timed. NumPy only, so that any environment has it."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks.common.workloads import BATCHES, Workload


@dataclass(frozen=True)
class Model:
    head: str  # "products" of the first table's row with the second's, or one "linear" unit
    rows: tuple[int, ...]
    ids: tuple[int, ...]  # an example, for each table
    width: int
    batch: int
    form: str = "separate"  # our layers; or "scored" with `queries=`, or "joined" in a collection

    def resized(self, rows: float, width: int, batch: int) -> "Model":
        return replace(self, rows=tuple(int(rows * n) for n in self.rows), width=width, batch=batch)

    def id_batches(self) -> list[np.ndarray]:
        """Returns an array of shape [batch number, example, id] for each table."""
        return [
            np.reshape(
                Workload(rows, self.width, self.batch * ids, 1.05).id_batches(seed),
                (BATCHES, self.batch, ids),
            )
            for seed, (rows, ids) in enumerate(zip(self.rows, self.ids, strict=True))
        ]

    def labels(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((BATCHES, self.batch, 1), np.float32)


_FACTORISATION = Model("products", (1_000_000, 200_000), (1, 1), 64, 1024)
_SKIP_GRAM = Model("products", (1_000_000, 1_000_000), (1, 6), 128, 4096)
_FIELDS = Model("linear", (200_000,) * 26, (1,) * 26, 16, 2048)
_SCORED, _JOINED = replace(_SKIP_GRAM, form="scored"), replace(_FIELDS, form="joined")
MODELS = {
    "factorisation": _FACTORISATION,
    "skip-gram": _SKIP_GRAM,
    "scored": _SCORED,
    "fields": _FIELDS,
    "joined": _JOINED,
    "factorisation, resized": _FACTORISATION.resized(3, 40, 3000),
    "skip-gram, resized": _SKIP_GRAM.resized(0.3, 100, 1500),
    "scored, resized": _SCORED.resized(0.3, 100, 1500),
    "fields, resized": _FIELDS.resized(0.5, 24, 700),
    "joined, resized": _JOINED.resized(0.5, 24, 700),
}
RUN = 20  # steps_per_execution, where it is used
STEPS = 100  # that are timed together: one epoch of `fit`
