"""The options that every kind of table has."""

import abc
import copy
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.arguments import Identifier, taken_by
from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.ops import checks
from tf_sparse.tables.initial_values import method_of
from tf_sparse.tables.owners import checked_optimizer
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.storage import Storage

Constraint: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
PLACEMENTS = ("auto", "host")

# Their penalty on several tables' rows is the sum of those on each table's.
_ADDITIVE = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2, type(None))


class TableOptions(abc.ABC):
    """The description of one table. It holds no variable, and its attributes are its config.

    Each kind of table is a direct subclass, which names the `Storage` that will hold its rows.
    """

    storage_class: ClassVar[type[Storage]]
    size_option: ClassVar[str]  # the option that bounds the rows, by which a config shows its kind
    may_be_copied: ClassVar[bool] = False  # whether the planner may keep a copy on every device

    # Which ids the table takes.
    takes_strings: ClassVar[bool] = False
    least_id: ClassVar[int] = -(2**63)  # if it is negative, ids from 2^63 on go by their bits
    id_rule: ClassVar[str] = "ids must be integers that fit in 64 bits."
    dtype_rule: ClassVar[str] = "ids must be integers, but have dtype {}."

    # What a kind has that does not offer these as options.
    out_of_range = "error"
    placement = "auto"
    track_changes = False
    keep_strings = False
    unknown = "zeros"
    weights: np.ndarray | None = None
    optimizer: Any = None  # for a pickled table that has none

    def __init__(
        self,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        *,
        sharding: str = "auto",
        mask_zero: bool = False,
        num_shards: int | None = None,
        combiner: str | None = None,
        table_dtype: arguments.DTypeLike = None,
        embeddings_regularizer: Identifier | None = None,
        embeddings_constraint: Identifier | None = None,
        learning_rate_scale: float = 1.0,
        trainable: bool = True,
        optimizer: keras.Optimizer | None = None,
    ) -> None:
        self.output_dim = arguments.positive_integer("output_dim", output_dim)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.mask_zero = bool(mask_zero)
        shardings = ("auto", *["replicated"] * self.may_be_copied, "whole", "rows")
        self.sharding = arguments.one_of("sharding", sharding, shardings)
        self.num_shards = None
        if num_shards is not None:
            self.num_shards = arguments.positive_integer("num_shards", num_shards)
            self._split_by_row()
        self.combiner = checked_combiner(combiner)
        dtypes = ("float32", "float16", "bfloat16")
        self.table_dtype = arguments.dtype_name("table_dtype", table_dtype, dtypes)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        self.learning_rate_scale = arguments.positive_number(
            "learning_rate_scale", learning_rate_scale
        )
        self.trainable = bool(trainable)
        self.optimizer = checked_optimizer(optimizer)

    def _split_by_row(self) -> None:
        """Sets the sharding that `num_shards` and `partition` imply, and refuses any other."""
        if self.sharding not in ("auto", "rows"):
            raise ValueError(
                '`num_shards` and `partition` need sharding="rows". '
                f"Received: sharding={self.sharding!r}"
            )
        self.sharding = "rows"

    def placement_among(self, holders: DeviceMap) -> str:
        """Returns the `placement` that takes effect in a job whose model is on these devices."""
        return self.placement

    @abc.abstractmethod
    def partition_over(self, holders: int) -> Partition:
        """Returns how the table is split by row, where so many devices could hold it."""

    @property
    def size(self) -> int:
        """The most rows that the table has."""
        return getattr(self, self.size_option)

    @property
    def drops_zero(self) -> bool:
        """Whether a lookup leaves the id 0 out, and so neither reads nor trains its row."""
        return self.mask_zero and self.combiner is not None

    @property
    def makes_mask(self) -> bool:
        """Whether later layers get a mask of the padding."""
        return self.mask_zero and self.combiner is None

    def with_combiner(self, combiner: str | None) -> "TableOptions":
        """Returns these options as a feature sees them that pools by another combiner."""
        if combiner == self.combiner:
            return self
        options = copy.copy(self)
        options.combiner = combiner
        vars(options).pop("weights", None)
        return options

    def without_optimizer(self) -> "TableOptions":
        """Returns these options for one who needs their config, which a schedule may lack."""
        options = copy.copy(self)
        options.optimizer = None
        return options

    def check_id_dtype(self, dtype: tf.DType | str, name: str) -> None:
        """Raises unless ids may have this dtype. `name` is the table's or the feature's."""
        dtype = tf.as_dtype(dtype)
        is_text = self.takes_strings and dtype == tf.string
        if not (dtype.is_integer or dtype in checks.EXACT_BITS or is_text):
            raise TypeError(checks.prefix(name) + self.dtype_rule.format(dtype.name))

    def mask_of(self, ids: Any) -> Any:
        return keras.ops.not_equal(ids, 0) if self.makes_mask else None

    @property
    def may_share_a_stack(self) -> bool:
        """Whether its regularizer and its constraint could be given other tables' rows as well."""
        is_additive = type(self.embeddings_regularizer) in _ADDITIVE
        return is_additive and acts_on_each_row(self.embeddings_constraint)

    @property
    def learns_unknown(self) -> bool:
        """Whether ids that have no row read one that they share, which is a weight of the layer."""
        return self.unknown == "learned"

    def describe_start(self) -> str:
        """Says where the first rows come from, for workers to compare."""
        return method_of(self.embeddings_initializer) if self.weights is None else "given weights"

    def check_constraint(self, shards: int) -> None:
        """Raises if the constraint needs the whole table, but that will be in so many shards."""
        if shards > 1:
            require_row_wise(self.embeddings_constraint, "A table with several shards")

    def get_config(self) -> dict[str, Any]:
        """Returns the options, less `weights`, which are saved as the variables they went into."""
        kind = next(kind for kind in TableOptions.__subclasses__() if isinstance(self, kind))
        config = taken_by(kind, vars(self)) | taken_by(TableOptions, vars(self))
        config.pop("weights", None)
        if (optimizer := config.pop("optimizer", None)) is not None:
            config["optimizer"] = keras.saving.serialize_keras_object(optimizer)
        return {
            **config,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableOptions":
        """Returns a table of this class, or when called on the base, of the config's kind."""
        kinds = (kind for kind in cls.__subclasses__() if kind.size_option in config)
        return (next(kinds) if cls is TableOptions else cls)(**config)


def checked_combiner(combiner: object) -> str | None:
    if combiner is None:
        return None
    return arguments.one_of("combiner", combiner, ("sum", "mean", "sqrtn"))


def acts_on_each_row(constraint: Constraint | None, rank: int = 2) -> bool:
    """Whether some rows can be constrained without the others.

    Keras's norm constraints default to `axis=0`, which is a norm down each column of the table.
    """
    if constraint is None or type(constraint) is keras.constraints.NonNeg:
        return True
    axis = getattr(constraint, "axis", None)
    return axis is not None and not {0, -rank} & set(np.ravel(axis).tolist())


def require_row_wise(constraint: Constraint | None, subject: str) -> None:
    """Raises unless the constraint `acts_on_each_row`. `subject` begins the message."""
    if not acts_on_each_row(constraint):
        raise ValueError(
            f"{subject} needs an `embeddings_constraint` that treats each row by itself, such as "
            "NonNeg() or MaxNorm(axis=1). If a constraint of your own does, say so by giving it "
            f"the attribute `axis = -1`. Received: embeddings_constraint={constraint!r}"
        )
