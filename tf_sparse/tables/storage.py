"""The interface behind which the kinds of table differ. fixed/ and keyed/ implement it.

This file has what a step asks of a whole stack, and span.py what is asked of one table between
steps. An id has three forms on its way to a row:

    user's id --flatten, stack_ids--> stack id --local_ids--> local id --read or resolve--> row

Any process can find a stack id's shard, but only that shard's owner can find the row.
"""

import abc
import enum
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap, create_plainly
from tf_sparse.ops.checks import Check
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Candidates, Gradient
from tf_sparse.tables.layout import Layout
from tf_sparse.tables.trainers import Trainers

if TYPE_CHECKING:
    from tf_sparse.tables.keras_store import Entries
    from tf_sparse.tables.shard import Shard
    from tf_sparse.tables.span import Span
    from tf_sparse.tables.table import TableOptions

# A gradient, and if it has been merged how many occurrences each of its rows sums.
Counted: TypeAlias = tuple[Gradient, tf.Tensor | None]
_numbers = itertools.count()


class Use(enum.Enum):
    """A use of a table that some kinds refuse. The value names it in a message."""

    XLA = "XLA"
    VECTORIZED_MAP = "tf.vectorized_map"
    RECOMPUTATION = "`keras.remat` or `tf.recompute_grad`"
    STATELESS_CALL = "`stateless_call`"
    GRADIENT_WITHOUT_TRAINING = "a gradient of a lookup that was traced outside any tape"
    SAVED_FUNCTION = "a function in a stock SavedModel"
    SAVED_MODEL = "a stock SavedModel"
    TF_CHECKPOINT = "a tf.train.Checkpoint"
    VARIABLES = "reading or writing its variable"
    WHOLE_TABLE = "`get_table` or `set_table`"
    LISTING = "`keys` or `stats`"
    PERIODS = "`next_period`"
    STOCK_OPTIMIZER = "a stock optimizer"
    STOCK_LOSS_SCALING = "keras.optimizers.LossScaleOptimizer"
    SWAPPED_AVERAGES = "SwapEMAWeights"


class FlatIds(NamedTuple):
    """One feature's ids as a vector, with what must hold of them."""

    ids: tf.Tensor
    present: tf.Tensor | None  # which of them are to be read; None for all
    refused: tf.Tensor | None  # under XLA, those that would have raised
    conditions: list[Check]  # to be enforced before the rows are read


class Storage(abc.ABC):
    """The rows of a stack of tables, or one array of their optimizer state, in shards.

    Making one allocates this process's shards. Their values are undefined until `Span.start`.
    """

    # Whether an id keeps its row for good. If so, ops may read the variables by row, and a lone
    # replica's tape gives each shard a gradient by row. If not, only `read` and `resolve` can.
    has_stable_rows: ClassVar[bool] = False
    # Whether `resolve` needs to know how often each id occurred in the batch.
    counts_occurrences: ClassVar[bool] = False
    # The message for each use that this kind refuses, with a place for the table's {path}.
    refusals: ClassVar[Mapping[Use, str]] = dict.fromkeys(
        Use, "'{path}' is a kind of table that does not work with {action}."
    )
    size_remedy: ClassVar[str] = ""  # what else to do about a shard that is too large
    shard_class: ClassVar[type["Shard"]]  # the Keras variable that stands for each shard

    id_dtype = tf.int64  # of stack ids; a complex128 can carry two int64

    def __init__(
        self,
        name: str,
        tables: Sequence["TableOptions"],
        layout: Layout,
        row_shape: Sequence[int],
        dtype: tf.DType,
        devices: DeviceMap,
        trainable: bool = False,
    ) -> None:
        self.name, self.tables, self.layout, self.devices = name, tables, layout, devices
        self.path = name  # for messages; `create_shards` puts the layer's name in front
        self.row_shape, self.shape, self.dtype = tuple(row_shape), (layout.rows, *row_shape), dtype
        self.number = next(_numbers)  # by which turns.py knows it
        self.half_written_by: str | None = None  # see turns.py
        self.on_write: list[Callable[[], object]] = []  # called after any write but a step's
        self.optimizers = Trainers()
        # The stock optimizers that were built for it, whether or not they have trained it.
        self.stock_optimizers: weakref.WeakSet[object] = weakref.WeakSet()
        self.variables = {
            shard: self._create_variable(shard, trainable)
            for shard in devices.local_shards(layout.shards)
        }

    # Making one.

    @abc.abstractmethod
    def _allocate(self, shape: tuple[int, ...], trainable: bool) -> tf.Variable:
        """Returns the variable of one shard."""

    @abc.abstractmethod
    def new_state(
        self, name: str, row_shape: Sequence[int], dtype: tf.DType, value: float
    ) -> "Storage":
        """Returns optimizer state that has a row wherever this has one, starting at `value`."""

    @abc.abstractmethod
    def span(self, table_index: int) -> "Span":
        """Returns one table's part, for use between steps."""

    # A lookup.

    @abc.abstractmethod
    def flatten(
        self, ids: tf.Tensor, size: int | tf.Tensor, options: "TableOptions", name: str, mode: Mode
    ) -> FlatIds:
        """Turns a feature's ids into an int64 vector, in stock ops that do not fail on bad ids.

        `size` is the table's, or one for each id if an export has joined several tables' features.
        """

    @abc.abstractmethod
    def stack_ids(self, ids: tf.Tensor, table_index: int) -> tf.Tensor:
        """Returns the stack ids of one table's flattened ids."""

    def packing(self, table_indices: Sequence[int]) -> dict[str, Any] | None:
        """Returns the attributes with which TfSparsePackBags flattens and stacks ids, if it can."""
        return None

    def unique(self, ids: tf.Tensor, mode: Mode) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the distinct stack ids, and each id's place among them."""
        return tf.unique(ids)

    @abc.abstractmethod
    def shard_of(self, ids: tf.Tensor, reader: int) -> tf.Tensor:
        """Returns each stack id's shard as int32. That of a replicated table's id is `reader`."""

    @abc.abstractmethod
    def local_ids(self, ids: tf.Tensor, shard: int) -> tf.Tensor:
        """Returns stack ids as their shard knows them. With stable rows, those are their rows."""

    def any_local_id(self) -> int | None:
        """Returns a stack id that this process may read as padding, or None if it has no rows."""
        return 0 if any(variable.shape[0] for variable in self.variables.values()) else None

    @abc.abstractmethod
    def read(
        self, shard: "Shard", ids: tf.Tensor, training: bool | tf.Tensor, marks: bool, mode: Mode
    ) -> tf.Tensor:
        """Returns the rows of local ids, in the table's dtype. It never changes the table.

        With `marks`, each row has one more element, which is 0 if the id has no row yet.
        """

    def training_flag(self, training: bool | tf.Tensor) -> bool | tf.Tensor:
        """Returns what `read` is told of a lookup's `training`: False, where it does not matter."""
        return training if Use.GRADIENT_WITHOUT_TRAINING in self.refusals else False

    def needs_marks(self, training: bool | tf.Tensor) -> bool:
        """Whether such a lookup must know which of its ids have no row yet."""
        return False

    # An update.

    def gradient_shape(self, shard: int | None = None) -> tuple[int | None, ...]:
        """Returns that of a gradient by local id, or without a shard by stack id.

        Its first entry is None if the ids have no range.
        """
        return (self.layout.rows if shard is None else self.layout.size_of(shard), *self.row_shape)

    @abc.abstractmethod
    def as_slices(self, gradient: Gradient, shard: int) -> tf.IndexedSlices:
        """Returns what a tape gave for a shard as standardized slices by stack id, or raises."""

    def merge(
        self, slices: tf.IndexedSlices, shard: int | None, occurrences: tf.Tensor | None = None
    ) -> Merged:
        """Sums the rows of equal local ids, or without a shard those of equal stack ids."""
        return merge(slices, self.gradient_shape(shard)[0], self.path, occurrences)

    def note_drawn(self, ids: tf.Tensor) -> tf.Tensor:
        """Takes the stack ids of drawn negatives' gradient, and returns those for its slices."""
        return ids

    def occurrences(self, ids: tf.Tensor, duplicates: str) -> tf.Tensor | None:
        """Returns how many occurrences each id of a tape's slices counts as, or None for one."""
        return None

    @abc.abstractmethod
    def demand(self, by_shard: Mapping[int, Counted]) -> tf.Tensor | None:
        """Returns an int64 vector that says what an update asks of the local shards, if anything.

        It is summed over the processes, and given to `check_demand` and `resolve`.
        """

    def check_demand(self, demand: tf.Tensor) -> list[Check]:
        """Returns what must hold of an update's demand before any of it is written."""
        return []

    @abc.abstractmethod
    def resolve(
        self, shard: int, rows: Counted, demand: tf.Tensor | None, ends: bool | tf.Tensor
    ) -> Counted:
        """Turns the local ids of a checked gradient into rows, and may give or refuse them one.

        It returns the rows that take a step. Unless it `ends`, the next call belongs to the same
        update, as when gradients are accumulated.
        """

    def rows_in_use(self, shard: int) -> Candidates | None:
        """Returns a function that lists a shard's rows that belong to an id, or None if all do."""
        return None

    # What all kinds share.

    def spans(self) -> list["Span"]:
        return [self.span(index) for index in range(len(self.layout.sections))]

    def entries(self, name: str) -> list["Entries"]:
        """Returns how all its tables are stored in a Keras file, under this name."""
        return [span.entries(f"{name} {span.table_index}") for span in self.spans()]

    @property
    def is_one_variable(self) -> bool:
        return self.layout.shards == 1 and not self.devices.spans_processes

    def require(self, use: Use, path: str | None = None, action: str | None = None) -> None:
        """Raises if this kind refuses the use. `action` may name it more exactly."""
        if message := self.refusal(use, path or self.path, action):
            raise ValueError(message)

    @classmethod
    def refusal(cls, use: Use, path: str, action: str | None = None) -> str:
        """Returns why the table at this path refuses the use, or else an empty string."""
        return cls.refusals.get(use, "").format(path=path, action=action or use.value)

    def require_local(self, action: str, remedy: str) -> None:
        """Raises unless this process can reach every row."""
        if self.devices.spans_processes:
            raise ValueError(
                f"'{self.path}' is sharded across workers, so {action} would hold only a part of "
                f"it. Call tf_sparse.{remedy} on every worker instead."
            )

    def notify_written(self) -> None:
        for listener in self.on_write:
            listener()

    def _create_variable(self, shard: int, trainable: bool) -> tf.Variable:
        shape = (self.layout.size_of(shard), *self.row_shape)
        if max(shape) > tf.int32.max:
            raise ValueError(
                f"A shard of '{self.name}' would have shape {shape}, but a dimension may be at "
                f"most {tf.int32.max}. Use more shards. {self.size_remedy}"
            )
        device = self.devices.device_of(shard)
        variable = create_plainly(lambda: self._allocate(shape, trainable), device)
        self.devices.note_allocation(variable)
        return variable
