"""Which shard holds which rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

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
        cls, rows: int, shards: int | None, scheme: str | Sequence[int], default_shards: int = 1
    ) -> "Partition":
        """Makes one from `DistEmbedding`'s `input_dim`, `num_shards` and `partition`."""
        if isinstance(scheme, str):
            shards = shards or default_shards
            if arguments.one_of("partition", scheme, ("mod", "range")) == "mod" or shards == 1:
                return cls(rows, shards)
            size, longer = divmod(rows, shards)
            return cls(rows, shards, tuple(i * size + min(i, longer) for i in range(shards + 1)))

        listed = isinstance(scheme, Sequence) or np.ndim(scheme) == 1
        are_ids = listed and all(map(arguments.is_integer, scheme))
        cuts = [int(cut) for cut in scheme] if are_ids else [-1]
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

    @classmethod
    def whole(cls, rows: int, shard: int) -> "Partition":
        return cls(rows, shard + 1, (0,) * (shard + 1) + (rows,) if shard else None)

    def shards_with_rows(self) -> list[int]:
        return [shard for shard in range(self.shards) if self.rows_of(shard)]

    def rows_of(self, shard: int) -> range:
        if shard >= self.shards:
            return range(0)
        if self.boundaries is None:
            return range(shard, self.rows, self.shards)
        return range(self.boundaries[shard], self.boundaries[shard + 1])


def last_at_most(starts: Sequence[int] | np.ndarray, rows: tf.Tensor) -> tf.Tensor:
    """Returns for each row the place of the last start that is not above it.

    With the ascending starts [0, 4, 9], the rows [3, 4, 20] give [0, 1, 2].
    """
    later = tf.constant([[*starts[1:], tf.int64.max]], tf.int64)
    places = tf.raw_ops.UpperBound(sorted_inputs=later, values=tf.expand_dims(rows, 0))
    return tf.minimum(tf.squeeze(places, 0), len(starts) - 1)


def overlap(held: range, rows: range) -> tuple[range, slice]:
    """Returns the places in `held` of the rows that both have, and their places in `rows`."""
    later = rows[len(range(rows.start, held.start, rows.step)) :]
    first = next((row for row in later[: held.step] if row in held), None)
    if first is None:
        return range(0), slice(0, 0)
    common = range(first, min(rows.stop, held.stop), math.lcm(rows.step, held.step))

    def places(within: range) -> tuple[int, int, int]:
        return within.index(first), within.index(common[-1]) + 1, common.step // within.step

    return range(*places(held)), slice(*places(rows))
