"""Brings a dynamic table's saved keys back, under any sharding and into any capacity."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from tf_sparse.tables.keyed import key_spread
from tf_sparse.tables.keyed.key_index import KEY, PLACE
from tf_sparse.tables.keyed.span import Census, KeyedSpan

# A key gets its saved place back if that is within so many times the places that its shard needs,
# or within the shard's first bytes. Further ones would each take a page of memory to themselves.
_SPREAD, _FIRST_BYTES = 4, 4 << 20
_RECORD_BYTES = 16


class Restoration:
    """Making one writes nothing, so the caller can first see how many keys would be `lost`."""

    def __init__(self, span: KeyedSpan, census: Census, records: Iterable[np.ndarray]) -> None:
        """`records` are all the held keys'. They are read only if the shards have changed."""
        self._span = span
        capacity, rooms = span.rules.capacity, [span.room(shard) for shard in span.owners]
        self.same_shards = len(census.held) == len(rooms)
        needed = census.held if self.same_shards else self._count_by_shard(records)
        limits = census.limits
        if not (
            self.same_shards and sum(limits) == capacity and np.all(np.less_equal(limits, rooms))
        ):
            needed_here = np.minimum(needed, rooms).tolist()
            fits = sum(needed_here) <= capacity
            limits = key_spread.limits_for(capacity, needed_here if fits else [0] * len(rooms))
        self.lost = sum(max(own - limit, 0) for own, limit in zip(needed, limits, strict=True))
        row_bytes = math.prod(span.shape[1:]) * span.storage.dtype.size + _RECORD_BYTES
        self._kept_places = max(_SPREAD * max(needed), _FIRST_BYTES // row_bytes)
        seed = census.seed if span.rules.fixed_seed is None else span.rules.fixed_seed
        self._census = dataclasses.replace(census, limits=limits, seed=seed)

    def _count_by_shard(self, batches: Iterable[np.ndarray]) -> list[int]:
        owners = self._span.owners
        counts = np.zeros(owners.stop, np.int64)
        for records in batches:
            counts += np.bincount(self._span.shards_of(records[:, KEY]), minlength=owners.stop)
        return counts[owners.start :].tolist()

    def begin(self) -> None:
        self._span.clear(self._census)

    def add(self, records: np.ndarray, rows: np.ndarray | None) -> None:
        """Takes held keys with their rows, or without rows waiting ones.

        Stochastic rounding goes by a key's place, so a run resumes bit for bit only if that is
        kept. It is, unless the table has shrunk to a small part of what it once held.
        """
        records = np.array(records)
        kept_places = self._kept_places if rows is not None and self.same_shards else 0
        records[records[:, PLACE] >= kept_places, PLACE] = -1
        self._span.restore(records, waiting=rows is None)
        if rows is not None:
            self._span.write_ids(records[:, KEY], rows)
