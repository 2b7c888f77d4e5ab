"""Searches a dynamic table's held keys, draws from them, and keeps their strings."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_sparse.ops import library
from tf_sparse.ops.checks import Check
from tf_sparse.ops.host import on_host
from tf_sparse.ops.search import Blocks, ascending
from tf_sparse.tables.keyed.index import END_OF_PLACES, KEY, PLACE, all_records
from tf_sparse.tables.searcher import Draws, Searcher

if TYPE_CHECKING:
    from tf_sparse.tables.keyed.span import KeyedSpan


class KeyedSearcher(Searcher):
    """Only a key's owner has anything to say of it, so the shards' answers are simply combined."""

    span: "KeyedSpan"

    def _local_parts(self) -> dict[int, dict[str, Any]]:
        return {shard: {"table": self.span.table_index} for shard in self.span.local_shards}

    def _blocks(self, shard: int, table: int) -> Blocks | None:
        storage, kernels = self.span.storage, library.kernels
        if not library.is_on_gpu(storage.variables[shard]):
            return None
        handle, width = self._handle(shard), self.span.shape[1]

        def read(places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """Reads by key, and leaves out any that an update has dropped since it was listed."""
            count = tf.size(places, tf.int64)
            records = kernels.tf_sparse_list_keys(handle, places[0], count, [], table, False)
            with on_host():
                keys = tf.boolean_mask(records[:, KEY], records[:, PLACE] <= places[-1])
                asked = self.span.stack_ids(keys)
            found = kernels.tf_sparse_read_keys(handle, asked, False, storage.dtype, marks=True)
            is_held = tf.not_equal(found[:, -1], 0)
            rows = tf.ensure_shape(tf.boolean_mask(found[:, :-1], is_held), [None, width])
            return tf.boolean_mask(keys, is_held), rows

        return Blocks(kernels.tf_sparse_key_ledger(handle, table)[END_OF_PLACES], read)

    def contains(self, ids: tf.Tensor, conditions: Sequence[Check]) -> tf.Tensor:
        def answer(keys: tf.Tensor) -> list[tf.Tensor]:
            asked, find = self.span.stack_ids(keys), library.kernels.tf_sparse_find_keys
            held = self._on_shards(lambda shard, table: find(self._handle(shard), asked) >= 0)
            return [tf.reduce_any([tf.zeros_like(keys, tf.bool), *held], 0)]

        return tf.reduce_any(
            [one for (one,) in self._ask("contains", [ids], answer, conditions)], 0
        )

    def list_ids(self) -> tf.Tensor:
        def of_shard(shard: int, table: int) -> tf.Tensor:
            return all_records(self._handle(shard), table)[:, KEY]

        def answer(none: tf.Tensor) -> list[tf.Tensor]:
            return [tf.concat([none, *self._on_shards(of_shard)], 0)]

        answers = self._ask("keys", [tf.zeros([0], tf.int64)], answer)
        keys = tf.concat([keys for (keys,) in answers], 0)
        return tf.gather(keys, ascending(keys))

    def draw(self, uniforms: tf.Tensor, power: float, counts: Any) -> Draws:
        """Each shard makes every draw by the first number, and the second picks one of them."""
        if counts is not None:
            raise ValueError(
                f"'{self.span.path}' is a dynamic table, which counts its keys itself. Leave "
                "`counts` out."
            )

        def answer(numbers: tf.Tensor) -> list[tf.Tensor]:
            draw, exponent = library.kernels.tf_sparse_draw_keys, tf.constant(power, tf.float64)
            parts = self._on_shards(
                lambda s, table: draw(self._handle(s), numbers, exponent, table)
            )
            none = (
                tf.zeros_like(numbers, tf.int64),
                tf.zeros_like(numbers),
                tf.zeros([], tf.float64),
            )
            stacked = map(tf.stack, zip(*parts or [none], strict=True))
            shapes = [None, None], [None, None], [None]
            return list(map(tf.ensure_shape, stacked, shapes))

        with on_host():
            answers = self._ask(f"sample by {power}", [uniforms[0]], answer)
            keys, weights, totals = (tf.concat(parts, 0) for parts in zip(*answers, strict=True))
            if len(self.span.owners) == self.processes.count == 1:
                return Draws(keys[0], tf.math.divide_no_nan(weights[0], totals[0]))
            sums = tf.cumsum(totals)
            shards = tf.searchsorted(sums, (1 - uniforms[1]) * sums[-1])
            cells = tf.stack([shards, tf.range(tf.size(shards))], 1)
            chances = tf.math.divide_no_nan(tf.gather_nd(weights, cells), sums[-1])
            return Draws(tf.gather_nd(keys, cells), chances)

    def strings(self, ids: tf.Tensor, conditions: Sequence[Check]) -> tf.Tensor:
        return self._strings(ids, conditions, only_held=True)

    def strings_of_hits(self, ids: tf.Tensor) -> tf.Tensor:
        return self._strings(ids, [], only_held=False)

    def _strings(self, ids: tf.Tensor, conditions: Sequence[Check], only_held: bool) -> tf.Tensor:
        def answer(keys: tf.Tensor) -> list[tf.Tensor]:
            read = partial(library.kernels.tf_sparse_read_strings, only_held=only_held)
            parts = self._on_shards(lambda shard, table: read(self._handle(shard), keys, table))
            joined = tf.strings.join([tf.zeros_like(keys, tf.string), *parts])
            return [tf.ensure_shape(joined, [None])]

        with on_host():
            answers = self._ask("strings", [ids], answer, conditions)
            return tf.strings.join([one for (one,) in answers])

    def offer(self, ids: tf.Tensor, strings: tf.Tensor) -> list[tf.Tensor]:
        span = self.span

        def answer(keys: tf.Tensor, texts: tf.Tensor) -> list[tf.Tensor]:
            owners = span.storage.shard_of(span.stack_ids(keys), 0)
            offers = {shard: [keys, texts] for shard in span.local_shards}
            for shard in offers if len(span.owners) > 1 else []:
                offers[shard] = [part[tf.equal(owners, shard)] for part in (keys, texts)]
            offer = library.kernels.tf_sparse_offer_strings
            done = self._on_shards(
                lambda s, table: offer(self._handle(s), *offers[s], table, False)
            )
            return [tf.reduce_all([True, *done])]

        with on_host():
            if self.processes.count > 1 or span.storage.devices.are_remote:  # each travels once
                ids, places = tf.unique(ids)
                firsts = tf.math.unsorted_segment_min(
                    tf.range(tf.size(places)), places, tf.size(ids)
                )
                strings = tf.gather(strings, firsts)
            return [one for (one,) in self._ask("offer", [ids, strings], answer)]
