"""What compression has not yet sent of a weight's gradients."""

from collections.abc import Sequence

import keras
import tensorflow as tf


class Residual(keras.Variable):
    """A variable with a part on each replica. Reading sums them, and assigning divides evenly."""

    def __init__(
        self, shape: Sequence[int], dtype: tf.DType, name: str, part_count: int, process: int
    ) -> None:
        """`part_count` is over all processes, and `process` is this one's number."""
        self.part_count = part_count
        self._process = process
        apart = {"aggregation": "sum", "synchronization": "on_read"} if part_count > 1 else {}
        super().__init__("zeros", tuple(shape), dtype.name, trainable=False, name=name, **apart)

    def parts(self) -> dict[int, tf.Variable]:
        """Returns this process's parts, by the number of their replica."""
        local = self.value.values if self.part_count > 1 else [self.value]
        return dict(enumerate(local, self._process * len(local)))
