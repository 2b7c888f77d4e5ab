"""The options of a table of a fixed size."""

from collections.abc import Sequence

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_sparse import arguments
from tf_sparse.arguments import Identifier, real_array
from tf_sparse.tables.fixed.storage import FixedStorage
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.table import PLACEMENTS, TableOptions

_BEYOND_ANY_MEMORY = 2**48
_FOR_STRINGS = "For strings, use tf_sparse.DynamicEmbedding, or put a StringLookup layer first."


@keras.saving.register_keras_serializable("tf_sparse")
class Table(TableOptions):
    """One table of a `DistEmbeddingCollection`. It only describes the table, and holds no variable.

    Args:
        input_dim: The number of rows.
        output_dim: The width of a row.
        embeddings_initializer: A Keras initializer.
        sharding: `"replicated"` keeps a copy on every device, `"whole"` keeps the table on one, and
            `"rows"` splits it by row. `"auto"` leaves the choice to the planner, unless
            `num_shards` or `partition` is given, which means `"rows"`.
        trainable: False freezes this table, whatever the collection's `trainable` says. It then
            has no optimizer state, and costs no backward pass.
        optimizer: A `SparseAdam`, `SparseAdagrad`, `SparseFtrl` or `SparseSGD` that updates this
            table, whatever the model is compiled with, and is saved with it. Each layer makes a
            copy, which its `optimizer_of` returns, and one copy serves all its tables whose
            optimizers are equal. None leaves the table to the model's optimizer.
        mask_zero, num_shards, partition, out_of_range, combiner: As in `DistEmbedding`.
        table_dtype, placement, weights, track_changes: As in `DistEmbedding`.
        embeddings_regularizer, embeddings_constraint, learning_rate_scale: As in `DistEmbedding`.

    Raises:
        TypeError: `optimizer` is not one of ours.
        ValueError: An argument is not valid, or `sharding` contradicts `num_shards` or `partition`.

    Example:
        >>> import tf_sparse
        >>> tags = tf_sparse.Table(100, 2, "ones", combiner="sum")
        >>> collection = tf_sparse.DistEmbeddingCollection({"tags": tags})
        >>> collection({"tags": [[3, 5, 8]]})["tags"].numpy().tolist()
        [[3.0, 3.0]]
    """

    storage_class = FixedStorage
    size_option = "input_dim"
    may_be_copied = True
    least_id = 0
    id_rule = f"{TableOptions.id_rule} {_FOR_STRINGS}"
    dtype_rule = f"{TableOptions.dtype_rule} {_FOR_STRINGS}"

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        *,
        sharding: str = "auto",
        mask_zero: bool = False,
        num_shards: int | None = None,
        partition: str | Sequence[int] = "mod",
        out_of_range: str = "error",
        combiner: str | None = None,
        table_dtype: arguments.DTypeLike = None,
        placement: str = "auto",
        weights: ArrayLike | None = None,
        embeddings_regularizer: Identifier | None = None,
        embeddings_constraint: Identifier | None = None,
        learning_rate_scale: float = 1.0,
        trainable: bool = True,
        track_changes: bool = False,
        optimizer: keras.Optimizer | None = None,
    ) -> None:
        self.input_dim = arguments.positive_integer("input_dim", input_dim)
        if self.input_dim >= _BEYOND_ANY_MEMORY:
            raise ValueError(
                f"No memory holds input_dim={input_dim} rows. {FixedStorage.size_remedy}"
            )
        super().__init__(**arguments.taken_by(TableOptions, locals()))
        self.check_constraint(Partition.create(self.input_dim, self.num_shards, partition).shards)
        self.partition = partition if isinstance(partition, str) else [int(p) for p in partition]
        if self.partition != "mod":
            self._split_by_row()
        self.out_of_range = arguments.one_of("out_of_range", out_of_range, ("error", "zeros"))
        self.placement = arguments.one_of("placement", placement, PLACEMENTS)
        if isinstance(weights, list | tuple) and len(weights) == 1 and np.ndim(weights[0]) == 2:
            (weights,) = weights
        shape = (self.input_dim, self.output_dim)
        self.weights = None if weights is None else real_array("The table", weights, shape)
        self.track_changes = bool(track_changes)

    def partition_over(self, holders: int) -> Partition:
        return Partition.create(self.input_dim, self.num_shards, self.partition, holders)
