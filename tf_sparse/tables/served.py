"""The form in which an export holds tables: encoded rows that stock ops read and update."""

import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.cluster.processes import Processes
from tf_sparse.ops import checks
from tf_sparse.ops.host import HOST
from tf_sparse.ops.search import Blocks
from tf_sparse.tables.encodings import Encoding
from tf_sparse.tables.pieces import write_variable_rows

if TYPE_CHECKING:
    from tf_sparse.tables.span import Span


class ServedArray:
    """Exported tables that share a stack and an encoding, concatenated, each in order of id.

    A change file has all the rows, or if the array is `tracked` only those that have changed.
    """

    # Whether it can hold several tables. If not, `read` takes ids instead of row indices.
    may_be_shared: ClassVar[bool] = True
    index_bytes: ClassVar[int] = 0  # what it stores for each row besides the row

    def __init__(self, encoding: Encoding, tracked: bool) -> None:
        self.encoding, self.tracked = encoding, tracked
        self.starts: dict[Span, int] = {}  # its tables, each with its first row
        self.size = 0  # in rows
        self.parts: list[tf.Variable] = []  # one for each part of the encoding
        self.variables: list[tf.Variable] = []  # the parts, and any index
        self.resources: list[Any] = []  # the hash tables that the export must hold besides
        self.other_bytes = 0  # that it stores besides `index_bytes` and the rows
        self.is_copy = True  # False if its variable is the live stack's, and needs no filling

    # Filling it.

    def lay_out(self, spans: Iterable["Span"]) -> None:
        counts = {span: span.shape[0] for span in spans}
        *starts, self.size = itertools.accumulate(counts.values(), initial=0)
        self.starts = dict(zip(counts, starts, strict=True))

    def allocate(self, processes: Processes, trainable: bool) -> dict["Span", range | np.ndarray]:
        """Makes the variables, on the chief. Returns each table's ids in the order of their rows.

        Every process must call this, after `lay_out`.
        """
        if self.is_copy:
            self._create_parts(self.size, processes, trainable)
        return {span: range(span.shape[0]) for span in self.starts}

    def _create_parts(self, rows: int, processes: Processes, trainable: bool) -> None:
        with processes.together():
            for part in self.encoding.parts if processes.is_chief else []:
                empty = partial(tf.raw_ops.Empty, shape=[rows, *part.shape], dtype=part.dtype)
                is_plain = part.dtype.is_floating and len(self.encoding.parts) == 1
                self.parts.append(self._create_variable(empty, trainable and is_plain))

    def _create_variable(self, value: object, trainable: bool = False) -> tf.Variable:
        make = partial(tf.Variable, value, trainable, name=next(iter(self.starts)).storage.path)
        self.variables.append(create_plainly(make, HOST))
        return self.variables[-1]

    def write(self, start: int, places: range, parts: list[np.ndarray]) -> None:
        """Stores encoded rows at these places, which count from the row `start`."""
        for variable, part in zip(self.parts, parts, strict=True):
            write_variable_rows(variable, range(start + places.start, start + places.stop), part)

    def release(self) -> None:
        """Frees the rows now, because a user's `tf.function` may keep a trace that uses them."""
        for variable in self.variables if self.is_copy else []:
            nothing = create_plainly(partial(tf.zeros, [0], variable.dtype), HOST)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=nothing)

    # Finding a tracked array's changed rows.

    def fingerprints(self, span: "Span", processes: Processes) -> np.ndarray:
        """Returns the hashes of a table's rows, on the chief. Every process must call this."""
        raise NotImplementedError(f"'{span.path}' is a kind of table that cannot track changes.")

    def changes(
        self, span: "Span", shipped: np.ndarray, current: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Compares the rows' hashes. Returns the changed ids, and the file's lists of ids."""
        ids = np.flatnonzero(shipped[0] != current[0])
        return ids, {"ids": self.starts[span] + ids}

    def details(self, span: "Span", ids: np.ndarray, processes: Processes) -> dict[str, np.ndarray]:
        """Returns the file's other entries for the chief's changed ids. Every process must call."""
        return {}

    # In the exported graph.

    def blocks(self, span: "Span", first_id: int) -> list[Blocks]:
        """Returns a table's rows for a search. Where ids have a range, it begins at `first_id`."""
        ids = range(first_id, span.shape[0])
        return [Blocks.of_range(ids, self.starts[span] + first_id, self.read)]

    def contains(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns which ids have a row, provided that `Storage.flatten` has found them present."""
        return tf.equal(ids, ids)

    def list_ids(self) -> tf.Tensor:
        """Returns the ids that have a row, in ascending order, for a kind that lists them."""
        raise NotImplementedError

    def strings(self, ids: tf.Tensor) -> tf.Tensor:
        """With `keep_strings`, returns each id's string, or "" if it has no row."""
        raise NotImplementedError

    def read(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns decoded rows, or zeros in the first trace, which comes before `allocate`."""
        if not self.parts:
            return tf.zeros([tf.size(rows), self.encoding.width])
        return self.encoding.decode([part.sparse_read(rows) for part in self.parts])

    def change_specs(self) -> dict[str, tf.TensorSpec]:
        """Describes this array's entries in a change file."""
        (part,) = self.encoding.parts
        rows = tf.TensorSpec([None if self.tracked else self.size, *part.shape], part.dtype)
        return {"rows": rows, **({"ids": tf.TensorSpec([None], tf.int64)} if self.tracked else {})}

    def conditions(self, changes: Mapping[str, tf.Tensor]) -> list[checks.Check]:
        """Returns the checks on this array's entries, once their shapes are known to be right."""
        if not self.tracked:
            return []
        message = [f"The change file is damaged: it has rows beyond the {self.size} of its table."]
        inside = tf.reduce_all(checks.in_range(changes["ids"], self.size))
        return [checks.Check(inside, lambda: message)]

    def apply(self, changes: Mapping[str, tf.Tensor]) -> tf.Operation:
        """Writes this array's entries of a change file into its variables."""
        if self.tracked:
            return scatter(self.parts[0], changes["ids"], changes["rows"])
        return tf.raw_ops.AssignVariableOp(resource=self.parts[0].handle, value=changes["rows"])


def scatter(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> tf.Operation:
    """Overwrites rows while readers wait. ResourceScatterUpdate would show them half of a row."""
    return tf.raw_ops.ResourceScatterNdUpdate(
        ref=variable.handle, indices=rows[:, None], updates=values, use_locking=True
    )
