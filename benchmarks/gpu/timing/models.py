"""The models whose whole step is timed. NumPy only, so that any environment has it."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from benchmarks.common.workloads import BATCHES, TABLE_SETS
from benchmarks.fit.models import MODELS, Model


@dataclass(frozen=True)
class Timed(Model):
    """Beside the heads of `Model`, there are "dlrm", which pools, and "transformer"."""

    blocks: int = 0  # of a transformer
    heads: int = 0

    def counts(self, count: int) -> np.ndarray:
        return np.random.default_rng(2).random((BATCHES, self.batch, count), np.float32)

    def with_rows(self, share: float) -> "Timed":
        return replace(self, rows=tuple(max(10, int(share * rows)) for rows in self.rows))

    def tiny(self) -> "Timed":
        few = replace(
            self, rows=self.rows[:2], ids=self.ids[:2], batch=8, blocks=min(self.blocks, 1)
        )
        return few.with_rows(0.001)


def _dlrm(name: str) -> Timed:
    tables = TABLE_SETS[name]
    ids = (tables.bag,) * tables.count
    return Timed("dlrm", tuple(tables.rows), ids, tables.width, tables.batch)


def timed_models() -> dict[str, Timed]:
    """The most telling come first, in case the time runs out."""
    from benchmarks.compiled.models import NETWORKS, Transformer  # which need Keras

    network = NETWORKS["transformer"]
    assert isinstance(network, Transformer)
    sizes = (network.rows,), (network.ids,), network.width, network.batch
    return {
        "dlrm": _dlrm("single"),
        "transformer": Timed("transformer", *sizes, blocks=network.blocks, heads=network.heads),
        **{
            name: Timed(**asdict(MODELS[name])) for name in ("factorisation", "skip-gram", "fields")
        },
        "dlrm, bags of 20": _dlrm("bags"),
    }
