"""Bundles: TensorFlow's checkpoint files, each an index and a data file with checksums."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping

import keras
import tensorflow as tf

from tf_sparse.tables.disk import descriptor_of, flush, is_local

# Each bundle holds the names of its folder and file, so that one from elsewhere is noticed.
_LABEL = "label"
# A piece also holds the start, stop and step of its rows.
_ROWS = "rows"
# TensorFlow takes a bundle's path for a pattern when it reads, and has no way to escape these.
_WILDCARDS = re.compile(r"[*?\[\\]")
# What TensorFlow raises when it has read a file, and found it wrong.
DAMAGE = (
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
    if not is_local(path) and _WILDCARDS.search(path):
        raise ValueError(
            f"TensorFlow cannot read a checkpoint from {path}. Outside the local file system, its "
            "path must have none of the characters * ? [ \\."
        )
    return path


def names_of(bundle: str) -> list[str]:
    return [f"{bundle}.index", f"{bundle}.data-00000-of-00001"]


def listing(folder: str) -> set[str]:
    with naming_io_errors(folder):
        names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return {name.rstrip("/") for name in names}


@contextlib.contextmanager
def naming_io_errors(path: str) -> Iterator[None]:
    """Turns TensorFlow's errors into an OSError that names the path."""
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
    """Writes a bundle through to the disk, with its label, and a piece with its `rows`."""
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


def restore(prefix: str, dtypes: Mapping[str, tf.DType]) -> list[tf.Tensor]:
    """Reads these tensors of any TensorFlow bundle onto the host, and checks their checksums."""
    with tf.device("CPU:0"):
        return tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=list(dtypes),
            shape_and_slices=[""] * len(dtypes),
            dtypes=list(dtypes.values()),
        )


class Bundle:
    """A bundle that is ready to be read. Get one from `opened`."""

    def __init__(self, folder: str, name: str, prefix: str) -> None:
        self._folder, self._name, self._prefix = folder, name, prefix

    def keys(self) -> set[str]:
        with _naming_errors(self._folder, self._name):
            try:
                reader = tf.compat.v1.train.NewCheckpointReader(self._prefix)
                return set(reader.get_variable_to_shape_map()) - {_LABEL}
            except (RuntimeError, tf.errors.OpError) as error:
                # This reader's errors do not tell damage from a failure of the storage. These do.
                self._restore({_LABEL: tf.string})
                raise tf.errors.UnknownError(None, None, str(error)) from None

    def read(self, key: str, spec: tf.TensorSpec, rows: range | None = None) -> tf.Tensor:
        """Returns one tensor. With `rows`, the bundle must say that it holds just those."""
        folder, bundle = self._folder, self._name
        names = {_LABEL: tf.string, key: spec.dtype, **({} if rows is None else {_ROWS: tf.int64})}
        label, tensor, *stated = self._restore(names)
        found = range(*stated[0].numpy().tolist()) if stated else None
        fits = spec.shape.is_compatible_with(tensor.shape) and found == rows
        if label != _label(folder, bundle) or not fits:
            index, data = (tf.io.gfile.join(folder, name) for name in names_of(bundle))
            raise ValueError(
                f"The checkpoint's files {data} and {index} are not what its manifest describes. "
                f"They were written as {label.numpy().decode()} with "
                f"{_extent(tensor.shape, found)}, and should have {_extent(spec.shape, rows)}."
            )
        return tensor

    def _restore(self, dtypes: Mapping[str, tf.DType]) -> list[tf.Tensor]:
        with _naming_errors(self._folder, self._name):
            return restore(self._prefix, dtypes)


@contextlib.contextmanager
def opened(folder: str, bundle: str) -> Iterator[Bundle]:
    """Yields a bundle, which is read from a temporary copy if it is not on the local file system.

    TensorFlow looks for a bundle by listing its whole folder. On an object store, that would make
    the requests of a load grow with the square of its pieces.
    """
    with contextlib.ExitStack() as stack:
        source = folder
        if not is_local(folder):
            source = stack.enter_context(tempfile.TemporaryDirectory(prefix="tf_sparse-"))
            with _naming_errors(folder, bundle):
                for name in names_of(bundle):
                    tf.io.gfile.copy(tf.io.gfile.join(folder, name), os.path.join(source, name))
        if _WILDCARDS.search(source):
            source = f"/proc/self/fd/{stack.enter_context(descriptor_of(source))}"
        yield Bundle(folder, bundle, os.path.join(source, bundle))


def progress_bar(pieces: int, title: str, verbose: bool) -> keras.utils.Progbar:
    """Returns a bar for so many pieces. Fewer than 32 take seconds, so theirs is hidden."""
    return keras.utils.Progbar(pieces, verbose=int(verbose and pieces >= 32), unit_name=title)


@contextlib.contextmanager
def _naming_errors(folder: str, bundle: str) -> Iterator[None]:
    """Turns TensorFlow's errors into a ValueError for damage, and an OSError for the rest."""
    index, data = (tf.io.gfile.join(folder, name) for name in names_of(bundle))
    with naming_io_errors(data):
        try:
            yield
        except DAMAGE as error:
            raise ValueError(
                f"The checkpoint's file {data}, or its index {index}, is cut short, damaged or "
                f"from another checkpoint: {error.message}"
            ) from None


def _extent(shape: tf.TensorShape, rows: range | None) -> str:
    return f"shape {shape}" + ("" if rows is None else f" for the rows in {rows}")
