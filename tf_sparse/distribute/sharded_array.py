"""An array whose rows are spread over variables: a table, or optimizer state for one.

Whatever is stored is the whole array in row order, so that it loads under any partition.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_sparse.distribute.partition import Partition
from tf_sparse.keras_private import VariableHooks, calling_optimizers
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
        trainable: bool = False,
        device: str | None = None,
    ) -> None:
        self.partition = partition
        self.row_shape = tuple(row_shape)
        self.shape = (partition.rows, *self.row_shape)
        self.dtype = tf.as_dtype(dtype)
        self.device = device
        self.on_write: list[Callable[[], Any]] = []
        self.variables = [self._allocate(name, i, trainable) for i in range(partition.shards)]
        self.shards = [
            Shard(self, i, name if partition.shards == 1 else f"{name}_{i}", trainable)
            for i in range(partition.shards)
        ]
        self.path = self.shards[0].path.removesuffix("" if partition.shards == 1 else "_0")

    def _allocate(self, name: str, shard: int, trainable: bool) -> tf.Variable:
        """Asks for huge pages before anything touches the memory, when they are free."""
        shape = (len(self.partition.rows_of(shard)), *self.row_shape)
        if max(shape) > tf.int32.max:
            raise ValueError(
                f"A shard of '{name}' would have shape {shape}, but a dimension may be at most "
                f"{tf.int32.max}. Use more shards."
            )
        with tf.init_scope(), tf.device(self.device):
            empty = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
            variable = tf.Variable(empty, trainable=trainable, name=name)
            library.use_huge_pages(variable)
        return variable

    def fill(self, value: float) -> None:
        with tf.init_scope():
            for variable in self.variables:
                for start, stop in pieces(variable.shape[0], self.row_shape):
                    rows.write(variable, _ids(range(start, stop)), tf.constant(value, tf.float64))

    def write_rows(self, start: int, values: Any) -> None:
        """Overwrites consecutive rows in place, which keeps the huge pages."""
        if not tf.is_tensor(values):
            values = np.asarray(values, self.dtype.as_numpy_dtype)
        for shard in self.shards:
            local, within = self.partition.overlap(shard.index, start, start + values.shape[0])
            if local:
                own = values if len(local) == values.shape[0] else values[within]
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
            self.write_rows(start, source[start:stop])
        self.written()

    def written(self) -> None:
        for listener in self.on_write:
            listener()

    def read(self) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype.as_numpy_dtype)
        for shard in self.shards:
            held = self.partition.rows_of(shard.index)
            destination = whole[held.start : held.stop : held.step]
            for start, stop in pieces(len(held), self.row_shape):
                destination[start:stop] = rows.read(shard.variable, _ids(range(start, stop)))
        return whole

    def as_tensor(self) -> tf.Tensor:
        if self.partition.shards == 1:
            return self.variables[0].read_value_no_copy()
        if self.partition.boundaries is not None:
            return tf.concat([variable.read_value_no_copy() for variable in self.variables], 0)
        held = [tf.cast(_ids(self.partition.rows_of(s.index)), tf.int32) for s in self.shards]
        return tf.dynamic_stitch(held, [v.read_value_no_copy() for v in self.variables])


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

    def __init__(self, array: ShardedArray, index: int, name: str, trainable: bool) -> None:
        self.array = array
        self.index = index
        self.variable = array.variables[index]
        super().__init__(self.variable, name, trainable)

    @property
    def is_whole(self) -> bool:
        return self.array.partition.shards == 1

    @property
    def overwrite_with_gradient(self) -> bool:
        # Every optimizer asks this before it writes. A stock one would clip each shard by itself
        # and save state that loads as other rows under another partition.
        optimizer = None if self.is_whole else next(calling_optimizers(), None)
        wrapper = hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")
        if optimizer and not wrapper and not getattr(optimizer, "trains_shards", False):
            raise ValueError(
                f"{type(optimizer).__name__} cannot train '{self.array.path}', which has "
                f"{self.array.partition.shards} shards. Use tf_sparse.SparseAdam, SparseAdagrad or "
                "SparseSGD, for the whole model or through keras.optimizers.MultiOptimizer."
            )
        return False

    def numpy(self) -> np.ndarray:
        values = super().numpy()
        return values if self.is_whole else _shard_values(values, self._held)

    @property
    def _held(self) -> range:
        return self.array.partition.rows_of(self.index)

    def assign(self, value: Any) -> Any:
        held = getattr(value, "held", self._held if self.is_whole else None)
        if isinstance(value, np.ndarray) and held != self._held:
            source = "an array that does not say which it holds" if held is None else f"rows {held}"
            raise ValueError(
                f"'{self.path}' holds the rows {self._held} of its table, but was given {source}. "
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
        if self.index == 0:
            return self.array.as_tensor()
        return tf.zeros(self._PLACEHOLDER_SHAPE, self.array.dtype)

    def restore_checkpoint_value(self, value: tf.Tensor) -> None:
        if self.index == 0:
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
