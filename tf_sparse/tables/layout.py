"""Where the rows of several tables lie when they are stacked into one array.

Stack ids run through the tables in order, whatever the sharding. With a table "a" of 3 rows that is
dealt out to two shards, and a table "b" of 2 rows that lies whole in shard 1:

    table and id   a0  a1  a2  b0  b1
    stack id        0   1   2   3   4
    shard           0   1   0   1   1
    row there       0   0   1   1   2
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse.tables.partition import Partition, last_at_most, overlap


class Section(NamedTuple):
    """One table of a stack, and how its rows are spread over the shards."""

    partition: Partition
    name: str | None = None  # within a collection
    copies: int = 1  # above 1, the partition has one shard, and this many shards each hold it

    def rows_of(self, shard: int) -> range:
        """Returns the table's ids that a shard holds."""
        return self.partition.rows_of(0 if shard < self.copies else shard)


class Run(NamedTuple):
    """One table's rows in one shard."""

    section: int
    rows: range  # as stack ids
    start: int  # within the shard


class Layout:
    """The sections of a stack, and the arithmetic between its ids and its shards' rows."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self.sections = tuple(sections)
        self.starts = [0, *itertools.accumulate(s.partition.rows for s in sections)]
        self.rows = self.starts[-1]
        self.shards = max(max(s.partition.shards, s.copies) for s in sections)
        # Copied tables come first in a shard, so their rows have the same numbers in each.
        self.copied_rows = sum(s.partition.rows for s in sections if s.copies > 1)
        self._runs = [self._lay_out(shard) for shard in range(self.shards + 1)]

    def _lay_out(self, shard: int) -> list[Run]:
        runs, start = [], 0
        for index in sorted(range(len(self.sections)), key=lambda i: self.sections[i].copies == 1):
            ids, first = self.sections[index].rows_of(shard), self.starts[index]
            runs.append(Run(index, range(first + ids.start, first + ids.stop, ids.step), start))
            start += len(ids)
        return sorted(runs)

    def runs(self, shard: int) -> list[Run]:
        """Returns the shard's run of each table, in the tables' order, even if it is empty."""
        return self._runs[min(shard, self.shards)]

    def size_of(self, shard: int) -> int:
        return sum(len(run.rows) for run in self.runs(shard))

    def overlap(self, shard: int, rows: range) -> Iterator[tuple[range, slice]]:
        """Yields the shard's rows that have some of these stack ids, and those ids' positions."""
        first = bisect.bisect_right(self.starts, rows.start) - 1
        for run in self.runs(shard)[first : bisect.bisect_left(self.starts, rows.stop)]:
            local, places = overlap(run.rows, rows)
            if local:
                yield range(run.start + local.start, run.start + local.stop, local.step), places

    def locate(self, rows: tf.Tensor, reader: int = 0) -> tuple[tf.Tensor, tf.Tensor]:
        """For a vector of int64 stack ids, returns each one's shard (int32) and its row there.

        A copied row is found in shard `reader`.
        """
        only = self.sections[0].partition if len(self.sections) == 1 else None
        if only and not self.copied_rows:
            if only.boundaries is None:
                return tf.cast(rows % only.shards, tf.int32), rows // only.shards
            shard = last_at_most(only.boundaries[:-1], rows)
            return shard, rows - tf.gather(tf.constant(only.boundaries, tf.int64), shard)
        # A stretch of rows is dealt out in turn to `ways` shards, from `shard` on.
        stretches = []
        for index, (section, start) in enumerate(zip(self.sections, self.starts, strict=False)):
            if section.copies > 1:
                stretches.append((start, reader % section.copies, 1, index))
            elif section.partition.boundaries is None:
                stretches.append((start, 0, section.partition.shards, index))
            else:
                cuts = enumerate(section.partition.boundaries[:-1])
                stretches += [(start + cut, shard, 1, index) for shard, cut in cuts]
        starts, *fields = np.array(stretches, np.int64).T
        stretch = last_at_most(starts, rows)
        first_shard, ways, table = (tf.gather(field, stretch) for field in fields)
        offset = rows - tf.gather(starts, stretch)
        shard = first_shard + offset % ways
        run_starts = np.array([run.start for runs in self._runs for run in runs], np.int64)
        local = tf.gather(run_starts, shard * len(self.sections) + table) + offset // ways
        return tf.cast(shard, tf.int32), local

    def rows_in(self, shard: int, ids: tf.Tensor) -> tf.Tensor:
        """Returns the rows of stack ids that this shard holds, with fewer ops than `locate`."""
        runs = [(r.rows.start, r.rows.step, r.start) for r in self.runs(shard) if r.rows]
        if len(runs) < 2:
            return (ids - runs[0][0]) // runs[0][1] if runs else ids
        columns = np.array(runs, np.int64).T
        run = last_at_most(columns[0], ids)
        first, step, start = (tf.gather(column, run) for column in columns)
        return start + (ids - first) // step

    def in_joined_shards(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns each stack id's row in all the shards, laid one under another."""
        starts = np.cumsum([0, *map(self.size_of, range(self.shards - 1))], dtype=np.int64)
        shard, local = self.locate(rows)
        return tf.gather(starts, shard) + local

    def is_copied(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns which stack ids belong to a replicated table."""
        copied = [section.copies > 1 for section in self.sections]
        return tf.gather(copied, last_at_most(self.starts[:-1], rows))

    def section_of(self, shard: int, local: tf.Tensor) -> tf.Tensor:
        """Returns the index of the table that each of a shard's rows belongs to."""
        runs = sorted(self.runs(shard), key=lambda run: (run.start, len(run.rows)))
        places = last_at_most([run.start for run in runs], tf.cast(local, tf.int64))
        return tf.gather([run.section for run in runs], places)
