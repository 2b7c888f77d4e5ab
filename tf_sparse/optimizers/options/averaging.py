"""Keras's moving average of the weights, exact, with work only on the rows that change.

While a row stays at w for k steps, its average moves from a to w + momentum^k (a - w). So each row
records the step that its average dates from, and catches up just before the row is next written.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from tf_sparse.internals.graphs import compiling_with_xla
from tf_sparse.ops import rows
from tf_sparse.storage.devices import placed
from tf_sparse.storage.row_span import pieces
from tf_sparse.storage.shard import Shard, Weight, name_of

_SWAPS_ON_THE_GPU = (
    "SwapEMAWeights takes all of '{}' to the GPU, though the table is on the host. If it does not "
    "fit, leave the callback out: `fit` still ends with the averaged weights."
)


@dataclass(frozen=True, eq=False)
class MovingAverage:
    weights: tf.Variable
    average: tf.Variable
    dates: tf.Variable
    now: tf.Variable  # calls of `apply` so far
    momentum: float
    # Keras copies the weights until the first update is done. An earlier date, such as 0, says
    # that a row's average equals the row, whatever is stored.
    first_date: int
    candidates: rows.Candidates | None = None

    def catch_up(self, ids: tf.Tensor | None) -> tf.Tensor:
        """Brings distinct rows up to date and returns their average."""
        dates, stored = rows.read(self.dates, ids), rows.read(self.average, ids)
        weights = tf.cast(rows.read(self.weights, ids), stored.dtype)
        kept = tf.pow(tf.constant(self.momentum, tf.float64), tf.cast(self.now - dates, tf.float64))
        kept = rows.along_rows(tf.cast(kept, stored.dtype), stored)
        dated = rows.along_rows(dates >= self.first_date, stored)
        average = tf.where(dated, kept * stored + (1 - kept) * weights, weights)
        written = [
            rows.write(self.average, ids, average),
            rows.write(self.dates, ids, tf.fill(tf.shape(dates), self.now)),
        ]
        with tf.control_dependencies([op for op in written if op is not None]):
            return tf.identity(average)

    def overwrite_weights(self) -> None:
        """Outside XLA this scans the dates, and reads only rows changed since the last time."""
        if self.weights.shape.rank == 0 or compiling_with_xla():
            batches = [None]
        else:
            changed = rows.at_least(self.dates, self.first_date, self.candidates)
            batches = [changed]
            if tf.executing_eagerly():
                batches = [
                    changed[p.start : p.stop] for p in pieces(len(changed), *self.weights.shape[1:])
                ]
        for ids in batches:
            rows.write(self.weights, ids, self.catch_up(ids))
            rows.write(self.dates, ids, tf.zeros(self.dates.shape if ids is None else [], tf.int64))


class CurrentAverages:
    """Stands in for Keras's list of averages, and brings each up to date as it is read."""

    def __init__(
        self, entries: Sequence[tuple[Weight, keras.Variable | None, list[MovingAverage]]]
    ) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> keras.Variable | None:
        weight, variable, copies = self._entries[index]
        if isinstance(variable, Shard):
            variable.array.require_fixed("SwapEMAWeights", "the averages that `fit` ends with")
        if isinstance(variable, Shard) and variable.array.devices.beside_distributed_variables:
            raise ValueError(
                "SwapEMAWeights cannot swap a table that a strategy shards. Leave it out: `fit` "
                "still ends with the averaged weights."
            )
        if isinstance(variable, Shard) and variable.stays_off_the_gpu:
            warnings.warn(_SWAPS_ON_THE_GPU.format(name_of(weight)), stacklevel=2)
        for copy in copies:
            with placed(copy.weights.device):
                copy.catch_up(None)
        return variable

    def __iter__(self) -> Iterator[keras.Variable | None]:
        return (self[index] for index in range(len(self)))
