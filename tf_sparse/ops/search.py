"""An exact search in stock ops, a block of rows at a time: for exports, GPUs and float64.

It follows the rules of cc/cpu/search.h. So "cosine" takes queries of length 1, "l2" scores by the
negated square of the distance, and of equal scores the lower id comes first.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

METRICS = ("dot", "cosine", "l2")
NO_ID = -1
# The columns of what `compare` returns, as in a Standing of cc/cpu/search.h.
BETTER, EQUAL, OTHERS, IS_HERE = range(4)
# A block has about this many elements in its rows, and in its scores.
_BLOCK_ELEMENTS, _FEWEST_ROWS = 1 << 21, 256

T = TypeVar("T")


class Search(NamedTuple):
    """The queries of one search."""

    queries: tf.Tensor  # a matrix
    excluded: tf.Tensor  # int64, with a query's number and an id in each row
    metric: str


class Best(NamedTuple):
    """Some ids and their scores, with a row for each query."""

    ids: tf.Tensor
    scores: tf.Tensor


class Blocks(NamedTuple):
    """Rows that can be read by their places."""

    size: int | tf.Tensor
    # Takes int64 places below the size. Returns the ids and the rows of those that are in use.
    read: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

    @classmethod
    def of_range(cls, ids: range, first: int, read: Callable[[tf.Tensor], tf.Tensor]) -> "Blocks":
        """Describes ids whose rows follow each other from the row `first`. `read` gathers rows."""
        return cls(len(ids), lambda places: (ids.start + places * ids.step, read(first + places)))


def merge(parts: Sequence[Best], k: int | tf.Tensor) -> Best:
    """Returns the best `k` of all the parts, which must have so many together."""
    ids, scores = (tf.concat(columns, 1) for columns in zip(*parts, strict=True))
    by_id = ascending(ids)
    scores, places = tf.math.top_k(tf.gather(scores, by_id, batch_dims=1), k)
    ids = tf.gather(ids, tf.gather(by_id, places, batch_dims=1), batch_dims=1)
    return Best(tf.where(scores > -math.inf, ids, NO_ID), scores)


def nothing(search: Search, k: int | tf.Tensor) -> Best:
    """Returns what a search finds where there are no rows."""
    shape = [tf.shape(search.queries)[0], k]
    no_id = tf.constant(NO_ID, tf.int64)
    return Best(tf.fill(shape, no_id), tf.fill(shape, _worst(search.queries)))


def nearest(
    sources: Sequence[Blocks], search: Search, k: int | tf.Tensor, in_float64: bool
) -> Best:
    """Returns each query's best `k` among the rows of all the sources."""

    def with_block(best: Best, ids: tf.Tensor, rows: tf.Tensor) -> Best:
        scores = tf.cast(_scores(search, rows, in_float64), search.queries.dtype)
        scores = _overwritten(scores, _excluded_cells(ids, search.excluded), -math.inf)
        # After the first blocks few scores reach a query's kth best, and those need no sort.
        contends = scores >= tf.maximum(best.scores[:, -1:], scores.dtype.min)
        counts = tf.reduce_sum(tf.cast(contends, tf.int32), 1)
        found = tf.cond(
            tf.reduce_all(counts // 2 <= k),
            lambda: _picked(ids, scores, contends),
            lambda: _best_of_block(ids, tf.where(contends, scores, _worst(scores)), k),
        )
        return merge([best, found], k)

    best = nothing(search, k)
    for blocks in sources:
        best = _fold(blocks, search, with_block, best)
    return best


def compare(blocks: Blocks, search: Search, labels: tf.Tensor, label_rows: tf.Tensor) -> tf.Tensor:
    """Returns a row for each query, which says how its label compares with the other rows.

    A product's last bits depend on where a row lies. Scores rounded from float64 still tie.
    """
    queries, label_rows = (tf.cast(part, tf.float64) for part in (search.queries, label_rows))
    label_scores = _scores(search._replace(queries=queries[:, None]), label_rows[:, None], True)
    bars = tf.cast(label_scores[:, 0], tf.float32)
    of_labels = tf.stack([tf.range(tf.size(labels, tf.int64)), labels], 1)

    def with_block(totals: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        scores = tf.cast(_scores(search, rows, True), tf.float32)
        cells = _excluded_cells(ids, tf.concat([search.excluded, of_labels], 0))
        counts = _overwritten(tf.ones_like(scores), cells, 0) > 0
        is_label = tf.equal(ids, labels[:, None]) & ~tf.math.is_nan(bars)
        columns = counts & (scores > bars), counts & tf.equal(scores, bars), counts, is_label
        return totals + tf.stack([tf.math.count_nonzero(column, 1) for column in columns], 1)

    return _fold(blocks, search, with_block, tf.zeros([tf.size(labels), 4], tf.int64))


def _fold(
    blocks: Blocks, search: Search, add: Callable[[T, tf.Tensor, tf.Tensor], T], start: T
) -> T:
    """Calls add(result so far, ids, rows) for each block. One block is in memory at a time."""
    count = tf.cast(blocks.size, tf.int64)
    longest = tf.reduce_max(tf.shape(search.queries, tf.int64))
    length = tf.maximum(_BLOCK_ELEMENTS // longest, _FEWEST_ROWS)

    def step(first: tf.Tensor, result: T) -> tuple[tf.Tensor, T]:
        places = tf.range(first, tf.minimum(first + length, count))
        return first + length, add(result, *map(tf.stop_gradient, blocks.read(places)))

    matrices = tf.nest.map_structure(lambda _: tf.TensorShape([None, None]), start)
    return tf.while_loop(
        lambda first, _: first < count,
        step,
        (tf.constant(0, tf.int64), start),
        shape_invariants=(tf.TensorShape([]), matrices),
        parallel_iterations=1,
    )[1]


def _scores(search: Search, rows: tf.Tensor, in_float64: bool) -> tf.Tensor:
    """Scores each row for each query. In float32, a distance would be lost between two lengths."""
    dtype = tf.float64 if in_float64 or search.metric == "l2" else search.queries.dtype
    queries, rows = tf.cast(search.queries, dtype), tf.cast(rows, dtype)
    products = tf.matmul(queries, rows, transpose_b=True)
    if search.metric == "dot":
        return products
    squares = tf.expand_dims(tf.reduce_sum(rows * rows, -1), -2)
    if search.metric == "cosine":
        return tf.math.divide_no_nan(products, tf.sqrt(squares))
    negated = 2 * products - squares - tf.reduce_sum(queries * queries, -1, keepdims=True)
    return tf.where(negated > 0, tf.zeros([], dtype), negated)


def _excluded_cells(ids: tf.Tensor, excluded: tf.Tensor) -> tf.Tensor:
    """Returns the query and the column of each excluded id that is among a block's distinct ids."""
    if excluded.shape[0] == 0:
        return excluded
    columns = tf.unique(tf.concat([ids, excluded[:, 1]], 0), tf.int64).idx[tf.size(ids) :]
    return tf.stack([excluded[:, 0], columns], 1)[columns < tf.size(ids, tf.int64)]


def _overwritten(matrix: tf.Tensor, cells: tf.Tensor, value: float) -> tf.Tensor:
    if cells.shape[0] == 0:
        return matrix
    values = tf.fill(tf.shape(cells)[:1], tf.constant(value, matrix.dtype))
    return tf.tensor_scatter_nd_update(matrix, cells, values)


def ascending(ids: tf.Tensor) -> tf.Tensor:
    """Returns the order of each row's ids. Their complements descend, and cannot overflow."""
    return tf.math.top_k(tf.bitwise.invert(ids), tf.shape(ids)[-1]).indices


def _worst(scores: tf.Tensor) -> tf.Tensor:
    return tf.constant(-math.inf, scores.dtype)


def _picked(ids: tf.Tensor, scores: tf.Tensor, chosen: tf.Tensor) -> Best:
    """Returns the chosen scores of each query, padded to one length."""
    cells = tf.where(chosen)
    columns = tf.RaggedTensor.from_value_rowids(
        cells[:, 1], cells[:, 0], tf.shape(scores, tf.int64)[0], validate=False
    ).to_tensor(-1)
    is_cell, columns = columns >= 0, tf.maximum(columns, 0)
    picked = tf.where(is_cell, tf.gather(scores, columns, batch_dims=1), _worst(scores))
    return Best(tf.gather(ids, columns), picked)


def _best_of_block(ids: tf.Tensor, scores: tf.Tensor, k: int | tf.Tensor) -> Best:
    """Returns a block's best `k` or more. It sorts the ids only if a kth place is tied."""
    count = tf.minimum(k, tf.size(ids) - 1) + 1

    def best(ids: tf.Tensor, scores: tf.Tensor) -> Best:
        values, columns = tf.math.top_k(scores, count)  # of equals, the first
        return Best(tf.gather(ids, columns), values)

    def in_order_of_id() -> Best:
        order = ascending(ids)
        return best(tf.gather(ids, order), tf.gather(scores, order, axis=1))

    found = best(ids, scores)
    last, before = found.scores[:, -1:], found.scores[:, -2:][:, :1]
    is_tied = (count > k) & tf.reduce_any(tf.equal(last, before) & (last > -math.inf))
    return tf.cond(is_tied, in_order_of_id, lambda: found)
