"""Keras's moving average of the weights, exact, with work only on the rows that change.

While a row stays at w for k steps, its average moves from a to w + momentum^k (a - w). So each row
records the step that its average dates from, and catches up just before the row is next written.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from tf_sparse.ops import library, rows
from tf_sparse.ops.apply import write_rounded
from tf_sparse.ops.host import placed
from tf_sparse.ops.rows import is_half
from tf_sparse.tables.owners import owner_of
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.shard import Shard, Weight, name_of
from tf_sparse.tables.storage import Use

_SWAPS_ON_THE_GPU = (
    "SwapEMAWeights takes all of '{}' to the GPU, though the table is on the host. If it does not "
    "fit, leave the callback out: `fit` still ends with the averaged weights."
)


@dataclass(frozen=True, eq=False)
class MovingAverage:
    """The average of one variable, and the step that each row's dates from."""

    weights: tf.Variable
    average: tf.Variable
    dates: tf.Variable
    now: tf.Variable  # calls of `apply` so far
    momentum: float
    # Keras copies the weights until the first update is done. An earlier date, such as 0, says
    # that a row's average equals the row, whatever is stored.
    first_date: int
    candidates: rows.Candidates | None = None

    def catch_up(self, ids: tf.Tensor | None, host_now: tf.Tensor | None = None) -> tf.Tensor:
        """Brings distinct rows up to date and returns their average.

        With `host_now`, a step's own copy of `now`, a table on the host need not wait for the GPU.
        """
        is_at_hand = host_now is None or library.is_on_gpu(self.weights)
        now = tf.convert_to_tensor(self.now) if is_at_hand else tf.cast(host_now, tf.int64)
        dates, stored = rows.read(self.dates, ids), rows.read(self.average, ids)
        weights = tf.cast(rows.read(self.weights, ids), stored.dtype)
        kept = tf.pow(tf.constant(self.momentum, tf.float64), tf.cast(now - dates, tf.float64))
        kept = rows.along_rows(tf.cast(kept, stored.dtype), stored)
        dated = rows.along_rows(dates >= self.first_date, stored)
        average = tf.where(dated, weights + kept * (stored - weights), weights)
        written = [
            rows.write(self.average, ids, average),
            rows.write(self.dates, ids, tf.fill(tf.shape(dates), now)),
        ]
        with tf.control_dependencies([op for op in written if op is not None]):
            return tf.identity(average)

    def mark_current(self) -> None:
        """Declares the stored averages up to date, as those of Keras's optimizers always are."""
        rows.write(self.dates, None, tf.fill(self.dates.shape, self.now))

    def overwrite_weights(
        self, rounding: tf.Tensor | None, whole: bool, host_now: tf.Tensor | None = None
    ) -> None:
        """Gives the weights their averages. Unless `whole`, it reads only the rows that changed."""
        if self.weights.shape.rank == 0 or whole:
            batches = [None]
        else:
            changed = rows.at_least(self.dates, self.first_date, self.candidates)
            batches = [changed]
            if tf.executing_eagerly():
                parts = pieces(len(changed), *self.weights.shape[1:])
                batches = [changed[part.start : part.stop] for part in parts]
        for ids in batches:
            write_rounded(self.weights, ids, self.catch_up(ids, host_now), rounding)
            rows.write(self.dates, ids, tf.zeros(self.dates.shape if ids is None else [], tf.int64))


def check_swappable(weight: Weight) -> None:
    """Raises if `keras.callbacks.SwapEMAWeights` cannot swap the weight with its average."""
    remedy = "Leave it out: `fit` still ends with the averaged weights."
    if owner_of(weight):
        raise ValueError(
            f"SwapEMAWeights cannot swap '{name_of(weight)}', which has its own optimizer. {remedy}"
        )
    if isinstance(weight, Shard):
        weight.storage.require(Use.SWAPPED_AVERAGES)
        if weight.storage.devices.beside_distributed_variables:
            raise ValueError(f"SwapEMAWeights cannot swap a table that a strategy shards. {remedy}")
    if is_half(dtype := tf.as_dtype(weight.dtype)):
        raise ValueError(
            f"SwapEMAWeights swaps by adding and subtracting, which in {dtype.name} would lose the "
            f"last updates of '{name_of(weight)}'. {remedy}"
        )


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
        check_swappable(weight)
        if isinstance(variable, Shard) and variable.stays_off_the_gpu:
            warnings.warn(_SWAPS_ON_THE_GPU.format(name_of(weight)), stacklevel=2)
        for copy in copies:
            with placed(copy.weights.device):
                copy.catch_up(None)
        return variable

    def __iter__(self) -> Iterator[keras.Variable | None]:
        for weight, _, _ in self._entries:  # before any is swapped
            check_swappable(weight)
        return (self[index] for index in range(len(self)))
