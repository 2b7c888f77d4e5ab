"""An array whose rows are spread over variables: a stack of tables, or its optimizer state.

Whatever is stored is the whole array in row order, so that it loads under any partition.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.distribute.layout import Layout
from tf_sparse.distribute.replicas import Replicas
from tf_sparse.distribute.window import Window, as_ids, pieces
from tf_sparse.distribute.wire import Wire
from tf_sparse.keras_private import VariableHooks, callers
from tf_sparse.ops import library, rows


class ShardedArray(Window):
    """Its values are undefined until they are written."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        row_shape: Sequence[int],
        dtype: Any,
        replicas: Replicas,
        trainable: bool = False,
    ) -> None:
        self.layout = layout
        self.row_shape = tuple(row_shape)
        self.dtype = tf.as_dtype(dtype)
        self.replicas = replicas
        self.on_write: list[Callable[[], Any]] = []
        self.row_regularizer: Callable[[tf.Tensor], tf.Tensor] | None = None
        self.wire = Wire()
        self.is_whole = layout.shards == 1 and not replicas.workers
        # Those of this process.
        self.shards = [
            Shard(
                self,
                i,
                self._allocate(name, i, trainable),
                name if self.is_whole else f"{name}_{i}",
            )
            for i in replicas.own_shards(layout.shards)
        ]
        path = self.shards[0].path if self.is_whole else self.shards[0].path.rpartition("_")[0]
        super().__init__(self, 0, layout.rows, path)
        self.tables = [
            Window(
                self,
                first,
                section.partition.rows,
                f"{path}/{section.name}" if section.name else path,
            )
            for section, first in zip(layout.sections, layout.starts, strict=False)
        ]

    def _allocate(self, name: str, shard: int, trainable: bool) -> tf.Variable:
        """Asks for huge pages before anything touches the memory, when they are free."""
        shape = (self.layout.size_of(shard), *self.row_shape)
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

    def nearest_shard(self) -> "Shard":
        """The first on the calling replica's device, if it has any."""
        context = tf.distribute.get_replica_context()
        replica = tf.get_static_value(context.replica_id_in_sync_group) if context else 0
        return self.shards[int(replica or 0) % len(self.replicas.devices) % len(self.shards)]

    def owner_of(self, numbers: tf.Tensor) -> tf.Tensor:
        """The worker to ask for each row."""
        return self.replicas.worker_of(self.layout.locate(numbers, self.shards[0].index)[0])

    def locate(
        self, numbers: tf.Tensor, present: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """For rows of this process: each one's place in `shards`, and its number within that.

        A row that is not `present` gets the place after the last.
        """
        if self.is_whole:
            place, local = tf.zeros_like(numbers, tf.int32), numbers
        else:
            place, local = self.layout.locate(numbers, self.nearest_shard().index)
        if self.replicas.workers:
            place = tf.searchsorted([own.index for own in self.shards], place)
        return place if present is None else tf.where(present, place, len(self.shards)), local

    def written(self) -> None:
        for listener in self.on_write:
            listener()

    def as_tensor(self) -> tf.Tensor:
        self.require_local("a tf.train.Checkpoint", "save_checkpoint")
        parts = [shard.variable.read_value_no_copy() for shard in self.shards]
        if len(parts) == 1:
            return parts[0]
        held = [(p, run) for i, p in enumerate(parts) for run in self.layout.runs(i) if run.rows]
        return tf.dynamic_stitch(
            [tf.cast(as_ids(run.rows), tf.int32) for _, run in held],
            [part[run.start : run.start + len(run.rows)] for part, run in held],
        )


class ShardValues(np.ndarray):
    """One shard's values, which remember whose they are: other rows may have the same shape."""

    held: Any = None

    def __array_finalize__(self, original: Any) -> None:
        self.held = getattr(original, "held", None)

    def __reduce__(self) -> Any:
        return _shard_values, (np.asarray(self), self.held)


def _shard_values(values: np.ndarray, held: Any) -> ShardValues:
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
        own = {section.name: section.rows_of(index) for section in array.layout.sections}
        self.held = own.get(None, own)  # a range, or one for each table of a collection
        super().__init__(variable, name, variable.trainable)

    def read(self, start: int, stop: int) -> tf.Tensor:
        return rows.read(self.variable, as_ids(range(start, stop)))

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
        return (
            values
            if self.array.is_whole and isinstance(self.held, range)
            else _shard_values(values, self.held)
        )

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
                rows.write(self.variable, as_ids(range(start, stop)), value[start:stop])
        else:
            self.variable.assign(value)
        self.array.written()

    def checkpoint_value(self) -> tf.Tensor:
        if self is self.array.shards[0]:
            return self.array.as_tensor()
        return tf.zeros(self._PLACEHOLDER_SHAPE, self.array.dtype)

    def checkpoint_label(self) -> str | None:
        sections = self.array.layout.sections
        if len(sections) == 1 or self is not self.array.shards[0]:
            return None
        return json.dumps({section.name: section.partition.rows for section in sections})

    def restore_checkpoint_value(self, value: tf.Tensor, label: tf.Tensor | None) -> None:
        if tf.executing_eagerly() and label is not None and label != self.checkpoint_label():
            raise ValueError(
                f"The checkpoint has other tables in place of '{self.array.path}': "
                f"{label.numpy().decode()}, not {self.checkpoint_label()}."
            )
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
