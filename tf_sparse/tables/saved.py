"""How an array lies in a checkpoint's files. docs/checkpoints.md describes the fields.

A table is stored in one of two formats: as rows in order of id, or, if it is `keyed`, as the rows
of its held keys with their records. The annotations are the schema that saving/schema.py checks.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse.tables.keyed.index import RECORD_FIELDS
from tf_sparse.tables.partition import Partition

Count: TypeAlias = Annotated[int, lambda value: value >= 0]
Positive: TypeAlias = Annotated[int, lambda value: value > 0]
# What one bundle holds, by name.
Tensors: TypeAlias = dict[str, Any]

# The bundle of all the arrays that are not cut into pieces.
COMMON_BUNDLE = "common"
# The tensor with the records of a piece's keys. In a piece of optimizer state it has only the keys.
RECORDS = "records"
# The tensor with the string of each of those keys.
STRINGS = "strings"
# The fields that say which format a table has. The earliest checkpoints lack them.
FORMAT_FIELDS = {"keyed", "census"}
# The fields of `Statistics` that count keys since the table began.
TALLIES = ("admitted", "expired", "evicted")
# The fields of `Statistics` that a table without periods need not have.
PERIOD_FIELDS = {"periods", "period_ends"}


class Piece(NamedTuple):
    """The part of an array that lies in one bundle."""

    bundle: str
    shard: int
    start: int  # within the shard
    rows: range  # of the whole array
    has_values: bool = True  # False for a list of waiting keys, which have no rows


@dataclass(frozen=True)
class Statistics:
    """All that a file holds of a dynamic table, besides its keys and their rows."""

    seed: int
    clock: Count  # the updates so far
    admitted: Count
    expired: Count
    evicted: Count
    # With an entry for each shard that has a part of the table:
    limits: list[Count]
    held: list[Count]
    waiting: list[Count]
    # The fields of `Periods`, in keyed/periods.py.
    periods: Count = 0
    period_ends: list[Count] = field(default_factory=list)

    def counts(self, has_periods: bool) -> dict[str, int]:
        """Returns what a layer's `stats` does."""
        tallies = {name: getattr(self, name) for name in (*TALLIES, *["periods"] * has_periods)}
        return {"held": sum(self.held), "waiting": sum(self.waiting), **tallies}


def unknown_row_name(table: str) -> str:
    """Returns the name of the weight that is a table's learned row for unknown ids."""
    return f"{table.replace('/', '_')}_unknown"


def _is_dtype(name: str) -> bool:
    try:
        return tf.as_dtype(name).name == name
    except (TypeError, ValueError):
        return False


@dataclass(frozen=True)
class SavedArray:
    """The fields of a manifest's array that say how its values are stored."""

    key: str
    dtype: Annotated[str, _is_dtype]
    shape: list[Count]
    piece_rows: Positive | None = None  # None unless it is one of our tables, or state for one
    shards: Positive = 1
    boundaries: list[Count] | None = None
    keyed: bool = False
    census: Statistics | None = None
    strings: bool = False

    def pieces(self) -> Iterator[Piece]:
        """Yields the pieces shard by shard, and last those without values."""
        if self.piece_rows is None:
            yield Piece(COMMON_BUNDLE, 0, 0, range(self.shape[0] if self.shape else 0))
            return
        boundaries = tuple(self.boundaries) if self.boundaries else None
        partition = Partition(self.shape[0], self.shards, boundaries)
        shards = range(self.shards if boundaries else min(self.shards, self.shape[0]))
        waiting = self.census.waiting if self.census else []
        for prefix, rows_by_shard, has_values in (
            (self.key, map(partition.rows_of, shards), True),
            (f"{self.key}-waiting", map(range, waiting), False),
        ):
            for shard, rows in enumerate(rows_by_shard):
                for number, start in enumerate(range(0, len(rows), self.piece_rows)):
                    part = rows[start : start + self.piece_rows]
                    yield Piece(f"{prefix}-{shard}-{number}", shard, start, part, has_values)

    def specs(self, piece: Piece) -> dict[str, tf.TensorSpec]:
        """Returns the tensors that a piece must have."""
        count = len(piece.rows)
        shape = [count, *self.shape[1:]] if self.shape else []
        specs = {self.key: tf.TensorSpec(shape, self.dtype)} if piece.has_values else {}
        if self.keyed:
            specs[RECORDS] = tf.TensorSpec([count, RECORD_FIELDS if self.census else 1], tf.int64)
        if self.strings and piece.has_values:
            specs[STRINGS] = tf.TensorSpec([count], tf.string)
        return specs

    def ids_in(self, tensors: Tensors, rows: range | None) -> Any:
        """Returns the id of each row of a bundle, which holds these `rows` of the array."""
        return tensors[RECORDS][:, 0] if self.keyed else rows

    @property
    def size(self) -> int:
        """The `input_dim` or the capacity of the table."""
        return sum(self.census.limits) if self.census else self.shape[0]

    @property
    def bytes(self) -> int:
        """The size of its values."""
        return math.prod(self.shape) * tf.as_dtype(self.dtype).size

    @property
    def description(self) -> str:
        """Its dtype and shape, in the words of a message."""
        if self.keyed:
            return f"{self.dtype} rows by key, of shape {tuple(self.shape[1:])}"
        return f"{self.dtype} of shape {tuple(self.shape)}"

    def fits(self, target: "SavedArray") -> bool:
        """Whether it can be loaded into the target. Our tables may grow, and change dtype."""
        floats = all(tf.as_dtype(array.dtype).is_floating for array in (self, target))
        if self.dtype != target.dtype and not (floats and (self.piece_rows or target.piece_rows)):
            return False
        if self.keyed != target.keyed or self.shape[1:] != target.shape[1:]:
            return False
        grew = target.piece_rows is not None and [] < self.shape[:1] < target.shape[:1]
        # Whether a capacity is enough depends on the keys, so the loader checks that.
        return self.keyed or self.shape == target.shape or grew

    def rows_replaced(self, size: int) -> int:
        """Returns how many first rows of a table of this size a load of the array replaces."""
        return size if self.keyed else self.shape[0]

    def contradiction(self, place: str, is_state: bool) -> str | None:
        """Says which fields cannot be true together. `place` goes in front of a field's name."""
        shape, shards, cuts, census = self.shape, self.shards, self.boundaries, self.census
        sizes = [stop - start for start, stop in itertools.pairwise(cuts or [])]
        if self.piece_rows is None and (shards != 1 or cuts is not None):
            return f"`{place}piece_rows` is null, but the array has shards"
        if self.piece_rows and not shape:
            return f"`{place}piece_rows` must be null for a scalar"
        if cuts is not None and (
            len(sizes) != shards or (cuts[0], cuts[-1]) != (0, shape[0]) or min(sizes) < 0
        ):
            return f"`{place}boundaries` do not cut {shape[0]} rows into {shards} shards"
        if (census is not None) != (self.keyed and not is_state) or (self.keyed and not cuts):
            return f"`{place}keyed` contradicts its `census` or its `boundaries`"
        if self.strings and not census:
            return f"`{place}strings` must be false without a `census`"
        if census and not (
            census.held == sizes and len(census.limits) == len(census.waiting) == shards
        ):
            return f"`{place}census` does not describe its shards"
        return None
