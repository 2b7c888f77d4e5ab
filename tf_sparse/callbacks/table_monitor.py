"""The callback that reports on a model's tables."""

import math
import os
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.callbacks import health, projector
from tf_sparse.callbacks.base import Logs, Rhythm
from tf_sparse.cluster.processes import Processes
from tf_sparse.saving.contents import between_steps, storages_of, transport_of
from tf_sparse.tables import traffic
from tf_sparse.tables.span import Span

# The folder within `log_dir`, which TensorBoard shows as a run beside Keras's "train".
_RUN = "tables"
_UNCOUNTED = (
    "TableMonitor cannot count the ids of '{}', because {}. So that has no `distinct_ids` or "
    "`traffic_imbalance`, and the projector gets its lowest ids."
)


class _Reading(NamedTuple):
    """All that is measured at one moment."""

    tables: list[health.Watched]
    usage: dict[Span, np.ndarray]
    norms: list[np.ndarray]


class TableMonitor(keras.callbacks.Callback):
    """Reports each table's health to `fit`'s logs and to TensorBoard. Every worker must pass it.

    :doc:`/docs/on-call` explains each figure. In the logs, one that nothing has shown is NaN. Put
    this callback before any that should see the figures.

    Args:
        log_dir: If the chief has one, it writes event files to the folder "tables" in there. Their
            steps are the optimizer's `iterations`, which go on from a checkpoint.
        every: `"epoch"`, or after how many batches to write to TensorBoard too. The logs get the
            figures at the end of each epoch either way.
        projector: How many of each table's most frequent rows to write for TensorBoard's
            projector, when `fit` ends.

    Raises:
        ValueError: An argument is not valid, or needs a `log_dir`. During `fit`, the model has none
            of our tables, or the workers differ in `every` or `projector`.

    Example:
        >>> import keras, numpy as np, tf_sparse
        >>> users = tf_sparse.DistEmbedding(10, 1, name="users")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), users])
        >>> model.compile(tf_sparse.SparseAdagrad(), "mse")
        >>> ids, labels = np.array([7, 7, 9, 2]), np.ones(4)
        >>> monitor = tf_sparse.callbacks.TableMonitor()
        >>> logs = model.fit(ids, labels, epochs=2, callbacks=[monitor], verbose=0).history
        >>> logs["users/distinct_ids"], logs["users/bytes"]
        ([3.0, 3.0], [80, 80])
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        every: str | int = "epoch",
        projector: int = 0,
    ) -> None:
        super().__init__()
        self._rhythm = Rhythm("every", every)
        if not (arguments.is_integer(projector) and projector >= 0):
            raise ValueError(f"`projector` must be a number of rows. Received: {projector!r}")
        if log_dir is None and (projector or every != "epoch"):
            raise ValueError("`projector` and a number for `every` need a `log_dir` to write to.")
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self.every, self.projector = every, int(projector)
        self.async_safe = every == "epoch"  # then Keras need not wait for each batch's logs
        self._watched: list[health.Watched] = []
        self._has_events = False  # whether the chief writes any
        self._watch: object = None
        self._writer: tf.summary.SummaryWriter | None = None
        # The usage when the figures last went to the logs, and to TensorBoard.
        self._logged: Mapping[Span, np.ndarray] = {}
        self._written: Mapping[Span, np.ndarray] = {}
        self._is_written = False  # whether no batch has ended since

    def on_train_begin(self, logs: Logs = None) -> None:
        with between_steps(self.model) as processes:
            self._has_events = self._agree(processes)
            tables = self._tables() if self.model.built else health.tables_in(self.model)
            self._logged = self._written = health.usage_of(tables, processes) if tables else {}
            with processes.together():
                if self.log_dir is not None and processes.is_chief:
                    folder = tf.io.gfile.join(self.log_dir, _RUN)
                    self._writer = tf.summary.create_file_writer(folder)
        self._watch = traffic.watch(transport_of(self.model).topology, by_id=self.projector > 0)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._rhythm.begin_epoch()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.every == "epoch":
            return
        self._is_written = self._rhythm.is_due_after(batch)
        if self._is_written:
            self._write(self._read())

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        reading = self._read()
        if self._has_events and not self._is_written:
            self._write(reading)
        figures, self._logged = self._figures(reading, self._logged), reading.usage
        for name, _, span in reading.tables:
            if reason := span.why_uncounted():
                warnings.warn(_UNCOUNTED.format(name, reason), stacklevel=1)
        if logs is not None:
            logs.update({name: math.nan if x is None else x for name, x in figures.items()})

    def on_train_end(self, logs: Logs = None) -> None:
        if self.log_dir is not None and self.projector:
            folder, tables = tf.io.gfile.join(self.log_dir, _RUN), self._tables()
            with between_steps(self.model):
                projector.write(folder, tables, self.projector, transport_of(self.model))
        if self._writer is not None:
            self._writer.close()
        self._watch = self._writer = None

    def _agree(self, processes: Processes) -> bool:
        """Returns whether the chief has a `log_dir`, and raises if the workers would lose step."""
        if len(set(processes.texts(f"{self.every} {self.projector}"))) > 1:
            raise ValueError("Every worker's TableMonitor needs the same `every` and `projector`.")
        return bool(processes.integers([int(self.log_dir is not None)])[0][0])

    def _tables(self) -> list[health.Watched]:
        """Returns the model's tables, which it names again only when they have changed."""
        if not (storages := storages_of(self.model)):
            raise ValueError(f"TableMonitor finds no table of tf_sparse's in '{self.model.name}'.")
        if set(storages) != {table.span.storage for table in self._watched}:
            self._watched = health.tables_in(self.model)
        return self._watched

    def _read(self) -> _Reading:
        tables = self._tables()
        with between_steps(self.model) as processes:
            usage = health.usage_of(tables, processes)
            return _Reading(tables, usage, health.norms_of(tables, processes))

    def _figures(
        self, reading: _Reading, before: Mapping[Span, np.ndarray]
    ) -> dict[str, float | None]:
        optimizers = health.optimizers_of(self.model, reading.tables)
        figures: dict[str, float | None] = {**health.skipped_steps(optimizers)}
        for (name, _, span), norms in zip(reading.tables, reading.norms, strict=True):
            row_bytes = health.bytes_by_row(optimizers, span)
            own = health.figures_of(span, reading.usage[span], before.get(span), norms, row_bytes)
            figures |= {f"{name}/{figure}": value for figure, value in own.items()}
        return figures

    def _write(self, reading: _Reading) -> None:
        """Writes one event with TensorFlow's own ops, which need no `tensorboard` package."""
        figures, self._written = self._figures(reading, self._written), reading.usage
        with transport_of(self.model).topology.processes.together():
            if self._writer is None:
                return
            summary = tf.compat.v1.Summary()
            for name, value in figures.items():
                if value is not None:
                    summary.value.add(tag=name, simple_value=value)
            for table, norms in zip(reading.tables, reading.norms, strict=True):
                if len(finite := norms[np.isfinite(norms)]):
                    drawn = tf.raw_ops.HistogramSummary(tag=f"{table.name}/norms", values=finite)
                    summary.MergeFromString(drawn.numpy())
            optimizers = health.optimizers_of(self.model, reading.tables)
            step = max((int(optimizer.iterations.numpy()) for optimizer in optimizers), default=0)
            with self._writer.as_default(), tf.summary.record_if(True):
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
            self._writer.flush()
