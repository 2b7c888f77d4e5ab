"""Bundles: TensorFlow's checkpoint files, each an index and a data file with checksums."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping

import tensorflow as tf

# Each bundle holds its own folder's and file's name, so that one from elsewhere is noticed.
_LABEL = "label"
# A piece also holds the start, stop and step of its rows.
_ROWS = "rows"
# TensorFlow takes a bundle's path for a pattern when it reads, and has no way to escape these.
_WILDCARDS = re.compile(r"[*?\[\\]")
# How a file system says that it has no such thing as `fsync`, as some do for folders.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)
# What TensorFlow raises when it has read a file, and found it wrong.
_DAMAGE = (
    tf.errors.DataLossError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
)


def checked_path(directory: str | os.PathLike[str]) -> str:
    """Returns a local path as a plain one. Refuses a path that could be saved to but not loaded."""
    if not isinstance(directory, str | bytes | os.PathLike):
        raise TypeError(f"The checkpoint's folder must be a path. Received: {directory!r}")
    path = os.fsdecode(directory).removeprefix("file://")
    if not path:
        raise ValueError("The checkpoint's folder must not be an empty string.")
    if not _is_local(path) and _WILDCARDS.search(path):
        raise ValueError(
            f"TensorFlow cannot read a checkpoint from {path}. Outside the local file system, its "
            "path must have none of the characters * ? [ \\."
        )
    return path


def _is_local(path: str) -> bool:
    return not re.match(r"[a-zA-Z][a-zA-Z0-9.]*://", path)


def names_of(bundle: str) -> list[str]:
    return [f"{bundle}.index", f"{bundle}.data-00000-of-00001"]


def listing(folder: str) -> set[str]:
    """Returns the names in a folder, and none if there is no such folder."""
    with naming_io_errors(folder):
        names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return {name.rstrip("/") for name in names}


def flush(*paths: str) -> None:
    """Waits until the disk has these files or folders, where the file system can tell.

    Otherwise a power cut could keep a manifest and lose its data. An error of the disk is raised.
    """
    for path in paths:
        if _is_local(path) and os.access(path, os.R_OK):  # an object store has it once it is closed
            with _opened(path) as descriptor:
                try:
                    os.fsync(descriptor)
                except OSError as error:
                    if error.errno not in _CANNOT_SYNC:
                        raise


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def naming_io_errors(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(
            f"Could not read {path}, which need not mean that it is damaged. Try again once the "
            f"storage works: {type(error).__name__}: {error.message}"
        ) from None


def _label(folder: str, bundle: str) -> str:
    return f"{os.path.basename(folder)}/{bundle}"


def write(
    folder: str, bundle: str, tensors: Mapping[str, tf.Tensor], rows: range | None = None
) -> None:
    labelled = {_LABEL: tf.constant(_label(folder, bundle)), **tensors}
    if rows is not None:
        labelled[_ROWS] = tf.constant([rows.start, rows.stop, rows.step], tf.int64)
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=tf.io.gfile.join(folder, bundle),
            tensor_names=list(labelled),
            shape_and_slices=[""] * len(labelled),
            tensors=list(labelled.values()),
        )
    flush(*(tf.io.gfile.join(folder, name) for name in names_of(bundle)))


@contextlib.contextmanager
def _reading(folder: str, bundle: str) -> Iterator[str]:
    """Yields the prefix to read a bundle by."""
    index, data = (tf.io.gfile.join(folder, name) for name in names_of(bundle))
    with contextlib.ExitStack() as stack, naming_io_errors(data):
        if _WILDCARDS.search(folder):
            folder = f"/proc/self/fd/{stack.enter_context(_opened(folder))}"
        try:
            yield tf.io.gfile.join(folder, bundle)
        except _DAMAGE as error:
            raise ValueError(
                f"The checkpoint's file {data}, or its index {index}, is cut short, damaged or "
                f"from another checkpoint: {error.message}"
            ) from None


def keys_in(folder: str, bundle: str) -> set[str]:
    with _reading(folder, bundle) as prefix:
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            return set(reader.get_variable_to_shape_map()) - {_LABEL}
        except RuntimeError as error:  # as which this reader raises any other error
            raise tf.errors.UnknownError(None, None, str(error)) from None


def read(
    folder: str, bundle: str, key: str, spec: tf.TensorSpec, rows: range | None = None
) -> tf.Tensor:
    """With `rows`, the bundle must say that it holds just those."""
    names = {_LABEL: tf.string, key: spec.dtype, **({} if rows is None else {_ROWS: tf.int64})}
    with _reading(folder, bundle) as prefix, tf.device("CPU:0"):
        label, tensor, *stated = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=list(names),
            shape_and_slices=[""] * len(names),
            dtypes=list(names.values()),
        )
    found = range(*stated[0].numpy().tolist()) if stated else None
    if label != _label(folder, bundle) or tensor.shape != spec.shape or found != rows:
        index, data = (tf.io.gfile.join(folder, name) for name in names_of(bundle))
        raise ValueError(
            f"The checkpoint's files {data} and {index} are not what its manifest describes. They "
            f"were written as {label.numpy().decode()} with {_extent(tensor.shape, found)}, and "
            f"should have {_extent(spec.shape, rows)}."
        )
    return tensor


def _extent(shape: tf.TensorShape, rows: range | None) -> str:
    return f"shape {shape}" + ("" if rows is None else f" for the rows in {rows}")
