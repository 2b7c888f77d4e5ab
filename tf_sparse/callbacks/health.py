"""Measures a model's tables for `TableMonitor`, at a cost that does not depend on their size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.cluster.processes import Processes
from tf_sparse.optimizers.base import SparseOptimizer
from tf_sparse.saving import table_names
from tf_sparse.saving.contents import contents_of
from tf_sparse.tables.owners import owners_of
from tf_sparse.tables.pieces import read_variable_rows
from tf_sparse.tables.saved import TALLIES
from tf_sparse.tables.shard import Shard, stack_of
from tf_sparse.tables.span import Span
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Use
from tf_sparse.tables.traffic import Usage
from tf_sparse.tables.trainers import wrapped_by

SAMPLED_ROWS = 1024


class Watched(NamedTuple):
    """One table of a model."""

    name: str
    stack: Stack
    span: Span


def tables_in(model: keras.Model) -> list[Watched]:
    """Returns each built table. A collection's name is left out where that leaves no doubt."""
    contents, tables = contents_of(model, None), []
    arrays = table_names.by_name(contents.weights)
    for name, array in arrays.items():
        is_clear = array.table and table_names.meant_by(array.table, arrays) == [name]
        stack, span = stack_of(contents.variables[array.key]), contents.holders[array.key]
        assert stack and isinstance(span, Span)
        tables.append(Watched(array.table if array.table and is_clear else name, stack, span))
    return tables


def usage_of(tables: Sequence[Watched], processes: Processes) -> dict[Span, np.ndarray]:
    """Returns for each table a row of `Usage` for each of its shards. Every process must call."""
    shards = {table.span: table.span.distinct_shards() for table in tables}
    rows = []
    for span, of_span in shards.items():
        rows += [span.usage(s) if s in span.storage.variables else Usage(0) for s in of_span]
    totals = processes.add_up(tf.constant(rows, tf.int64)).numpy()
    cuts = np.cumsum([len(of_span) for of_span in shards.values()])
    return dict(zip(shards, np.split(totals, cuts[:-1]), strict=True))


def norms_of(tables: Sequence[Watched], processes: Processes) -> list[np.ndarray]:
    """Returns the norms of a sample of each table's rows. Every process must call this."""
    parts = [np.zeros([1, 2])]  # each row has a table's number, from 1, and a norm
    for number, (_, _, span) in enumerate(tables, 1):
        for variable, rows in span.local_sample(SAMPLED_ROWS):
            values = read_variable_rows(variable, rows).numpy().astype(np.float64)
            with np.errstate(over="ignore"):
                norms = np.sqrt(np.einsum("ij,ij->i", values, values))
            parts.append(np.stack([np.full(len(norms), number), norms], 1))
    gathered = processes.gather_matrices([tf.constant(np.concatenate(parts))], same_size=False)
    numbers, norms = np.concatenate(gathered).T
    return [norms[numbers == number] for number in range(1, len(tables) + 1)]


def figures_of(
    span: Span, now: np.ndarray, before: np.ndarray | None, norms: np.ndarray, row_bytes: int
) -> dict[str, float | None]:
    """Returns a table's figures from its usage now and before. One is None if nothing shows it."""
    current, since = Usage(*now.T), Usage(*(now if before is None else now - before).T)
    held, has_several_shards = int(np.sum(current.held)), len(now) > 1
    figures: dict[str, float | None] = {}
    if Use.LISTING not in span.storage.refusals:
        figures |= {"held": held, "fill": held / span.shape[0]}
        for tally in ("waiting", *TALLIES):
            figures[tally] = int(np.sum(getattr(current, tally)))
        figures["unknown_share"] = _ratio(np.sum(since.unknown), np.sum(since.occurrences))
        if has_several_shards:
            figures["held_imbalance"] = _imbalance(current.held)
    figures["distinct_ids"] = _ratio(np.sum(since.distinct), np.max(since.updates))
    if has_several_shards:
        figures["traffic_imbalance"] = _imbalance(since.distinct)
    figures["bytes"] = held * span.section.copies * row_bytes
    figures["norm_mean"] = float(norms.mean()) if len(norms) else None
    figures["norm_max"] = float(norms.max()) if len(norms) else None
    return figures


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _imbalance(by_shard: ArrayLike) -> float | None:
    """Returns the largest shard's figure over the mean."""
    return _ratio(np.max(by_shard), float(np.mean(np.asarray(by_shard))))


def bytes_by_row(optimizers: Sequence[keras.Optimizer], span: Span) -> int:
    """Returns the size of one of the table's rows, with the state that our optimizers have."""
    state = (v.storage for one in optimizers for v in one.variables if isinstance(v, Shard))
    storages = {span.storage, *(s for s in state if s.layout is span.storage.layout)}
    return sum(math.prod(storage.row_shape) * storage.dtype.size for storage in storages)


def optimizers_of(model: keras.Model, tables: Sequence[Watched]) -> list[keras.Optimizer]:
    """Returns the compiled optimizer, any other that has trained a table, and those they wrap."""
    found = [getattr(model, "optimizer", None)]
    found += [owner.optimizer for owner in owners_of(model.weights)]
    found += [optimizer for table in tables for optimizer in table.span.storage.optimizers]
    for optimizer in found:  # which grow meanwhile
        found += wrapped_by(optimizer)
    return [one for one in dict.fromkeys(found) if isinstance(one, keras.Optimizer)]


def skipped_steps(optimizers: Sequence[keras.Optimizer]) -> dict[str, float]:
    """Returns the most that one has skipped, as a figure, if any has `skip_non_finite`."""
    ours = (one for one in optimizers if isinstance(one, SparseOptimizer))
    counts = [one.skipped_steps for one in ours if one.skip_non_finite]
    return {"skipped_steps": max(counts)} if counts else {}
