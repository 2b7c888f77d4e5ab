"""Searches a fixed table, whose ids are known everywhere, and draws from it."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_sparse.ops import checks, library
from tf_sparse.ops.host import placed
from tf_sparse.ops.search import Blocks
from tf_sparse.tables.searcher import Draws, Searcher

if TYPE_CHECKING:
    from tf_sparse.tables.fixed.span import FixedSpan


class FixedSearcher(Searcher):
    """Each shard's rows of the table are one run, with evenly spaced ids."""

    span: "FixedSpan"

    @property
    def _first_id(self) -> int:
        return int(self.span.storage.tables[self.span.table_index].mask_zero)

    def contains(self, ids: tf.Tensor, conditions: Sequence[checks.Check]) -> tf.Tensor:
        with tf.control_dependencies(checks.enforce(conditions)):
            return tf.identity(checks.in_range(ids, self.span.shape[0]))

    def draw(self, uniforms: tf.Tensor, power: float, counts: Any) -> Draws:
        first, size = self._first_id, self.span.shape[0]
        if counts is None and power:
            warnings.warn(
                f"'{self.span.path}' does not count its ids, so without `counts` it is sampled "
                f"uniformly, and power={power} has no effect.",
                stacklevel=1,
            )
        if counts is not None and not power:
            warnings.warn(
                f"With power=0 '{self.span.path}' is sampled uniformly, and `counts` have no "
                "effect. Pass a `power`, such as 0.75 or 1.",
                stacklevel=1,
            )
        if counts is not None:
            # From the chief, a distribution would be sent to a worker at every step.
            devices = self.span.storage.devices
            with placed(devices.device_of(0) if devices.are_remote else None):
                distribution = self.span.distributions.of(counts, power, first, self.span.path)
                return distribution.draw(uniforms[0])
        ids = tf.minimum(first + tf.cast(uniforms[0] * (size - first), tf.int64), size - 1)
        return Draws(ids, tf.ones_like(uniforms[0]) * (1 / (size - first) if size > first else 0))

    def _local_parts(self) -> dict[int, dict[str, Any]]:
        """Leaves out padding, and all but the first copy of a replicated table."""
        parts, span = {}, self.span
        for shard in span.storage.variables:
            ids = span.section.partition.rows_of(shard)
            skipped = int(bool(ids) and ids.start < self._first_id)
            if ids := ids[skipped:]:
                row = span.storage.layout.runs(shard)[span.table_index].start + skipped
                parts[shard] = {"run": [row, len(ids), ids.start, ids.step]}
        return parts

    def _blocks(self, shard: int, run: Sequence[int]) -> Blocks | None:
        variable, (row, count, first, step) = self.span.storage.variables[shard], run
        if variable.dtype != tf.float64 and not library.is_on_gpu(variable):
            return None
        handle = self._handle(shard)

        def read(rows: tf.Tensor) -> tf.Tensor:
            found = tf.raw_ops.ResourceGather(resource=handle, indices=rows, dtype=variable.dtype)
            return tf.ensure_shape(found, [None, *self.span.shape[1:]])

        return Blocks.of_range(range(first, first + count * step, step), row, read)
