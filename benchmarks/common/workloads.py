"""The ids and gradients that every contender gets. NumPy only, so that any environment has it."""

from dataclasses import dataclass

import numpy as np

# Enough that no batch is still in a cache when its turn comes again.
BATCHES = 12
LEARNING_RATE = 1e-3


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


@dataclass(frozen=True)
class Tables:
    """Sizes rise from 10 to `largest` in 26 equal ratios, and then begin again."""

    count: int
    largest: int
    bag: int  # the mean number of ids
    width: int = 64
    batch: int = 4096

    @property
    def rows(self) -> list[int]:
        return np.resize(
            np.geomspace(10, self.largest, 26).round().astype(int), self.count
        ).tolist()

    def bags(self) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """Returns Zipf ids and the length of each bag, for each batch and table."""
        by_table = []
        for seed, rows in enumerate(self.rows):
            random = np.random.default_rng(seed)
            lengths = 1 + random.poisson(self.bag - 1, (BATCHES, self.batch))
            ids = Workload(rows, self.width, lengths.sum(1).max(), 1.05).id_batches(seed)
            by_table.append(
                [(batch_ids[: n.sum()], n) for batch_ids, n in zip(ids, lengths, strict=True)]
            )
        return [list(batch) for batch in zip(*by_table, strict=True)]

    def gradient(self) -> np.ndarray:
        """Returns a gradient for the pooled rows, by table."""
        shape = (self.count, self.batch, self.width)
        return np.random.default_rng(1).standard_normal(shape, np.float32) / 100

    def counts_and_labels(self, counts: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(2)
        clicks = random.random((BATCHES, self.batch, 1)) < 0.25
        return random.random((BATCHES, self.batch, counts), np.float32), clicks.astype("float32")


@dataclass(frozen=True)
class Search:
    """Each of a batch's `queries` asks for its best `k` rows, by the dot product."""

    rows: int
    width: int
    queries: int
    k: int

    def vectors(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.rows, self.width), np.float32)

    def query_batches(self) -> np.ndarray:
        shape = (BATCHES, self.queries, self.width)
        return np.random.default_rng(1).standard_normal(shape, np.float32)


SEARCHES = {
    "batch": Search(1_000_000, 64, 256, 100),
    "resized": Search(300_000, 200, 100, 10),
    "one query": Search(1_000_000, 64, 1, 100),
}

TABLE_SETS = {
    "single": Tables(26, 4_000_000, 1),
    "bags": Tables(26, 4_000_000, 20),
    # Smaller, so that ten times as many fit in memory.
    "26 single": Tables(26, 400_000, 1),
    "260 single": Tables(260, 400_000, 1),
    "26 bags": Tables(26, 400_000, 20),
    "260 bags": Tables(260, 400_000, 20),
}

WORKLOADS = {
    "uniform": Workload(4_000_000, 64, 65_536),
    "zipf": Workload(4_000_000, 64, 65_536, 1.05),
    "narrow": Workload(10_000_000, 16, 262_144, 1.05),
    "small": Workload(1_000_000, 64, 1_024, 1.05),
    "dense": Workload(30_000, 1_000, None),
    "linear": Workload(2**24, 1, 262_144, 1.05),
    # Other shapes and skews.
    "width50": Workload(4_000_000, 50, 65_536, 1.05),
    "width200": Workload(1_000_000, 200, 32_768, 1.05),
    "mild": Workload(4_000_000, 64, 65_536, 0.8),
    "steep": Workload(4_000_000, 64, 65_536, 1.4),
}
