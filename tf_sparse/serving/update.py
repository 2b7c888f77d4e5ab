"""The endpoints that apply a change file to a running model, and say how far that has come."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.compat.tf.graphs import opaque
from tf_sparse.ops import checks
from tf_sparse.ops.host import HOST
from tf_sparse.serving import change_file, draft
from tf_sparse.serving.change_file import table_entry, weight_entry
from tf_sparse.tables.served import ServedArray

Entries = Mapping[str, tf.Tensor]

# So many calls of `update` may wait for their turn. Further ones fail at once.
_MOST_WAITING = 1024
# The constant that holds an export's id is named after it, so that `exports_in` can find it.
_EXPORT_NODE = "tf_sparse_export_"


def endpoint(
    export: int, arrays: Sequence[ServedArray], weights: Mapping[int, Any]
) -> tuple[Any, tf.Variable]:
    """Returns the function `update`, and its history. `weights` are those other than tables.

    The history is a 0, the checksum of each applied file, and that of a half-applied one or else 0.
    A merged file adds those of the files that it stands for, and while half-applied the last one's.
    """
    make = partial(tf.Variable, [0, 0], False, dtype=tf.int64, shape=[None], name="change_files")
    history = create_plainly(make, HOST)
    specs = dict.fromkeys(change_file.HEADER, tf.TensorSpec([], tf.int64))
    specs["previous"] = tf.TensorSpec(None, tf.int64)  # a list, in a merged file
    counted_by: dict[str, str] = {}  # an entry of rows, and that of their ids
    for index, array in enumerate(arrays):
        specs |= {table_entry(index, field): spec for field, spec in array.change_specs().items()}
        if array.tracked:
            counted_by[table_entry(index, "rows")] = table_entry(index, "ids")
    for position, weight in weights.items():
        dtype = change_file.stored_dtype(weight.dtype)
        specs[weight_entry(position)] = tf.TensorSpec(weight.shape, dtype)

    def by_array(entries: Entries) -> list[tuple[ServedArray, Entries]]:
        return [
            (array, {field: entries[table_entry(index, field)] for field in array.change_specs()})
            for index, array in enumerate(arrays)
        ]

    def write(entries: Entries, known: tf.Tensor, chain: tf.Tensor) -> tf.Tensor:
        added = chain[tf.size(known, tf.int64) - 1 - entries["number"] :]
        begun = history.assign(tf.concat([known, added[-1:]], 0), read_value=False)
        with tf.control_dependencies([begun]):
            written = [array.apply(changes) for array, changes in by_array(entries)]
            for position, weight in weights.items():
                value = entries[weight_entry(position)]
                value = value if value.dtype == weight.dtype else tf.bitcast(value, weight.dtype)
                written.append(tf.raw_ops.AssignVariableOp(resource=weight.handle, value=value))
        with tf.control_dependencies(written):
            counted = history.assign(tf.concat([known, added, [0]], 0), read_value=False)
        with tf.control_dependencies([counted]):
            return tf.constant(True)

    def write_if_next(entries: Entries) -> dict[str, tf.Tensor]:
        checksums = history.read_value()
        known, chain = checksums[:-1], _chain_of(entries)
        conditions = _conditions(entries, chain, export, known, checksums[-1])
        conditions += [c for array, changes in by_array(entries) for c in array.conditions(changes)]
        last = tf.size(known, tf.int64) - 1
        with tf.control_dependencies(checks.enforce(conditions)):
            apply = partial(write, entries, known, chain)
            applied = tf.cond(entries["number"] > last, apply, lambda: tf.constant(False))
        return {"applied": applied, "number": tf.where(applied, entries["number"], last)}

    def update(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        entries = _with_checked_shapes(dict(zip(specs, tensors, strict=True)), specs, counted_by)
        return _in_turn(partial(write_if_next, entries))

    named = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
    return tf.function(update, named, autograph=False), history


def status(export: int, history: tf.Variable) -> tuple[Any, Any]:
    """Returns the function `status`, and a form of it for a signature.

    That one takes an input, because TensorFlow Serving's REST API refuses a signature without any.
    Neither waits for a running update, whose file counts only once it is written in full.
    """

    def read(*_: tf.Tensor) -> dict[str, tf.Tensor]:
        number = tf.size(history.read_value(), tf.int64) - 2
        return {"export": tf.constant(export, tf.int64), "number": number}

    unused = tf.TensorSpec(None, tf.int64, "unused")
    return tf.function(read, [], autograph=False), tf.function(read, [unused], autograph=False)


def exports_in(directory: str) -> set[int]:
    """Returns the id of the updatable export in a folder, if it has one."""
    names = (node.name for node in draft.nodes_in(directory))
    return {int(found[1]) for name in names if (found := re.search(rf"{_EXPORT_NODE}(\d+)", name))}


def _in_turn(work: Callable[[], Entries]) -> dict[str, tf.Tensor]:
    """Runs `work`, which returns scalars, once all earlier calls have ended or failed.

    A batching op with one thread and batches of one does that. MutexLock does not: when a waiting
    call is cancelled, as a server's is at its deadline, it frees the lock that another call holds.
    """

    @tf.nondifferentiable_batch_function(
        num_batch_threads=1,
        max_batch_size=1,
        batch_timeout_micros=0,
        max_enqueued_batches=_MOST_WAITING,
        autograph=False,
        enable_large_batch_splitting=False,
    )
    def as_batch(_: tf.Tensor) -> dict[str, tf.Tensor]:
        return {name: scalar[None] for name, scalar in work().items()}

    return {name: tf.reshape(batch, []) for name, batch in as_batch(tf.zeros([1])).items()}


def _with_checked_shapes(
    entries: Entries, specs: Mapping[str, tf.TensorSpec], counted_by: Mapping[str, str]
) -> Entries:
    """Returns the entries in the shapes of their specs, and raises if one has another.

    `counted_by` names the entry whose size is another's unknown length. A server's session checks
    no shape. JSON cannot give the sizes that follow a 0, so [0] stands for [0, 8] too. An entry
    of unknown rank is a scalar if it has one element, and otherwise a list.
    """
    # TensorFlow would believe the signature's shapes, and fold these checks away.
    given = {name: opaque(tensor) for name, tensor in entries.items()}
    shapes, conditions = {}, []
    for name, spec in specs.items():
        count = tf.size(given[counted_by.get(name, name)])
        if spec.shape.rank is None:
            shapes[name], in_json = count[None][: tf.cast(count != 1, tf.int32)], ""
        elif None in (sizes := spec.shape.as_list()):
            shapes[name] = tf.stack([count, *sizes[1:]])
            in_json = tf.where(count > 0, _as_text(shapes[name]), "[0]")
        else:
            shapes[name] = tf.constant(sizes, tf.int32)
            in_json = _as_text(tf.constant(sizes[: sizes.index(0) + 1])) if 0 in sizes else ""
        found, wanted = _as_text(tf.shape(given[name])), _as_text(shapes[name])
        message = [f"The change file is damaged: {name} has shape ", found, ", and not ", wanted]
        fits = tf.equal(found, wanted) | tf.equal(found, in_json)
        conditions.append(checks.Check(fits, partial(list, [*message, "."])))
    with tf.control_dependencies(checks.enforce(conditions)):
        return {name: tf.reshape(given[name], shape) for name, shape in shapes.items()}


def _as_text(shape: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StringFormat(inputs=[shape], summarize=-1)


def _chain_of(entries: Entries) -> tf.Tensor:
    """Returns the checksum of the file before, and of each file that the entries stand for."""
    listed = tf.concat([tf.reshape(entries["previous"], [-1]), [entries["checksum"]]], 0)
    return listed[: tf.maximum(tf.size(listed) - 1, 2)]  # a merged file's own is none of those


def _conditions(
    entries: Entries, chain: tf.Tensor, export: int, known: tf.Tensor, begun: tf.Tensor
) -> list[checks.Check]:
    """Returns the checks that a file is whole, and includes this server's next one or is a repeat.

    `known` and `begun` are the history: all but its last entry, and that entry.
    """
    number, last = entries["number"], tf.size(known, tf.int64) - 1
    before = number - tf.size(chain, tf.int64) + 1  # of the file that `chain` begins with
    # Each checksum depends on all earlier ones, so comparing the latest that both have is enough.
    shared = tf.clip_by_value(number, 0, last)
    in_chain = tf.gather(chain, tf.clip_by_value(shared - before, 0, number - before))
    same_line = (before >= 0) & tf.equal(tf.gather(known, shared), in_chain)
    finishes = (number <= last) | tf.equal(begun, 0) | tf.reduce_any(tf.equal(chain, begun))
    first = tf.strings.format("{}", [before + 1])
    name = tf.where(before + 1 < number, "The merged file of " + first + " to ", "Change file ")
    file = [name, number]
    served = tf.constant(export, tf.int64, name=f"{_EXPORT_NODE}{export}")
    return [
        checks.Check(
            tf.equal(change_file.checksum(entries), entries["checksum"]),
            lambda: ["The change file is damaged: its arrays do not match its checksum."],
        ),
        checks.Check(
            tf.equal(entries["export"], served),
            lambda: [*file, " was made for another export than the one that this server loaded."],
        ),
        checks.Check(
            before <= last,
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
        checks.Check(
            finishes,
            lambda: [
                *file,
                " does not follow from the file that an earlier call left half applied. Send that "
                "file again, or a merged file that includes it.",
            ],
        ),
    ]
