"""The endpoint that applies a change file to a running model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.ops.host import HOST
from tf_sparse.serving import change_file
from tf_sparse.serving.arrays import ServedArray
from tf_sparse.serving.change_file import table_entry, weight_entry
from tf_sparse.storage.devices import create_plainly


def new_history() -> tf.Variable:
    """Returns the variable with the checksum of each change file that was applied, after a 0."""
    make = partial(tf.Variable, [0], False, dtype=tf.int64, shape=[None], name="change_files")
    return create_plainly(make, HOST)


def endpoint(
    export: int, history: tf.Variable, arrays: Sequence[ServedArray], weights: Mapping[int, Any]
) -> Any:
    """`weights` are the model's other variables, by their positions."""
    specs = dict.fromkeys(change_file.HEADER, tf.TensorSpec([], tf.int64))
    for index, array in enumerate(arrays):
        specs |= {table_entry(index, field): own for field, own in array.change_specs().items()}
    for position, weight in weights.items():
        dtype = change_file.stored_dtype(weight.dtype)
        specs[weight_entry(position)] = tf.TensorSpec(weight.shape, dtype)

    def write(entries: Mapping[str, tf.Tensor]) -> tf.Tensor:
        written = [
            array.apply(
                {field: entries[table_entry(index, field)] for field in array.change_specs()}
            )
            for index, array in enumerate(arrays)
        ]
        for position, weight in weights.items():
            value = entries[weight_entry(position)]
            value = value if value.dtype == weight.dtype else tf.bitcast(value, weight.dtype)
            written.append(tf.raw_ops.AssignVariableOp(resource=weight.handle, value=value))
        with tf.control_dependencies(written):
            counted = history.assign(
                tf.concat([history, [entries["checksum"]]], 0), read_value=False
            )
        with tf.control_dependencies([counted]):
            return tf.constant(True)

    def update(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        entries = dict(zip(specs, tensors, strict=True))
        # Updates take turns. TensorFlow frees the lock if this one fails.
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=f"update_{export}"))
        with tf.control_dependencies([lock]):
            known = history.read_value()
        with tf.control_dependencies(checks.enforce(_conditions(entries, export, known))):
            is_next = tf.equal(entries["number"], tf.size(known, tf.int64))
            applied = tf.cond(is_next, partial(write, entries), lambda: tf.constant(False))
        with tf.control_dependencies([applied]):
            freed = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([freed]):
            number = tf.size(known, tf.int64) - 1 + tf.cast(applied, tf.int64)
            return {"applied": tf.identity(applied), "number": number}

    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
    return tf.function(update, named, autograph=False)


def _conditions(
    entries: Mapping[str, tf.Tensor], export: int, known: tf.Tensor
) -> list[checks.Check]:
    number, last = entries["number"], tf.size(known, tf.int64) - 1
    is_repeat = number <= last
    same_line = tf.equal(
        tf.gather(known, tf.clip_by_value(number, 0, last)),
        tf.where(is_repeat, entries["checksum"], entries["previous"]),
    )
    file = ["Change file ", number]
    return [
        checks.Check(
            tf.equal(change_file.checksum(entries), entries["checksum"]),
            lambda: ["The change file is damaged: its arrays do not match its checksum."],
        ),
        checks.Check(
            tf.equal(entries["export"], export),
            lambda: [*file, " was made for another export than the one that this server loaded."],
        ),
        checks.Check(
            number <= last + 1,
            lambda: [*file, " would leave a gap: this server needs file ", last + 1, " first."],
        ),
        checks.Check(
            same_line,
            lambda: [
                *file,
                " does not follow from the files that this server has applied. Training resumed "
                "from a checkpoint that was saved before one of them. Load a new export, and call "
                "save_checkpoint after each export_changes.",
            ],
        ),
    ]
