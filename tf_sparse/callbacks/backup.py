"""Lets a killed `fit` resume."""

import os

from tf_sparse.callbacks.base import Logs, SavingCallback, restored
from tf_sparse.callbacks.termination import TerminationWatch
from tf_sparse.compat.keras.models import build_in_fit, resume_fit_at
from tf_sparse.saving import files, folder, manifest, snapshot
from tf_sparse.saving.load import load_checkpoint


class BackupAndRestore(SavingCallback):
    """Lets a killed `fit` resume: run the same program again, on any number of workers.

    It is `keras.callbacks.BackupAndRestore` on `tf_sparse.save_checkpoint`, so a kill at any moment
    leaves a whole backup. When any worker gets SIGTERM, all save after the same step and exit with
    status 143. Every worker must have the callback. Other callbacks' state is not restored.

    A model that holds NaN never replaces the backup, nor is the backup deleted after it. The same
    goes for inf in optimizer state, or in a trainable weight after a loss that was not finite.
    :doc:`/docs/checkpoints` has more.

    Args:
        backup_dir: A folder for this job alone, which all workers see. It must not hold a
            checkpoint other than a backup.
        save_freq: `"epoch"`, or a number of batches. As in Keras, a job resumed from the middle of
            an epoch keeps its weights and starts that epoch again.
        delete_checkpoint: Whether to delete the backup when `fit` ends. One that is kept
            makes a later `fit` resume from it too.

    Raises:
        ValueError: An argument is not valid. During `fit`, the folder holds a checkpoint that is
            not a backup, the backup does not fit the model, or the model holds NaN.

    Example:
        >>> import keras, numpy as np, tf_sparse
        >>> items = tf_sparse.DistEmbedding(10, 1)
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> model.compile(tf_sparse.SparseAdagrad(), "mse")
        >>> backup = tf_sparse.callbacks.BackupAndRestore("backup", delete_checkpoint=False)
        >>> ids, labels = np.arange(4), np.ones(4)
        >>> model.fit(ids, labels, epochs=1, callbacks=[backup], verbose=0).epoch
        [0]
        >>> model.fit(ids, labels, epochs=3, callbacks=[backup], verbose=0).epoch
        [1, 2]
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        *,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__(save_freq)
        self.backup_dir = os.fspath(backup_dir)
        if not self.backup_dir:
            raise ValueError("`backup_dir` must not be empty.")
        self.delete_checkpoint = delete_checkpoint
        self._termination, self._saved_to_exit = TerminationWatch(), False

    @property
    def _directory(self) -> str:
        return files.checked_path(self.backup_dir)

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        processes, epoch = self._processes, None
        restored.discard(self.model)
        with processes.together():
            folder.check_free_to_save(self._directory, as_backup=True)
        if folder.chief_finds(folder.holds_backup, self._directory, processes):
            if not self.model.built:
                build_in_fit(self.model)
            load_checkpoint(self.model, self._directory, verbose=self._verbose)
            with processes.together():
                epoch = manifest.Manifest.read(self._directory).epoch
            restored.add(self.model)
        resume_fit_at(self.model, epoch)
        self._epoch, self._saved_to_exit = (epoch or 0) - 1, False
        self._termination.begin(processes)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._saved_to_exit:
            self._termination.exit()
        super().on_epoch_begin(epoch, logs)
        resume_fit_at(self.model, None)  # or a later `fit` would start there too

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._back_up(self._epoch, self._rhythm.is_due_after(batch), asks_now=False, logs=logs)
        if self._saved_to_exit:
            self._termination.exit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        """Saves if that is due. An exit waits until the other callbacks have seen this epoch."""
        super().on_epoch_end(epoch, logs)
        self._back_up(epoch + 1, self.save_freq == "epoch", asks_now=True)

    def _back_up(self, epoch: int, is_due: bool, asks_now: bool, logs: Logs = None) -> None:
        """Saves a backup that resumes at `epoch`, if one is due or a worker has had SIGTERM."""
        if (exits := self._termination.is_asked_for(asks_now)) or is_due:
            self._note_loss(logs)
            with self._stopping_at_nan():
                self._save(self._directory, epoch)
            self._saved_to_exit = exits or self._termination.is_asked_for(now=True)

    def on_train_end(self, logs: Logs = None) -> None:
        resume_fit_at(self.model, None)
        if not self._saved_to_exit:  # asking also waits for all workers
            self._back_up(self._epoch + 1, is_due=False, asks_now=True)
        if self._saved_to_exit:
            self._termination.exit()
        self._termination.end()
        restored.discard(self.model)
        if self.delete_checkpoint:
            with self._stopping_at_nan():
                self._delete_backup()

    def _delete_backup(self) -> None:
        """Deletes the backup. If the model now holds NaN, it keeps the backup and raises."""
        if folder.chief_finds(folder.holds_backup, self._directory, self._processes):
            outcome = f"The backup in {self.backup_dir} has been kept."
            snapshot.refuse_nan(self.model, self._has_diverged, outcome)
        with self._processes.together():
            if self._processes.is_chief:
                folder.remove_checkpoint(self._directory, _is_backup_or_unfinished)


def _is_backup_or_unfinished(directory: str) -> bool:
    return folder.holds_backup(directory) or folder.is_unfinished(directory)
