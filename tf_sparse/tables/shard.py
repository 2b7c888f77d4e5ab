"""The Keras variable that stands for one shard of a storage, and the array that it reads as."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras.hooks import VariableHooks
from tf_sparse.compat.tf.variables import OpaqueVariable
from tf_sparse.ops import library, rows
from tf_sparse.ops.host import placed
from tf_sparse.tables import stock_training, trainers, turns
from tf_sparse.tables.owners import MayBeOwned
from tf_sparse.tables.storage import Storage, Use

if TYPE_CHECKING:
    from tf_sparse.tables.stack import Stack

# What an optimizer may be given to update.
Weight: TypeAlias = keras.Variable | tf.Variable
# The shape of what a file holds for a shard whose rows are elsewhere. No weight has this shape, so
# one that is matched with it by mistake raises.
PLACEHOLDER_SHAPE = (0,) * 7


# The ids that a shard holds: a range, or for a collection one for each table's name.
HeldIds: TypeAlias = range | dict[str | None, range]


class ShardValues(np.ndarray):
    """A NumPy array of one shard's rows, which remembers the ids that they belong to.

    A sharded layer's `get_weights` returns these. Its `set_weights` compares their ids with those
    of its own shards, because other rows may have the same shape.

    Args:
        values: The rows.
        held: Their ids: a range, or for a collection a dict with a range for each table's name. It
            is kept as an attribute.

    Example:
        >>> import tf_sparse
        >>> layer = tf_sparse.DistEmbedding(10, 4, num_shards=2)
        >>> layer.build()
        >>> [list(values.held) for values in layer.get_weights()]
        [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    """

    held: HeldIds | None

    def __new__(cls, values: np.ndarray, held: HeldIds | None) -> Self:
        labelled = values.view(cls)
        labelled.held = held
        return labelled

    def __array_finalize__(self, original: Any) -> None:
        self.held = getattr(original, "held", None)

    def __reduce__(self) -> Any:
        return ShardValues, (np.asarray(self), self.held)


class Shard(VariableHooks, MayBeOwned):
    """A weight that tapes and optimizers accept, but that refuses to be read or written.

    That is the safe default, since a row's place need say nothing about its id. fixed/shard.py has
    a subclass that acts as an ordinary variable.
    """

    def __init__(self, storage: Storage, index: int, group: Sequence["Shard"]) -> None:
        self.storage, self.index, self.variable = storage, index, storage.variables[index]
        self.group = group  # all the storage's shards in this process, this one among them
        self.stack: Stack | None = None  # unless this is optimizer state
        self.learning_rate_scale = 1.0
        by_table = {section.name: section.rows_of(index) for section in storage.layout.sections}
        self.held_ids: HeldIds = by_table.get(None, by_table)
        self.shown = self._variable_to_show()
        name = storage.name if storage.is_one_variable else f"{storage.name}_{index}"
        super().__init__(self.shown, name, self.variable.trainable)

    def _variable_to_show(self) -> tf.Variable:
        """Returns what users get as `value`."""
        refuse = partial(_refuse, self.storage, Use.VARIABLES)
        return OpaqueVariable(self.variable, refuse, self._admit_new_caller)

    def _admit_new_caller(self) -> None:
        """Admits or refuses a stock optimizer that is being built for its first step.

        One without state would not ask `overwrite_with_gradient` until Keras's loss scaling has
        failed on a gradient that has no dense shape.
        """
        caller = trainers.stock_caller()
        if caller and not caller.built and call_stack.optimizer_is_applying():
            _ = self.overwrite_with_gradient

    @property
    def has_stand_in(self) -> bool:
        """Whether a tensor stands in for the variable, as during Keras's `stateless_call`."""
        return self.value is not self.shown

    @property
    def device(self) -> str:
        """The variable's device, which `tf.nn.embedding_lookup_sparse` asks for."""
        return self.variable.device

    @property
    def stays_off_the_gpu(self) -> bool:
        """Whether it is on the host, though stock ops on it would run on a GPU."""
        return library.sees_gpu() and not library.is_on_gpu(self.variable)

    @property
    def overwrite_with_gradient(self) -> bool:
        """Every optimizer asks this before it writes, so here a stock one can be refused."""
        if self.owner:
            return super().overwrite_with_gradient
        scales_rate = self.learning_rate_scale != 1
        stock_training.admit_caller(self.storage, self.path, scales_rate, self.stays_off_the_gpu)
        return False

    def __repr__(self) -> str:
        return f"<Variable path={self.path}, shape={self.shape}, dtype={self.dtype}, rows by key>"

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        """Gives Keras's TensorBoard callback the rows that are in use, and refuses anyone else."""
        if not call_stack.drawing_for_tensorboard():
            return super().__tf_tensor__(dtype, name)
        in_use = self.storage.rows_in_use(self.index)
        with turns.between_steps([self.storage]), placed(self.device):
            values = rows.read(self.variable, in_use() if in_use else None)
        is_blank = values.shape[0] == 0 and call_stack.drawing_an_image()
        return tf.zeros([1, *self.storage.row_shape]) if is_blank else values

    def numpy(self) -> np.ndarray:
        """Refuses, except that a wrapping optimizer gets a placeholder: ours stores itself."""
        if not call_stack.stock_optimizer_is_storing():
            self.check_readable()
        return np.zeros(PLACEHOLDER_SHAPE, "float32")

    def assign(self, value: Any) -> Any:
        """Refuses, except that it ignores the placeholder of `numpy`, and hands on a gradient."""
        if not (self.hands_on_gradient() or call_stack.stock_optimizer_is_storing()):
            self.check_assignable(value)

    def check_readable(self) -> None:
        _refuse(self.storage, Use.VARIABLES, "`get_weights` or `numpy`")

    def check_assignable(self, value: Any) -> None:
        _refuse(self.storage, Use.VARIABLES, "`set_weights` or `assign`")

    def check_exportable(self) -> None:
        _refuse(self.storage, Use.SAVED_MODEL)

    def checkpoint_value(self) -> tf.Tensor:
        _refuse(self.storage, Use.TF_CHECKPOINT)

    def restore_checkpoint_value(self, value: tf.Tensor, label: tf.Tensor | None) -> None:
        _refuse(self.storage, Use.TF_CHECKPOINT)


def _refuse(storage: Storage, use: Use, action: str | None = None) -> NoReturn:
    storage.require(use, action=action)
    raise AssertionError(f"A storage whose shards are opaque must refuse {use}.")


def create_shards(storage: Storage) -> list[Shard]:
    """Returns a Keras variable for each local shard, and gives the storage their path."""
    group: list[Shard] = []
    group += [storage.shard_class(storage, index, group) for index in storage.variables]
    storage.path = group[0].path.removesuffix(group[0].name) + storage.name
    return group


def shards_of(weight: Weight) -> Sequence[Weight]:
    """Returns all the shards that belong with this one, or an ordinary variable alone."""
    return weight.group if isinstance(weight, Shard) else [weight]


def stack_of(weight: Weight | None) -> "Stack | None":
    return weight.stack if isinstance(weight, Shard) else None


def without_later_shards(weights: Sequence[Weight]) -> list[Weight]:
    """Leaves one variable for each storage, whatever its sharding."""
    return [weight for weight in weights if shards_of(weight)[0] is weight]


def backing(weight: Weight) -> tf.Variable:
    """Returns the TensorFlow variable behind a Keras variable. A strategy may have wrapped it."""
    if isinstance(weight, Shard):
        return weight.variable
    return weight.value if isinstance(weight, keras.Variable) else weight


def name_of(weight: Weight) -> str:
    """Returns the weight's name for messages, which is the same for all shards of a storage."""
    if isinstance(weight, Shard):
        return weight.storage.path
    return weight.path if isinstance(weight, keras.Variable) else weight.name.split(":")[0]
