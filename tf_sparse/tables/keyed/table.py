"""The options of one table over raw ids."""

from typing import Any

import keras

from tf_sparse import arguments
from tf_sparse.arguments import Identifier
from tf_sparse.ops.keys import MAX_COUNT
from tf_sparse.tables.fixed.table import Table, require_row_wise
from tf_sparse.tables.initial_values import fixed_seed, key_distribution
from tf_sparse.tables.keyed import key_spread
from tf_sparse.tables.keyed.key_index import KeyRules
from tf_sparse.tables.partition import Partition

# Options of a `Table` that have one value here.
_NOT_OPTIONS = ("input_dim", "partition", "out_of_range", "placement", "track_changes")
_MAX_CAPACITY = 2**47


@keras.saving.register_keras_serializable("tf_sparse")
class DynamicTable(Table):
    """A table over raw ids in a `DistEmbeddingCollection`, as `DynamicEmbedding` has one.

    Args:
        capacity, output_dim, embeddings_initializer, min_count, ttl, eviction, mask_zero,
        num_shards, combiner, table_dtype, embeddings_regularizer, embeddings_constraint,
        learning_rate_scale: As in `DynamicEmbedding`.
        sharding, trainable: As in `Table`, except that the sharding cannot be `"replicated"`.
    """

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        *,
        min_count: int = 1,
        ttl: int | None = None,
        eviction: str = "lru",
        sharding: str = "auto",
        mask_zero: bool = False,
        num_shards: int | None = None,
        combiner: str | None = None,
        table_dtype: arguments.DTypeLike = None,
        embeddings_regularizer: Identifier | None = None,
        embeddings_constraint: Identifier | None = None,
        learning_rate_scale: float = 1.0,
        trainable: bool = True,
    ) -> None:
        self.capacity = arguments.positive_integer("capacity", capacity, _MAX_CAPACITY)
        self.min_count = arguments.positive_integer("min_count", min_count, MAX_COUNT)
        self.ttl = None if ttl is None else arguments.positive_integer("ttl", ttl, 2**63 - 1)
        self.eviction = arguments.one_of("eviction", eviction, ("lru", "lfu"))
        if num_shards is not None:
            arguments.positive_integer("num_shards", num_shards, self.capacity)
        require_row_wise(keras.constraints.get(embeddings_constraint), "A dynamic table")
        super().__init__(
            capacity,
            output_dim,
            embeddings_initializer,
            sharding=arguments.one_of("sharding", sharding, ("auto", "whole", "rows")),
            mask_zero=mask_zero,
            num_shards=num_shards,
            combiner=combiner,
            table_dtype=table_dtype,
            placement="host",
            embeddings_regularizer=embeddings_regularizer,
            embeddings_constraint=embeddings_constraint,
            learning_rate_scale=learning_rate_scale,
            trainable=trainable,
            track_changes=True,
        )
        rules_of(self)  # which refuses an initializer that is not element-wise

    def get_config(self) -> dict[str, Any]:
        return {k: value for k, value in super().get_config().items() if k not in _NOT_OPTIONS}


def rules_of(table: DynamicTable) -> KeyRules:
    initializer = table.embeddings_initializer
    distribution = key_distribution(initializer, table.capacity, table.output_dim)
    limits = table.capacity, table.min_count, table.ttl, table.eviction
    return KeyRules(*limits, distribution, fixed_seed(initializer))


def partition_of(table: Table, holders: int) -> Partition:
    """Returns how a table of either kind is split by row, where so many devices could hold it."""
    if isinstance(table, DynamicTable):
        shards = table.num_shards or min(holders, table.capacity)
        return key_spread.partition_for(table.capacity, shards)
    return Partition.create(table.input_dim, table.num_shards, table.partition, holders)
