"""The embedding layer over raw ids."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.arguments import DTypeLike, Identifier, taken_by
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers.base import Given
from tf_sparse.layers.single import TABLE, SingleTableLayer
from tf_sparse.step.inputs.features import AnyTensor, as_ids
from tf_sparse.tables.keyed.table import DynamicTable

# Options of `DistEmbedding`, and why they have no place here.
_REFUSED = {
    "input_dim": "keys have no range, and `capacity` bounds how many are held",
    "out_of_range": "no key is out of range",
    "partition": "a key's hash decides its shard",
    "track_changes": "its changes are always tracked",
    "weights": "rows need keys, so give both to `set_rows`",
}


@keras.saving.register_keras_serializable("tf_sparse")
class DynamicEmbedding(SingleTableLayer):
    """An embedding for any int64 or string, with no vocabulary, and a row for each key.

    >>> import tf_sparse
    >>> layer = DynamicEmbedding(1_000_000, 4, min_count=2)
    >>> with tf.GradientTape() as tape:
    ...     loss = tf.reduce_sum(layer([-7, 2**62, -7], training=True))
    >>> tf_sparse.SparseAdam().apply(tape.gradient(loss, layer.weights), layer.weights)
    >>> layer.keys().tolist(), layer.stats()
    ([-7], {'held': 1, 'waiting': 1, 'admitted': 1, 'expired': 0, 'evicted': 0})

    A lookup never changes the table: only an update that one of tf_sparse's optimizers applies
    counts, admits, refreshes or evicts keys. By default a key that is not held reads zeros, and a
    gradient that was taken at those is dropped. While a table with `min_count=1` is being trained,
    under a tape or with `training=True`, such a key instead reads the row that it will start with.

    Ids may be dense, ragged or, with a `combiner`, sparse, and a call may have `queries`, as
    for `DistEmbedding`. A string's key is `tf.strings.to_hash_bucket_fast(string, 2**63 - 1)`.

    Args:
        capacity: The most keys that are held. Host memory grows only as keys are added.
        output_dim: The width of a row.
        embeddings_initializer: A constant, or one of Keras's element-wise random initializers. A
            key's initial row depends on the key and the initializer's seed alone.
        min_count: How often a key must occur in updates to get a row. Until then it waits.
        ttl: Forgets a key that is left untouched for this many consecutive updates. Only an update
            that has some key for this table counts.
        ttl_unit: With `"periods"`, `ttl` counts whole periods instead, such as days. Call
            `next_period` to end each.
        eviction: Which key gives way to a new one in a full shard: `"lru"`, the one that was
            updated longest ago, or `"lfu"`, the one that has occurred least often.
        unknown: What a key reads that is not held: `"zeros"`, or with `"learned"` one row that all
            such keys share, and that their gradients train.
        keep_strings: Whether each held key keeps the string that it came from, in every file too.
            `top_k` then returns strings.
        mask_zero: Whether 0 and `""` are padding, which reads zeros and is never held.
        num_shards: The default is one for each worker of a multi-worker strategy, or for each
            parameter server, and otherwise one. With `placement="auto"` it is one for each device.
        placement: `"host"` keeps the table on the CPU. `"auto"` puts its rows and their optimizer
            state where the model runs, and leaves only the index of keys on the host. On a GPU
            they take memory for the whole `capacity` at once.
        combiner, table_dtype, wire_dtype, embeddings_regularizer, learning_rate_scale: As in
            `DistEmbedding`.
        embeddings_constraint: Must treat each row by itself, as `MaxNorm(axis=1)` does.
        **kwargs: The arguments of `keras.Layer`.
    """

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        *,
        min_count: int = 1,
        ttl: int | None = None,
        ttl_unit: str = "updates",
        eviction: str = "lru",
        unknown: str = "zeros",
        keep_strings: bool = False,
        mask_zero: bool = False,
        num_shards: int | None = None,
        combiner: str | None = None,
        table_dtype: DTypeLike = None,
        placement: str = "host",
        wire_dtype: DTypeLike = None,
        embeddings_regularizer: Identifier | None = None,
        embeddings_constraint: Identifier | None = None,
        learning_rate_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        for option in sorted(_REFUSED.keys() & kwargs):
            raise ValueError(f"DynamicEmbedding takes no `{option}`: {_REFUSED[option]}.")
        super().__init__(DynamicTable(**taken_by(DynamicTable, locals())), wire_dtype, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, weights: Any = None, **kwargs: Any) -> Any:
        if kwargs.pop("reverse", False):
            raise ValueError(
                f"'{self.name}' is a dynamic table, whose rows have no order, so it cannot give "
                "logits with `reverse=True`. Score the candidates' keys with `queries=`."
            )
        with self._converting(weights, kwargs):
            return super().__call__(as_ids(inputs, self.name, self._table), **kwargs)

    @tf.autograph.experimental.do_not_convert
    def keys(self) -> np.ndarray:
        """Returns the held keys as int64, in ascending order. Every worker must call this.

        In a `tf.function` they are a tensor, and in an export's endpoint those that it serves.
        """
        return self._retrieval(TABLE).keys()

    @tf.autograph.experimental.do_not_convert
    def strings(self, keys: Any) -> np.ndarray:
        """With `keep_strings`, returns each key's string as bytes, or b"" if it is not held.

        In a `tf.function` they are a tensor. Every worker must call this.
        """
        return self._retrieval(TABLE).strings(keys)

    def stats(self) -> dict[str, int]:
        """Returns how many keys are `held` and `waiting`. Every worker must call this.

        It also has how many were ever `admitted`, `expired` and `evicted`, and with
        `ttl_unit="periods"` how many `periods` have ended.
        """
        return rows_of.statistics(self._built_tables(), TABLE)

    def next_period(self) -> int:
        """Ends a period, and forgets the keys that none of the last `ttl` periods has touched.

        It needs `ttl_unit="periods"`, and returns how many held keys have expired. Every worker
        must call this.
        """
        return rows_of.next_period(self._built_tables(), TABLE)

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        inputs: AnyTensor,
        weights: AnyTensor | None = None,
        training: bool | None = None,
        queries: AnyTensor | None = None,
        queries_mask: AnyTensor | None = None,
    ) -> AnyTensor:
        given = Given(self.name, TABLE, self._table, inputs, weights, queries)
        return self._look_up([given], training)[self.name]
