"""Reads the arrays that a model takes from a checkpoint, a piece at a time."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.compression import Residual
from tf_sparse.saving import files, slots
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.manifest import FILE_NAME, Array, Manifest
from tf_sparse.tables.loader import Loader, Read
from tf_sparse.tables.saved import COMMON_BUNDLE, Piece, Tensors
from tf_sparse.tables.span import Span


class _VariableLoader(Loader):
    """Loads an ordinary variable. What was saved may be one of our tables, and so in pieces."""

    def __init__(self, saved: Array, variable: keras.Variable) -> None:
        super().__init__(saved, lambda piece: True)
        self._variable = variable

    def write(self, read: Read) -> None:
        values = (read(piece, self.saved.specs(piece))[self.saved.key] for piece in self.pieces)
        if self.saved.piece_rows is None:
            self._variable.assign(next(values))
            return
        whole = np.empty(self.saved.shape, tf.as_dtype(self._variable.dtype).as_numpy_dtype)
        for rows in (piece.rows for piece in self.pieces):
            whole[rows.start : rows.stop : rows.step] = next(values)
        self._variable.assign(whole)


class Reader:
    """Loads saved arrays in two passes over their files: `check`, and then `write`.

    `pairs` has each saved array with where it goes, the weights before the state. Making a reader
    raises if a file is missing.
    """

    def __init__(
        self, manifest: Manifest, folder: str, pairs: Sequence[tuple[Array, Holder]], verbose: bool
    ) -> None:
        self._manifest, self._folder, self._pairs, self._verbose = manifest, folder, pairs, verbose
        check_files(manifest, folder, [array for array, _ in pairs])
        self.loaders = {  # by the saved array's key
            array.key: to.loader(array) if isinstance(to, Span) else _VariableLoader(array, to)
            for array, to in pairs
        }

    def check(self) -> None:
        """Raises unless all that this process will load can be read, and is whole."""
        with self._one_pass("piece checked") as read:
            for array, holder in self._pairs:
                self.loaders[array.key].check(partial(read, array, holder))
        collections.deque(self._residuals(), maxlen=0)

    def write(self, before_counters: Callable[[], None]) -> None:
        """Writes everything. Step counters come last, so `before_counters` can notice a step."""
        state = {array.key for array in self._manifest.optimizer}
        counters = [(a, h) for a, h in self._pairs if a.key in state and slots.is_step_counter(a)]
        later = {array.key for array, _ in counters}
        with self._one_pass("piece loaded") as read:
            for array, holder in (pair for pair in self._pairs if pair[0].key not in later):
                with contextlib.ExitStack() as stack:
                    if isinstance(holder, Span) and array.key not in state:
                        count = array.rows_replaced(holder.shape[0])
                        stack.enter_context(holder.given(count=count))
                    self.loaders[array.key].write(partial(read, array, holder))
            for part, values in self._residuals():
                part.assign(values)
            before_counters()
            for array, holder in counters:
                self.loaders[array.key].write(partial(read, array, holder))

    @contextlib.contextmanager
    def _one_pass(self, title: str) -> Iterator[Callable[..., Tensors]]:
        """Yields a function that reads one piece of an array, and moves the progress bar on."""

        def read(
            array: Array, holder: Holder, piece: Piece, specs: Mapping[str, tf.TensorSpec]
        ) -> Tensors:
            if piece.bundle == COMMON_BUNDLE:
                tensors = {name: common.read(name, spec) for name, spec in specs.items()}
            else:
                tensors = read_piece(self._manifest, self._folder, piece, specs)
            if array.key in tensors:
                tensors[array.key] = _cast(tensors[array.key], array, holder)
                bar.add(1)
            return tensors

        count = sum(piece.has_values for loader in self.loaders.values() for piece in loader.pieces)
        bar = files.progress_bar(count, title, self._verbose)
        with files.opened(self._folder, COMMON_BUNDLE) as common:
            yield read

    def _residuals(self) -> Iterator[tuple[tf.Variable, tf.Tensor]]:
        """Yields each local replica's residual with its saved values, if as many were saved."""
        for array, holder in self._pairs:
            if isinstance(holder, Residual) and array.parts == holder.part_count > 1:
                for number, part in holder.parts().items():
                    yield part, read_part(self._folder, array, number)


def check_files(manifest: Manifest, folder: str, wanted: Sequence[Array]) -> None:
    """Compares the folder with the manifest, which in version 1 has no checksum.

    Only the `wanted` arrays must have their files.
    """
    present, expected = files.listing(folder), set()
    # This is lazy, because a damaged manifest may describe any number of bundles.
    bundles = itertools.chain([COMMON_BUNDLE], *(array.bundles() for array in wanted))
    for name in itertools.chain.from_iterable(map(files.names_of, bundles)):
        if name not in present:
            path = tf.io.gfile.join(folder, name)
            raise FileNotFoundError(f"The checkpoint's file {path} is missing.")
        expected.add(name)
    arrays = manifest.arrays
    unread = {array.key for array in arrays} - {array.key for array in wanted}
    strays = {
        name
        for name in present - expected
        if name.endswith(".index") and name.split("-")[0] not in unread
        if name.startswith(("model", "optimizer"))
    }
    with files.opened(folder, COMMON_BUNDLE) as common:
        strays |= common.keys() ^ {array.key for array in arrays if array.piece_rows is None}
    if strays:
        raise ValueError(
            f"The checkpoint's {FILE_NAME} is damaged: it and the files in {folder} "
            f"disagree about {min(strays)}."
        )


def read_piece(
    manifest: Manifest, folder: str, piece: Piece, specs: Mapping[str, tf.TensorSpec]
) -> Tensors:
    """Returns tensors of a piece that has a bundle to itself. Raises if they are damaged."""
    rows = piece.rows if manifest.version > 1 else None
    with files.opened(folder, piece.bundle) as bundle:
        return {name: bundle.read(name, spec, rows) for name, spec in specs.items()}


def read_part(folder: str, residual: Array, number: int) -> tf.Tensor:
    """Returns one replica's part of a residual."""
    with files.opened(folder, residual.part_bundle(number)) as bundle:
        return bundle.read(residual.key, tf.TensorSpec(residual.shape, residual.dtype))


def _cast(values: tf.Tensor, array: Array, holder: Holder) -> tf.Tensor:
    """Returns an array's values in the holder's dtype, and raises if one would become infinite."""
    dtype = holder.storage.dtype if isinstance(holder, Span) else tf.as_dtype(holder.dtype)
    if dtype == values.dtype:
        return values
    with tf.device("CPU:0"):
        cast = tf.cast(values, dtype)
        if tf.reduce_any(tf.math.is_inf(cast) & tf.math.is_finite(values)):
            raise ValueError(
                f"The checkpoint's '{array.name}' has values too large for {dtype.name}. "
                'Give the table the `table_dtype` "bfloat16", or the one that it was saved in.'
            )
    return cast
