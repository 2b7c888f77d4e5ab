"""Metrics that workers count and the chief adds up.

On a server they would lose counts, because Keras's `assign_add` reads and then writes, and would
count a batch again when it is recomputed. So a step starts from zeros, and returns what it added.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras.models import build_for, held_in_tensors


class Outcome(NamedTuple):
    """What one call of a worker has counted."""

    steps: int | tf.Tensor
    rejected: int | tf.Tensor
    staleness: int | tf.Tensor  # the sum over the accepted pushes
    counts: np.ndarray | tf.Tensor  # float64: the metrics' variables, then any logs of no metric

    def packed(self) -> tf.Tensor:
        """Returns one tensor, so that the chief makes one fetch."""
        numbers = [tf.cast(number, tf.float64) for number in self[:3]]
        return tf.concat([numbers, self.counts], 0)


class Tally:
    """The totals of a model's metrics. Making one builds the model for batches of that spec."""

    def __init__(self, model: keras.Model, batch_spec: Any) -> None:
        with model.distribute_strategy.scope():
            build_for(model, batch_spec)
        self.model = model
        self._variables = list(model.metrics_variables)
        self._size = sum(variable.shape.num_elements() for variable in self._variables)
        self._other_logs: dict[str, tf.TensorShape] = {}
        self._names: list[str] = []
        self._started: dict[int, tf.Tensor] = {}
        self._results = tf.function(self._compute_results, autograph=False)
        self.reset()

    def reset(self) -> None:
        self._totals = np.zeros(self._size)
        self._latest = np.zeros(0)

    def nothing(self) -> tf.Tensor:
        """Returns the counts before any step."""
        return tf.zeros([self._size], tf.float64)

    @contextlib.contextmanager
    def starting_from(self, counts: tf.Tensor) -> Iterator[None]:
        """Makes the metrics count in tensors, from these values on, while a step is traced."""
        with held_in_tensors(self._variables, _split(counts, [v.shape for v in self._variables])):
            self._started = {id(variable): variable.value for variable in self._variables}
            yield

    def counts(self, logs: object) -> tf.Tensor:
        """Returns the counts inside `starting_from`, with the logs that no metric has counted."""
        logs = logs if isinstance(logs, dict) else {}
        self._names, counted = list(logs), set[str]()
        for metric in self.model.metrics:
            if any(v.value is not self._started[id(v)] for v in metric.variables):
                result = metric.result()
                counted.update(result if isinstance(result, dict) else [metric.name])
        other = {k: tf.convert_to_tensor(v) for k, v in logs.items() if k not in counted}
        self._other_logs = {name: value.shape for name, value in other.items()}
        parts = [*(variable.value for variable in self._variables), *other.values()]
        return tf.concat([tf.reshape(tf.cast(part, tf.float64), [-1]) for part in parts], 0)

    def add(self, packed: np.ndarray) -> Outcome:
        """Adds a call's counts to the totals, and returns its outcome unpacked."""
        steps, rejected, staleness, counts = *map(int, packed[:3]), packed[3:]
        self._totals += counts[: self._size]
        if len(counts) > self._size:
            self._latest = counts[self._size :]
        return Outcome(steps, rejected, staleness, counts)

    def logs(self) -> dict[str, Any]:
        """Returns the metrics' results so far, and the latest value of every other log."""
        logs = dict(self._results(self._totals))
        if len(self._latest):
            shapes = list(self._other_logs.values())
            logs.update(zip(self._other_logs, _split(self._latest, shapes), strict=True))
        return {name: logs[name].numpy().tolist() for name in self._names}

    def publish(self) -> None:
        """Makes the model's metrics say what has been counted."""
        values = _split(self._totals, [variable.shape for variable in self._variables])
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(tf.cast(value, variable.dtype))

    def _compute_results(self, totals: tf.Tensor) -> dict[str, tf.Tensor]:
        with self.starting_from(totals):
            return self.model.get_metrics_result()


def _split(vector: tf.Tensor | np.ndarray, shapes: list[tf.TensorShape]) -> list[tf.Tensor]:
    """Cuts a vector into tensors of these shapes. Whatever follows them is left out."""
    ends = np.cumsum([0, *(shape.num_elements() for shape in shapes)]).tolist()
    return [tf.reshape(vector[ends[i] : ends[i + 1]], shape) for i, shape in enumerate(shapes)]
