"""The variables of a sharded array, as Keras and `tf.train.Checkpoint` see them.

What they store is the whole array in order of stack id, so that it loads under any partition.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, NoReturn, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import stores
from tf_sparse.compat.keras.hooks import VariableHooks
from tf_sparse.compat.tf import graphs, tapes
from tf_sparse.compat.tf.opaque import OpaqueVariable
from tf_sparse.ops import library
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.host import on_host
from tf_sparse.ops.rounding import is_half
from tf_sparse.ops.rows import Gradient
from tf_sparse.tables import given_rows, stock_training, turns, whole_arrays
from tf_sparse.tables.pieces import part_of, pieces
from tf_sparse.tables.shard_values import HeldIds, ShardValues
from tf_sparse.tables.span import RowSpan, give_variable_rows
from tf_sparse.tables.storage import Storage

# What an optimizer may be given to update.
Weight: TypeAlias = keras.Variable | tf.Variable

S = TypeVar("S", bound="Shard")

_WHOLE_MODEL = "tf_sparse.save_checkpoint and load_checkpoint"
_BY_KEY = (
    f"the layer's `keys`, `get_rows` and `set_rows`, or {_WHOLE_MODEL}, or to keep the best epoch "
    "tf_sparse.callbacks.ModelCheckpoint"
)


class Shard(VariableHooks):
    """One variable of a `Storage`. Make all of an array's at once, with `create_all`."""

    # What every shard but the first puts in a checkpoint. No weight has this shape, so one that is
    # matched with it by mistake raises.
    _PLACEHOLDER_SHAPE: ClassVar = (0,) * 7

    def __init__(self, array: Storage, index: int, group: Sequence["Shard"]) -> None:
        self.storage = array
        self.index = index
        self.learning_rate_scale = 1.0
        self.group = group  # all the array's shards in this process, this one among them
        self.variable = array.variables[index]
        by_table = {section.name: section.rows_of(index) for section in array.layout.sections}
        self.held_ids: HeldIds = by_table.get(None, by_table)
        name = array.name if array.is_one_variable else f"{array.name}_{index}"
        # What users get as `value`. A dynamic table's rows lie in places that say nothing of keys.
        self._shown = self.variable
        if array.keys:
            self._shown = OpaqueVariable(self.variable, partial(_refuse_access, array))
        super().__init__(self._shown, name, self.variable.trainable)

    @classmethod
    def create_all(cls: type[S], array: Storage) -> list[S]:
        group: list[S] = []
        group += [cls(array, index, group) for index in array.variables]
        array.path = group[0].path.removesuffix(group[0].name) + array.name
        return group

    @property
    def all_rows(self) -> RowSpan:
        """Those of the whole array, and not only of this shard."""
        return RowSpan(self.storage)

    @property
    def has_stand_in(self) -> bool:
        """Whether a tensor stands in for the variable, as during Keras's `stateless_call`."""
        return self.value is not self._shown

    @property
    def device(self) -> str:
        """`tf.nn.embedding_lookup_sparse` asks for it."""
        return self.variable.device

    @property
    def stays_off_the_gpu(self) -> bool:
        """Whether it is on the host, though stock ops on it would run on a GPU."""
        return library.sees_gpu() and not library.is_on_gpu(self.variable)

    @property
    def overwrite_with_gradient(self) -> bool:
        # Every optimizer asks this when it is built, and before it writes.
        scales_rate = self.learning_rate_scale != 1
        stock_training.admit_caller(self.storage, self.path, scales_rate, self.stays_off_the_gpu)
        return False

    def _beside(self) -> AbstractContextManager[None]:
        """Reading ends in an op on the default device, which would take a host table to a GPU."""
        return placed(self.variable.device)

    @property
    def _rows_are_ids(self) -> bool:
        array = self.storage
        return array.is_one_variable and len(array.layout.sections) == 1 and not array.keys

    def _require_ids(self, action: str) -> None:
        """Raises unless row i of the variable is that of id i."""
        self.storage.require_fixed(action, _BY_KEY)
        if not self._rows_are_ids:
            holds = "several tables" if self.storage.is_one_variable else "one shard"
            raise ValueError(
                f"'{self.path}' holds {holds}, so {action} would take other rows than those of "
                "the ids. Call the layer, or between steps use its `get_rows` and `get_table`. "
                "For logits, call `layer(hidden, reverse=True)` on a tf_sparse.DistEmbedding."
            )

    def __getitem__(self, index: Any) -> tf.Tensor:
        self._require_ids("indexing its variable")
        return super().__getitem__(index)

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """`tf.gather` and `keras.ops.take` call this if they can, and else copy the whole table."""
        self._require_ids("gathering from its variable")
        found = tf.gather(self.value, indices, name=name)

        def as_slices(upstream: tf.Tensor) -> tf.IndexedSlices:
            values = tf.reshape(upstream, [-1, *self.shape[1:]])
            ids = tf.cast(tf.reshape(indices, [-1]), tf.int64)
            return tf.IndexedSlices(values, ids, tf.constant(list(self.shape), tf.int64))

        return self._with_float32_gradient(found, as_slices)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        if self.storage.keys and call_stack.drawing_for_tensorboard():
            return whole_arrays.rows_to_draw(self.storage, self.index)
        if not self._rows_are_ids and (function := call_stack.function_that_picks_rows()):
            self._require_ids(f"`{function}` on its variable")
        return self._with_float32_gradient(super().__tf_tensor__(dtype, name), tf.identity)

    def _with_float32_gradient(
        self, read: tf.Tensor, backward: Callable[[tf.Tensor], Gradient]
    ) -> tf.Tensor:
        """A tape could not add a half-precision gradient to that of the layer's own lookups."""
        taped = tapes.tape_is_recording() and not graphs.in_control_flow()
        if not (is_half(read.dtype) and taped) or self.has_stand_in:
            return read
        return attach_gradient(
            [read],
            [self.variable.handle],
            lambda upstream: [backward(tf.cast(tf.convert_to_tensor(upstream[0]), tf.float32))],
        )[0]

    def __repr__(self) -> str:
        if not self.storage.keys:
            with self._beside():
                return super().__repr__()
        return f"<Variable path={self.path}, shape={self.shape}, dtype={self.dtype}, rows by key>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.storage.require_fixed("reading its variable", _BY_KEY)
        return np.asarray(self.numpy(), dtype)

    def numpy(self) -> np.ndarray:
        if self.storage.keys and call_stack.stock_optimizer_is_storing():
            return np.zeros(self._PLACEHOLDER_SHAPE, "float32")
        return whole_arrays.read_in_turn(self, Shard._read)

    def check_readable(self) -> None:
        self.storage.require_fixed("`get_weights` or `numpy`", _BY_KEY)
        if call_stack.writing_legacy_file():
            whole_arrays.check_fits_legacy_file(self.storage)

    def _read(self) -> np.ndarray:
        with self._beside():
            values = super().numpy()
        ordinary = self.storage.is_one_variable and isinstance(self.held_ids, range)
        return values if ordinary else ShardValues(values, self.held_ids)

    def check_exportable(self) -> None:
        self.storage.require_fixed("this SavedModel", "tf_sparse.export")
        self.storage.require_local("this SavedModel", "export")
        turns.require_whole([self.storage], "exported")

    def assign(self, value: Any) -> Any:
        """At the first shard that a `set_weights` comes to, this writes all of that call's."""
        if self.storage.keys and call_stack.stock_optimizer_is_storing():
            return None
        if not tf.executing_eagerly() or self.is_stateless:
            self._check_given(value)
            return super().assign(value)
        given = [pair for pair in call_stack.weights_being_set() if isinstance(pair[0], Shard)]
        if given and given[0][0] is not self:
            return value
        given = given or [(self, value)]
        for shard, values in given:
            shard._check_given(values)
        with whole_arrays.writing([shard for shard, _ in given]):
            for shard, values in given:
                shard._assign(values)
        return value

    def _check_given(self, value: Any) -> None:
        self.storage.require_fixed("`set_weights` or `assign`", _BY_KEY)
        unlabelled = self.held_ids if self.storage.is_one_variable else None
        given = value.held_ids if isinstance(value, Shard) else getattr(value, "held", unlabelled)
        if isinstance(value, np.ndarray | Shard) and given != self.held_ids:
            source = (
                "an array that does not say which it holds" if given is None else f"rows {given}"
            )
            raise ValueError(
                f"'{self.path}' holds the rows {self.held_ids} of its table, but was given "
                f"{source}. `set_weights` takes what `get_weights` returned under the same "
                "sharding; otherwise use the layer's `get_table` and `set_table`."
            )
        shape = value.shape if hasattr(value, "shape") else np.shape(value)
        if not self.shape.is_compatible_with(shape):
            raise ValueError(f"'{self.path}' has shape {self.shape}, but was given shape {shape}.")
        if isinstance(value, np.ndarray):
            self.all_rows.check_range(value)

    def _assign(self, value: Any) -> Any:
        with on_host():  # `store` moves it in pieces
            return super().assign(value)

    def assign_add(self, value: Any) -> Any:
        self._require_full_precision("assign_add")
        return super().assign_add(value)

    def assign_sub(self, value: Any) -> Any:
        self._require_full_precision("assign_sub")
        return super().assign_sub(value)

    def _require_full_precision(self, action: str) -> None:
        if is_half(self.storage.dtype):
            raise ValueError(
                f"'{self.path}' is {self.dtype}, so `{action}` would lose small updates. Apply "
                "them with tf_sparse.SparseSGD, which rounds stochastically."
            )

    def store(self, value: tf.Tensor) -> None:
        if tf.executing_eagerly():
            for piece in pieces(*self.shape):
                give_variable_rows(self.storage, self.variable, piece, part_of(value, piece))
        else:
            if not call_stack.optimizer_is_applying():  # whose work is given as a whole
                given_rows.note_shards(self.storage, [self.index])
                for follower in given_rows.of(self.storage).followers:
                    follower.start_from_changes(self.variable, None, value)
            self.variable.assign(value)
        self.storage.notify_written()

    def checkpoint_value(self) -> tf.Tensor:
        self.storage.require_fixed("a tf.train.Checkpoint", _WHOLE_MODEL)
        with turns.between_steps([self.storage]):
            turns.require_whole([self.storage], "saved")
            # A SavedModel is loaded into plain variables, one for each shard.
            if call_stack.exporting():
                return self.variable.read_value_no_copy()
            if self is self.group[0]:
                return whole_arrays.stitched(self.storage)
        return tf.zeros(self._PLACEHOLDER_SHAPE, self.storage.dtype)

    def checkpoint_label(self) -> str | None:
        sections = self.storage.layout.sections
        if len(sections) == 1 or self is not self.group[0]:
            return None
        return json.dumps({section.name: section.partition.rows for section in sections})

    def restore_checkpoint_value(self, value: tf.Tensor, label: tf.Tensor | None) -> None:
        self.storage.require_fixed("a tf.train.Checkpoint", _WHOLE_MODEL)
        if call_stack.exporting():
            self.variable.assign(value)
            return
        if tf.executing_eagerly() and label is not None and label != self.checkpoint_label():
            raise ValueError(
                f"The checkpoint has other tables in place of '{self.storage.path}': "
                f"{label.numpy().decode()}, not {self.checkpoint_label()}."
            )
        if self is self.group[0]:
            whole_arrays.restore(self.storage, value, stores.restore_number(self))
        elif not value.shape.is_compatible_with(self._PLACEHOLDER_SHAPE):
            raise ValueError(
                f"The checkpoint has a weight of shape {value.shape} in place of '{self.path}'. "
                "Restore it into a model with the number of shards that it was saved from."
            )


def _refuse_access(array: Storage) -> NoReturn:
    array.require_fixed("reading or writing its variable", _BY_KEY)
    raise AssertionError("Only a dynamic table's variable is opaque.")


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
        return weight.storage.path
    return weight.path if isinstance(weight, keras.Variable) else weight.name.split(":")[0]
