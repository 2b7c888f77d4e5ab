"""Reads and writes one dynamic table by key, between steps. cc/ops/key_ops.cc has the ops."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.ops import keys as key_ids
from tf_sparse.ops import library
from tf_sparse.tables.keyed import key_spread
from tf_sparse.tables.keyed.key_index import KEY, PLACE, RECORD_FIELDS
from tf_sparse.tables.pieces import pieces, read_variable_rows
from tf_sparse.tables.span import TableSpan
from tf_sparse.tables.storage import Storage

# Sums a tensor over the processes that share a table.
AddUp: TypeAlias = Callable[[tf.Tensor], tf.Tensor]

_EVICTED = 5  # the place of that tally in a shard's ledger


@dataclass(frozen=True)
class Census:
    """All that a dynamic table's state is, besides its keys and their rows."""

    seed: int
    clock: int  # the updates so far
    admitted: int
    expired: int
    evicted: int
    # With an entry for each shard that has a part of the table:
    limits: list[int]
    held: list[int]
    waiting: list[int]


class KeyedSpan(TableSpan):
    """Its ids are keys. Only the array of the table itself has the keys' counts and dates."""

    def __init__(self, array: Storage, table_index: int) -> None:
        super().__init__(array, table_index)
        assert array.keys is not None
        self.index = array.keys
        self.is_state = self.index.variables is not array.variables
        self.rules = self.index.rules[table_index]
        self.owners = key_spread.owners(self.section.partition)
        self.shape = (self.rules.capacity, *array.row_shape)
        self.local_shards = [shard for shard in self.owners if shard in array.variables]

    def _run(self, op: str, shard: int, *inputs: Any, **attributes: Any) -> Any:
        variable = self.index.variables[shard]
        with tf.init_scope(), tf.device(variable.device):
            kernel = getattr(library.kernels, f"tf_sparse_{op}")
            return kernel(variable.handle, *inputs, table=self.table_index, **attributes)

    def _local_parts(self, ids: range) -> Iterator[tuple[tf.Variable, range, slice]]:
        raise TypeError(f"'{self.path}' is a dynamic table, whose rows have keys and no order.")

    @property
    def eviction_warning(self) -> str:
        return (
            f"'{self.path}' is full, so new keys now take the rows of old ones. `stats()` counts "
            "them. If that is not what you want, raise its `capacity` or `min_count`."
        )

    def room(self, shard: int) -> int:
        return len(self.section.rows_of(shard))

    def ids_of(self, keys: np.ndarray) -> tf.Tensor:
        return key_ids.in_table(tf.constant(keys, tf.int64), self.number_in_ids)

    def shards_of(self, keys: np.ndarray) -> np.ndarray:
        first, count = [self.owners.start], [len(self.owners)]
        return library.kernels.tf_sparse_key_owners(keys, first, count).numpy()

    def _by_shard(self, keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each local shard that owns some of the keys, and a mask of those."""
        shards = self.shards_of(keys)
        return ((shard, own) for shard in self.local_shards if (own := shards == shard).any())

    def local_rows(self, ids: np.ndarray) -> Iterator[tuple[tf.Variable, np.ndarray, np.ndarray]]:
        for shard, own in self._by_shard(ids):
            variable = self.index.variables[shard]
            asked = self.ids_of(ids[own])
            with tf.device(variable.device):
                found = library.kernels.tf_sparse_find_keys(variable.handle, asked).numpy()
            own[own] = found >= 0
            yield self.storage.variables[shard], found[found >= 0], own

    # Reading.

    def census(self, add_up: AddUp) -> Census:
        ledgers = np.zeros([len(self.owners), 8], np.int64)
        for shard in self.local_shards:
            ledgers[shard - self.owners.start] = self._run("key_ledger", shard)
        limits, seeds, clocks, *tallies, held, waiting = add_up(tf.constant(ledgers)).numpy().T
        admitted, expired, evicted = (int(tally.sum()) for tally in tallies)
        by_shard = limits.tolist(), held.tolist(), waiting.tolist()
        return Census(int(seeds[0]), int(clocks.max()), admitted, expired, evicted, *by_shard)

    def records(self, shard: int, length: int, waiting: bool = False) -> Iterator[np.ndarray]:
        """Yields those of a local shard's held or waiting keys, `length` at a time."""
        place = 0
        while len(found := self._run("list_keys", shard, place, length, waiting=waiting).numpy()):
            yield found
            place = found[-1, PLACE] + 1

    def rows_at(self, shard: int, records: np.ndarray) -> tf.Tensor:
        first = self.storage.layout.runs(shard)[self.table_index].start
        return read_variable_rows(self.storage.variables[shard], first + records[:, PLACE])

    def keys(self, add_up: AddUp) -> np.ndarray:
        """Returns all the held keys in ascending order. Every process must call this."""
        counts = self.census(add_up).held
        keys, start = np.empty(sum(counts), np.int64), 0
        for shard, count in zip(self.owners, counts, strict=True):
            parts = list(pieces(count, RECORD_FIELDS))
            listed = self.records(shard, len(parts[0]) if parts else 1)
            for part in parts:
                own = next(listed)[:, KEY] if shard in self.local_shards else np.zeros(len(part))
                keys[start : start + len(part)] = add_up(tf.constant(own, tf.int64))
                start += len(part)
        keys.sort()
        return keys

    # Writing. Each process changes its own shards.

    def clear(self, census: Census) -> None:
        """Forgets all keys, and takes the census's seed, clock, tallies and limits."""
        for shard in self.local_shards:
            first = shard == self.owners.start
            tallies = [census.admitted, census.expired, census.evicted] if first else [0] * 3
            limit = census.limits[shard - self.owners.start]
            ledger = tf.constant([limit, census.seed, census.clock, *tallies], tf.int64)
            self._run("clear_keys", shard, ledger)

    def restore(self, records: np.ndarray, waiting: bool) -> None:
        """Adds saved keys, with the rows of new ones. A full shard keeps the freshest."""
        for shard, own in self._by_shard(records[:, KEY]):
            self._run("restore_keys", shard, records[own], waiting=waiting)

    def has_room_for(self, keys: np.ndarray) -> bool:
        parts = self._by_shard(keys)
        return all(self._run("include_keys", s, keys[own], only_check=True) for s, own in parts)

    def include(self, keys: np.ndarray) -> bool:
        """Makes the keys held and fresh. Returns whether any took the row of another."""
        evicts = False
        for shard, mask in self._by_shard(keys):
            before = int(self._run("key_ledger", shard)[_EVICTED])
            self._run("include_keys", shard, keys[mask], only_check=False)
            evicts |= int(self._run("key_ledger", shard)[_EVICTED]) > before
        return evicts

    def drop(self, keys: np.ndarray) -> None:
        for shard, own in self._by_shard(keys):
            self._run("drop_keys", shard, keys[own])


def warn_of_first_eviction(message: str, table: int, warned: set[int]) -> None:
    """Warns once for each table, though each of its shards reports an eviction of its own."""
    if table not in warned:
        warned.add(table)
        warnings.warn(message, stacklevel=1)


def spans_of(array: Storage) -> list[TableSpan]:
    """Returns each table's part of a stack's array."""
    kind = KeyedSpan if array.keys else TableSpan
    return [kind(array, index) for index in range(len(array.layout.sections))]
