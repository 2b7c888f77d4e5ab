"""Fills a fixed table from a Keras initializer, with the same values under any sharding."""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from keras import initializers

from tf_sparse.cluster.processes import Processes
from tf_sparse.ops import library
from tf_sparse.ops.host import on_host
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.tables.initial_values import agreed_seed, constant_of, distribution_of
from tf_sparse.tables.pieces import part_of

if TYPE_CHECKING:
    from tf_sparse.tables.fixed.span import FixedSpan

# Changing this changes the table that a seed gives.
_BLOCK_ELEMENTS = 1 << 18
_LARGE_BYTES = 1 << 28


class TableInitializer:
    """Gives one table its initial values, and later gives some of its rows the same ones again."""

    def __init__(
        self, table: "FixedSpan", initializer: initializers.Initializer, processes: Processes
    ) -> None:
        self._table, self._initializer, self._processes = table, initializer, processes
        self._dtype = compute_dtype(table.storage.dtype)
        self._block_rows = max(_BLOCK_ELEMENTS // table.shape[1], 1)
        self._is_on_host = not any(map(library.is_on_gpu, table.storage.variables.values()))

    def fill(self) -> None:
        if (constant := constant_of(self._initializer)) is not None:
            self._table.fill(constant)
            return
        blocks = range(math.ceil(self._table.shape[0] / self._block_rows))
        with on_host(self._is_on_host):
            for ids, values in self._draw(blocks):
                self._table.write_rows(ids, values)

    def reset(self, ids: np.ndarray) -> None:
        """Gives distinct, ascending ids the rows that `fill` gave them."""
        if (constant := constant_of(self._initializer)) is not None:
            self._table.fill(constant, ids)
            return
        with on_host(self._is_on_host):
            for drawn, values in self._draw(np.unique(ids // self._block_rows).tolist()):
                wanted = ids[slice(*np.searchsorted(ids, [drawn.start, drawn.stop]))]
                rows = tf.cast(tf.gather(values, wanted - drawn.start), self._table.storage.dtype)
                self._table.write_ids(wanted, rows.numpy())

    @functools.cached_property
    def _seed(self) -> int:
        return agreed_seed(self._initializer, self._processes)

    def _draw(self, blocks: Sequence[int]) -> Iterator[tuple[range, tf.Tensor]]:
        """Yields the ids and values of at least those of the blocks that this process needs."""
        rows, width = self._table.shape
        length = self._block_rows
        ranges = {block: range(block * length, min((block + 1) * length, rows)) for block in blocks}
        if (distribution := distribution_of(self._initializer, rows, width)) is None:
            yield from self._draw_at_once(ranges.values())
            return
        (sample, *parameters), seed = distribution, self._seed
        for block, ids in ranges.items():
            if self._table.holds_any(ids):
                key = tf.constant([seed, block], tf.int64)
                yield ids, sample((len(ids), width), key, *parameters, dtype=self._dtype)

    def _draw_at_once(self, ranges: Iterable[range]) -> Iterator[tuple[range, tf.Tensor]]:
        """Has the chief call the initializer on the whole table, and yields these ranges of it."""
        table, dtype, processes = self._table, self._dtype, self._processes
        size = math.prod(table.shape) * dtype.size
        if size >= _LARGE_BYTES:
            warnings.warn(
                f"The initializer of '{table.path}' is called once on the whole table, which takes "
                f"at least {size / 2**30:.1f} GiB more. Keras's element-wise initializers do not.",
                stacklevel=2,
            )
        whole = None
        with processes.together():
            if processes.is_chief:
                with on_host():
                    drawn = self._initializer(table.shape, dtype=dtype.name)
                    whole = tf.cast(tf.convert_to_tensor(drawn), dtype)
                table.entries("").check_shape(whole.shape)
        for ids in ranges:
            shape = (len(ids), table.shape[1])
            values = tf.zeros(shape, dtype) if whole is None else part_of(whole, ids)
            yield ids, processes.add_up(values)  # to which only the chief brings anything
