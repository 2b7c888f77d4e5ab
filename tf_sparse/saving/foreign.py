"""Says what a path holds, for the message that it does not hold what was asked for."""

import os

import tensorflow as tf

from tf_sparse.saving import files, folder
from tf_sparse.saving.manifest import FILE_NAME, content_in

gfile = tf.io.gfile

_KERAS = "To read it, load it into its model with Keras, and call tf_sparse.save_checkpoint."
_TENSORFLOW = "a checkpoint of TensorFlow's. tf.train.load_checkpoint reads it."


class ForeignError(ValueError):
    """What a path holds is not damaged, but is some other program's."""


def what_is(path: str) -> str | None:
    """Returns a sentence about a path that is not a checkpoint's folder, if it can tell."""
    path = path.rstrip("/") or "/"
    parent, name = os.path.split(path)
    if gfile.isdir(path):
        found = _kind_of_folder(path)
    elif not gfile.exists(path):
        found = _TENSORFLOW if gfile.exists(f"{path}.index") else None
        return f"{path} is {found}" if found else f"{path} does not exist."
    elif name == FILE_NAME and content_in(parent or "."):
        found = f"one file of a checkpoint. Pass its folder, {parent or '.'}."
    elif is_data_folder(parent):
        found = f"one file of a checkpoint. Pass its folder, {os.path.dirname(parent) or '.'}."
    elif name.endswith((".keras", ".h5")):
        found = f"a file of Keras's. {_KERAS}"
    elif name.endswith(".index") or ".data-0" in name:
        found = f"part of {_TENSORFLOW}"
    elif name == "saved_model.pb":
        found = f"one file of the SavedModel in {parent or '.'}."
    else:
        found = None
    return found and f"{path} is {found}"


def _kind_of_folder(path: str) -> str | None:
    names = sorted(files.listing(path))
    folders = [name for name in names if gfile.isdir(gfile.join(path, name))]
    if is_data_folder(path):
        return f"the data folder of a checkpoint. Pass {os.path.dirname(path) or '.'}."
    if has_data(path) and folder.is_unfinished(path):
        return "a checkpoint without its manifest.json, so its save has not finished."
    if "saved_model.pb" in names:
        return "a SavedModel, such as an export."
    if inner := [name for name in folders if content_in(gfile.join(path, name))]:
        some = ", ".join(inner if len(inner) <= 4 else [inner[0], "...", *inner[-2:]])
        return (
            f"a folder of checkpoints: {some}. Pass one of those. ModelCheckpoint's `latest` and "
            "`best` say which."
        )
    if FILE_NAME in names:
        return f"a folder whose {FILE_NAME} is not a tf_sparse checkpoint's."
    if any(name.endswith((".keras", ".h5")) for name in names):
        return f"a folder with files of Keras's. {_KERAS.replace('read it', 'read one')}"
    return f"a folder with {_TENSORFLOW}" if any(n.endswith(".index") for n in names) else None


def is_data_folder(path: str) -> bool:
    return folder.is_generation(*os.path.split(path.rstrip("/")))


def has_data(path: str) -> bool:
    """Whether a save to this folder has begun."""
    return any(folder.is_generation(path, name) for name in files.listing(path))
