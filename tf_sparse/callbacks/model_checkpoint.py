"""Keeps the best and the latest checkpoints of a run."""

import math
import os
import re
import warnings

import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.callbacks.base import Logs, SavingCallback
from tf_sparse.internals.models import mode_of_metric
from tf_sparse.saving import files, folder, manifest
from tf_sparse.saving.manifest import Manifest, Score
from tf_sparse.saving.save import save

_NAME = re.compile(r"checkpoint-(\d{6,})")


class ModelCheckpoint(SavingCallback):
    """Saves checkpoints during `fit`, under any strategy. Every worker must have it.

    Each goes to a folder of its own in `directory`, from `checkpoint-000001` on. `latest` and
    `best` are read from there, so they work in a later run, and a restarted job keeps its best.

    Args:
        directory: A folder for this run's checkpoints, which all workers see.
        monitor: The name of the loss or metric that decides which is best.
        mode: `"min"`, `"max"`, or `"auto"` to go by the kind of metric, as Keras does.
        save_best_only: Whether to save only when `monitor` has improved.
        save_freq: `"epoch"`, or a number of batches. An epoch that improves `monitor` is saved at
            its end in any case.
        max_to_keep: How many of the latest checkpoints to keep, or None for all. The best is always
            kept, beside those.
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

    @property
    def latest(self) -> str | None:
        """The folder of the latest checkpoint, for `load_checkpoint`, or None."""
        return next(reversed(self._read_scores()), None)

    @property
    def best(self) -> str | None:
        """That of the earliest checkpoint with the best value of `monitor`, or None."""
        return self._best_of(self._read_scores())

    def _folders(self) -> dict[int, str]:
        """Returns all that have one of our names, even if they are unfinished, oldest first."""
        found = filter(None, map(_NAME.fullmatch, files.listing(self.directory)))
        return dict(sorted((int(m[1]), tf.io.gfile.join(self.directory, m[0])) for m in found))

    def _read_scores(self) -> dict[str, Score | None]:
        scores = {}
        for path in self._folders().values():
            try:
                scores[path] = Manifest.read(path).score
            except FileNotFoundError:
                continue  # it is unfinished
            except ValueError as error:
                warnings.warn(f"ModelCheckpoint ignores a folder, because {error}", stacklevel=3)
        return scores

    def _best_of(self, scores: dict[str, Score | None]) -> str | None:
        badness = {
            path: score.value
            if (score.mode if self.mode == "auto" else self.mode) == "min"
            else -score.value
            for path, score in scores.items()
            if score and score.monitor == self.monitor
        }
        return min(badness, key=badness.__getitem__, default=None)

    def on_train_begin(self, logs: Logs = None) -> None:
        processes = self._processes
        processes.wait_for_all()
        with processes.together():
            if processes.is_chief:
                tf.io.gfile.makedirs(self.directory)  # so that a bad path fails now
                self._scores = self._read_scores()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._is_due_after(batch):
            self._consider(self._score(logs), always=not self.save_best_only)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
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
        self._consider(self._score(logs), always)

    def _score(self, logs: Logs) -> Score | None:
        value = (logs or {}).get(self.monitor)
        if value is not None and np.size(value) != 1:
            raise ValueError(
                f"ModelCheckpoint must monitor a scalar, but '{self.monitor}' is {value}."
            )
        if value is None or not math.isfinite(number := float(np.ravel(value)[0])):
            return None
        mode = mode_of_metric(self.model, self.monitor) if self.mode == "auto" else self.mode
        return Score(self.monitor, number, mode)

    def _consider(self, score: Score | None, always: bool) -> None:
        """The chief decides, because the workers' logs might differ in their last bits."""
        processes, name = self._processes, ""
        processes.wait_for_all()
        with processes.together():
            if processes.is_chief and (always or self._best_of({**self._scores, "": score}) == ""):
                for path in self._folders().values():
                    if not tf.io.gfile.exists(manifest.path(path)):
                        folder.remove_checkpoint(path)  # what a killed save has left
                name = f"checkpoint-{max(self._folders(), default=0) + 1:06}"
        if not (name := processes.from_chief(name)):
            return
        path = tf.io.gfile.join(self.directory, name)
        save(self.model, path, self._verbose, score=score)
        with processes.together():
            if processes.is_chief:
                self._scores[path] = score
                self._remove_older()

    def _remove_older(self) -> None:
        best = self._best_of(self._scores)
        for path in list(self._scores)[: -self.max_to_keep] if self.max_to_keep else []:
            if path != best:
                folder.remove_checkpoint(path)
                del self._scores[path]
