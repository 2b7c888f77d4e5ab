"""The options of a table over raw ids."""

from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.arguments import Identifier
from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.ops import library
from tf_sparse.tables.initial_values import fixed_seed, key_distribution
from tf_sparse.tables.keyed import index
from tf_sparse.tables.keyed.index import MAX_COUNT
from tf_sparse.tables.keyed.storage import KeyedStorage
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.table import PLACEMENTS, TableOptions, require_row_wise

_MAX_CAPACITY = 2**47


@keras.saving.register_keras_serializable("tf_sparse")
class DynamicTable(TableOptions):
    """A table over raw ids in a `DistEmbeddingCollection`, as `DynamicEmbedding` has one.

    Args:
        capacity, output_dim, embeddings_initializer, min_count, ttl: As in `DynamicEmbedding`.
        ttl_unit, eviction, unknown, keep_strings, mask_zero, num_shards: As in `DynamicEmbedding`.
        combiner, table_dtype, placement, embeddings_regularizer: As in `DynamicEmbedding`.
        embeddings_constraint, learning_rate_scale: As in `DynamicEmbedding`.
        optimizer: As in `Table`. It also updates a learned `unknown` row.
        sharding, trainable: As in `Table`, except that the sharding cannot be `"replicated"`.

    Raises:
        TypeError: `optimizer` is not one of ours.
        ValueError: An argument is not valid, or `sharding` contradicts `num_shards`.

    Example:
        >>> import tf_sparse
        >>> words = tf_sparse.DynamicTable(1_000_000, 8, min_count=5)
        >>> collection = tf_sparse.DistEmbeddingCollection({"words": words})
        >>> collection({"words": ["sparse", "rows"]})["words"].shape
        TensorShape([2, 8])
    """

    storage_class = KeyedStorage
    size_option = "capacity"
    takes_strings = True
    id_rule = (
        "keys must be all strings, or all integers that fit in 64 bits. A missing value must "
        'be filled in, for example with "" or 0.'
    )
    dtype_rule = "ids must be integers or strings, but have dtype {}."
    placement = "host"
    track_changes = True
    ttl_unit = "updates"  # for a pickled table that has none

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
        sharding: str = "auto",
        mask_zero: bool = False,
        num_shards: int | None = None,
        combiner: str | None = None,
        table_dtype: arguments.DTypeLike = None,
        placement: str = "host",
        embeddings_regularizer: Identifier | None = None,
        embeddings_constraint: Identifier | None = None,
        learning_rate_scale: float = 1.0,
        trainable: bool = True,
        optimizer: keras.Optimizer | None = None,
    ) -> None:
        self.capacity = arguments.positive_integer("capacity", capacity, _MAX_CAPACITY)
        self.min_count = arguments.positive_integer("min_count", min_count, MAX_COUNT)
        self.ttl = None if ttl is None else arguments.positive_integer("ttl", ttl, 2**63 - 1)
        self.ttl_unit = arguments.one_of("ttl_unit", ttl_unit, ("updates", "periods"))
        self.eviction = arguments.one_of("eviction", eviction, ("lru", "lfu"))
        self.unknown = arguments.one_of("unknown", unknown, ("zeros", "learned"))
        self.keep_strings = bool(keep_strings)
        self.placement = arguments.one_of("placement", placement, PLACEMENTS)
        if num_shards is not None:
            arguments.positive_integer("num_shards", num_shards, self.capacity)
        super().__init__(**arguments.taken_by(TableOptions, locals()))
        require_row_wise(self.embeddings_constraint, "A dynamic table")
        _ = self.distribution  # which refuses an initializer that is not element-wise

    @property
    def distribution(self) -> tuple[int, float, float]:
        return key_distribution(self.embeddings_initializer, self.capacity, self.output_dim)

    @property
    def ttl_in_updates(self) -> int | None:
        return self.ttl if self.ttl_unit == "updates" else None

    def placement_among(self, holders: DeviceMap) -> str:
        """Stays on the host where the holders cannot run our kernels: it has no portable form."""
        if self.placement == "auto":
            can_run = (library.has_kernel(tf.float32, device or "") for device in holders.devices)
            return "auto" if all(can_run) else "host"
        return self.placement

    def partition_over(self, holders: int) -> Partition:
        return index.partition_for(self.capacity, self.num_shards or min(holders, self.capacity))

    @property
    def drops_zero(self) -> bool:
        return self.mask_zero  # padding must never be held

    def mask_of(self, ids: Any) -> Any:
        return IsNotPadding()(ids) if self.makes_mask else None

    @property
    def may_share_a_stack(self) -> bool:
        """Whether our kernel can pool it. A regularizer also tells rows apart by plain keys."""
        return self.embeddings_regularizer is None and not self.learns_unknown

    def get_config(self) -> dict[str, Any]:
        later = "ttl_unit", "unknown", "keep_strings"
        return {**super().get_config(), **{name: getattr(self, name) for name in later}}

    def describe_start(self) -> str:
        names = "min_count", "ttl", "ttl_unit", "eviction", "unknown", "keep_strings"
        rules = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        seed = fixed_seed(self.embeddings_initializer)
        return f"{super().describe_start()} {self.distribution}, {seed=}, by key with {rules}"


@keras.saving.register_keras_serializable("tf_sparse")
class IsNotPadding(keras.Operation):
    """Marks the keys other than 0 and "". Keras's comparison takes no strings.

    Saved models name this class.
    """

    def call(self, keys: Any) -> Any:
        return tf.not_equal(keys, tf.zeros([], keys.dtype))

    def compute_output_spec(self, keys: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(keys.shape, "bool", ragged=keys.ragged)
