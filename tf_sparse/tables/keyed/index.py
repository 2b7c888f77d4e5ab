"""Spreads dynamic tables' capacity over shards, and gives each an index: see cc/cpu/key_index.h.

A hash does not deal keys out quite evenly. So each shard has a few more rows, its room, than its
even part of the capacity. Its limit, the keys that it may hold, is at most its room, and the limits
add up to the capacity. With that, a full table loads whole under any other number of shards.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.compat.tf.resources import declare_read_only
from tf_sparse.ops import library
from tf_sparse.ops.host import on_host
from tf_sparse.tables.keyed.periods import Periods
from tf_sparse.tables.layout import Layout
from tf_sparse.tables.partition import Partition

# The columns of a key's record.
KEY, COUNT, DATE, PLACE = range(RECORD_FIELDS := 4)
# A key's count stops here. See Stamp in cc/cpu/key_set.h.
MAX_COUNT = 2**24 - 1


class Ledger(NamedTuple):
    """What TfSparseKeyLedger returns for one table in one shard."""

    limit: int
    seed: int
    clock: int
    admitted: int
    expired: int
    evicted: int
    held: int
    waiting: int
    end_of_places: int
    updates: int
    distinct: int
    occurrences: int
    unknown: int


END_OF_PLACES = Ledger._fields.index("end_of_places")

for _op in ("DrawKeys", "FindKeys", "KeyOwners", "NoteDrawn", "ReadKeys", "UniqueKeys"):
    tf.no_gradient(f"TfSparse{_op}")
for _op in (
    "DrawKeys",
    "ExcessKeys",
    "FindKeys",
    "KeyLedger",
    "ListKeys",
    "ReadKeys",
    "ReadStrings",
):
    declare_read_only(f"TfSparse{_op}")


class KeyIndex:
    """The indexes of a stack's local shards, which the stack and its optimizer state share.

    Each belongs to its shard's variable, so ops reach it through that variable's handle.
    """

    def __init__(self, variables: Mapping[int, tf.Variable], layout: Layout, tables: Any) -> None:
        """`tables` are the stack's `DynamicTable`s."""
        self.variables, self.tables, self._layout = variables, tables, layout
        self.owners = [owners(section.partition) for section in layout.sections]
        self.periods = [Periods()] * len(tables)  # the same in every process
        self._have_evicted: set[int] = set()
        rules = [
            [
                *(table.min_count, table.ttl_in_updates or 0, int(table.eviction == "lfu")),
                *(table.distribution[0], int(table.learns_unknown), int(table.keep_strings)),
            ]
            for table in tables
        ]
        parameters = [table.distribution[1:] for table in tables]
        for shard, variable in variables.items():
            fields = [[r.start, len(r.rows), *rules[r.section]] for r in layout.runs(shard)]
            with tf.init_scope(), tf.device(variable.device):
                library.kernels.tf_sparse_create_index(variable.handle, fields, parameters)

    def held_rows(self, shard: int) -> tf.Tensor:
        """Returns a shard's rows that have a key, in ascending order."""
        handle, runs = self.variables[shard].handle, self._layout.runs(shard)
        records = [all_records(handle, table) for table in range(len(runs))]
        with on_host():
            pairs = zip(runs, records, strict=True)
            return tf.concat([run.start + held[:, PLACE] for run, held in pairs], 0)

    def attach(self, state: Mapping[int, tf.Variable], value: float) -> None:
        """Makes each key that takes a row from now on find `value` in that row of the state."""
        for shard, variable in self.variables.items():
            with tf.init_scope(), tf.device(variable.device):
                library.kernels.tf_sparse_attach_state(variable.handle, state[shard].handle, value)

    def is_first_eviction(self, table_index: int) -> bool:
        """Notes that one of a table's shards has evicted a key, and says if none had before."""
        is_first = table_index not in self._have_evicted
        self._have_evicted.add(table_index)
        return is_first


def all_records(handle: tf.Tensor, table: int) -> tf.Tensor:
    """Returns the records of the keys that one table holds in a shard."""
    with on_host():
        first, count = (tf.constant(number, tf.int64) for number in (0, tf.int64.max))
    return library.kernels.tf_sparse_list_keys(handle, first, count, [], table, False)


def partition_for(capacity: int, shards: int) -> Partition:
    """Gives each shard room for eight standard deviations above its mean. Unused room is free."""
    mean = capacity / shards
    room = min(capacity, math.ceil(mean + 8 * math.sqrt(mean)) + 32)
    return Partition(room * shards, shards, tuple(range(0, room * shards + 1, room)))


def owners(partition: Partition) -> range:
    """Returns the shards that hold any of the table. They are consecutive."""
    shards = partition.shards_with_rows()
    return range(shards[0], shards[-1] + 1)


def limits_for(capacity: int, needed: Sequence[int]) -> list[int]:
    """Returns the most even limits that leave each shard what it needs, which must be possible.

    >>> limits_for(10, [0, 5, 1])
    [3, 5, 2]
    """
    limits, spare = list(needed), capacity
    fullest_first = sorted(range(len(limits)), key=lambda shard: -limits[shard])
    for left, shard in zip(itertools.count(len(limits), -1), fullest_first):
        limits[shard] = max(limits[shard], spare // left)
        spare -= limits[shard]
    return limits
