"""The shard of a fixed table, which acts as an ordinary Keras variable wherever that is safe."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras.hooks import VariableHooks
from tf_sparse.compat.tf import graphs, tapes
from tf_sparse.ops.autodiff import attach_gradient
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.rows import Gradient, is_half
from tf_sparse.tables import given_rows, turns
from tf_sparse.tables.fixed import tf_checkpoint
from tf_sparse.tables.pieces import part_of, pieces
from tf_sparse.tables.shard import Shard, ShardValues
from tf_sparse.tables.storage import Storage

_NOT_LEGACY = "Save to a name that ends in .keras, or with `save_weights` in .weights.h5."

# A call of `get_weights`, and by their variables' `id` the values that it has yet to ask for.
_read_ahead: contextvars.ContextVar[tuple[object, dict[int, np.ndarray]] | None] = (
    contextvars.ContextVar("read_ahead", default=None)
)


class FixedShard(Shard):
    """A shard that can be read and written, but refuses whatever would take its rows for ids."""

    def _variable_to_show(self) -> tf.Variable:
        return self.variable

    def __repr__(self) -> str:
        with placed(self.device):  # or reading would take a host table to a GPU
            return VariableHooks.__repr__(self)

    # As a tensor.

    @property
    def _rows_are_ids(self) -> bool:
        return self.storage.is_one_variable and len(self.storage.layout.sections) == 1

    def _require_ids(self, action: str) -> None:
        """Raises unless row i of the variable is that of id i."""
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
        """Gathers rows for `tf.gather` and `keras.ops.take`, which would else copy the table."""
        self._require_ids("gathering from its variable")
        found = tf.gather(self.value, indices, name=name)

        def as_slices(upstream: tf.Tensor) -> tf.IndexedSlices:
            values = tf.reshape(upstream, [-1, *self.shape[1:]])
            ids = tf.cast(tf.reshape(indices, [-1]), tf.int64)
            return tf.IndexedSlices(values, ids, tf.constant(list(self.shape), tf.int64))

        return self._with_float32_gradient(found, as_slices)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        if not self._rows_are_ids and (function := call_stack.function_that_picks_rows()):
            self._require_ids(f"`{function}` on its variable")
        read = VariableHooks.__tf_tensor__(self, dtype, name)
        return self._with_float32_gradient(read, tf.identity)

    def _with_float32_gradient(
        self, read: tf.Tensor, backward: Callable[[tf.Tensor], Gradient]
    ) -> tf.Tensor:
        """Gives a half-precision read a float32 gradient, which a tape can add to our lookups'."""
        taped = tapes.tape_is_recording() and not graphs.in_control_flow()
        if not (is_half(read.dtype) and taped) or self.has_stand_in:
            return read
        return attach_gradient(
            [read],
            [self.variable.handle],
            lambda upstream: [backward(tf.cast(tf.convert_to_tensor(upstream[0]), tf.float32))],
        )[0]

    # As an array.

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def numpy(self) -> np.ndarray:
        return _read_in_turn(self)

    def check_readable(self) -> None:
        """Refuses a legacy file, which would hold a shard without its ids, or bfloat16 as bytes."""
        storage = self.storage
        if self.owner and call_stack.writing_legacy_file():
            raise ValueError(
                f"'{storage.path}' has its own optimizer, whose state a legacy .h5 file would "
                f"lack. {_NOT_LEGACY}"
            )
        is_plain = storage.is_one_variable and storage.dtype != tf.bfloat16
        if not is_plain and call_stack.writing_legacy_file():
            obstacle = "bfloat16" if storage.is_one_variable else "sharded"
            raise ValueError(
                f"'{storage.path}' is {obstacle}, so a legacy .h5 file could not be loaded again. "
                + _NOT_LEGACY
            )

    def _read(self) -> np.ndarray:
        with placed(self.device):
            values = VariableHooks.numpy(self)
        is_ordinary = self.storage.is_one_variable and isinstance(self.held_ids, range)
        return values if is_ordinary else ShardValues(values, self.held_ids)

    def assign(self, value: Any) -> Any:
        """Overwrites the shard. The first that a `set_weights` comes to writes them all."""
        if self.hands_on_gradient():
            return value
        if not tf.executing_eagerly() or self.is_stateless:
            self.check_assignable(value)
            return VariableHooks.assign(self, value)
        given = [pair for pair in call_stack.weights_being_set() if isinstance(pair[0], Shard)]
        if given and given[0][0] is not self:
            return value
        given = given or [(self, value)]
        for shard, values in given:
            shard.check_assignable(values)
        with _writing([shard for shard, _ in given]), on_host():  # `store` moves the pieces
            for shard, values in given:
                VariableHooks.assign(shard, values)
        return value

    def check_assignable(self, value: Any) -> None:
        """Raises if the value has another shape, or says that it holds the rows of other ids."""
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
            self.storage.span(0).check_range(value, of_stack=True)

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
        """Writes what was assigned, and tells the optimizers' state that those rows were given."""
        if tf.executing_eagerly():
            for piece in pieces(*self.shape):
                given_rows.write(self.storage, self.variable, piece, part_of(value, piece))
        else:
            if not call_stack.optimizer_is_applying():  # whose work is given as a whole
                given_rows.note_shards(self.storage, [self.index])
                for follower in given_rows.of(self.storage).followers:
                    follower.start_from_changes(self.variable, None, value)
            self.variable.assign(value)
        self.storage.notify_written()

    # In TensorFlow's files.

    def check_exportable(self) -> None:
        self.storage.require_local("this SavedModel", "export")
        turns.require_whole([self.storage], "exported")

    checkpoint_value = tf_checkpoint.value_of
    checkpoint_label = tf_checkpoint.label_of
    restore_checkpoint_value = tf_checkpoint.restore


def _read_in_turn(shard: FixedShard) -> np.ndarray:
    """Reads a shard between two steps. All those of one `get_weights` are read between the same."""
    call, layer = call_stack.running_get_weights() or (None, None)
    earlier, values = _read_ahead.get() or (None, {})
    if call is not earlier or id(shard) not in values:
        weights = [] if layer is None else layer.weights
        shards = [shard, *(w for w in weights if isinstance(w, Shard) and w is not shard)]
        for each in shards:  # or a later refusal would leave the others' copies behind
            each.check_readable()
        storages = list(dict.fromkeys(each.storage for each in shards))
        with turns.between_steps(storages):
            turns.require_whole(storages, "read")
            values = {id(each): each._read() for each in shards if isinstance(each, FixedShard)}
    found = values.pop(id(shard))
    _read_ahead.set((call, values) if values else None)
    return found


@contextlib.contextmanager
def _writing(shards: Sequence[Shard]) -> Iterator[None]:
    """Takes the turn for a block that overwrites these shards, and records their rows as given."""
    written: dict[Storage, set[int]] = {}
    for shard in shards:
        written.setdefault(shard.storage, set()).add(shard.index)
    replaced = [storage for storage in written if len(written[storage]) == len(storage.variables)]
    with turns.between_steps(list(written)), turns.rewriting(replaced, "set_weights"):
        for storage in written:
            for follower in given_rows.of(storage).followers:
                for table_index in range(len(storage.layout.sections)):
                    follower.before_rows_change(table_index, None)
        yield
        for storage, indices in written.items():
            given_rows.note_shards(storage, indices)
