"""The serving form of fixed tables: one array, whatever their sharding."""

import itertools
from collections.abc import Mapping
from functools import partial

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.ops import checks
from tf_sparse.ops.host import HOST
from tf_sparse.serving.encodings import Encoding
from tf_sparse.serving.report import TableReport
from tf_sparse.serving.sources import Source
from tf_sparse.tables.pieces import write_variable_rows


class ServedArray:
    """Tables of one stack and one encoding, laid one under another.

    Until it is filled it reads zeros, so that a first trace can find the tables that are in use.
    """

    def __init__(self, encoding: Encoding, tracked: bool) -> None:
        self.encoding, self.tracked = encoding, tracked
        self.sources: list[Source] = []
        self.starts: dict[str, int] = {}  # each table's first row, by its name in the layer
        self.size = 0  # in rows
        self.parts: list[tf.Variable] = []
        self._created: list[tf.Variable] = []  # those that were made for the export

    @property
    def variables(self) -> list[tf.Variable]:
        return self._created or self.parts

    def add(self, source: Source) -> None:
        if source.table not in self.starts:
            self.starts[source.table] = 0
            self.sources.append(source)

    def fill(self) -> list[TableReport]:
        """Every process must call this. Only the chief gets the rows."""
        self.sources.sort(key=lambda source: source.span.table_index)
        counts = [source.span.shape[0] for source in self.sources]
        *starts, self.size = itertools.accumulate(counts, initial=0)
        self.starts = {own.table: start for own, start in zip(self.sources, starts, strict=True)}
        stack, errors = self.sources[0].stack, [0.0] * len(counts)
        is_whole = stack.storage.is_one_variable and self.size == stack.storage.shape[0]
        if is_whole and [part.dtype for part in self.encoding.parts] == [stack.storage.dtype]:
            self.parts = [stack.shards[0].variable]  # which is in serving form already
        else:
            self._allocate(self.size)
            errors = [
                source.read(range(count), self.encoding, partial(self._write, start))
                for source, count, start in zip(self.sources, counts, starts, strict=True)
            ]
        return [
            TableReport(own.name, self.encoding.name, count, count * self.encoding.row_bytes, error)
            for own, count, error in zip(self.sources, counts, errors, strict=True)
        ]

    def _allocate(self, rows: int) -> None:
        stack = self.sources[0].stack
        with stack.topology.processes.together():
            for part in self.encoding.parts if stack.topology.processes.is_chief else []:
                empty = partial(tf.raw_ops.Empty, shape=[rows, *part.shape], dtype=part.dtype)
                trainable = part.dtype.is_floating and len(self.encoding.parts) == 1
                self.parts.append(self._new(empty, trainable and stack.shards[0].trainable))

    def _new(self, value: object, trainable: bool) -> tf.Variable:
        name = self.sources[0].stack.storage.path
        make = partial(tf.Variable, value, trainable, name=name)
        self._created.append(create_plainly(make, HOST))
        return self._created[-1]

    def _write(self, start: int, places: range, parts: list[np.ndarray]) -> None:
        for variable, part in zip(self.parts, parts, strict=True):
            write_variable_rows(variable, range(start + places.start, start + places.stop), part)

    def release(self) -> None:
        """Frees the rows now, because a user's `tf.function` may keep a trace that uses them."""
        for variable in self._created:
            nothing = create_plainly(partial(tf.zeros, [0], variable.dtype), HOST)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=nothing)

    # In the exported graph.

    def read(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns decoded rows, and which of them are there, or None if all are."""
        if not self.parts:
            return tf.zeros([tf.size(rows), self.encoding.width]), None
        return self.encoding.decode([part.sparse_read(rows) for part in self.parts]), None

    def change_specs(self) -> dict[str, tf.TensorSpec]:
        """Describes this array's entries in a change file."""
        (part,) = self.encoding.parts
        rows = tf.TensorSpec([None if self.tracked else self.size, *part.shape], part.dtype)
        return {"rows": rows, **({"ids": tf.TensorSpec([None], tf.int64)} if self.tracked else {})}

    def conditions(self, changes: Mapping[str, tf.Tensor]) -> list[checks.Check]:
        """Returns what must hold of this array's entries, which have the right shapes."""
        if not self.tracked:
            return []
        message = [f"The change file is damaged: it has rows beyond the {self.size} of its table."]
        inside = tf.reduce_all(checks.in_range(changes["ids"], self.size))
        return [checks.Check(inside, lambda: message)]

    def apply(self, changes: Mapping[str, tf.Tensor]) -> tf.Operation:
        if self.tracked:
            return scatter(self.parts[0], changes["ids"], changes["rows"])
        return tf.raw_ops.AssignVariableOp(resource=self.parts[0].handle, value=changes["rows"])


def scatter(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> tf.Operation:
    """This op locks readers out. ResourceScatterUpdate would let them see half of a row."""
    return tf.raw_ops.ResourceScatterNdUpdate(
        ref=variable.handle, indices=rows[:, None], updates=values, use_locking=True
    )
