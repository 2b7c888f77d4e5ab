"""An optimizer's state for a stack, and how it follows rows that a user changes between steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tf_sparse.ops import rows as row_ops
from tf_sparse.ops.host import placed
from tf_sparse.step.options.averaging import MovingAverage
from tf_sparse.tables import given_rows
from tf_sparse.tables.pieces import as_ids, pieces
from tf_sparse.tables.span import Rows, Span
from tf_sparse.tables.storage import Storage


@dataclass(frozen=True)
class Slot:
    """One array of a rule's state. It has the weight's shape, or `by_row` a value for each row."""

    name: str
    initial_value: float = 0.0
    by_row: bool = False
    counts: bool = False  # whether it holds int64, and not floats
    given_value: float | None = None  # what it gets for a row that is given, if that matters

    @classmethod
    def of_counts(cls, name: str) -> "Slot":
        return cls(name, by_row=True, counts=True)


@dataclass(eq=False)
class StackState:
    """All that one optimizer keeps for one stack. It is a `given_rows.Follower`.

    A rule such as FTRL computes weights from its state, and would lose a row that came from
    elsewhere. So the state of such a row is marked with its slot's `given_value`.
    """

    weights: Storage
    slots: list[tuple[Storage, Slot]] = field(default_factory=list)
    averages: list[MovingAverage] = field(default_factory=list)
    gave_way: bool = False  # to another optimizer, since this one's last step

    @property
    def _marked(self) -> list[tuple[Storage, Slot, float]]:
        """The state that marks given rows, with the value that does so."""
        return [
            (s, slot, slot.given_value) for s, slot in self.slots if slot.given_value is not None
        ]

    def came_with(self, load: object) -> bool:
        return any(given_rows.of(state).last_load == load for state, _ in self.slots)

    def before_rows_change(self, table_index: int, ids: np.ndarray | None) -> None:
        """Brings the rows' averages up to date, since they assume that a row stays as it is."""
        span = self.weights.span(table_index)
        for variable, rows in _rows_of(span, ids) if self.averages else []:
            for average in self.averages:
                if average.weights is variable:
                    with placed(variable.device):
                        average.catch_up(as_ids(rows))

    def start_from_rows(self, table_index: int, ids: np.ndarray | None) -> None:
        """Marks these rows, or all the table's, as given."""
        for state, _, mark in self._marked:
            state.span(table_index).fill(mark, ids)

    def start_from_changes(
        self, variable: tf.Variable, ids: tf.Tensor | None, values: tf.Tensor
    ) -> None:
        """Marks the weights that `values` are about to change, and those that have had no step.

        The others keep their state, such as the evidence for a weight that L1 still holds at zero.
        """
        shard = next(index for index, held in self.weights.variables.items() if held is variable)
        for state, slot, mark in self._marked:
            stored = row_ops.read(state.variables[shard], ids)
            changes = tf.not_equal(row_ops.read(variable, ids), tf.cast(values, variable.dtype))
            given = changes | tf.equal(stored, slot.initial_value)
            marked = tf.where(given, tf.constant(mark, stored.dtype), stored)
            row_ops.write(state.variables[shard], ids, marked)

    def give_way(self) -> None:
        """Marks all rows, since another optimizer is about to change some, unannounced."""
        self.gave_way = True
        with tf.init_scope():
            for index in range(len(self.weights.layout.sections)):
                self.start_from_rows(index, None)

    def take_over(self) -> None:
        """Before a step, marks the rows that ids have taken since another optimizer's first."""
        gave_way, self.gave_way = self.gave_way, False
        if not (gave_way and self._marked) or self.weights.has_stable_rows:
            return
        with tf.init_scope():
            for span in self.weights.spans():
                for variable, rows in span.local_pieces():
                    with placed(variable.device):
                        ids = as_ids(rows)
                        self.start_from_changes(variable, ids, row_ops.read(variable, ids))

    def start_from_earlier_rows(self) -> None:
        """Marks all the rows that were given before the optimizer was built."""
        given = given_rows.of(self.weights)
        for span in self.weights.spans() if self._marked else []:
            index = span.table_index
            if given.trained or (index in given.whole and index not in given.exceptions):
                self.start_from_rows(index, None)
            elif index in given.exceptions:
                for piece in pieces(*span.shape):
                    self.start_from_rows(index, given.among(index, piece))

    def reset_rows(self, table_index: int, ids: np.ndarray) -> None:
        for state, slot in self.slots:
            state.span(table_index).fill(slot.initial_value, ids)


def _rows_of(span: Span, ids: np.ndarray | None) -> Iterator[Rows]:
    """Yields the local rows of these ids, or of all, a bounded number at a time."""
    if ids is None:
        yield from span.local_pieces()
        return
    for piece in pieces(len(ids), *span.shape[1:]):
        for variable, rows, _ in span.local_rows(ids[piece.start : piece.stop]):
            yield variable, rows
