"""An array whose rows are spread over variables: a table, or optimizer state for one.

Whatever is stored is the whole array in row order, so that it loads under any partition.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.distribute.partition import Partition
from tf_sparse.distribute.replicas import Replicas
from tf_sparse.keras_private import VariableHooks, callers
from tf_sparse.ops import library, rows

# Whole arrays move in pieces of this many elements, so that no second copy is needed.
PIECE_ELEMENTS = 1 << 20


def pieces(count: int, row_shape: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Cuts `count` rows into (start, stop) pairs of bounded size."""
    length = max(PIECE_ELEMENTS // max(math.prod(row_shape), 1), 1)
    return ((start, min(start + length, count)) for start in range(0, count, length))


def _ids(numbers: range) -> tf.Tensor:
    return tf.range(numbers.start, max(numbers.start, numbers.stop), numbers.step, dtype=tf.int64)


class ShardedArray:
    """Its values are undefined until they are written."""

    def __init__(
        self,
        name: str,
        partition: Partition,
        row_shape: Sequence[int],
        dtype: Any,
        replicas: Replicas,
        trainable: bool = False,
    ) -> None:
        self.partition = partition
        self.row_shape = tuple(row_shape)
        self.shape = (partition.rows, *self.row_shape)
        self.dtype = tf.as_dtype(dtype)
        self.replicas = replicas
        self.on_write: list[Callable[[], Any]] = []
        self.row_regularizer: Callable[[tf.Tensor], tf.Tensor] | None = None
        self.is_whole = partition.shards == 1 and not replicas.workers
        # Those of this process.
        self.shards = [
            Shard(
                self,
                i,
                self._allocate(name, i, trainable),
                name if self.is_whole else f"{name}_{i}",
            )
            for i in replicas.own_shards(partition.shards)
        ]
        self.path = self.shards[0].path if self.is_whole else self.shards[0].path.rpartition("_")[0]

    def _allocate(self, name: str, shard: int, trainable: bool) -> tf.Variable:
        """Asks for huge pages before anything touches the memory, when they are free."""
        shape = (len(self.partition.rows_of(shard)), *self.row_shape)
        if max(shape) > tf.int32.max:
            raise ValueError(
                f"A shard of '{name}' would have shape {shape}, but a dimension may be at most "
                f"{tf.int32.max}. Use more shards."
            )

        def make() -> tf.Variable:
            empty = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
            variable = tf.Variable(empty, trainable=trainable, name=name)
            library.use_huge_pages(variable)
            return variable

        return self.replicas.create(make, self.replicas.device_of(shard))

    def require_local(self, action: str, remedy: str) -> None:
        if self.replicas.workers:
            raise ValueError(
                f"'{self.path}' is sharded across workers, so {action} would hold only a part of "
                f"it. Call tf_sparse.{remedy} on every worker instead."
            )

    def fill(self, value: float) -> None:
        with tf.init_scope():
            for shard in self.shards:
                for start, stop in pieces(shard.shape[0], self.row_shape):
                    rows.write(
                        shard.variable, _ids(range(start, stop)), tf.constant(value, tf.float64)
                    )

    def locate(self, numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For rows of this process: each one's place in `shards`, and its number within that."""
        if self.is_whole:
            return tf.zeros_like(numbers, tf.int32), numbers
        shard, local = self.partition.locate(numbers)
        if self.replicas.workers:
            shard = tf.searchsorted([own.index for own in self.shards], shard)
        return shard, local

    def holds_any(self, numbers: range) -> bool:
        return any(self.partition.overlap(shard.index, numbers)[0] for shard in self.shards)

    def write_rows(self, numbers: range, values: Any) -> None:
        """Overwrites those of the rows that this process holds, in place to keep huge pages."""
        if not tf.is_tensor(values):
            values = np.asarray(values, self.dtype.as_numpy_dtype)
        for shard in self.shards:
            local, within = self.partition.overlap(shard.index, numbers)
            if local:
                own = values if len(local) == len(numbers) else values[within]
                rows.write(shard.variable, _ids(local), tf.convert_to_tensor(own))

    def check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self.shape:
            raise ValueError(
                f"'{self.path}' has shape {self.shape}, but the array to load into it has shape "
                f"{tuple(shape)}."
            )

    def write(self, source: Any) -> None:
        """Overwrites all rows from anything that can be sliced, such as a data set on disk."""
        self.check_shape(source.shape)
        for start, stop in pieces(self.partition.rows, self.row_shape):
            if self.holds_any(range(start, stop)):
                self.write_rows(range(start, stop), source[start:stop])
        self.written()

    def written(self) -> None:
        for listener in self.on_write:
            listener()

    def read(self) -> np.ndarray:
        self.require_local("a Keras file", "save_checkpoint")
        whole = np.empty(self.shape, self.dtype.as_numpy_dtype)
        for shard in self.shards:
            destination = whole[shard.held.start : shard.held.stop : shard.held.step]
            for start, stop in pieces(len(shard.held), self.row_shape):
                destination[start:stop] = shard.read(start, stop)
        return whole

    def as_tensor(self) -> tf.Tensor:
        self.require_local("a tf.train.Checkpoint", "save_checkpoint")
        parts = [shard.variable.read_value_no_copy() for shard in self.shards]
        if len(parts) == 1 or self.partition.boundaries is not None:
            return tf.concat(parts, 0)
        return tf.dynamic_stitch([tf.cast(_ids(s.held), tf.int32) for s in self.shards], parts)


class ShardValues(np.ndarray):
    """One shard's values, which remember whose they are: other rows may have the same shape."""

    held: range | None = None

    def __array_finalize__(self, original: Any) -> None:
        self.held = getattr(original, "held", None)

    def __reduce__(self) -> Any:
        return _shard_values, (np.asarray(self), self.held)


def _shard_values(values: np.ndarray, held: range | None) -> ShardValues:
    tagged = values.view(ShardValues)
    tagged.held = held
    return tagged


class Shard(VariableHooks):
    """One of a `ShardedArray`'s variables, as Keras and `tf.train.Checkpoint` see it."""

    # What every shard but the first puts in a checkpoint. No weight has this shape, so one that is
    # matched with it by mistake raises.
    _PLACEHOLDER_SHAPE: ClassVar = (0,) * 7

    def __init__(self, array: ShardedArray, index: int, variable: tf.Variable, name: str) -> None:
        self.array = array
        self.index = index
        self.variable = variable
        self.held = array.partition.rows_of(index)
        super().__init__(variable, name, variable.trainable)

    def read(self, start: int, stop: int) -> tf.Tensor:
        return rows.read(self.variable, _ids(range(start, stop)))

    @property
    def overwrite_with_gradient(self) -> bool:
        # Every optimizer asks this before it writes. A stock one would clip each shard by itself,
        # add up different shards across replicas, and save state that loads as other rows.
        ordinary = self.array.is_whole and not self.array.replicas.wraps_variables
        optimizer = None if ordinary else next(callers(keras.Optimizer), None)
        wrapper = hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")
        if optimizer and not wrapper and not getattr(optimizer, "trains_shards", False):
            raise ValueError(
                f"{type(optimizer).__name__} cannot train '{self.array.path}', which is sharded. "
                "Use tf_sparse.SparseAdam, SparseAdagrad or SparseSGD, for the whole model or "
                "through keras.optimizers.MultiOptimizer."
            )
        return False

    def numpy(self) -> np.ndarray:
        values = super().numpy()
        return values if self.array.is_whole else _shard_values(values, self.held)

    def check_exportable(self) -> None:
        self.array.require_local("this SavedModel", "export")

    def assign(self, value: Any) -> Any:
        held = getattr(value, "held", self.held if self.array.is_whole else None)
        if isinstance(value, np.ndarray) and held != self.held:
            source = "an array that does not say which it holds" if held is None else f"rows {held}"
            raise ValueError(
                f"'{self.path}' holds the rows {self.held} of its table, but was given {source}. "
                "`set_weights` takes what `get_weights` returned under the same sharding; "
                "otherwise use the layer's `get_table` and `set_table`."
            )
        return super().assign(value)

    def store(self, value: tf.Tensor) -> None:
        if tf.executing_eagerly():
            for start, stop in pieces(self.shape[0], self.array.row_shape):
                rows.write(self.variable, _ids(range(start, stop)), value[start:stop])
        else:
            self.variable.assign(value)
        self.array.written()

    def checkpoint_value(self) -> tf.Tensor:
        if self is self.array.shards[0]:
            return self.array.as_tensor()
        return tf.zeros(self._PLACEHOLDER_SHAPE, self.array.dtype)

    def restore_checkpoint_value(self, value: tf.Tensor) -> None:
        if self is self.array.shards[0]:
            self.array.write(
                value if tf.executing_eagerly() else tf.ensure_shape(value, self.array.shape)
            )
        elif not value.shape.is_compatible_with(self._PLACEHOLDER_SHAPE):
            raise ValueError(
                f"The checkpoint has a weight of shape {value.shape} in place of '{self.path}'. "
                "Restore it into a model with the number of shards that it was saved from."
            )


def shards_of(variable: Any) -> list[Any]:
    """All the shards that belong with this one, or an ordinary variable alone."""
    return variable.array.shards if isinstance(variable, Shard) else [variable]


def without_later_shards(variables: Sequence[Any]) -> list[Any]:
    """One variable for each array, whatever its sharding."""
    return [variable for variable in variables if shards_of(variable)[0] is variable]
