"""The embedding layer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.arguments import DTypeLike, Identifier, taken_by
from tf_sparse.layers import served, stock
from tf_sparse.layers.base import Given
from tf_sparse.layers.single import TABLE, SingleTableLayer
from tf_sparse.step.gradient import note_tied
from tf_sparse.step.inputs.features import AnyTensor, as_ids
from tf_sparse.tables import keras_store
from tf_sparse.tables.fixed.table import Table


@keras.saving.register_keras_serializable("tf_sparse")
class DistEmbedding(SingleTableLayer):
    """`keras.layers.Embedding` whose cost follows the batch, and whose table can be sharded.

    Train it with one of tf_sparse's optimizers, such as `SparseAdam`. `DistEmbedding.call`
    describes what the layer takes, and :doc:`/docs/from-keras` how it differs from Keras's.

    Args:
        input_dim: The number of rows. Ids run from 0 to `input_dim - 1`.
        output_dim: The width of a row.
        embeddings_initializer: A Keras initializer. A seed gives the same table under any
            sharding, though not the table that Keras's own layer would draw.
        mask_zero: Whether id 0 is padding that later layers should mask. A bag leaves it out.
        num_shards: How many variables hold the table. The default is one for each replica of the
            strategy in whose scope the layer is made, and one without a strategy.
        partition: `"mod"` puts id `i` in shard `i % num_shards`, and `"range"` gives each shard an
            equal run of ids. A list gives the ids at which the second and later shards begin; it
            may also include both 0 and `input_dim`.
        out_of_range: `"error"`, or `"zeros"` to give such an id a zero row and no gradient.
        combiner: `"sum"` adds up a bag's rows, each times its weight. `"mean"` divides that by the
            sum of the weights, and `"sqrtn"` by the root of the sum of their squares. A zero
            divisor, as an empty bag has, gives zeros. Ids of rank 1 are bags of one.
        table_dtype: `"bfloat16"` or `"float16"` halves the table. Gradients, optimizer state and
            arithmetic stay in float32, and our optimizers round each update stochastically.
            By default the table has the dtype of the layer's variables.
        placement: `"auto"` puts the table where the model runs. `"host"` keeps it, its state and
            its ops on the CPU while other layers use GPUs. It then has one shard for each worker.
        wire_dtype: `"bfloat16"` or `"float16"` halves the rows and gradients that travel between
            replicas, or to and from parameter servers. They are summed in float32.
        weights: An initial table, as an array or a list of one array.
        embeddings_regularizer: Is given the distinct rows that a batch reads, not the whole table.
        embeddings_constraint: Is applied to the updated rows if it treats each row by itself, as
            `NonNeg()` and `MaxNorm(axis=1)` do. Any other costs the whole table at every step, and
            needs `num_shards=1`.
        learning_rate_scale: Multiplies the learning rate for this table, and so its weight decay.
            It needs one of our optimizers.
        track_changes: Whether `tf_sparse.export_changes` ships only the rows that have changed, and
            not the whole table. A training step costs the same either way.
        **kwargs: The arguments of `keras.Layer`.

    Raises:
        ValueError: An argument is not valid, or asks for Keras's LoRA or quantization.

    Example:
        >>> import tf_sparse
        >>> layer = tf_sparse.DistEmbedding(1000, 4, num_shards=3)
        >>> layer([[1, 2], [999, 1]]).shape
        TensorShape([2, 2, 4])
        >>> [tuple(shard.shape) for shard in layer.weights]
        [(334, 4), (333, 4), (333, 4)]
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        *,
        mask_zero: bool = False,
        num_shards: int | None = None,
        partition: str | Sequence[int] = "mod",
        out_of_range: str = "error",
        combiner: str | None = None,
        table_dtype: DTypeLike = None,
        placement: str = "auto",
        wire_dtype: DTypeLike = None,
        weights: ArrayLike | None = None,
        embeddings_regularizer: Identifier | None = None,
        embeddings_constraint: Identifier | None = None,
        learning_rate_scale: float = 1.0,
        track_changes: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(Table(**taken_by(Table, locals())), wire_dtype, **kwargs)
        if weights is not None:
            self._built_tables()

    @property
    def embeddings(self) -> keras.Variable:
        """The table's variable, if it has one shard.

        Raises:
            AttributeError: The layer is not built, or its table has several shards.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbedding(10, 4)
            >>> layer.build()
            >>> layer.embeddings.shape
            TensorShape([10, 4])
        """
        if not self._tables.stacks:
            raise AttributeError(f"Build layer '{self.name}' before using its `embeddings`.")
        if not self._tables.stacks[0].storage.is_one_variable:
            raise AttributeError(
                f"Layer '{self.name}' is sharded, so no one variable holds its table. "
                "For tied weights, call `layer(hidden, reverse=True)`. Outside a step, use "
                "`get_table` and `set_table`."
            )
        return self.variables[0]

    def get_table(self) -> np.ndarray:
        """Returns a copy of the whole table, in id order. Every worker must call this.

        A bfloat16 table gives float32.

        Example:
            >>> import tf_sparse
            >>> tf_sparse.DistEmbedding(1000, 4, num_shards=3).get_table().shape
            (1000, 4)
        """
        return self._get_table(TABLE)

    def set_table(self, array: ArrayLike) -> None:
        """Overwrites the whole table, and leaves the optimizer's state as it is.

        Every worker must call this.

        Args:
            array: Real numbers of shape [input_dim, output_dim], in id order.

        Raises:
            ValueError: The array has another shape, or a value is too large for `table_dtype`.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbedding(3, 1, num_shards=2)
            >>> layer.set_table([[10.0], [11.0], [12.0]])
            >>> layer([2, 0]).numpy().tolist()
            [[12.0], [10.0]]
        """
        self._set_table(TABLE, array, f"Layer '{self.name}'")

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, weights: Any = None, **kwargs: Any) -> Any:
        with self._converting(weights, kwargs, inputs if kwargs.get("reverse") else None):
            return super().__call__(as_ids(inputs, self.name, self._table), **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        inputs: AnyTensor,
        weights: AnyTensor | None = None,
        reverse: bool = False,
        mask: AnyTensor | None = None,
        queries: AnyTensor | None = None,
        queries_mask: AnyTensor | None = None,
    ) -> AnyTensor:
        """Looks ids up. As with any Keras layer, write `layer(ids)` and not `layer.call(ids)`.

        Args:
            inputs: Ids of any rank and any integer type, which may be ragged. Floats pass only when
                they are whole and small enough to be exact: below 2^24 in float32. With a
                `combiner`, the last axis holds bags, which may be ragged, sparse, or padded with 0
                under `mask_zero`.
            weights: With a `combiner`, a weight for each id.
            reverse: Whether to multiply by the transposed table, for tied weights. `inputs` are
                then floats of shape [..., output_dim].
            mask: With `reverse`, the mask for the logits. By default they keep that of `inputs`.
            queries: Floats of shape [..., output_dim] to score ids of shape [..., K] with. No row
                is copied out to do so.
            queries_mask: The mask of the queries, which Keras passes by itself.

        Returns:
            A row for each id, or with a `combiner` for each bag. With `queries` it is the dot
            product of each query with the rows of its ids, and with `reverse` a logit for every id.

        Raises:
            TypeError: The ids are not numbers.
            ValueError: The shapes do not fit, or the arguments do not go together.
            tf.errors.InvalidArgumentError: An id is out of range, and `out_of_range` is `"error"`.

        Example:
            >>> import tensorflow as tf, tf_sparse
            >>> bags = tf_sparse.DistEmbedding(10, 2, "ones", combiner="sum", mask_zero=True)
            >>> bags([[4, 7, 0], [0, 0, 0]], weights=[[1, 0.5, 9], [9, 9, 9]]).numpy().tolist()
            [[1.5, 1.5], [0.0, 0.0]]
            >>> layer = tf_sparse.DistEmbedding(1000, 4)
            >>> layer([[1, 2, 3], [999, 1, 0]], queries=tf.ones([2, 4])).shape
            TensorShape([2, 3])
            >>> layer(tf.ones([5, 4]), reverse=True).shape
            TensorShape([5, 1000])
        """
        if not reverse:
            given = Given(self.name, TABLE, self._table, inputs, weights, queries)
            return self._look_up([given])[self.name]
        self._check_hidden(inputs, weights is not None or queries is not None)
        return tf.ragged.map_flat_values(self._logits, inputs)

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the product of each vector in `hidden` with each row of the table."""
        tables, hidden = self._built_tables(), tf.cast(hidden, self.compute_dtype)
        if server := served.current():
            return server.logits(self.name, tables, TABLE, hidden)
        # As a lookup of every id, this works for any sharding, dtype and strategy.
        unpooled, ids = self._table.with_combiner(None), tf.range(self.input_dim, dtype=tf.int64)
        rows = self._look_up([Given(self.name, TABLE, unpooled, ids)])[self.name]
        rows.set_shape([self.input_dim, self.output_dim])
        rows = note_tied(rows, tables.stacks[0])
        # The gradient of a batched product would hold a table for each element of the batch.
        product = tf.matmul(tf.reshape(hidden, [-1, self.output_dim]), rows, transpose_b=True)
        logits = tf.reshape(product, tf.concat([tf.shape(hidden)[:-1], [self.input_dim]], 0))
        logits.set_shape(hidden.shape[:-1].concatenate([self.input_dim]))
        return logits

    def _check_hidden(self, hidden: AnyTensor, has_other_inputs: bool) -> None:
        """Raises unless these can be the inputs of a call with `reverse=True`."""
        fits = tf.TensorShape(hidden.shape)[-1:].is_compatible_with([self.output_dim])
        if has_other_inputs or not fits or not tf.as_dtype(hidden.dtype).is_floating:
            raise ValueError(
                f"With `reverse=True`, layer '{self.name}' takes floats whose last dimension is "
                f"{self.output_dim}, and no weights or queries. Received: "
                f"{tf.as_dtype(hidden.dtype).name} of shape {hidden.shape}"
            )

    def compute_output_spec(
        self,
        inputs: AnyTensor,
        weights: AnyTensor | None = None,
        training: bool | None = None,
        queries: AnyTensor | None = None,
        queries_mask: AnyTensor | None = None,
        reverse: bool = False,
        mask: AnyTensor | None = None,
    ) -> keras.KerasTensor:
        if not reverse:
            return super().compute_output_spec(inputs, weights, queries=queries)
        self._check_hidden(inputs, weights is not None or queries is not None)
        shape = (*inputs.shape[:-1], self.input_dim)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=inputs.ragged)

    def load_own_variables(self, store: keras_store.Store) -> None:
        super().load_own_variables(stock.our_or_stock_entry(store, self))
