"""The ids and gradients that every contender gets. NumPy only, so that any environment has it."""

from dataclasses import dataclass

import numpy as np

# Enough that no batch is still in a cache when its turn comes again.
BATCHES = 12


@dataclass(frozen=True)
class Workload:
    rows: int
    width: int
    ids: int | None  # None: a dense gradient
    skew: float = 0.0  # Zipf's exponent; 0 is uniform

    def id_batches(self, seed: int = 0) -> list[np.ndarray]:
        random = np.random.default_rng(seed)
        cumulative = np.cumsum(np.arange(1, self.rows + 1) ** -self.skew)
        row_of_rank = np.random.default_rng(0).permutation(self.rows)
        draws = random.random((BATCHES, self.ids or 0)) * cumulative[-1]
        return list(row_of_rank[np.searchsorted(cumulative, draws)])

    def gradients(self) -> list[np.ndarray]:
        """Small, as a loss's are, so that no contender overflows or meets denormals."""
        random = np.random.default_rng(1)
        shape = (self.ids or self.rows, self.width)
        count = BATCHES if self.ids else 2
        return [random.standard_normal(shape, np.float32) / 100 for _ in range(count)]


WORKLOADS = {
    "uniform": Workload(4_000_000, 64, 65_536),
    "zipf": Workload(4_000_000, 64, 65_536, 1.05),
    "narrow": Workload(10_000_000, 16, 262_144, 1.05),
    "small": Workload(1_000_000, 64, 1_024, 1.05),
    "dense": Workload(30_000, 1_000, None),
    # Other shapes and skews.
    "width50": Workload(4_000_000, 50, 65_536, 1.05),
    "width200": Workload(1_000_000, 200, 32_768, 1.05),
    "mild": Workload(4_000_000, 64, 65_536, 0.8),
    "steep": Workload(4_000_000, 64, 65_536, 1.4),
}
