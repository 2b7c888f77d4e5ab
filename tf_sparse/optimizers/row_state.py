"""Keeps an optimizer's state in step with rows that a user changes between steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.ops import rows as row_ops
from tf_sparse.step.options.averaging import MovingAverage
from tf_sparse.step.plan import Slot
from tf_sparse.tables import given_rows
from tf_sparse.tables.keyed.key_index import KEY
from tf_sparse.tables.keyed.span import KeyedSpan, spans_of
from tf_sparse.tables.pieces import as_tensor, piece_length, pieces
from tf_sparse.tables.span import TableSpan
from tf_sparse.tables.storage import Storage


@dataclass(eq=False)
class StackState:
    """All that one optimizer keeps for one stack. It is a `given_rows.Follower`."""

    weights: Storage
    arrays: list[tuple[Storage, Slot]] = field(default_factory=list)
    averages: list[MovingAverage] = field(default_factory=list)
    gave_way: bool = False  # to another optimizer, since this one's last step

    def came_with(self, load: object) -> bool:
        return any(given_rows.of(array).last_load == load for array, _ in self.arrays)

    def before_rows_change(self, table_index: int, ids: np.ndarray | None) -> None:
        """Updates the rows' averages, which count on a row having stayed as it is."""
        if not self.averages:
            return
        for variable, rows in _rows_in_pieces(spans_of(self.weights)[table_index], ids):
            for average in self.averages:
                if average.weights is variable:
                    with placed(variable.device):
                        average.catch_up(rows)

    def start_from_rows(self, table_index: int, ids: np.ndarray | None) -> None:
        """Tells a rule that computes weights from its state that these rows were given."""
        for array, slot in self.arrays:
            if slot.given_value is not None:
                _fill(spans_of(array)[table_index], ids, slot.given_value)

    def start_from_changes(
        self, variable: tf.Variable, ids: tf.Tensor | None, values: tf.Tensor
    ) -> None:
        """Does the same for weights that are about to change, and for those that had no step.

        The others keep their state, such as the evidence for a weight that L1 still holds at zero.
        """
        shard = next(index for index, held in self.weights.variables.items() if held is variable)
        for array, slot in self.arrays:
            if slot.given_value is not None:
                state = row_ops.read(array.variables[shard], ids)
                changes = tf.not_equal(row_ops.read(variable, ids), tf.cast(values, variable.dtype))
                given = changes | tf.equal(state, slot.initial_value)
                mark = tf.constant(slot.given_value, state.dtype)
                row_ops.write(array.variables[shard], ids, tf.where(given, mark, state))

    def give_way(self) -> None:
        """Takes all rows for given, since the steps of another optimizer will not say which."""
        self.gave_way = True
        with tf.init_scope():
            for index in range(len(self.weights.layout.sections)):
                self.start_from_rows(index, None)

    def take_over(self) -> None:
        """Comes before a step. The keys that another optimizer has admitted are given too."""
        gave_way, self.gave_way = self.gave_way, False
        if not (gave_way and self.weights.keys and self._needs_given_rows):
            return
        with tf.init_scope():
            for shard, variable in self.weights.variables.items():
                with placed(variable.device):
                    held = self.weights.keys.held_rows(shard)
                    for piece in pieces(len(held), *self.weights.row_shape):
                        ids = held[piece.start : piece.stop]
                        self.start_from_changes(variable, ids, row_ops.read(variable, ids))

    @property
    def _needs_given_rows(self) -> bool:
        return any(slot.given_value is not None for _, slot in self.arrays)

    def start_from_earlier_rows(self) -> None:
        """Calls `start_from_rows` for all that was given before the optimizer was built."""
        if not self._needs_given_rows:
            return
        given = given_rows.of(self.weights)
        for table in spans_of(self.weights):
            index = table.table_index
            if given.trained or isinstance(table, KeyedSpan):  # which starts with no keys
                self.start_from_rows(index, None)
            elif index in given.whole or index in given.exceptions:
                for piece in pieces(*table.shape):
                    self.start_from_rows(index, given.among(index, piece))

    def reset_rows(self, table_index: int, ids: np.ndarray) -> None:
        for array, slot in self.arrays:
            _fill(spans_of(array)[table_index], ids, slot.initial_value)


def _rows_in_pieces(
    table: TableSpan, ids: np.ndarray | None
) -> Iterator[tuple[tf.Variable, tf.Tensor]]:
    if ids is not None:
        for piece in pieces(len(ids), *table.shape[1:]):
            for variable, rows, _ in table.local_rows(ids[piece.start : piece.stop]):
                yield variable, tf.constant(rows)
    elif not isinstance(table, KeyedSpan):  # whose state starts afresh when it is replaced
        for variable, run in table.local_pieces():
            yield variable, as_tensor(run)


def _fill(table: TableSpan, ids: np.ndarray | None, value: float) -> None:
    if ids is not None:
        table.write_ids(ids, np.broadcast_to(value, (len(ids), *table.shape[1:])))
    elif isinstance(table, KeyedSpan):
        for shard in table.local_shards:
            for records in table.records(shard, piece_length(*table.shape[1:])):
                _fill(table, records[:, KEY], value)
    else:
        table.fill(value)
