"""Resets some rows of the state that one of Keras's own optimizers keeps for a table."""

from collections.abc import Callable
from typing import NoReturn

import keras
import numpy as np

from tf_sparse.tables.pieces import pieces, read_variable_rows, write_variable_rows
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.span import Span

_PROBE_ROWS = 2  # with a single row, a factored optimizer's state would look like any other


def resetter(optimizer: keras.Optimizer, shard: Shard, table: Span) -> Callable[[np.ndarray], None]:
    """Returns a function that makes the state of ids fresh, once their rows have been reset.

    It writes nothing itself, and raises if that cannot be done. To learn the state's names and
    initial values, it builds a copy of the optimizer on a few rows of NaN.
    """

    def refuse(reason: str) -> NoReturn:
        raise ValueError(
            f"`reset_rows` cannot reset the state that {type(optimizer).__name__} keeps for "
            f"'{table.path}', because {reason}. Train the table with an optimizer of tf_sparse. "
            "To change only the rows, use `set_rows`."
        )

    probe = keras.Variable(np.full((_PROBE_ROWS, *shard.shape[1:]), np.nan), dtype=shard.dtype)
    try:
        copy = type(optimizer).from_config({**optimizer.get_config(), "learning_rate": 1.0})
        copy.build([probe])
    except (TypeError, ValueError, NotImplementedError) as error:
        refuse(f"it cannot be rebuilt from its config ({error})")

    starts = []  # each array of state, with its first row or with None for a copy of the weights
    for fresh in (variable for variable in copy.variables if variable.ndim):
        if fresh.shape != probe.shape or not fresh.name.startswith(_prefix(probe)):
            refuse("that does not have a row for each of the table's")
        slot = fresh.name.removeprefix(_prefix(probe))
        found = [state for state in optimizer.variables if state.name == _prefix(shard) + slot]
        if len(found) != 1:
            refuse(f"it has {len(found)} variables named '{_prefix(shard)}{slot}'")
        row = fresh.numpy()[0]
        starts.append((found[0].value, None if slot == "average" or np.isnan(row).any() else row))

    def reset(ids: np.ndarray) -> None:
        for piece in pieces(len(ids), *table.shape[1:]):
            for weights, rows, _ in table.local_rows(ids[piece.start : piece.stop]):
                current = read_variable_rows(weights, rows)
                for state, row in starts:
                    values = current if row is None else np.broadcast_to(row, current.shape)
                    write_variable_rows(state, rows, values)

    return reset


def _prefix(weight: keras.Variable) -> str:
    return weight.path.replace("/", "_") + "_"
