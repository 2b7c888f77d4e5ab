"""What compression has not yet sent of a weight's gradients."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.distribute.replicas import Replicas


class Remainder(keras.Variable):
    """Each replica has its own part. Reading gives their sum, and assigning divides it evenly."""

    def __init__(
        self, shape: Sequence[int], dtype: tf.DType, name: str, replicas: Replicas
    ) -> None:
        self.replicas = replicas
        apart = {"aggregation": "sum", "synchronization": "on_read"} if replicas.mirrors else {}
        super().__init__("zeros", tuple(shape), dtype.name, trainable=False, name=name, **apart)

    @property
    def part_count(self) -> int:
        return self.replicas.count if self.replicas.mirrors else 1

    def parts(self) -> dict[int, tf.Variable]:
        """Those of this process, by the replica's number."""
        own = self.value.values if self.replicas.mirrors else [self.value]
        first = self.replicas.workers.index * len(own) if self.replicas.workers else 0
        return dict(enumerate(own, first))
