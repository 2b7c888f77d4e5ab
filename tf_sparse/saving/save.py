"""Writes a checkpoint. Each process writes its shards, and the chief then commits."""

import contextlib
import os
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_sparse.saving import contents, encoders, files, folder, history, locks, shipments
from tf_sparse.saving.manifest import Manifest, Score
from tf_sparse.saving.snapshot import Snapshot, raise_any_nan
from tf_sparse.tables import turns
from tf_sparse.tables.saved import COMMON_BUNDLE

_NOT_SAVED = "Nothing was saved, and any earlier checkpoint is as it was."
_NOT_REPLACED = (
    "Nothing was saved, because that would replace the checkpoint in {}. To keep this model for "
    "debugging, save it to a new folder."
)


class Occasion(NamedTuple):
    """What a callback records with its checkpoint, and knows of the training."""

    run: str
    epoch: int | None  # where BackupAndRestore resumes
    score: Score | None
    has_diverged: bool  # whether a logged loss was not finite


def save_checkpoint(
    model: keras.Model, directory: str | os.PathLike[str], *, verbose: bool = True
) -> None:
    """Saves the model's weights and the state of its optimizers. Every worker must call this.

    Those are the compiled one, any that the model or its layers hold as attributes, and any that a
    training loop has applied to its weights. An earlier checkpoint in `directory` stays whole until
    this one is, and is then deleted. Any other files there are left alone. A model that holds NaN
    replaces no checkpoint, and can only be saved to a new folder. See :doc:`/docs/checkpoints`.

    Args:
        model: A built Keras model.
        directory: Any path that `tf.io.gfile` takes. All workers must see the same folder there.
        verbose: Whether a large checkpoint shows a progress bar.

    Raises:
        TypeError: `model` is not a Keras model, or `directory` is not a path.
        ValueError: The model is not built, or holds NaN while the folder holds a checkpoint.
        NotADirectoryError: `directory` is a file.
        FileExistsError: The folder has a manifest that is damaged or is not ours.
        FileNotFoundError: The chief cannot see the files that another worker wrote.
        RuntimeError: Another thread trained the model meanwhile, in steps that do not wait.

    Example:
        >>> import keras, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 4, name="items")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> tf_sparse.save_checkpoint(model, "checkpoint")
        >>> list(tf_sparse.read_checkpoint("checkpoint").tables)
        ['items']
    """
    save(model, files.checked_path(directory), verbose)


def save(
    model: keras.Model, directory: str, verbose: bool, occasion: Occasion | None = None
) -> None:
    """Does the work of `save_checkpoint`. With a callback's `occasion`, it never saves NaN."""
    contents.check_built(model)
    run, epoch, score, has_diverged = occasion or (None, None, None, False)
    with contents.between_steps(model) as processes, contextlib.ExitStack() as held:
        snapshot = Snapshot(model, processes)
        generation = processes.from_chief(folder.new_generation())
        with processes.together():
            state = [v for found in snapshot.found for v in found.optimizer.variables]
            history.require_loaded_whole([*model.variables, *state], "saved")
            turns.require_whole(contents.storages_of(model), "saved")
            records = shipments.within({a.key: snapshot.holders[a.key] for a in snapshot.weights})
            manifest = Manifest(
                generation,
                snapshot.weights,
                snapshot.state,
                snapshot.optimizers,
                epoch,
                encoders.fingerprints(model) if processes.is_chief else [],
                score,
                [record.shipment for record in records],
                run,
            )
            if processes.is_chief:
                is_new = not tf.io.gfile.exists(directory)
                folder.create(directory)
                held.enter_context(locks.writing(directory))
                folder.check_free_to_save(directory, as_backup=epoch is not None)
                history.check_state_is_kept(model, snapshot.optimizers, directory)
                folder.remove_unused_generations(directory)
                held.callback(_remove_unless_committed, directory, generation, is_new)

        data = tf.io.gfile.join(directory, generation)
        finite = snapshot.poisoned_by_inf(has_diverged) if occasion else set()
        allows_nan = not occasion and folder.chief_finds(folder.is_unfinished, directory, processes)
        with processes.together():
            tf.io.gfile.makedirs(data)
            nan = _write(snapshot, data, verbose and processes.is_chief, not allows_nan, finite)
            if processes.is_chief:
                shipments.write(data, records)
            snapshot.watch.check("saved", _NOT_SAVED)
        raise_any_nan(nan, processes, _NOT_SAVED if occasion else _NOT_REPLACED.format(directory))
        with processes.together():
            if processes.is_chief:
                _check_all_written(manifest, data)
                with turns.uninterrupted():
                    manifest.commit(directory)
                folder.remove_unused_generations(directory)


def _write(
    snapshot: Snapshot, data: str, verbose: bool, stops_at_nan: bool, finite: set[str]
) -> str | None:
    """Writes this process's bundles. If it stops at a NaN, it returns where that is."""
    bar = files.progress_bar(snapshot.count_pieces(), "piece saved", verbose)
    for dumped in snapshot.dump():
        if stops_at_nan and (message := snapshot.nan_in(dumped, finite)):
            return message
        files.write(data, dumped.bundle, dumped.tensors, dumped.rows)
        if dumped.rows is not None:
            bar.add(1)
    return None


def _remove_unless_committed(directory: str, generation: str, is_new: bool) -> None:
    """Deletes what a failed save has written, and the folder too if that save made it."""
    with contextlib.suppress(OSError, tf.errors.OpError):  # the next save tries again
        if folder.generation_in(directory) != generation:
            folder.remove_generation(directory, generation)
            if is_new:
                folder.remove_if_empty(directory)


def _check_all_written(manifest: Manifest, data: str) -> None:
    """Raises unless the chief can see every worker's bundles."""
    present = files.listing(data)
    for bundle in (COMMON_BUNDLE, *(name for a in manifest.arrays for name in a.bundles())):
        if not present.issuperset(files.names_of(bundle)):
            raise FileNotFoundError(
                f"The chief cannot see {bundle} in {data}, which another worker wrote. All workers "
                "must save to one folder on a shared file system, and no other job may save there."
            )
