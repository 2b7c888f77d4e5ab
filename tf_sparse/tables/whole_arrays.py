"""Keeps arrays whole while Keras or TensorFlow reads or writes their variables one at a time."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.compat import call_stack
from tf_sparse.ops import rows
from tf_sparse.tables import given_rows, turns
from tf_sparse.tables.pieces import as_tensor
from tf_sparse.tables.span import RowSpan
from tf_sparse.tables.storage import Storage


class Part(Protocol):
    """One variable of an array."""

    storage: Storage
    index: int

    def check_readable(self) -> None: ...


P = TypeVar("P", bound=Part)

# A call of `get_weights`, and by their variables' `id` the values that it has yet to ask for.
_read_ahead: contextvars.ContextVar[tuple[object, dict[int, np.ndarray]] | None] = (
    contextvars.ContextVar("read_ahead", default=None)
)


def read_in_turn(shard: P, read: Callable[[P], np.ndarray]) -> np.ndarray:
    """Reads between two steps. All the shards of one `get_weights` are read between the same."""
    call, layer = call_stack.running_get_weights() or (None, None)
    earlier, values = _read_ahead.get() or (None, {})
    if call is not earlier or id(shard) not in values:
        weights: Sequence[Any] = [] if layer is None else layer.weights
        others = [w for w in weights if type(w) is type(shard) and w is not shard]
        shards = [shard, *others]
        for each in shards:  # or a later refusal would leave the others' copies behind
            each.check_readable()
        arrays = list(dict.fromkeys(each.storage for each in shards))
        with turns.between_steps(arrays):
            turns.require_whole(arrays, "read")
            values = {id(each): read(each) for each in shards}
    found = values.pop(id(shard))
    _read_ahead.set((call, values) if values else None)
    return found


@contextlib.contextmanager
def writing(shards: Sequence[Part]) -> Iterator[None]:
    """Goes around writes of these shards from memory, which bring no optimizer state."""
    written: dict[Storage, set[int]] = {}
    for shard in shards:
        written.setdefault(shard.storage, set()).add(shard.index)
    replaced = [array for array in written if len(written[array]) == len(array.variables)]
    with (
        turns.between_steps(list(written)),
        turns.uninterrupted(),
        turns.overwriting(replaced, "set_weights"),
    ):
        for array in written:
            RowSpan(array).before_change()
        yield
        for array, indices in written.items():
            given_rows.note_shards(array, indices)


def stitched(array: Storage) -> tf.Tensor:
    """Returns the whole array, in order of stack id. Later steps do not change the tensor."""
    array.require_local("a tf.train.Checkpoint", "save_checkpoint")
    parts = [variable.read_value_no_copy() for variable in array.variables.values()]
    if len(parts) == 1:
        return parts[0]
    runs = [(part, run) for i, part in enumerate(parts) for run in array.layout.runs(i) if run.rows]
    return tf.dynamic_stitch(
        [tf.cast(as_tensor(run.rows), tf.int32) for _, run in runs],
        [part[run.start : run.start + len(run.rows)] for part, run in runs],
    )


def restore(array: Storage, value: tf.Tensor, load: object) -> None:
    """Writes what `stitched` returned. `load` is the same for all arrays of one checkpoint."""
    span = RowSpan(array)
    if not tf.executing_eagerly():
        span.write(tf.ensure_shape(value, array.shape))
        return
    span.check_shape(value.shape)
    with (
        turns.between_steps([array]),
        turns.uninterrupted(),
        turns.overwriting([array], "tf.train.Checkpoint.restore"),
        span.given(load),
    ):
        span.write(value)


def check_fits_legacy_file(array: Storage) -> None:
    """A legacy file would hold each shard without its ids, and bfloat16 as opaque bytes."""
    if not array.is_one_variable or array.dtype == tf.bfloat16:
        obstacle = "bfloat16" if array.is_one_variable else "sharded"
        raise ValueError(
            f"'{array.path}' is {obstacle}, so a legacy .h5 file could not be loaded again. Save "
            "to a name that ends in .keras, or with `save_weights` in .weights.h5."
        )


def rows_to_draw(array: Storage, shard: int) -> tf.Tensor:
    """Returns the rows of a dynamic shard's held keys, without the capacity that is unused."""
    assert array.keys is not None
    variable = array.variables[shard]
    with turns.between_steps([array]), placed(variable.device):
        held = rows.read(variable, array.keys.held_rows(shard))
    is_blank = held.shape[0] == 0 and call_stack.drawing_an_image()
    return tf.zeros([1, *array.row_shape]) if is_blank else held
