"""Brings a file's rows into a table. It reads the file twice: to check it, and then to write."""

import contextlib
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes, digest
from tf_sparse.tables import given_rows, turns
from tf_sparse.tables.pieces import piece_length
from tf_sparse.tables.row_files import formats
from tf_sparse.tables.row_files.base import Part, Reading, shown
from tf_sparse.tables.row_files.repeats import SortedRuns
from tf_sparse.tables.row_files.vocabulary import Vocabulary, as_keys
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import Use
from tf_sparse.tables.table import TableOptions


class _Matched(NamedTuple):
    """A part of the file with the table's ids for it, and where the row of each is in the part."""

    part: Part
    ids: np.ndarray
    places: np.ndarray

    def checksum(self) -> int:
        return zlib.crc32(self.part.rows.tobytes(), zlib.crc32(self.ids.tobytes()))


def import_rows(
    span: Span,
    options: TableOptions,
    processes: Processes,
    path: str,
    vocabulary: Any,
    strings: bool | None,
) -> tuple[int, str | None]:
    """Returns how many rows it wrote, and perhaps a warning. Every process calls, in one turn."""
    with contextlib.ExitStack() as stack:
        with processes.together():
            job = _Import(span, options, path, vocabulary, strings)
            read = stack.enter_context(formats.opened(job.reading))
            new = job.check(read)
        if len(set(processes.texts(str(digest(job.checksums))))) > 1:
            raise ValueError(
                f"To import rows into '{span.path}', every worker must have the same {path}, and "
                "pass the same arguments."
            )
        span.reserve(new, processes)
        with turns.rewriting([span.storage], "import_rows", whole=False), processes.together():
            warning = job.write(read)
    return job.count, warning


class _Import:
    """One file's way into one table, as far as this process holds it."""

    def __init__(
        self, span: Span, options: TableOptions, path: str, vocabulary: Any, strings: bool | None
    ) -> None:
        self._span, self._options, self._path = span, options, path
        self._format = formats.format_to_read(path)
        self._vocabulary = None if vocabulary is None else Vocabulary(vocabulary)
        self._size = f"'{span.path}' has {options.size_option}={span.shape[0]:,}"
        self._check_arguments()
        self._has_strings = strings  # once it is known, every part must agree
        if strings is None and self._vocabulary is not None:
            self._has_strings = strings = self._vocabulary.has_strings
        elif strings is None and (options.keep_strings or not options.takes_strings):
            strings = options.keep_strings
        self.reading = Reading(path, span.path, span.shape[1], strings, self._check_count)
        self.count = 0  # of the distinct ids
        self.checksums: list[int] = []
        self._repeated = np.zeros(0, np.int64)  # in ascending order

    def _check_arguments(self) -> None:
        has_order = Use.WHOLE_TABLE not in self._span.storage.refusals
        if not self._format.has_ids and (self._vocabulary is not None or not has_order):
            raise ValueError(
                f"{self._path} has rows without ids, so it can only fill a whole fixed table. "
                "Write an .npz file, with `np.savez(path, ids=ids, rows=rows)`."
            )
        if self._vocabulary is not None and not has_order:
            raise ValueError(
                f"'{self._span.path}' is a dynamic table, which takes no `vocabulary`: the file's "
                "words or ids are its keys."
            )
        if self._vocabulary is not None and len(self._vocabulary) > self._span.shape[0]:
            raise ValueError(f"`vocabulary` has {len(self._vocabulary):,} words, but {self._size}.")

    def _check_count(self, count: int) -> None:
        size = self._span.shape[0]
        if not self._format.has_ids and count != size:
            raise ValueError(
                f"{self._path} has {count:,} rows, but {self._size}. For a part of a table, write "
                "an .npz file with `ids` and `rows`."
            )
        if self._vocabulary is None and count > size:
            advice = "" if self._options.takes_strings else " A `vocabulary` can choose among them."
            raise ValueError(f"{self._path} has {count:,} rows, but {self._size}.{advice}")

    # Reading.

    def _match(self, part: Part) -> _Matched:
        """Checks a part by itself, and finds its ids."""
        self._check_type(part)
        _located(part, part.rows, _check_finite)
        if self._vocabulary is None:
            ids, places = _located(part, part.ids, self._checked_ids), np.arange(len(part.ids))
        else:
            ids, places = self._vocabulary.find(as_keys(part.ids))
        _located(part, part.rows, self._span.check_range)
        return _Matched(part, ids, places)

    def _check_type(self, part: Part) -> None:
        has_strings = part.ids.dtype == object
        found = f"{part.place(0)} has the {'string' if has_strings else 'integer'}"
        found += f" {shown(part.ids[0])} as its id"
        if has_strings and self._vocabulary is None and not self._options.takes_strings:
            raise ValueError(
                f"{found}, but '{self._span.path}' takes integers. Pass the string of each of its "
                "ids as `vocabulary`."
            )
        if self._has_strings not in (None, has_strings):
            raise ValueError(
                f"{found}, but `vocabulary`, `strings`, the table's `keep_strings` or the file's "
                f"earlier ids call for {'integers' if has_strings else 'strings'}."
            )
        self._has_strings = has_strings

    def _checked_ids(self, ids: np.ndarray) -> np.ndarray:
        checked = self._span.checked_ids(tf.constant(ids))
        self._span.check_can_hold(checked)
        return checked

    # The first pass.

    def check(self, read: Callable[[], Iterator[Part]]) -> np.ndarray:
        """Raises if the file is bad. Returns the sum of `Span.count_new` for its ids."""
        new, repeated = self._span.count_new(self._repeated), [self._repeated]
        with tempfile.SpooledTemporaryFile(8 * piece_length(), prefix="tf_sparse-") as file:
            runs = SortedRuns(file)
            for matched in map(self._match, read()):
                self.checksums.append(matched.checksum())
                if self._format.has_ids:
                    runs.add(matched.ids)
                else:
                    self.count += len(matched.ids)
            for distinct, repeats in runs.groups():
                if len(repeats) and not (self._format.is_text and self._has_strings):
                    raise self._repeat_error(read, repeats[0])
                self.count += len(distinct)
                new += self._span.count_new(distinct)
                repeated.append(repeats)
        self._repeated = np.sort(np.concatenate(repeated))
        if self._vocabulary is not None and not self.count:
            raise ValueError(f"None of the ids in {self._path} is in the `vocabulary`.")
        return new

    def _repeat_error(self, read: Callable[[], Iterator[Part]], repeated: int) -> ValueError:
        found = (
            (part.place(place), part.ids[place])
            for part, ids, places in map(self._match, read())
            for place in places[ids == repeated]
        )
        (first, _), (second, given) = itertools.islice(found, 2)
        return ValueError(
            f"{second} repeats the id {shown(given)}. {first} has it too. Keep one row for each id."
        )

    # The second pass.

    def write(self, read: Callable[[], Iterator[Part]]) -> str | None:
        """Writes what `check` has read, and may return a warning."""
        span, warning, is_written = self._span, None, np.zeros(len(self._repeated), bool)
        if self.count == span.shape[0]:  # which spares a mask with a byte for each id
            given_rows.of(span.storage).note_table(span.table_index)
        for matched, checksum in itertools.zip_longest(map(self._match, read()), self.checksums):
            if matched is None or matched.checksum() != checksum:
                raise OSError(f"{self._path} changed while it was being imported.")
            part, ids, places = matched
            is_later = self._mark_repeats(ids, is_written)
            for place in places[is_later][: warning is None]:
                warning = (
                    f"{part.place(place)} repeats the word {shown(part.ids[place])}. Each repeated "
                    f"word keeps its first row, and the file has {len(self._repeated):,} of those."
                )
            span.set_rows(ids[~is_later], part.rows, places[~is_later])
            if self._has_strings and self._options.keep_strings:
                span.give_strings(ids, tf.constant(part.ids))
        return warning

    def _mark_repeats(self, ids: np.ndarray, is_written: np.ndarray) -> np.ndarray:
        """Returns which ids have come before, and notes the repeated ones in `is_written`."""
        is_later, found = np.zeros(len(ids), bool), np.searchsorted(self._repeated, ids)
        for index in np.flatnonzero(found < np.searchsorted(self._repeated, ids, "right")):
            is_later[index], is_written[found[index]] = is_written[found[index]], True
        return is_later


def _check_finite(rows: np.ndarray) -> None:
    if not (is_finite := np.isfinite(rows)).all():
        raise ValueError(f"it has {rows[~is_finite][0]}, and a row's numbers must be finite.")


def _located(part: Part, values: np.ndarray, check: Callable[[np.ndarray], Any]) -> Any:
    """Returns `check` of the part's ids or rows. If that raises, it names the first bad one."""
    try:
        return check(values)
    except ValueError as error:
        found, good, bad = error, 0, len(values)  # so many pass from the front, and so many fail
    while bad - good > 1:
        try:
            check(values[: (middle := (good + bad) // 2)])
            good = middle
        except ValueError as error:
            found, bad = error, middle
    raise ValueError(f"{part.place(good)}: {found}")
