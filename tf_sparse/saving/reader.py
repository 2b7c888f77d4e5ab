"""Reads the arrays that a model takes from a checkpoint, a piece at a time."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.remainder import Remainder
from tf_sparse.saving import files
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.keyed_pieces import KeyedSource
from tf_sparse.saving.manifest import COMMON_BUNDLE, FILE_NAME, Array, Manifest, Piece
from tf_sparse.saving.progress import with_progress
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.row_span import TableSpan


class Reader:
    def __init__(
        self, manifest: Manifest, folder: str, pairs: Sequence[tuple[Array, Holder]], verbose: bool
    ) -> None:
        self._manifest, self._folder, self._pairs, self._verbose = manifest, folder, pairs, verbose
        self.keyed: dict[str, KeyedSource] = {}  # by the saved array's key, once it is checked

    def check(self) -> None:
        """Raises unless all that this process will load can be read, and is whole."""
        self._check_files()
        for array, holder in self._pairs:
            if isinstance(holder, KeyedSpan):
                self.keyed[array.key] = KeyedSource(array, holder, self._folder)
        for array, holder, piece in with_progress(self._work(), "piece checked", self._verbose):
            self._read(array, holder, piece)
            if piece and array.keyed:
                self.keyed[array.key].records(piece)
        for _ in itertools.chain(self._own_parts(), *(s.waiting() for s in self.keyed.values())):
            pass

    def write(self) -> None:
        try:
            self._write()
        except (OSError, ValueError) as error:
            error.add_note("The model is partly loaded. Load it again before you use it.")
            raise

    def _write(self) -> None:
        whole = None
        for source in self.keyed.values():
            source.begin()
        # The weights come first, so a key is held before its state arrives.
        for array, holder, piece in with_progress(self._work(), "piece loaded", self._verbose):
            values = self._read(array, holder, piece)
            if piece and array.keyed:
                self.keyed[array.key].write(piece, values)
            elif isinstance(holder, TableSpan):
                holder.write_rows(piece.rows if piece else range(array.shape[0]), values)
                holder.array.notify_written()
            elif piece is None:
                holder.assign(values)
            else:  # one of our tables, into a stock layer
                if whole is None:
                    whole, due = np.empty(array.shape, values.dtype.as_numpy_dtype), array.shape[0]
                whole[piece.rows.start : piece.rows.stop : piece.rows.step] = values
                if (due := due - len(piece.rows)) == 0:
                    holder.assign(whole)
                    whole = None
            del values
        for part, values in self._own_parts():
            part.assign(values)

    def _check_files(self) -> None:
        """Compares the folder with the manifest, which in version 1 has no checksum."""
        present, arrays = (
            files.listing(self._folder),
            self._manifest.model + self._manifest.optimizer,
        )
        expected = set(self._require(COMMON_BUNDLE, present))
        for array, _ in self._pairs:
            for bundle in array.bundles():  # which ends at the first missing one, however many
                expected.update(self._require(bundle, present))
        unread = {array.key for array in arrays} - {array.key for array, _ in self._pairs}
        strays = {
            name
            for name in present - expected
            if name.endswith(".index") and name.split("-")[0] not in unread
            if name.startswith(("model", "optimizer"))
        }
        common = {array.key for array in arrays if array.piece_rows is None}
        if strays := strays | (files.keys_in(self._folder, COMMON_BUNDLE) ^ common):
            raise ValueError(
                f"The checkpoint's {FILE_NAME} is damaged: it and the files in {self._folder} "
                f"disagree about {min(strays)}."
            )

    def _require(self, bundle: str, present: set[str]) -> list[str]:
        for name in files.names_of(bundle):
            if name not in present:
                path = tf.io.gfile.join(self._folder, name)
                raise FileNotFoundError(f"The checkpoint's file {path} is missing.")
        return files.names_of(bundle)

    def _work(self) -> list[tuple[Array, Holder, Piece | None]]:
        return [
            (a, holder, piece) for a, holder in self._pairs for piece in self._pieces(a, holder)
        ]

    def _pieces(self, array: Array, holder: Holder) -> Sequence[Piece | None]:
        """Returns those that this process needs. None stands for an array without pieces."""
        if array.keyed:
            return self.keyed[array.key].pieces()
        if not array.piece_rows:
            return [None]
        is_table = isinstance(holder, TableSpan)
        return [piece for piece in array.pieces() if not is_table or holder.holds_any(piece.rows)]

    def _read(self, array: Array, holder: Holder, piece: Piece | None) -> tf.Tensor:
        """Returns the values in the holder's dtype."""
        if piece is None:
            values = files.read(self._folder, COMMON_BUNDLE, array.key, _spec(array, array.shape))
        else:
            spec = _spec(array, [len(piece.rows), *array.shape[1:]])
            rows = piece.rows if self._manifest.version > 1 else None
            values = files.read(self._folder, piece.bundle, array.key, spec, rows)
        dtype = holder.array.dtype if isinstance(holder, TableSpan) else tf.as_dtype(holder.dtype)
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

    def _own_parts(self) -> Iterator[tuple[tf.Variable, tf.Tensor]]:
        """On as many replicas as saved it, each gets its own remainder, and resumes exactly."""
        for array, holder in self._pairs:
            if isinstance(holder, Remainder) and array.parts == holder.part_count > 1:
                for number, part in holder.parts().items():
                    bundle, spec = array.part_bundle(number), _spec(array, array.shape)
                    yield part, files.read(self._folder, bundle, array.key, spec)


def _spec(array: Array, shape: Sequence[int]) -> tf.TensorSpec:
    return tf.TensorSpec(shape, array.dtype)
