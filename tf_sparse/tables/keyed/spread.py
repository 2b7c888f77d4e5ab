"""How a dynamic table's capacity is spread over its shards.

A hash does not deal keys out quite evenly. So each shard has a few more rows, its room, than its
even part of the capacity. Its limit, the keys that it may hold, is at most its room, and the limits
add up to the capacity. With that, a full table loads whole under any other number of shards.
"""

import itertools
import math
from collections.abc import Sequence

from tf_sparse.tables.partition import Partition


def partition_for(capacity: int, shards: int) -> Partition:
    """Gives each shard room for eight standard deviations above its mean. Unused room is free."""
    mean = capacity / shards
    room = min(capacity, math.ceil(mean + 8 * math.sqrt(mean)) + 32)
    return Partition(room * shards, shards, tuple(range(0, room * shards + 1, room)))


def owners(partition: Partition) -> range:
    """Returns the shards that hold any of the table. They are consecutive."""
    shards = [shard for shard in range(partition.shards) if partition.rows_of(shard)]
    return range(shards[0], shards[-1] + 1)


def limits_for(capacity: int, needed: Sequence[int]) -> list[int]:
    """Returns the most even limits that leave each shard what it needs, which must be possible.

    >>> limits_for(10, [0, 5, 1])
    [3, 5, 2]
    """
    limits, spare = list(needed), capacity
    fullest_first = sorted(range(len(limits)), key=lambda shard: -limits[shard])
    for left, shard in zip(itertools.count(len(limits), -1), fullest_first):
        limits[shard] = max(limits[shard], spare // left)
        spare -= limits[shard]
    return limits
