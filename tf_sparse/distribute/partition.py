"""Which shard holds which rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse import arguments


@dataclass(frozen=True)
class Partition:
    """Rows dealt out in turn, or with `boundaries` (from 0 to `rows`) cut into ranges."""

    rows: int
    shards: int = 1
    boundaries: tuple[int, ...] | None = None

    @classmethod
    def create(
        cls, rows: int, shards: int | None, scheme: Any, default_shards: int = 1
    ) -> "Partition":
        """From `DistEmbedding`'s `input_dim`, `num_shards` and `partition`."""
        if isinstance(scheme, str):
            shards = shards or default_shards
            if arguments.one_of("partition", scheme, ("mod", "range")) == "mod" or shards == 1:
                return cls(rows, shards)
            size, longer = divmod(rows, shards)
            return cls(rows, shards, tuple(i * size + min(i, longer) for i in range(shards + 1)))

        listed = isinstance(scheme, Sequence) or np.ndim(scheme) == 1
        cuts = (
            [int(c) for c in scheme] if listed and all(map(arguments.is_integer, scheme)) else [-1]
        )
        if cuts[:1] != [0] or cuts[-1:] != [rows]:
            cuts = [0, *cuts, rows]
        if any(start > stop for start, stop in itertools.pairwise(cuts)):
            raise ValueError(
                '`partition` must be "mod", "range" or a list of ascending integers from 0 to '
                f"input_dim={rows}: the ids at which shards begin. Received: partition={scheme!r}"
            )
        if shards not in (None, len(cuts) - 1):
            raise ValueError(
                f"partition={scheme!r} makes {len(cuts) - 1} shards, but num_shards={shards}. "
                "Leave `num_shards` out, or change the boundaries."
            )
        return cls(rows, len(cuts) - 1, tuple(cuts))

    def rows_of(self, shard: int) -> range:
        if self.boundaries is None:
            return range(shard, self.rows, self.shards)
        return range(self.boundaries[shard], self.boundaries[shard + 1])

    def overlap(self, shard: int, start: int, stop: int) -> tuple[range, slice]:
        """The shard's own numbers for its rows among [start, stop), and where they are in that."""
        held = self.rows_of(shard)

        def held_below(row: int) -> int:
            return len(range(held.start, min(row, held.stop), held.step))

        local = range(held_below(start), held_below(stop))
        common = held[local.start : local.stop]
        if not common:
            return range(0), slice(0, 0)
        return local, slice(common[0] - start, common[-1] + 1 - start, common.step)

    def locate(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For a vector of int64 rows: each one's shard (int32), and its number within that."""
        if self.boundaries is None:
            return tf.cast(rows % self.shards, tf.int32), rows // self.shards
        starts = tf.constant(self.boundaries[:-1], tf.int64)
        shard = tf.maximum(tf.searchsorted(starts, rows, side="right") - 1, 0)
        return shard, rows - tf.gather(starts, shard)
