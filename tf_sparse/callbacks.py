"""Keras callbacks that know of sharded tables."""

import os
from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.internals.models import resume_fit_at
from tf_sparse.saving import checkpoint, contents, manifest

__all__ = ["BackupAndRestore"]


class BackupAndRestore(keras.callbacks.Callback):
    """Lets a killed `fit` resume: run the same program again, on any number of workers.

    It is `keras.callbacks.BackupAndRestore` on `tf_sparse.save_checkpoint`, so a kill at any moment
    leaves a whole backup. Every worker must have it.

    Args:
        backup_dir: A folder for this job alone, which all workers see.
        save_freq: `"epoch"`, or a number of batches. As in Keras, a job resumed from the middle of
            an epoch keeps its weights and starts that epoch again.
        delete_checkpoint: Whether to delete the backup when `fit` ends.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        *,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        self.backup_dir = os.fspath(backup_dir)
        if not self.backup_dir:
            raise ValueError("`backup_dir` must not be empty.")
        if save_freq != "epoch" and not (arguments.is_integer(save_freq) and int(save_freq) > 0):
            raise ValueError(
                f'`save_freq` must be "epoch" or a positive integer. Received: {save_freq!r}'
            )
        self.save_freq = save_freq
        self.delete_checkpoint = delete_checkpoint
        self._epoch = self._batch = self._unsaved = 0

    def on_train_begin(self, logs: Any = None) -> None:
        found = tf.io.gfile.exists(manifest.path(self.backup_dir))
        resumes = contents.transport_of(self.model).processes.from_chief("yes" if found else "")
        resume_fit_at(
            self.model, checkpoint.load(self.model, self.backup_dir).epoch if resumes else None
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        resume_fit_at(self.model, None)  # or a later `fit` would start there too
        self._epoch, self._batch = epoch, -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._unsaved += batch - self._batch  # several, with `steps_per_execution`
        self._batch = batch
        if self.save_freq != "epoch" and self._unsaved >= int(self.save_freq):
            checkpoint.save(self.model, self.backup_dir, self._epoch)
            self._unsaved = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.save_freq == "epoch":
            checkpoint.save(self.model, self.backup_dir, epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        resume_fit_at(self.model, None)
        workers = contents.transport_of(self.model).processes
        workers.wait_for_all()
        with workers.together():
            if self.delete_checkpoint and workers.is_chief:
                checkpoint.remove(self.backup_dir)
