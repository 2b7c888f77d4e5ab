"""Tells a checkpoint's files from any others in its folder, and deletes only the former."""

import os
import re
import uuid
from collections.abc import Callable

import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.saving import files, locks, manifest

gfile = tf.io.gfile

# TensorFlow writes each file under a longer name first.
_BUNDLE_FILE = re.compile(
    r"(common|shipment\d+|(model|optimizer)\d+-((waiting-)?\d+-\d+|part\d+))"
    r"\.(index|data-00000-of-00001)(\.tempstate\d+)?"
)


def new_generation() -> str:
    """Returns a new name for a generation, which is the folder with one save's bundles."""
    return f"tf_sparse-{uuid.uuid4().hex}"


def create(directory: str) -> None:
    if gfile.exists(directory) and not gfile.isdir(directory):
        raise NotADirectoryError(f"{directory} is a file, so a checkpoint cannot go there.")
    gfile.makedirs(directory)


def check_free_to_save(directory: str, as_backup: bool) -> None:
    """Raises if a save would replace a foreign manifest, or a backup anything but a backup."""
    if is_unfinished(directory):
        return
    if manifest.content_in(directory) is None:
        raise FileExistsError(
            f"Saving would overwrite {manifest.path(directory)}, which is damaged or is not a "
            "tf_sparse checkpoint's. Save to another folder, or move that file away."
        )
    if as_backup and not holds_backup(directory):
        raise ValueError(
            f"The checkpoint in {directory} is not a backup, and BackupAndRestore would replace it "
            "and then delete it. Give the callback a folder of its own. To train on from this "
            "checkpoint, call tf_sparse.load_checkpoint before `fit`."
        )


def holds_backup(directory: str) -> bool:
    return (manifest.content_in(directory) or {}).get("epoch") is not None


def is_unfinished(directory: str) -> bool:
    """Whether the folder has no manifest, and so no whole checkpoint."""
    return not gfile.exists(manifest.path(directory))


def chief_finds(test: Callable[[str], bool], directory: str, processes: Processes) -> bool:
    """Returns the chief's result of a test of the folder, so that all workers act alike."""
    with processes.together():
        found = processes.is_chief and test(directory)
    return bool(processes.from_chief("yes" if found else ""))


def generation_in(directory: str) -> object:
    return (manifest.content_in(directory) or {}).get("generation")


def remove_unused_generations(directory: str) -> None:
    """Deletes the data of older checkpoints, and what killed or failed saves have left."""
    content = manifest.content_in(directory)
    current, names = content and content.get("generation"), files.listing(directory)
    if content and not (isinstance(current, str) and current in names):
        return  # the manifest is damaged, so any of them may be the one to recover
    for name in names - {current}:
        if is_generation(directory, name):
            remove_generation(directory, name)


def is_generation(directory: str, name: str) -> bool:
    """Whether a save made the folder's entry of this name."""
    if manifest.GENERATION.fullmatch(name):
        return True
    if not manifest.GENERATION_1.fullmatch(name):
        return False
    # Anyone may have chosen a name like version 1's, so go by what the folder holds.
    return any(map(_BUNDLE_FILE.fullmatch, files.listing(gfile.join(directory, name))))


def remove_generation(directory: str, generation: str) -> None:
    """Deletes our files in a generation, and its folder if that leaves it empty."""
    folder = gfile.join(directory, generation)
    if os.path.islink(folder):
        return
    for name in files.listing(folder):
        if _BUNDLE_FILE.fullmatch(name) or name == manifest.FILE_NAME:
            gfile.remove(gfile.join(folder, name))
    remove_if_empty(folder)


def remove_if_empty(folder: str) -> None:
    if gfile.isdir(folder) and not os.path.islink(folder) and not files.listing(folder):
        gfile.rmtree(folder)


def remove_checkpoint(directory: str, only_if: Callable[[str], bool] = lambda _: True) -> None:
    """Deletes a whole or an unfinished checkpoint, and its folder if that leaves it empty.

    `only_if` is asked about the folder at a moment when nobody else is saving to it.
    """
    with locks.writing(directory):
        if not only_if(directory):
            return
        if manifest.content_in(directory) is not None:
            gfile.remove(manifest.path(directory))
        elif not any(is_generation(directory, name) for name in files.listing(directory)):
            return
        remove_unused_generations(directory)
        remove_if_empty(directory)
