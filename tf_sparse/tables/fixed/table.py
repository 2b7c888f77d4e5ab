"""The options of one table."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_sparse import arguments
from tf_sparse.arguments import Identifier
from tf_sparse.step.options.constraints import Constraint, acts_on_each_row
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.planner import SHARDINGS
from tf_sparse.tables.storage import FOR_RAW_IDS

_BEYOND_ANY_MEMORY = 2**48


@keras.saving.register_keras_serializable("tf_sparse")
class Table:
    """One table of a `DistEmbeddingCollection`. It only describes the table, and holds no variable.

    Args:
        input_dim: The number of rows.
        output_dim: The width of a row.
        embeddings_initializer: A Keras initializer.
        sharding: `"replicated"` keeps a copy on every device, `"whole"` keeps the table on one, and
            `"rows"` splits it by row. `"auto"` leaves the choice to the planner, unless
            `num_shards` or `partition` is given, which means `"rows"`.
        trainable: False freezes this table, whatever the collection's own `trainable` says. It then
            has no optimizer state, and costs no backward pass.
        mask_zero, num_shards, partition, out_of_range, combiner, table_dtype, placement, weights,
        embeddings_regularizer, embeddings_constraint, learning_rate_scale, track_changes: As in
            `DistEmbedding`.
    """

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
    ) -> None:
        self.input_dim = arguments.positive_integer("input_dim", input_dim)
        if self.input_dim >= _BEYOND_ANY_MEMORY:
            raise ValueError(f"No memory holds input_dim={input_dim} rows. {FOR_RAW_IDS}")
        self.output_dim = arguments.positive_integer("output_dim", output_dim)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero = bool(mask_zero)
        if num_shards is not None:
            num_shards = arguments.positive_integer("num_shards", num_shards)
        shards = Partition.create(self.input_dim, num_shards, partition).shards
        self.num_shards = num_shards
        self.partition = partition if isinstance(partition, str) else [int(p) for p in partition]
        self.sharding = arguments.one_of("sharding", sharding, SHARDINGS)
        if num_shards is not None or self.partition != "mod":
            if sharding not in ("auto", "rows"):
                raise ValueError(
                    f'`num_shards` and `partition` need sharding="rows". Received: {sharding=}'
                )
            self.sharding = "rows"
        self.out_of_range = arguments.one_of("out_of_range", out_of_range, ("error", "zeros"))
        self.combiner = checked_combiner(combiner)
        self.table_dtype = arguments.dtype_name(
            "table_dtype", table_dtype, ("float32", "float16", "bfloat16")
        )
        self.placement = arguments.one_of("placement", placement, ("auto", "host"))
        if isinstance(weights, list | tuple) and len(weights) == 1 and np.ndim(weights[0]) == 2:
            (weights,) = weights
        self.weights = None if weights is None else checked_values(self, weights, "The table")
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        check_constraint(self, shards)
        self.learning_rate_scale = arguments.positive_number(
            "learning_rate_scale", learning_rate_scale
        )
        self.trainable = bool(trainable)
        self.track_changes = bool(track_changes)

    def get_config(self) -> dict[str, Any]:
        """Leaves out `weights`, which are saved as the variables that they went into."""
        config = {name: value for name, value in vars(self).items() if name != "weights"}
        return {
            **config,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Table":
        return cls(**config)


def checked_combiner(combiner: object) -> str | None:
    if combiner is None:
        return None
    return arguments.one_of("combiner", combiner, ("sum", "mean", "sqrtn"))


def check_constraint(table: Table, shards: int) -> None:
    if shards > 1:
        require_row_wise(table.embeddings_constraint, "A table with several shards")


def require_row_wise(constraint: Constraint | None, subject: str) -> None:
    if not acts_on_each_row(constraint):
        raise ValueError(
            f"{subject} needs an `embeddings_constraint` that treats each row by itself, such as "
            "NonNeg() or MaxNorm(axis=1). If a constraint of your own does, say so by giving it "
            f"the attribute `axis = -1`. Received: embeddings_constraint={constraint!r}"
        )


def checked_values(table: Table, array: ArrayLike, subject: str) -> np.ndarray:
    values = np.asarray(array)
    if values.shape != (table.input_dim, table.output_dim) or values.dtype.kind in "OSUcMm":
        raise ValueError(
            f"{subject} needs real numbers of shape ({table.input_dim}, {table.output_dim}). "
            f"Received: {values.dtype} of shape {values.shape}"
        )
    return values
