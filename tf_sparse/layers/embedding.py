"""The embedding layer."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.distribute import keras_store
from tf_sparse.distribute.lookup import lookup, read_whole
from tf_sparse.distribute.partition import Partition
from tf_sparse.distribute.replicas import Replicas
from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.layers import ids as id_rules
from tf_sparse.layers.initial_values import initialize
from tf_sparse.layers.penalty import RowPenalty
from tf_sparse.optimizers.constraints import acts_on_each_row


@keras.saving.register_keras_serializable("tf_sparse")
class DistEmbedding(keras.Layer):
    """`keras.layers.Embedding` whose cost follows the batch, and whose table can be sharded.

    >>> layer = DistEmbedding(1000, 4, num_shards=3)
    >>> layer([[1, 2], [999, 1]]).shape
    TensorShape([2, 2, 4])
    >>> layer.get_table().shape, [tuple(shard.shape) for shard in layer.weights]
    ((1000, 4), [(334, 4), (333, 4), (333, 4)])

    Ids may have any rank and any integer type, and may be ragged. Floats pass only when they are
    whole and small enough to be exact: below 2^24 in float32.

    Args:
        input_dim: The number of rows. Ids run from 0 to `input_dim - 1`.
        output_dim: The width of a row.
        embeddings_initializer: A Keras initializer. A seed gives the same table under any
            sharding, though not the table that Keras's own layer would draw.
        mask_zero: Whether id 0 is padding that later layers should mask.
        num_shards: How many variables hold the table. The default is one for each replica of the
            strategy in whose scope the layer is made, and one without a strategy.
        partition: `"mod"` puts id `i` in shard `i % num_shards`, and `"range"` gives each shard an
            equal run of ids. A list gives the ids at which the second and later shards begin; it
            may also include both 0 and `input_dim`.
        out_of_range: `"error"`, or `"zeros"` to give such an id a zero row and no gradient.
        weights: An initial table, as an array or a list of one array.
        embeddings_regularizer: Is given the distinct rows that a batch reads, not the whole table.
        embeddings_constraint: Is applied to the updated rows if it treats each row by itself, as
            `NonNeg()` and `MaxNorm(axis=1)` do. Any other costs the whole table at every step, and
            needs `num_shards=1`.
        **kwargs: The arguments of `keras.Layer`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        *,
        mask_zero: bool = False,
        num_shards: int | None = None,
        partition: str | Sequence[int] = "mod",
        out_of_range: str = "error",
        weights: Any = None,
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs.pop("input_length", None)  # which Keras's layer ignores too
        super().__init__(**{**kwargs, "autocast": False})
        self.input_dim = arguments.positive_integer("input_dim", input_dim)
        self.output_dim = arguments.positive_integer("output_dim", output_dim)
        if num_shards is not None:
            num_shards = arguments.positive_integer("num_shards", num_shards)
        self._replicas = Replicas.current()
        shards = Partition.create(self.input_dim, num_shards, partition).shards
        self.num_shards = num_shards
        self.partition = partition if isinstance(partition, str) else [int(p) for p in partition]
        self.out_of_range = arguments.one_of("out_of_range", out_of_range, ("error", "zeros"))
        self.mask_zero = self.supports_masking = bool(mask_zero)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        self._check_constraint(shards)
        # XLA would replace the CPU kernels with the slower portable form, and cannot raise.
        self.supports_jit = bool(tf.config.list_physical_devices("GPU"))
        self._penalty = RowPenalty()
        self._table: ShardedArray | None = None
        if weights is not None:
            if isinstance(weights, list | tuple) and len(weights) == 1 and np.ndim(weights[0]) == 2:
                (weights,) = weights
            self.set_table(weights)

    def _check_constraint(self, shards: int) -> None:
        if shards > 1 and not acts_on_each_row(self.embeddings_constraint):
            raise ValueError(
                "A table with several shards needs an `embeddings_constraint` that treats each row "
                "by itself, such as NonNeg() or MaxNorm(axis=1). Received: "
                f"embeddings_constraint={self.embeddings_constraint!r}"
            )

    def build(self, input_shape: Any = None) -> None:
        if self._table is None:
            self._create_table(None)

    def _create_table(self, values: np.ndarray | None) -> None:
        replicas = self._replicas if self._replicas.strategy else Replicas.current()
        partition = Partition.create(
            self.input_dim, self.num_shards, self.partition, replicas.holders
        )
        self._check_constraint(partition.shards)
        table = ShardedArray(
            "embeddings",
            partition,
            [self.output_dim],
            self.variable_dtype,
            replicas,
            trainable=True,
        )
        with tf.init_scope():
            if values is None:
                initialize(table, self.embeddings_initializer)
            else:
                table.write(values)
        table.row_regularizer = self.embeddings_regularizer
        self._table = table
        for place, shard in enumerate(table.shards):
            # `tf.train.Checkpoint` finds variables by attribute, and would miss those in `table`.
            setattr(self, f"_shard_{place}", shard)
            shard.constraint = self.embeddings_constraint
            shard.trainable = self.trainable

    def _built_table(self) -> ShardedArray:
        if not self.built:
            self.build(None)
        assert self._table is not None
        return self._table

    @property
    def embeddings(self) -> keras.Variable:
        """The table's variable, if it has one shard."""
        if self._table is None:
            raise AttributeError(f"Build layer '{self.name}' before using its `embeddings`.")
        if not self._table.is_whole:
            raise AttributeError(
                f"Layer '{self.name}' is sharded, so no one variable holds its table. "
                "Use `get_table` and `set_table`."
            )
        return self._table.shards[0]

    def get_table(self) -> np.ndarray:
        """Returns a copy of the whole table, in id order. Every worker must call this."""
        return read_whole(self._built_table())

    @contextlib.contextmanager
    def _gathered(self, wanted: bool) -> Iterator[None]:
        """For `export`: while this lasts, a worker that wants it looks up a whole local copy."""
        sharded = self._built_table()
        values = read_whole(sharded, wanted)
        if wanted:
            self._table = ShardedArray(
                "embeddings",
                Partition(self.input_dim),
                sharded.row_shape,
                sharded.dtype,
                Replicas(),
            )
            self._table.write(values)
        del values
        try:
            yield
        finally:
            self._table = sharded

    @property
    def variables(self) -> list[keras.Variable]:
        """What an export stores, which is the table that lookups read."""
        return list(self._table.shards) if self._table else []

    def set_table(self, array: Any) -> None:
        """Overwrites the whole table with an `(input_dim, output_dim)` array in id order."""
        values = np.asarray(array)
        if values.shape != (self.input_dim, self.output_dim) or values.dtype.kind in "OSUcMm":
            raise ValueError(
                f"Layer '{self.name}' needs real numbers of shape ({self.input_dim}, "
                f"{self.output_dim}). Received: {values.dtype} of shape {values.shape}"
            )
        if self._table is None:
            with keras.name_scope(self.name, caller=self):
                self._create_table(values)
            self.build(None)
        else:
            self._table.write(values)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(id_rules.as_tensor(inputs, self.name), *args, **kwargs)

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        if isinstance(inputs, tf.SparseTensor):
            raise TypeError(
                f"Table '{self.name}': ids cannot be a tf.SparseTensor. Convert them with "
                "tf.RaggedTensor.from_sparse."
            )
        rows = id_rules.to_rows(inputs, self.input_dim, self.out_of_range, self.name)
        found = lookup(self._built_table(), rows.numbers, rows.present, rows.conditions)
        if self.embeddings_regularizer is not None and self.trainable:
            self._penalty.add(self, self.embeddings_regularizer, rows, found)
        if rows.refused is not None:
            found = tf.where(rows.refused[:, None], tf.constant(np.nan, found.dtype), found)
        if inputs.shape.rank != 1:
            found = tf.reshape(found, tf.concat([tf.shape(inputs), [self.output_dim]], 0))
        found.set_shape(inputs.shape.concatenate([self.output_dim]))
        return tf.cast(found, self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        id_rules.check_dtype(inputs.dtype, self.name)
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=getattr(inputs, "ragged", False))

    def save_own_variables(self, store: Any) -> None:
        keras_store.save_variables(self.weights, store)

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) > 0 or self.built:
            keras_store.load_variables(self._built_table().shards, store, self.name)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "mask_zero": self.mask_zero,
            "num_shards": self.num_shards,
            "partition": self.partition
            if isinstance(self.partition, str)
            else list(self.partition),
            "out_of_range": self.out_of_range,
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
        }
