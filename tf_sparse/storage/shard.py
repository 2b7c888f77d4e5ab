"""The variables of a sharded array, as Keras and `tf.train.Checkpoint` see them.

What they store is the whole array in order of stack id, so that it loads under any partition.
"""

import json
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.internals import call_stack, graphs
from tf_sparse.internals.hooks import VariableHooks
from tf_sparse.ops import library
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.host import on_host
from tf_sparse.ops.rounding import is_half
from tf_sparse.ops.rows import Gradient
from tf_sparse.storage.devices import placed
from tf_sparse.storage.row_span import RowSpan, as_tensor, part_of, pieces, write_variable_rows
from tf_sparse.storage.sharded_array import ShardedArray

# What an optimizer may be given to update.
Weight: TypeAlias = keras.Variable | tf.Variable
# The ids that a shard holds: a range, or for a collection one for each table's name.
HeldIds: TypeAlias = range | dict[str | None, range]

S = TypeVar("S", bound="Shard")

_WHOLE_MODEL = "tf_sparse.save_checkpoint and load_checkpoint"
_BY_KEY = (
    f"the layer's `keys`, `get_rows` and `set_rows`, or {_WHOLE_MODEL}, or to keep the best epoch "
    "tf_sparse.callbacks.ModelCheckpoint"
)


class ShardValues(np.ndarray):
    """One shard's values, which remember their ids: other rows may have the same shape."""

    held: HeldIds | None = None

    def __array_finalize__(self, original: Any) -> None:
        self.held = getattr(original, "held", None)

    def __reduce__(self) -> Any:
        return shard_values, (np.asarray(self), self.held)


def shard_values(values: np.ndarray, held: HeldIds | None) -> ShardValues:
    """Pickles name this function, so it must stay importable from here."""
    tagged = values.view(ShardValues)
    tagged.held = held
    return tagged


class Shard(VariableHooks):
    """One variable of a `ShardedArray`. Make all of an array's at once, with `create_all`."""

    # What every shard but the first puts in a checkpoint. No weight has this shape, so one that is
    # matched with it by mistake raises.
    _PLACEHOLDER_SHAPE: ClassVar = (0,) * 7

    def __init__(self, array: ShardedArray, index: int, group: Sequence["Shard"]) -> None:
        self.array = array
        self.index = index
        self.learning_rate_scale = 1.0
        self.group = group  # all the array's shards in this process, this one among them
        self.variable = array.variables[index]
        by_table = {section.name: section.rows_of(index) for section in array.layout.sections}
        self.held_ids: HeldIds = by_table.get(None, by_table)
        name = array.name if array.is_one_variable else f"{array.name}_{index}"
        super().__init__(self.variable, name, self.variable.trainable)

    @classmethod
    def create_all(cls: type[S], array: ShardedArray) -> list[S]:
        group: list[S] = []
        group += [cls(array, index, group) for index in array.variables]
        array.path = group[0].path.removesuffix(group[0].name) + array.name
        return group

    @property
    def all_rows(self) -> RowSpan:
        """Those of the whole array, and not only of this shard."""
        return RowSpan(self.array)

    @property
    def has_stand_in(self) -> bool:
        """Whether a tensor stands in for the variable, as during Keras's `stateless_call`."""
        return self.value is not self.variable

    @property
    def stays_off_the_gpu(self) -> bool:
        """Whether it is on the host, though stock ops on it would run on a GPU."""
        return library.sees_gpu() and not library.is_on_gpu(self.variable)

    @property
    def overwrite_with_gradient(self) -> bool:
        # Every optimizer asks this before it writes. A stock one would clip each shard by itself,
        # add up different shards across replicas, and save state that loads as other rows.
        array = self.array
        optimizer = next(call_stack.calling_optimizers(), None)
        wrapper = hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")
        if optimizer is None or wrapper or getattr(optimizer, "trains_shards", False):
            return False
        obstacles = {
            "is a dynamic table": array.keys,
            "is sharded": not array.is_one_variable or array.devices.beside_distributed_variables,
            "has a `learning_rate_scale`": self.learning_rate_scale != 1,
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise ValueError(
                f"{type(optimizer).__name__} cannot train '{array.path}', which {obstacle}. "
                "Use tf_sparse.SparseAdam, SparseAdagrad, SparseFtrl or SparseSGD, for the whole "
                "model or through keras.optimizers.MultiOptimizer."
            )
        if optimizer not in array.stock_optimizers and self.stays_off_the_gpu:
            warnings.warn(
                f"'{array.path}' is on the host, but {type(optimizer).__name__} keeps its state on "
                "the GPU and moves the whole table at every step. Use an optimizer of tf_sparse.",
                stacklevel=2,
            )
        array.stock_optimizers.add(optimizer)
        return False

    def _beside(self) -> AbstractContextManager[None]:
        """Reading ends in an op on the default device, which would take a host table to a GPU."""
        return placed(self.variable.device)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """`tf.gather` and `keras.ops.take` call this if they can, and else copy the whole table."""
        self.array.require_fixed("gathering from its variable", _BY_KEY)
        found = tf.gather(self.value, indices, name=name)

        def as_slices(upstream: tf.Tensor) -> tf.IndexedSlices:
            values = tf.reshape(upstream, [-1, *self.shape[1:]])
            ids = tf.cast(tf.reshape(indices, [-1]), tf.int64)
            return tf.IndexedSlices(values, ids, tf.constant(list(self.shape), tf.int64))

        return self._with_float32_gradient(found, as_slices)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return self._with_float32_gradient(super().__tf_tensor__(dtype, name), tf.identity)

    def _with_float32_gradient(
        self, read: tf.Tensor, backward: Callable[[tf.Tensor], Gradient]
    ) -> tf.Tensor:
        """A tape could not add a half-precision gradient to that of the layer's own lookups."""
        taped = graphs.tape_is_recording() and not graphs.in_control_flow()
        if not (is_half(read.dtype) and taped and self.value is self.variable):
            return read
        return attach_gradient(
            [read],
            [self.variable.handle],
            lambda upstream: [backward(tf.cast(tf.convert_to_tensor(upstream[0]), tf.float32))],
        )[0]

    def __repr__(self) -> str:
        if not self.array.keys:
            with self._beside():
                return super().__repr__()
        return f"<Variable path={self.path}, shape={self.shape}, dtype={self.dtype}, rows by key>"

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        self.array.require_fixed("reading its variable", _BY_KEY)
        with self._beside():
            return super().__array__(*args, **kwargs)

    def numpy(self) -> np.ndarray:
        if self.array.keys and call_stack.stock_optimizer_is_storing():
            return np.zeros(self._PLACEHOLDER_SHAPE, "float32")
        self.array.require_fixed("`get_weights` or `numpy`", _BY_KEY)
        with self._beside():
            values = super().numpy()
        ordinary = self.array.is_one_variable and isinstance(self.held_ids, range)
        return values if ordinary else shard_values(values, self.held_ids)

    def check_exportable(self) -> None:
        self.array.require_fixed("this SavedModel", "tf_sparse.export")
        self.array.require_local("this SavedModel", "export")

    def assign(self, value: Any) -> Any:
        if self.array.keys and call_stack.stock_optimizer_is_storing():
            return None
        self.array.require_fixed("`set_weights` or `assign`", _BY_KEY)
        given = getattr(value, "held", self.held_ids if self.array.is_one_variable else None)
        if isinstance(value, np.ndarray) and given != self.held_ids:
            source = (
                "an array that does not say which it holds" if given is None else f"rows {given}"
            )
            raise ValueError(
                f"'{self.path}' holds the rows {self.held_ids} of its table, but was given "
                f"{source}. `set_weights` takes what `get_weights` returned under the same "
                "sharding; otherwise use the layer's `get_table` and `set_table`."
            )
        with on_host(tf.executing_eagerly()):  # `store` moves it in pieces
            return super().assign(value)

    def store(self, value: tf.Tensor) -> None:
        if tf.executing_eagerly():
            for piece in pieces(*self.shape):
                write_variable_rows(self.variable, piece, part_of(value, piece))
        else:
            self.variable.assign(value)
        self.array.notify_written()

    def checkpoint_value(self) -> tf.Tensor:
        self.array.require_fixed("a tf.train.Checkpoint", _WHOLE_MODEL)
        # A SavedModel is loaded into plain variables, one for each shard.
        if call_stack.exporting():
            return self.variable.read_value_no_copy()
        if self is self.group[0]:
            return _stitched(self.array)
        return tf.zeros(self._PLACEHOLDER_SHAPE, self.array.dtype)

    def checkpoint_label(self) -> str | None:
        sections = self.array.layout.sections
        if len(sections) == 1 or self is not self.group[0]:
            return None
        return json.dumps({section.name: section.partition.rows for section in sections})

    def restore_checkpoint_value(self, value: tf.Tensor, label: tf.Tensor | None) -> None:
        self.array.require_fixed("a tf.train.Checkpoint", _WHOLE_MODEL)
        if call_stack.exporting():
            self.variable.assign(value)
            return
        if tf.executing_eagerly() and label is not None and label != self.checkpoint_label():
            raise ValueError(
                f"The checkpoint has other tables in place of '{self.array.path}': "
                f"{label.numpy().decode()}, not {self.checkpoint_label()}."
            )
        if self is self.group[0]:
            self.all_rows.write(
                value if tf.executing_eagerly() else tf.ensure_shape(value, self.array.shape)
            )
        elif not value.shape.is_compatible_with(self._PLACEHOLDER_SHAPE):
            raise ValueError(
                f"The checkpoint has a weight of shape {value.shape} in place of '{self.path}'. "
                "Restore it into a model with the number of shards that it was saved from."
            )


def _stitched(array: ShardedArray) -> tf.Tensor:
    """The whole array, in order of stack id."""
    array.require_local("a tf.train.Checkpoint", "save_checkpoint")
    parts = [variable.read_value_no_copy() for variable in array.variables.values()]
    if len(parts) == 1:
        return parts[0]
    runs = [(part, run) for i, part in enumerate(parts) for run in array.layout.runs(i) if run.rows]
    return tf.dynamic_stitch(
        [tf.cast(as_tensor(run.rows), tf.int32) for _, run in runs],
        [part[run.start : run.start + len(run.rows)] for part, run in runs],
    )


def shards_of(weight: Weight) -> Sequence[Weight]:
    """Returns all the shards that belong with this one, or an ordinary variable alone."""
    return weight.group if isinstance(weight, Shard) else [weight]


def without_later_shards(weights: Sequence[Weight]) -> list[Weight]:
    """Leaves one variable for each array, whatever its sharding."""
    return [weight for weight in weights if shards_of(weight)[0] is weight]


def backing(weight: Weight) -> tf.Variable:
    """Returns the TensorFlow variable behind a Keras variable. A strategy may have wrapped it."""
    if isinstance(weight, Shard):
        return weight.variable
    return weight.value if isinstance(weight, keras.Variable) else weight


def name_of(weight: Weight) -> str:
    """All the shards of an array go by one name."""
    if isinstance(weight, Shard):
        return weight.array.path
    return weight.path if isinstance(weight, keras.Variable) else weight.name.split(":")[0]
