"""Keeps a folder's latest checkpoints, and the best of a run."""

import contextlib
import math
import os
import re
import warnings

import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.callbacks.base import Logs, SavingCallback
from tf_sparse.compat.keras.models import mode_of_metric
from tf_sparse.saving import contents, files, folder, history, locks
from tf_sparse.saving.manifest import Manifest, Score, content_in

_NAME = re.compile(r"checkpoint-(\d{6,})")


class ModelCheckpoint(SavingCallback):
    """Saves checkpoints during `fit`, under any strategy. Every worker must have it.

    Each goes to a folder of its own in `directory`, from `checkpoint-000001` on. `latest` and
    `best` are read from there, so they work in another program too.

    Only checkpoints of one run compete for `best`. Each `fit` begins a new run, unless
    `BackupAndRestore` restores it or its `initial_epoch` is above 0. A model that holds NaN is not
    saved, nor one in which training has left inf. :doc:`/docs/checkpoints` has more.

    Args:
        directory: A folder for the checkpoints, which all workers see.
        monitor: The name of the loss or metric that decides which is best.
        mode: `"min"`, `"max"`, or `"auto"` to go by the kind of metric, as Keras does.
        save_best_only: Whether to save only when `monitor` has improved.
        save_freq: `"epoch"`, or a number of batches. An epoch that improves `monitor` is saved at
            its end in any case.
        max_to_keep: How many of the folder's latest checkpoints to keep, of any run, or None for
            all. The current run's best is kept beside those, and so is whatever `save_checkpoint`
            wrote.

    Raises:
        ValueError: An argument is not valid. During `fit`, the monitored value is not a scalar, or
            the model holds NaN.

    Example:
        >>> import keras, numpy as np, os, tf_sparse
        >>> items = tf_sparse.DistEmbedding(10, 1)
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> model.compile(tf_sparse.SparseAdagrad(0.1), "mse")
        >>> saver = tf_sparse.callbacks.ModelCheckpoint("run", monitor="loss", max_to_keep=2)
        >>> _ = model.fit(np.arange(4), np.ones(4), epochs=3, callbacks=[saver], verbose=0)
        >>> sorted(os.listdir("run"))
        ['checkpoint-000002', 'checkpoint-000003']
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        monitor: str = "val_loss",
        mode: str = "auto",
        save_best_only: bool = False,
        save_freq: str | int = "epoch",
        max_to_keep: int | None = None,
    ) -> None:
        super().__init__(save_freq)
        self.directory = files.checked_path(directory)
        if not isinstance(monitor, str):
            raise ValueError(f"`monitor` must be the name of a metric. Received: {monitor=}")
        self.monitor = monitor
        self.mode = arguments.one_of("mode", mode, ("auto", "min", "max"))
        self.save_best_only = bool(save_best_only)
        if max_to_keep is not None:
            max_to_keep = arguments.positive_integer("max_to_keep", max_to_keep)
        self.max_to_keep = max_to_keep
        self._scores: dict[str, Score | None] = {}  # by folder, oldest first, during `fit`
        self._last_run: str | None = None  # that this callback took part in

    @property
    def latest(self) -> str | None:
        """The folder of the latest checkpoint, for `load_checkpoint`, or None.

        Example:
            This goes on from the class's example.

            >>> tf_sparse.callbacks.ModelCheckpoint("run").latest
            'run/checkpoint-000003'
        """
        return next(reversed(self._manifests()), None)

    @property
    def best(self) -> str | None:
        """The folder of the run's earliest checkpoint with the best value of `monitor`, or None.

        Before this callback has been in a `fit`, the run is that of the latest checkpoint.

        Example:
            This goes on from the class's example.

            >>> tf_sparse.load_checkpoint(model, saver.best).skipped
            []
        """
        return self._best_of(self._scores_of(self._last_run)[1])

    def _folders(self) -> dict[int, str]:
        """Returns the folders with our names by number, oldest first, even unfinished ones."""
        found = filter(None, map(_NAME.fullmatch, files.listing(self.directory)))
        return dict(sorted((int(m[1]), tf.io.gfile.join(self.directory, m[0])) for m in found))

    def _manifests(self) -> dict[str, Manifest]:
        manifests = {}
        for path in self._folders().values():
            try:
                manifests[path] = Manifest.read(path)
            except FileNotFoundError:
                pass  # it is unfinished
            except ValueError as error:
                warnings.warn(f"ModelCheckpoint ignores a folder, because {error}", stacklevel=3)
        return manifests

    def _scores_of(self, run: str | None) -> tuple[str, dict[str, Score | None]]:
        """Returns the run, which by default is the latest, and its scores by folder."""
        manifests = self._manifests()
        if run is None:
            run = next((m.run for m in reversed(manifests.values()) if m.run is not None), "")
        return run, {path: found.score for path, found in manifests.items() if found.run == run}

    def _best_of(self, scores: dict[str, Score | None]) -> str | None:
        signs = {"min": 1, "max": -1}
        badness = {
            path: score.value * signs[score.mode if self.mode == "auto" else self.mode]
            for path, score in scores.items()
            if score and score.monitor == self.monitor
        }
        return min(badness, key=badness.__getitem__, default=None)

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        processes, self._last_run = self._processes, None
        with processes.together():
            if processes.is_chief:
                tf.io.gfile.makedirs(self.directory)  # so that a bad path fails now

    def _join_run(self) -> None:
        """Adopts the model's run and its scores, once no other callback can change the run."""
        if self._last_run is not None:
            return
        processes, run = self._processes, ""
        processes.wait_for_all()
        with processes.together():
            if processes.is_chief:
                run, self._scores = self._scores_of(history.runs.get(self.model))
        history.runs[self.model] = self._last_run = processes.from_chief(run)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._join_run()
        if self._rhythm.is_due_after(batch):
            self._note_loss(logs)
            self._save_if_wanted(self._score(logs), always=not self.save_best_only)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._join_run()
        always = self.save_freq == "epoch" and not self.save_best_only
        # Whoever only wants the latest need not validate.
        wants_best = self.save_best_only or self.monitor != "val_loss"
        if wants_best and self.monitor not in (logs or {}):
            warnings.warn(
                f"ModelCheckpoint monitors '{self.monitor}', but the logs have only "
                f"{list(logs or {})}. This epoch cannot be the best.",
                stacklevel=2,
            )
            always |= self.save_best_only
        self._save_if_wanted(self._score(logs), always)

    def _score(self, logs: Logs) -> Score | None:
        """Returns the monitored value, or None if the logs lack it or it is not finite."""
        value = (logs or {}).get(self.monitor)
        if value is not None and np.size(value) != 1:
            raise ValueError(
                f"ModelCheckpoint must monitor a scalar, but '{self.monitor}' is {value}."
            )
        if value is None or not math.isfinite(number := float(np.ravel(value)[0])):
            return None
        mode = mode_of_metric(self.model, self.monitor) if self.mode == "auto" else self.mode
        return Score(self.monitor, number, mode)

    def _save_if_wanted(self, score: Score | None, always: bool) -> None:
        """Saves the next checkpoint if `always` is set, or if the score is the best so far.

        The chief decides, because the workers' logs might differ in their last bits.
        """
        is_wanted = always or self._best_of({**self._scores, "": score}) == ""
        if not self._processes.from_chief("yes" if is_wanted else ""):
            return
        name = ""
        with (
            self._stopping_at_nan(),
            contents.between_steps(self.model) as processes,  # before any lock, as in every save
            contextlib.ExitStack() as held,
        ):
            with processes.together():
                if processes.is_chief:
                    held.enter_context(locks.writing(self.directory))  # the number is ours alone
                    for path in self._folders().values():  # what a killed save has left
                        if folder.is_unfinished(path):
                            folder.remove_checkpoint(path, folder.is_unfinished)
                    name = f"checkpoint-{max(self._folders(), default=0) + 1:06}"
            path = tf.io.gfile.join(self.directory, processes.from_chief(name))
            self._save(path, score=score)
            with processes.together():
                if processes.is_chief:
                    self._scores[path] = score
                    self._remove_older()

    def _remove_older(self) -> None:
        if not self.max_to_keep:
            return
        best = self._best_of(self._scores)
        saved = list(filter(_is_from_a_callback, self._folders().values()))
        for path in saved[: -self.max_to_keep]:
            if path != best:
                folder.remove_checkpoint(path, _is_from_a_callback)
                self._scores.pop(path, None)


def _is_from_a_callback(path: str) -> bool:
    """Whether a ModelCheckpoint wrote it. In format version 2, only the folder's name tells."""
    content = content_in(path) or {}
    has_run = content.get("run") is not None or content.get("version") == 2
    return has_run and content.get("epoch") is None
