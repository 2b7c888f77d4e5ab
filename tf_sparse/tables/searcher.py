"""The part of a storage's interface that treats one table's rows as the items to choose from.

It works eagerly and in a graph, and never changes a row. Each owner answers for its shards, and
the asker merges the answers. So every process must make the same calls, each with its own inputs.
"""

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.compat.tf import saved_models
from tf_sparse.ops import library, search
from tf_sparse.ops.autodiff import handle_for_reading
from tf_sparse.ops.checks import Check
from tf_sparse.ops.host import placed
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.search import Best, Blocks, Search

if TYPE_CHECKING:
    from tf_sparse.tables.span import Span

_NEEDS_THE_PLUGIN = "It searches '{}' in a way that only tf_sparse.export can save."


class Draws(NamedTuple):
    ids: tf.Tensor
    probabilities: tf.Tensor  # float64; 0 if there was nothing to draw


class Searcher(abc.ABC):
    """Searches one table, and draws from it. Ids are int64 vectors, as `Storage.flatten` gives."""

    def __init__(self, span: "Span", processes: Processes, mode: Mode) -> None:
        self.span, self.processes, self.mode = span, processes, mode

    # What differs between kinds.

    @abc.abstractmethod
    def contains(self, ids: tf.Tensor, conditions: Sequence[Check]) -> tf.Tensor:
        """Returns which ids have a row, provided that `flatten` has found them present."""

    @abc.abstractmethod
    def draw(self, uniforms: tf.Tensor, power: float, counts: Any) -> Draws:
        """Turns each column of two float64 from [0, 1) into an id. Padding is never drawn."""

    @abc.abstractmethod
    def _local_parts(self) -> dict[int, dict[str, Any]]:
        """Returns the local shards to search, each with the attributes that say which rows."""

    @abc.abstractmethod
    def _blocks(self, shard: int, *args: Any, **part: Any) -> Blocks | None:
        """Returns a part as stock ops read it, or None if our kernel for the host can search it."""

    def list_ids(self) -> tf.Tensor:
        """Returns the ids that have a row, in ascending order."""
        raise NotImplementedError

    def strings(self, ids: tf.Tensor, conditions: Sequence[Check]) -> tf.Tensor:
        """With `keep_strings`, returns each id's string, or "" if it has no row."""
        raise NotImplementedError

    def strings_of_hits(self, ids: tf.Tensor) -> tf.Tensor:
        """Does as `strings` for what a search has found, which may since have lost its row."""
        raise NotImplementedError

    def offer(self, ids: tf.Tensor, strings: tf.Tensor) -> list[tf.Tensor]:
        """With `keep_strings`, tells the owners of a lookup's strings. Returns what to wait for."""
        raise NotImplementedError

    # What all kinds share.

    def _nearest_in(self, shard: int, queries: Search, k: tf.Tensor, **part: Any) -> Best:
        if blocks := self._blocks(shard, **part):
            # In float32 a GPU would round the factors to TensorFloat-32.
            return search.nearest([blocks], queries, k, in_float64=True)
        inputs = self._handle(shard), queries.queries, queries.excluded, tf.cast(k, tf.int64)
        return Best(*library.kernels.tf_sparse_nearest(*inputs, queries.metric, **part))

    def _compare_in(
        self, shard: int, queries: Search, labels: tf.Tensor, rows: tf.Tensor, **part: Any
    ) -> tf.Tensor:
        if blocks := self._blocks(shard, **part):
            return search.compare(blocks, queries, labels, rows)
        inputs = self._handle(shard), queries.queries, queries.excluded, labels, rows
        return library.kernels.tf_sparse_compare(*inputs, queries.metric, **part)

    def nearest(self, queries: Search, k: tf.Tensor, conditions: Sequence[Check]) -> Best:
        """Returns each query's best `k`, as `search.nearest` does."""

        def answer(vectors: tf.Tensor, excluded: tf.Tensor, k: tf.Tensor) -> Best:
            asked = Search(vectors, excluded, queries.metric)
            parts = self._on_shards(lambda shard, **part: self._nearest_in(shard, asked, k, **part))
            best = _merged(parts or [search.nothing(asked, k)], k)
            return Best(*(tf.ensure_shape(matrix, [None, None]) for matrix in best))

        question = [queries.queries, queries.excluded, k]
        answers = self._ask(f"top_k by {queries.metric}", question, answer, conditions)
        return _merged([Best(*one) for one in answers], k)

    def compare(self, queries: Search, labels: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Returns the standing of each query's label, given its row, as `search.compare` does."""

        def answer(vectors: tf.Tensor, excluded: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
            asked = Search(vectors, excluded, queries.metric)
            parts = self._on_shards(lambda s, **part: self._compare_in(s, asked, *given, **part))
            total = tf.add_n([tf.zeros([tf.shape(vectors)[0], 4], tf.int64), *parts])
            return [tf.ensure_shape(total, [None, 4])]

        question = [queries.queries, queries.excluded, labels, rows]
        return tf.add_n(
            [one for (one,) in self._ask(f"rank by {queries.metric}", question, answer)]
        )

    def _ask(
        self,
        purpose: str,
        question: Sequence[tf.Tensor],
        answer: Callable[..., Sequence[tf.Tensor]],
        conditions: Sequence[Check] = (),
    ) -> list[list[tf.Tensor]]:
        saved_models.refuse_saving(_NEEDS_THE_PLUGIN.format(self.span.path))
        subject = purpose, self.span.section.name, self.span.shape
        return self.processes.ask(subject, question, answer, conditions)

    def _on_shards(self, work: Callable[..., Any]) -> list[Any]:
        """Calls work(shard, **attributes) beside each of the `_local_parts`."""
        results = []
        for shard, attributes in self._local_parts().items():
            with placed(self.span.storage.variables[shard].device):
                results.append(work(shard, **attributes))
        return results

    def _handle(self, shard: int) -> tf.Tensor:
        return handle_for_reading(self.span.storage.variables[shard], self.mode)


def _merged(parts: Sequence[Best], k: tf.Tensor) -> Best:
    return parts[0] if len(parts) == 1 else search.merge(parts, k)
