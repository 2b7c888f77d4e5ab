"""Reads and writes one dynamic table by key, between steps. cc/ops/key_ops.cc has the ops."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops import checks, library
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.tables import given_rows, turns
from tf_sparse.tables.encodings import Encoding
from tf_sparse.tables.initial_values import agreed_seed
from tf_sparse.tables.keyed import index
from tf_sparse.tables.keyed.entries import KeyEntries
from tf_sparse.tables.keyed.index import COUNT, KEY, PLACE, RECORD_FIELDS, Ledger
from tf_sparse.tables.keyed.periods import DATES_BETWEEN_PERIODS, Periods
from tf_sparse.tables.keyed.restoration import KeyLoader
from tf_sparse.tables.keyed.searcher import KeyedSearcher
from tf_sparse.tables.keyed.served import ChangingKeyedArray, KeyedArray
from tf_sparse.tables.keyed.strings import STRING_ELEMENTS
from tf_sparse.tables.pieces import as_ids, piece_length, pieces, read_variable_rows
from tf_sparse.tables.saved import RECORDS, STRINGS, TALLIES, Piece, SavedArray, Statistics, Tensors
from tf_sparse.tables.span import Rows, Span
from tf_sparse.tables.traffic import Usage

if TYPE_CHECKING:
    from tf_sparse.tables.keyed.storage import KeyedStorage


class KeyedSpan(Span):
    """A table whose ids are keys, or its state. A key's record has the columns of index.py."""

    storage: "KeyedStorage"

    def __init__(self, storage: "KeyedStorage", table_index: int) -> None:
        self.index, self.options = storage.index, storage.index.tables[table_index]
        super().__init__(storage, table_index, self.options.capacity)
        self.owners = self.index.owners[table_index]  # the shards that have a part of the table
        self.local_shards = [shard for shard in self.owners if shard in storage.variables]
        self.keeps_strings = self.options.keep_strings and not storage.is_state
        self._has_periods = self.options.ttl_unit == "periods"

    def _run(self, op: str, shard: int, *inputs: Any, **attributes: Any) -> Any:
        """Runs one of our ops eagerly, on this table's index in a local shard."""
        variable = self.index.variables[shard]
        with tf.init_scope(), tf.device(variable.device):
            kernel = getattr(library.kernels, f"tf_sparse_{op}")
            return kernel(variable.handle, *inputs, table=self.table_index, **attributes)

    def _ledger(self, shard: int) -> Ledger:
        return Ledger(*self._run("key_ledger", shard).numpy().tolist())

    @property
    def eviction_warning(self) -> str:
        return (
            f"'{self.path}' is full, so new keys now take the rows of old ones. `stats()` counts "
            "them. If that is not what you want, raise its `capacity` or `min_count`."
        )

    def entries(self, name: str) -> KeyEntries:
        return KeyEntries(name, self)

    def served_array(self, encoding: Encoding, tracked: bool) -> KeyedArray:
        kind = ChangingKeyedArray if tracked else KeyedArray
        return kind(encoding, tracked, self.keeps_strings)

    def served_shape(self) -> str:
        return f"rows of width {self.shape[1]} by key" + ", with strings" * self.keeps_strings

    def searcher(self, processes: Processes, mode: Mode) -> KeyedSearcher:
        return KeyedSearcher(self, processes, mode)

    # Finding keys.

    def checked_ids(self, ids: tf.Tensor) -> np.ndarray:
        self.options.check_id_dtype(ids.dtype, self.path)
        mode = Mode(BackEnd.PORTABLE)
        keys, present, _, conditions = self.storage.flatten(ids, 0, self.options, self.path, mode)
        checks.enforce(conditions)
        return np.reshape(keys if present is None else np.where(present, keys, 0), ids.shape)

    def shards_of(self, keys: np.ndarray) -> np.ndarray:
        first, count = [self.owners.start], [len(self.owners)]
        return library.kernels.tf_sparse_key_owners(keys, first, count).numpy()

    def _by_shard(self, keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each local shard that is the owner of some of the keys, and a mask of those."""
        shards = self.shards_of(keys)
        return ((shard, mask) for shard in self.local_shards if (mask := shards == shard).any())

    def _find(self, shard: int, keys: np.ndarray) -> np.ndarray:
        """Returns the row that each key has in a local shard, or a negative number."""
        variable, asked = self.index.variables[shard], self.stack_ids(keys)
        with tf.device(variable.device):
            return library.kernels.tf_sparse_find_keys(variable.handle, asked).numpy()

    def local_rows(self, ids: np.ndarray) -> Iterator[tuple[tf.Variable, np.ndarray, np.ndarray]]:
        for shard, mask in self._by_shard(ids):
            found = self._find(shard, ids[mask])
            mask[mask] = found >= 0
            yield self.storage.variables[shard], found[found >= 0], mask

    # Reading.

    def records(self, shard: int, length: int, waiting: bool = False) -> Iterator[np.ndarray]:
        """Yields the records of a local shard's held or waiting keys, `length` at a time."""
        place = 0
        while len(
            found := self._run("list_keys", shard, place, length, [], waiting=waiting).numpy()
        ):
            yield found
            place = found[-1, PLACE] + 1

    def _rows_of(self, shard: int, records: np.ndarray) -> Rows:
        first = self.storage.layout.runs(shard)[self.table_index].start
        return self.storage.variables[shard], first + records[:, PLACE]

    def rows_at(self, shard: int, records: np.ndarray) -> tf.Tensor:
        """Returns the rows of the held keys that have these records."""
        return read_variable_rows(*self._rows_of(shard, records))

    def strings_at(self, shard: int, records: np.ndarray) -> tf.Tensor:
        """Returns the strings of the held keys that have these records."""
        return self._run("read_strings", shard, records[:, KEY])

    def strings_of(self, keys: np.ndarray, processes: Processes) -> Iterator[np.ndarray]:
        """Yields the strings of the chief's keys in pieces, and on other processes empty pieces."""
        searcher = self.searcher(processes, Mode(BackEnd.KERNEL))
        for piece in pieces(processes.integers([len(keys)])[0][0], STRING_ELEMENTS):
            asked = keys[piece.start : piece.stop] if processes.is_chief else keys[:0]
            yield searcher.strings(as_ids(asked), []).numpy()

    def local_pieces(self) -> Iterator[Rows]:
        for shard in self.local_shards:
            for records in self.records(shard, piece_length(*self.shape[1:])):
                yield self._rows_of(shard, records)

    def all_statistics(self, processes: Processes) -> Statistics:
        """Returns all that a file holds of the table besides keys and rows. Every process calls."""
        ledgers = np.zeros([len(self.owners), len(Ledger._fields)], np.int64)
        for shard in self.local_shards:
            ledgers[shard - self.owners.start] = self._ledger(shard)
        totals = processes.add_up(tf.constant(ledgers)).numpy()
        by_shard = dict(zip(Ledger._fields, totals.T.tolist(), strict=True))
        ended, last_dates = self.index.periods[self.table_index]
        return Statistics(
            seed=by_shard["seed"][0],
            clock=max(by_shard["clock"]),
            **{tally: sum(by_shard[tally]) for tally in TALLIES},
            limits=by_shard["limit"],
            held=by_shard["held"],
            waiting=by_shard["waiting"],
            periods=ended,
            period_ends=list(last_dates),
        )

    def statistics(self, processes: Processes) -> dict[str, int]:
        return self.all_statistics(processes).counts(self._has_periods)

    def id_pieces(self, processes: Processes, elements: int) -> Iterator[np.ndarray]:
        for shard, count in zip(self.owners, self.all_statistics(processes).held, strict=True):
            listed = self.records(shard, min(count, piece_length(elements)))
            for part in pieces(count, elements):
                local = next(listed)[:, KEY] if shard in self.local_shards else np.zeros(len(part))
                yield processes.add_up(tf.constant(local, tf.int64)).numpy()

    def list_ids(self, processes: Processes) -> np.ndarray:
        keys, start = np.empty(self.statistics(processes)["held"], np.int64), 0
        for part in self.id_pieces(processes, RECORD_FIELDS):
            keys[start : start + len(part)] = part
            start += len(part)
        keys.sort()
        return keys

    # For a monitor.

    def usage(self, shard: int) -> Usage:
        ledger = self._ledger(shard)
        return Usage(*(getattr(ledger, field) for field in Usage._fields))

    def local_sample(self, count: int) -> Iterator[Rows]:
        """Takes a key from each of some equal runs of places, and so gets keys of all ages."""
        each = max(count // len(self.owners), 1)
        for shard in self.local_shards:
            stride = max(math.ceil(self._ledger(shard).end_of_places / each), 1)
            records = self._run("list_keys", shard, 0, each, [stride], waiting=False)
            yield self._rows_of(shard, records.numpy())

    def local_counts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for shard in self.local_shards:
            for records in self.records(shard, piece_length(RECORD_FIELDS)):
                yield records[:, KEY], records[:, COUNT]

    # In a checkpoint.

    def saved_fields(self, piece_bytes: int) -> dict[str, Any]:
        row_bytes = max(math.prod(self.shape[1:]), 1) * self.storage.dtype.size + 8 * RECORD_FIELDS
        return {"piece_rows": max(piece_bytes // row_bytes, 1), "keyed": True}

    def measured_fields(self, processes: Processes) -> dict[str, Any]:
        statistics = self.all_statistics(processes)
        return {
            "shape": [sum(statistics.held), *self.shape[1:]],
            "shards": len(statistics.held),
            "boundaries": np.cumsum([0, *statistics.held]).tolist(),
            "census": None if self.storage.is_state else statistics,
            "strings": self.keeps_strings,
        }

    def pieces_to_dump(self, saved: SavedArray) -> list[Piece]:
        return [piece for piece in saved.pieces() if self.owners[piece.shard] in self.local_shards]

    def dump(self, saved: SavedArray) -> Iterator[tuple[Piece, Tensors]]:
        assert saved.piece_rows
        for piece in self.pieces_to_dump(saved):
            shard = self.owners[piece.shard]
            if piece.start == 0:
                listed = self.records(shard, saved.piece_rows, waiting=not piece.has_values)
            if (records := next(listed, None)) is None or len(records) != len(piece.rows):
                raise RuntimeError(
                    f"The keys of '{self.path}' changed while it was being saved, so nothing was "
                    "saved. Save from the thread that trains, for example in a callback."
                )
            keys = {RECORDS: records[:, :1] if self.storage.is_state else records}
            values = {saved.key: self.rows_at(shard, records)} if piece.has_values else {}
            if saved.strings and piece.has_values:
                values[STRINGS] = self.strings_at(shard, records)
            yield piece, keys | values

    def loader(self, saved: SavedArray) -> KeyLoader:
        return KeyLoader(saved, self)

    # Writing.

    def start(self, processes: Processes) -> None:
        seed = agreed_seed(self.options.embeddings_initializer, processes)
        none = [0] * len(self.owners)
        self.clear(Statistics(seed, 0, 0, 0, 0, index.limits_for(self.shape[0], none), none, none))
        # Any key that an optimizer finds here when it is built has been given its row.
        given_rows.of(self.storage).note_table(self.table_index)

    def clear(self, statistics: Statistics) -> None:
        """Forgets all keys, and takes the seed, clock, tallies, limits and periods."""
        periods = Periods(statistics.periods, tuple(statistics.period_ends))
        self.index.periods[self.table_index] = periods if self._has_periods else Periods()
        tallies = [getattr(statistics, name) for name in TALLIES]
        for shard in self.local_shards:
            position = shard - self.owners.start
            ledger = [statistics.limits[position], statistics.seed, statistics.clock]
            ledger += [0] * len(tallies) if position else tallies
            self._run("clear_keys", shard, tf.constant(ledger, tf.int64))

    def restore(self, records: np.ndarray, waiting: bool) -> None:
        """Adds saved keys, with the rows of new ones. A full shard keeps the freshest."""
        for shard, mask in self._by_shard(records[:, KEY]):
            self._run("restore_keys", shard, records[mask], waiting=waiting)

    def check_can_hold(self, ids: np.ndarray) -> None:
        if self.options.mask_zero and 0 in ids:
            raise ValueError(
                f"'{self.path}' has mask_zero=True, so 0 and \"\" are padding, with no row."
            )

    def count_new(self, ids: np.ndarray) -> np.ndarray:
        counts = super().count_new(ids)
        for shard, mask in self._by_shard(ids):
            counts[shard] = np.count_nonzero(self._find(shard, ids[mask]) < 0)
        return counts

    def reserve(self, new: np.ndarray, processes: Processes) -> None:
        """A table without any key also moves its shards' limits, as a load does, if it must."""
        found, capacity = self.all_statistics(processes), self.shape[0]
        new = processes.add_up(tf.constant(new)).numpy()[self.owners]
        needed = new + found.held
        if np.all(needed <= found.limits):
            return
        rooms = [len(self.section.rows_of(shard)) for shard in self.owners]
        fits_in_all = needed.sum() <= capacity
        if fits_in_all and np.all(needed <= rooms) and not any([*found.held, *found.waiting]):
            self.clear(replace(found, limits=index.limits_for(capacity, needed.tolist())))
            return
        raise ValueError(
            f"'{self.path}' has capacity={capacity:,} and holds {sum(found.held):,} keys, so "
            f"{'one of its shards' if fits_in_all else 'it'} has no room for {new.sum():,} new "
            "ones. Raise the capacity, or forget some keys with `reset_rows`."
        )

    def check_can_set(self, ids: np.ndarray) -> None:
        self.check_can_hold(ids)
        for shard, mask in self._by_shard(ids):
            if not self._run("include_keys", shard, ids[mask], only_check=True):
                raise ValueError(
                    f"'{self.path}' has capacity={self.shape[0]}, and one of its shards cannot "
                    f"hold its part of these {len(ids)} keys. Raise the capacity."
                )

    def take_in(self, ids: np.ndarray) -> str | None:
        """Makes the keys held and fresh. Returns a warning if that causes the first eviction."""
        evicts = False
        for shard, mask in self._by_shard(ids):
            before = self._ledger(shard).evicted
            self._run("include_keys", shard, ids[mask], only_check=False)
            evicts |= self._ledger(shard).evicted > before
        warns = evicts and self.index.is_first_eviction(self.table_index)
        return self.eviction_warning if warns else None

    def give_strings(self, ids: np.ndarray, strings: tf.Tensor) -> None:
        for shard in self.local_shards if self.keeps_strings else []:
            self._run("offer_strings", shard, ids, strings, only_held=True)

    def next_period(self, processes: Processes) -> int:
        if not self._has_periods:
            raise ValueError(
                f"'{self.path}' counts its `ttl` in updates, so it has no period to end. Give it "
                'ttl_unit="periods".'
            )
        before, periods = self.all_statistics(processes), self.index.periods
        with turns.rewriting([self.storage], "next_period", whole=False):
            periods[self.table_index] = periods[self.table_index].after_one_more(before.clock)
            self.expire_by_periods(DATES_BETWEEN_PERIODS)
        return self.all_statistics(processes).expired - before.expired

    def expire_by_periods(self, dates: int = 0) -> None:
        """Advances the clock by so many dates, and forgets the keys of periods beyond `ttl`."""
        kept, expired = self.index.periods[self.table_index].within(self.options.ttl)
        self.index.periods[self.table_index] = kept
        for shard in self.local_shards if self._has_periods else []:
            self._run("age_keys", shard, dates, expired)

    def drop_padding(self) -> None:
        """Forgets the keys of 0 and of the empty string."""
        empty, mode = tf.constant([""]), Mode(BackEnd.PORTABLE)
        self.reset(np.append(self.storage.flatten(empty, 0, self.options, self.path, mode).ids, 0))

    def reset(self, ids: np.ndarray) -> None:
        for shard, mask in self._by_shard(ids):
            self._run("drop_keys", shard, ids[mask])
