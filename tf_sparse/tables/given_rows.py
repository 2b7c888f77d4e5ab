"""Which rows of a storage were given to it, and the optimizer state that must hear of such rows.

A row is given if it came from a user or a file, and not from the initializer or from a step.
"""

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
import tensorflow as tf

from tf_sparse.tables.pieces import as_ids, beside, write_variable_rows

if TYPE_CHECKING:
    from tf_sparse.tables.storage import Storage


class Follower(Protocol):
    """One optimizer's state for a stack. `ids` are distinct ids of one table, or None for all."""

    def came_with(self, load: object) -> bool:
        """Whether this load has already written the state."""

    def before_rows_change(self, table_index: int, ids: np.ndarray | None) -> None:
        """Is called just before the rows are overwritten."""

    def start_from_rows(self, table_index: int, ids: np.ndarray | None) -> None:
        """Is called once the rows have been given."""

    def start_from_changes(
        self, variable: tf.Variable, ids: tf.Tensor | None, values: tf.Tensor
    ) -> None:
        """Is called just before `values` are written to these rows of a shard's variable."""

    def give_way(self) -> None:
        """Is called just before another optimizer's first step."""

    def reset_rows(self, table_index: int, ids: np.ndarray) -> None:
        """Makes the state of these ids fresh."""


@dataclass
class GivenRows:
    """What an optimizer that is built later must know about the rows of one storage."""

    followers: weakref.WeakSet[Follower] = field(default_factory=weakref.WeakSet)
    last_load: object = None
    trained: bool = False  # to a new optimizer, the work of an earlier one is given too
    trainers: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    # By the index of a table: whether it was given as a whole, and a mask of the ids for
    # which the opposite has since become true.
    whole: set[int] = field(default_factory=set)
    exceptions: dict[int, np.ndarray] = field(default_factory=dict)

    def note_table(self, table_index: int) -> None:
        self.whole.add(table_index)
        self.exceptions.pop(table_index, None)

    def note_ids(self, table_index: int, size: int, ids: np.ndarray | slice, given: bool) -> None:
        """Records whether the rows of these ids, of a table with `size` in all, were given."""
        is_exception = given != (table_index in self.whole)
        if is_exception and table_index not in self.exceptions:
            self.exceptions[table_index] = np.zeros(size, bool)
        if table_index in self.exceptions:
            self.exceptions[table_index][ids] = is_exception

    def among(self, table_index: int, ids: range) -> np.ndarray:
        """Returns those of a fixed table's ids whose rows were given."""
        mask = np.full(len(ids), table_index in self.whole)
        if table_index in self.exceptions:
            mask ^= self.exceptions[table_index][ids.start : ids.stop]
        return ids.start + np.flatnonzero(mask)


_records: weakref.WeakKeyDictionary["Storage", GivenRows] = weakref.WeakKeyDictionary()


def of(storage: "Storage") -> GivenRows:
    if storage not in _records:
        _records[storage] = GivenRows()
    return _records[storage]


def write(
    storage: "Storage",
    variable: tf.Variable,
    rows: range | np.ndarray,
    values: tf.Tensor | np.ndarray,
) -> None:
    """Writes a user's rows into a shard, and lets the optimizers' state see what they change."""
    with beside(variable):
        values = tf.convert_to_tensor(values)
        for follower in of(storage).followers:
            follower.start_from_changes(variable, as_ids(rows), values)
    write_variable_rows(variable, rows, values)


def note_shards(storage: "Storage", shards: Collection[int]) -> None:
    """Records that all the rows of these shards were given."""
    record = of(storage)
    for index, section in enumerate(storage.layout.sections):
        if len(shards) == len(storage.variables):
            record.note_table(index)
            continue
        for ids in map(section.rows_of, shards):
            part = slice(ids.start, ids.stop, ids.step)
            record.note_ids(index, section.partition.rows, part, given=True)
