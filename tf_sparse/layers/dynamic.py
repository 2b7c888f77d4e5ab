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

    A lookup never changes the table: only an update that one of tf_sparse's optimizers applies
    counts, admits, refreshes or evicts keys. :doc:`/docs/raw-ids` has the rules.

    Args:
        capacity: The most keys that are held. Host memory grows only as keys are added.
        output_dim: The width of a row.
        embeddings_initializer: A constant, or one of Keras's element-wise random initializers. A
            key's initial row depends on the key and the initializer's seed alone.
        min_count: How often a key must occur in updates to get a row. Until then it waits.
        ttl: Forgets a key that is left untouched for this many consecutive updates. Only an update
            that has some key for this table counts.
        ttl_unit: With `"periods"`, `ttl` counts whole periods, such as days, and not `"updates"`.
            Call `next_period` to end each.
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

    Raises:
        ValueError: An argument is not valid, or is one that only `DistEmbedding` has.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> layer = tf_sparse.DynamicEmbedding(1_000_000, 4, min_count=2)
        >>> with tf.GradientTape() as tape:
        ...     loss = tf.reduce_sum(layer([-7, 2**62, -7], training=True))
        >>> tf_sparse.SparseAdam().apply(tape.gradient(loss, layer.weights), layer.weights)
        >>> layer.keys().tolist(), layer.stats()
        ([-7], {'held': 1, 'waiting': 1, 'admitted': 1, 'expired': 0, 'evicted': 0})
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

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DynamicEmbedding(100, 1)
            >>> layer.set_rows([2**40, -5], [[1.0], [2.0]])
            >>> layer.keys().tolist()
            [-5, 1099511627776]
        """
        return self._retrieval(TABLE).keys()

    @tf.autograph.experimental.do_not_convert
    def strings(self, keys: Any) -> np.ndarray:
        """Finds the strings that keys came from. Every worker must call this.

        Args:
            keys: Keys of any shape, such as those that the method of that name returns.

        Returns:
            An array with each key's string as bytes, which is empty if the key is not held. In a
            `tf.function` it is a tensor.

        Raises:
            ValueError: The layer was made without `keep_strings=True`.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DynamicEmbedding(100, 1, keep_strings=True)
            >>> layer.set_rows(["cat"], [[1.0]])
            >>> layer.strings(layer.keys()).tolist()
            [b'cat']
        """
        return self._retrieval(TABLE).strings(keys)

    def stats(self) -> dict[str, int]:
        """Counts the table's keys. Every worker must call this.

        Returns:
            A dict of how many keys are `held` and `waiting`, and how many were ever `admitted`,
            `expired` and `evicted`. With `ttl_unit="periods"` it has how many `periods` have ended.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DynamicEmbedding(100, 1)
            >>> layer.set_rows([4, 8], [[1.0], [2.0]])
            >>> layer.stats()["held"]
            2
        """
        return rows_of.statistics(self._built_tables(), TABLE)

    def next_period(self) -> int:
        """Ends a period, and forgets the keys that none of the last `ttl` periods has touched.

        Every worker must call this.

        Returns:
            How many held keys have expired.

        Raises:
            ValueError: `ttl_unit` is not `"periods"`, or the call is in a `tf.function`.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DynamicEmbedding(100, 1, ttl=1, ttl_unit="periods")
            >>> layer.set_rows([4], [[1.0]])
            >>> layer.next_period(), layer.next_period()
            (0, 1)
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
        """Looks keys up. As with any Keras layer, write `layer(keys)` and not `layer.call(keys)`.

        By default a key that is not held reads zeros, and a gradient that was taken at those is
        dropped. While a table with `min_count=1` is being trained, under a tape or with
        `training=True`, such a key instead reads the row that it will start with.

        Args:
            inputs: Integers or strings, which may be dense, ragged or, with a `combiner`, sparse. A
                string's key is `tf.strings.to_hash_bucket_fast(string, 2**63 - 1)`.
            training: Whether the call is part of training. Keras's `fit` passes it by itself.
            weights, queries, queries_mask: As in `DistEmbedding.call`.

        Returns:
            A row for each key, or with a `combiner` for each bag, or with `queries` a score for
            each key.

        Raises:
            TypeError: The keys are neither numbers nor strings.
            ValueError: The shapes do not fit, `reverse` is given, or the call is compiled by XLA.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DynamicEmbedding(100, 2, "ones")
            >>> layer(["new"]).numpy().tolist(), layer(["new"], training=True).numpy().tolist()
            ([[0.0, 0.0]], [[1.0, 1.0]])
        """
        given = Given(self.name, TABLE, self._table, inputs, weights, queries)
        return self._look_up([given], training)[self.name]
