"""Keeps an optimizer's state in step with rows that a user changes between steps."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from tf_sparse.optimizers.options.averaging import MovingAverage
from tf_sparse.storage.devices import placed
from tf_sparse.storage.keyed_span import KeyedSpan, spans_of
from tf_sparse.storage.row_span import RowSpan, TableSpan, pieces
from tf_sparse.storage.sharded_array import ShardedArray


@dataclass(eq=False)
class StackState:
    """All that one optimizer keeps for one stack."""

    weights: ShardedArray
    arrays: list[tuple[ShardedArray, float]] = field(default_factory=list)  # with initial values
    averages: list[MovingAverage] = field(default_factory=list)

    def before_rows_change(self, table_index: int, ids: np.ndarray) -> None:
        """An average counts on its row having stayed as it is since the average's date."""
        for variable, rows, _ in spans_of(self.weights)[table_index].local_rows(ids):
            for average in self.averages:
                if average.weights is variable:
                    with placed(variable.device):
                        average.catch_up(tf.constant(rows))

    def before_given(self, span: RowSpan) -> None:
        for table in [span] if isinstance(span, TableSpan) else spans_of(self.weights):
            if self.averages and not isinstance(table, KeyedSpan):
                for piece in pieces(*table.shape):
                    self.before_rows_change(table.table_index, np.arange(piece.start, piece.stop))

    def reset_rows(self, table_index: int, ids: np.ndarray) -> None:
        for array, value in self.arrays:
            spans_of(array)[table_index].write_ids(
                ids, np.full((len(ids), *array.row_shape), value)
            )
