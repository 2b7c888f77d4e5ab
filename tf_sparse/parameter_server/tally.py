"""Metrics that workers count and the chief adds up.

On a server they would lose counts, because Keras's `assign_add` reads and then writes, and would
count a batch again when it is recomputed. So a step starts from zeros, and returns what it added.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat.keras.models import held_in_tensors


class Tally:
    """Counts travel as one float64 vector: the metrics' variables, then any logs of no metric."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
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
        return tf.zeros([self._size], tf.float64)

    @contextlib.contextmanager
    def starting_from(self, counts: tf.Tensor) -> Iterator[None]:
        """Enter this to trace a step, and call `counts` before leaving it."""
        with held_in_tensors(self._variables, _split(counts, [v.shape for v in self._variables])):
            self._started = {id(variable): variable.value for variable in self._variables}
            yield

    def counts(self, logs: object) -> tf.Tensor:
        """A log that is not of a metric which the step updated is reported as it is."""
        logs = logs if isinstance(logs, dict) else {}
        self._names, counted = list(logs), set[str]()
        for metric in self._model.metrics:
            if any(own.value is not self._started[id(own)] for own in metric.variables):
                result = metric.result()
                counted.update(result if isinstance(result, dict) else [metric.name])
        other = {k: tf.convert_to_tensor(v) for k, v in logs.items() if k not in counted}
        self._other_logs = {name: value.shape for name, value in other.items()}
        parts = [*(variable.value for variable in self._variables), *other.values()]
        return tf.concat([tf.reshape(tf.cast(part, tf.float64), [-1]) for part in parts], 0)

    def add(self, counts: np.ndarray) -> None:
        self._totals += counts[: self._size]
        if len(counts) > self._size:
            self._latest = counts[self._size :]

    def logs(self) -> dict[str, Any]:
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
            return self._model.get_metrics_result()


def _split(vector: tf.Tensor | np.ndarray, shapes: list[tf.TensorShape]) -> list[tf.Tensor]:
    ends = np.cumsum([shape.num_elements() for shape in shapes]).tolist()
    return [
        tf.reshape(vector[end - shape.num_elements() : end], shape)
        for shape, end in zip(shapes, ends, strict=True)
    ]
