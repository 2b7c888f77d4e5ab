"""What a table holds, and what updates have brought to it, as a monitor reads them.

Updates do the counting at each shard's owner, where the ids of all replicas have come together. A
key index always counts. The op that applies a rule counts only on a CPU, and only during a `watch`.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse.cluster.topology import Topology
from tf_sparse.ops import library


class Usage(NamedTuple):
    """The figures of one table in one shard. All but the first two only ever grow, until a load."""

    held: int
    waiting: int = 0
    admitted: int = 0
    expired: int = 0
    evicted: int = 0
    # No file holds these, and no load changes them.
    updates: int = 0
    distinct: int = 0  # ids, summed over the updates
    occurrences: int = 0  # of ids that were looked for in an index
    unknown: int = 0  # those occurrences for which it had no row


def watch(topology: Topology, by_id: bool) -> object:
    """Makes the processes that hold shards count their traffic, until the result is freed.

    With `by_id` they also count each id's updates, in four bytes a row.
    """
    watches = []
    for device in topology.devices.devices if topology.has_servers else [topology.host]:
        with tf.init_scope(), tf.device(device):
            watches.append(library.kernels.tf_sparse_watch_traffic(by_id))
    return watches
