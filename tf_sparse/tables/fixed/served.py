"""The served form of fixed tables, which makes use of where the layout puts their rows."""

import numpy as np

from tf_sparse.cluster.processes import Processes
from tf_sparse.tables.fingerprints import gather_hashes, hash_shard
from tf_sparse.tables.served import ServedArray
from tf_sparse.tables.span import Span


class FixedArray(ServedArray):
    """Serves an unsharded stack from its live variable if it can, and tracks changes by id."""

    def allocate(self, processes: Processes, trainable: bool) -> dict[Span, range | np.ndarray]:
        storage = next(iter(self.starts)).storage
        is_whole = storage.is_one_variable and self.size == storage.shape[0]
        if is_whole and [part.dtype for part in self.encoding.parts] == [storage.dtype]:
            self.parts = self.variables = [storage.variables[0]]
            self.is_copy = False
        return super().allocate(processes, trainable)

    def fingerprints(self, span: Span, processes: Processes) -> np.ndarray:
        """Returns a matrix of one row, in order of id."""
        partition = span.section.partition
        columns = {shard: partition.rows_of(shard) for shard in range(partition.shards)}
        local = (shard for shard in columns if shard in span.storage.variables)
        hashes = {shard: hash_shard(span, shard, len(columns[shard]))[None] for shard in local}
        return gather_hashes(span, hashes, columns, (1, span.shape[0]), processes)
