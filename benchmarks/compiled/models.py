"""Models whose dense layers are much of a step, around our embedding layer or around Keras's."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np

from benchmarks.common.workloads import BATCHES, Workload

# Makes a layer from its numbers of rows and columns, as `keras.layers.Embedding` does.
Embedding = Callable[[int, int], keras.Layer]


@dataclass(frozen=True)
class Network:
    """One table, of which each example reads `ids` rows, and one output that is fitted by "mse"."""

    rows: int
    width: int
    ids: int
    batch: int
    blocks: int

    def build(self, embedding: Embedding) -> keras.Model:
        ids = keras.Input((self.ids,), dtype="int64")
        features = self._dense_layers(embedding(self.rows, self.width)(ids))
        return keras.Model(ids, keras.layers.Dense(1)(features))

    def batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns ids of shape [batch number, example, id], and a label for each example."""
        ids = Workload(self.rows, self.width, self.batch * self.ids, 1.05).id_batches()
        labels = np.random.default_rng(0).standard_normal((BATCHES, self.batch, 1), np.float32)
        return np.reshape(ids, (BATCHES, self.batch, self.ids)), labels

    def _dense_layers(self, rows: keras.KerasTensor) -> keras.KerasTensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Transformer(Network):
    """Encodes a sequence of ids."""

    heads: int = 2

    def _dense_layers(self, rows: keras.KerasTensor) -> keras.KerasTensor:
        layers, x = keras.layers, rows
        for _ in range(self.blocks):
            attended = layers.MultiHeadAttention(self.heads, self.width // self.heads)(x, x)
            x = layers.LayerNormalization()(x + attended)
            hidden = layers.Dense(4 * self.width, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(self.width)(hidden))
        return layers.GlobalAveragePooling1D()(x)


@dataclass(frozen=True)
class CrossNetwork(Network):
    """Multiplies the joined rows of an example's fields with each other, as DCN-V2 does."""

    def _dense_layers(self, rows: keras.KerasTensor) -> keras.KerasTensor:
        x = first = keras.layers.Flatten()(rows)
        for _ in range(self.blocks):
            x = x + first * keras.layers.Dense(self.ids * self.width)(x)
        return x


NETWORKS: dict[str, Network] = {
    "transformer": Transformer(rows=100_000, width=64, ids=50, batch=128, blocks=2),
    "cross network": CrossNetwork(rows=400_000, width=16, ids=26, batch=1024, blocks=2),
}
