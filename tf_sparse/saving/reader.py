"""Reads the arrays that a model takes from a checkpoint, a piece at a time."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.residual import Residual
from tf_sparse.saving import files, slots
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.keyed_pieces import KeyedSource
from tf_sparse.saving.manifest import COMMON_BUNDLE, FILE_NAME, Array, Manifest, Piece
from tf_sparse.saving.progress import progress_bar
from tf_sparse.tables import given_rows, pieces
from tf_sparse.tables.fixed.span import FixedSpan
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.span import Span


class _Part(NamedTuple):
    """What was read of one piece, or of an array that has none."""

    rows: range | None
    values: tf.Tensor
    records: np.ndarray | None  # of a dynamic table's keys


class Reader:
    """`pairs` has each saved array with where it goes. The weights come first, and then state."""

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
        with self._one_pass("piece checked") as parts_of:
            parts = itertools.chain.from_iterable(itertools.starmap(parts_of, self._pairs))
            waiting = (source.waiting() for source in self.keyed.values())
            collections.deque(itertools.chain(parts, self._residuals(), *waiting), maxlen=0)

    def write(self, before_counters: Callable[[], None]) -> None:
        """Writes the optimizers' step counters last, so that until then they can show a step."""
        state = {array.key for array in self._manifest.optimizer}
        counters = [(a, h) for a, h in self._pairs if a.key in state and slots.is_step_counter(a)]
        later = {array.key for array, _ in counters}
        with self._one_pass("piece loaded") as parts_of:
            for array, holder in (pair for pair in self._pairs if pair[0].key not in later):
                with contextlib.ExitStack() as stack:
                    if isinstance(holder, Span) and array.key not in state:
                        grew = not array.keyed and array.shape[0] < holder.shape[0]
                        stack.enter_context(
                            _first_rows_given(holder, array.shape[0]) if grew else holder.given()
                        )
                    self._write(array, holder, parts_of(array, holder))
            for part, values in self._residuals():
                part.assign(values)
            before_counters()
            for array, holder in counters:
                self._write(array, holder, parts_of(array, holder))

    def _write(self, array: Array, holder: Holder, parts: Iterator[_Part]) -> None:
        if array.keyed:
            self.keyed[array.key].write((np.asarray(p.records), p.values.numpy()) for p in parts)
            return
        whole = None
        for rows, values, _ in parts:
            if isinstance(holder, FixedSpan):
                holder.write_rows(range(array.shape[0]) if rows is None else rows, values)
                holder.storage.notify_written()
            elif rows is None:
                holder.assign(values)
            else:  # one of our tables, into a stock layer
                if whole is None:
                    whole = np.empty(array.shape, values.dtype.as_numpy_dtype)
                whole[rows.start : rows.stop : rows.step] = values
            del values
        if whole is not None:
            assert isinstance(holder, keras.Variable)
            holder.assign(whole)

    @contextlib.contextmanager
    def _one_pass(self, title: str) -> Iterator[Callable[[Array, Holder], Iterator[_Part]]]:
        """Yields a function that reads this process's parts of an array, one at a time."""

        def parts_of(array: Array, holder: Holder) -> Iterator[_Part]:
            for piece in pieces[array.key]:
                if piece is None:
                    yield self._read(common, array, holder, None)
                else:
                    with files.opened(self._folder, piece.bundle) as bundle:
                        yield self._read(bundle, array, holder, piece)
                bar.add(1)

        pieces = {array.key: self._pieces(array, holder) for array, holder in self._pairs}
        bar = progress_bar(sum(map(len, pieces.values())), title, self._verbose)
        with files.opened(self._folder, COMMON_BUNDLE) as common:
            yield parts_of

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
        with files.opened(self._folder, COMMON_BUNDLE) as bundle_of_all:
            strays |= bundle_of_all.keys() ^ common
        if strays:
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

    def _pieces(self, array: Array, holder: Holder) -> Sequence[Piece | None]:
        """Returns those that this process needs. None stands for an array without pieces."""
        if array.keyed:
            return self.keyed[array.key].pieces()
        if not array.piece_rows:
            return [None]
        return [
            piece
            for piece in array.pieces()
            if not isinstance(holder, FixedSpan) or holder.holds_any(piece.rows)
        ]

    def _read(
        self, bundle: files.Bundle, array: Array, holder: Holder, piece: Piece | None
    ) -> _Part:
        if piece is None:
            values = bundle.read(array.key, _spec(array, array.shape))
            return _Part(None, self._cast(values, array, holder), None)
        spec = _spec(array, [len(piece.rows), *array.shape[1:]])
        values = bundle.read(array.key, spec, piece.rows if self._manifest.version > 1 else None)
        records = self.keyed[array.key].records_in(bundle, piece) if array.keyed else None
        return _Part(piece.rows, self._cast(values, array, holder), records)

    def _cast(self, values: tf.Tensor, array: Array, holder: Holder) -> tf.Tensor:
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

    def _residuals(self) -> Iterator[tuple[tf.Variable, tf.Tensor]]:
        """On as many replicas as saved it, each gets its own residual, and resumes exactly."""
        for array, holder in self._pairs:
            if isinstance(holder, Residual) and array.parts == holder.part_count > 1:
                for number, part in holder.parts().items():
                    bundle, spec = array.part_bundle(number), _spec(array, array.shape)
                    yield part, files.read(self._folder, bundle, array.key, spec)


@contextlib.contextmanager
def _first_rows_given(span: Span, count: int) -> Iterator[None]:
    """Is `span.given()` for a larger table, whose new rows keep their state."""
    record, table = given_rows.of(span.storage), span.table_index
    followers, parts = list(record.followers), list(pieces.pieces(count, *span.shape[1:]))
    for follower, part in itertools.product(followers, parts):
        follower.before_rows_change(table, np.arange(part.start, part.stop))
    yield
    for ids in (np.arange(part.start, part.stop) for part in parts):
        record.note_ids(table, span.shape[0], ids, given=True)
        for follower in followers:
            follower.start_from_rows(table, ids)


def _spec(array: Array, shape: Sequence[int]) -> tf.TensorSpec:
    return tf.TensorSpec(shape, array.dtype)
