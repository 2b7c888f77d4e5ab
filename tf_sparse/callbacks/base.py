"""What our callbacks share."""

import contextlib
import uuid
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

import keras
import numpy as np

from tf_sparse import arguments
from tf_sparse.cluster.processes import Processes
from tf_sparse.saving import history
from tf_sparse.saving.contents import transport_of
from tf_sparse.saving.manifest import Score
from tf_sparse.saving.save import Occasion, save
from tf_sparse.tables.nans import NanError

Logs: TypeAlias = dict[str, Any] | None

# The models that BackupAndRestore has restored in their current `fit`, perhaps to epoch 0.
restored: weakref.WeakSet[keras.Model] = weakref.WeakSet()


class Rhythm:
    """Counts batches for an argument that is either "epoch" or a number of batches."""

    def __init__(self, argument: str, value: str | int) -> None:
        if value != "epoch" and not (arguments.is_integer(value) and int(value) > 0):
            raise ValueError(
                f'`{argument}` must be "epoch" or a positive integer. Received: {value!r}'
            )
        self._period = None if value == "epoch" else int(value)
        self.batch, self._since_due = -1, 0

    def begin_epoch(self) -> None:
        self.batch = -1

    def is_due_after(self, batch: int) -> bool:
        """Counts the batches up to this one, and returns whether enough have passed."""
        self._since_due += batch - self.batch  # several, with `steps_per_execution`
        self.batch = batch
        if self._period is None or self._since_due < self._period:
            return False
        self._since_due = 0
        return True


class SavingCallback(keras.callbacks.Callback):
    """Saves by `save_freq`, and tells a new run from one that is being resumed.

    A `fit` resumes a run if BackupAndRestore restores it, or if its `initial_epoch` is above 0.
    """

    def __init__(self, save_freq: str | int) -> None:
        super().__init__()
        self.save_freq, self._rhythm = save_freq, Rhythm("save_freq", save_freq)
        self._epoch = 0
        self._is_first_epoch = self._has_diverged = False

    @property
    def _processes(self) -> Processes:
        return transport_of(self.model).topology.processes

    @property
    def _verbose(self) -> bool:
        """Whether `fit` itself shows progress bars."""
        return (self.params or {}).get("verbose") in (1, "auto")

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_first_epoch, self._has_diverged = True, False
        self._processes.wait_for_all()  # unlike `together`, this has a time limit

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._is_first_epoch and epoch == 0 and self.model not in restored:
            history.runs[self.model] = uuid.uuid4().hex
        self._epoch, self._is_first_epoch = epoch, False
        self._rhythm.begin_epoch()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        restored.discard(self.model)
        self._note_loss(logs)

    def _note_loss(self, logs: Logs) -> None:
        """Notes whether the logged loss, which is the epoch's mean so far, is not finite."""
        self._has_diverged |= not np.isfinite((logs or {}).get("loss", 0)).all()

    @contextlib.contextmanager
    def _stopping_at_nan(self) -> Iterator[None]:
        """Lets a NanError end `fit`, or only warns if a callback has already ended it."""
        try:
            yield
        except NanError as error:
            if not self.model.stop_training:
                raise
            warnings.warn(str(error), stacklevel=4)

    def _save(self, path: str, epoch: int | None = None, score: Score | None = None) -> None:
        """Saves a checkpoint of the current run, or raises a NanError."""
        run = history.runs.get(self.model) or ""
        save(self.model, path, self._verbose, Occasion(run, epoch, score, self._has_diverged))
