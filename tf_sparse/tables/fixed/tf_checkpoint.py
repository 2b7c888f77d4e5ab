"""What a `tf.train.Checkpoint` or a stock SavedModel holds for each shard of a fixed table.

In a checkpoint the first shard has the whole stack in order of id, so that it loads under any
partition, and the others a placeholder. A SavedModel is loaded into plain variables, so there each
shard has its rows.
"""

import contextlib
import json

import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import stores
from tf_sparse.tables import turns
from tf_sparse.tables.fixed.entries import RowEntries
from tf_sparse.tables.pieces import as_ids
from tf_sparse.tables.shard import PLACEHOLDER_SHAPE, Shard
from tf_sparse.tables.storage import Storage


def value_of(shard: Shard) -> tf.Tensor:
    storage = shard.storage
    with turns.between_steps([storage]):
        turns.require_whole([storage], "saved")
        if call_stack.exporting():
            return stores.read_without_copy(shard.variable)
        if shard is shard.group[0]:
            return _stitched(storage)
    return tf.zeros(PLACEHOLDER_SHAPE, storage.dtype)


def label_of(shard: Shard) -> str | None:
    """Returns the names and sizes of a stack's tables, which its shape alone does not tell."""
    sections = shard.storage.layout.sections
    if len(sections) == 1 or shard is not shard.group[0]:
        return None
    return json.dumps({section.name: section.partition.rows for section in sections})


def restore(shard: Shard, value: tf.Tensor, label: tf.Tensor | None) -> None:
    """Writes what `value_of` returned, unless the label or the shape shows it to be another's."""
    if call_stack.exporting():
        shard.variable.assign(value)
        return
    if tf.executing_eagerly() and label is not None and label != label_of(shard):
        raise ValueError(
            f"The checkpoint has other tables in place of '{shard.storage.path}': "
            f"{label.numpy().decode()}, not {label_of(shard)}."
        )
    if shard is shard.group[0]:
        _restore_stack(shard.storage, value, stores.restore_number(shard))
    elif not value.shape.is_compatible_with(PLACEHOLDER_SHAPE):
        raise ValueError(
            f"The checkpoint has a weight of shape {value.shape} in place of '{shard.path}'. "
            "Restore it into a model with the number of shards that it was saved from."
        )


def _stitched(storage: Storage) -> tf.Tensor:
    """Returns all the rows, in order of stack id. Later steps do not change the tensor."""
    storage.require_local("a tf.train.Checkpoint", "save_checkpoint")
    parts = list(map(stores.read_without_copy, storage.variables.values()))
    if len(parts) == 1:
        return parts[0]
    layout = storage.layout
    runs = [(part, run) for i, part in enumerate(parts) for run in layout.runs(i) if run.rows]
    return tf.dynamic_stitch(
        [tf.cast(as_ids(run.rows), tf.int32) for _, run in runs],
        [part[run.start : run.start + len(run.rows)] for part, run in runs],
    )


def _restore_stack(storage: Storage, value: tf.Tensor, load: object) -> None:
    """Writes what `_stitched` returned. `load` is the same for all arrays of one checkpoint."""
    tables = RowEntries("", storage.spans())
    if not tf.executing_eagerly():
        tables.write(tf.ensure_shape(value, storage.shape))
        return
    tables.check_shape(value.shape)
    with turns.rewriting([storage], "tf.train.Checkpoint.restore"), contextlib.ExitStack() as given:
        for span in tables.spans:
            given.enter_context(span.given(load))
        tables.write(value)
