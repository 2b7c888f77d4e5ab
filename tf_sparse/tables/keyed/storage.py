"""Turns the keys of a dynamic table's update into rows, at the moment that it is written."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import placed
from tf_sparse.ops import checks, library
from tf_sparse.ops.host import on_host
from tf_sparse.ops.keys import ANY_KEY
from tf_sparse.ops.picked import Picked
from tf_sparse.step.plan import Target
from tf_sparse.tables.keyed.span import KeyedSpan, spans_of, warn_of_first_eviction
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.base import Transport
from tf_sparse.transport.messages import Update


def _array_of(update: Update[Target]) -> Storage:
    assert update.target.shard is not None
    return update.target.shard.storage


def survey(
    updates: Sequence[Update[Target]], transport: Transport
) -> tuple[list[Update[Target]], list[checks.Check]]:
    """Returns the updates with `trained` filled in, and the condition that their keys have room.

    Each shard must hold all its keys of one update at once. Every process gets the same answers.
    """
    arrays = list(dict.fromkeys(_array_of(update) for update in updates if update.by_key))
    if not arrays:
        return list(updates), []
    by_array = []
    for array in arrays:
        by_shard = []
        for target, gradient, *_ in (u for u in updates if u.by_key and _array_of(u) is array):
            with placed(target.device):
                handle, ids = target.variable.handle, gradient.indices
                by_shard.append(library.kernels.tf_sparse_excess_keys(handle, ids, counts=True))
        with on_host():
            largest = by_shard[0] if len(by_shard) == 1 else tf.reduce_max(by_shard, 0)
            by_array.append(tf.reshape(largest, [2, len(array.layout.sections)]))
    with on_host():
        excess, counts = tf.unstack(transport.processes.add_up(tf.concat(by_array, 1)), 2)
        sizes = [len(array.layout.sections) for array in arrays]
        trained = dict(zip(arrays, tf.split(counts > 0, sizes), strict=True))
        fits = tf.equal(tf.reduce_max(excess), 0)
    paths = [span.path for array in arrays for span in spans_of(array)]

    def complaint() -> list[checks.Part]:
        path = tf.gather([checks.prefix(path) for path in paths], tf.argmax(excess))
        remedy = "Raise its `capacity`, or put fewer examples into an update."
        cause = " distinct keys for shards that cannot hold so many at once. "
        return [path, "one update has ", tf.reduce_max(excess), cause, remedy]

    surveyed = [u._replace(trained=trained[_array_of(u)]) if u.by_key else u for u in updates]
    return surveyed, [checks.Check(fits, complaint)]


def admit(
    update: Update[Target], ends: bool | tf.Tensor, keeps_occurrences: bool, transport: Transport
) -> Update[Target]:
    """Counts the keys of a surveyed update, and returns the update of the rows that take a step.

    Unless it `ends`, the next call belongs to the same update, and evicts none of these keys. A
    table grows older only by an update that has a key for it.
    """
    if not update.by_key:
        return update
    assert update.trained is not None
    target, gradient, occurrences = update.target, update.gradient, update.occurrences
    with placed(target.device):
        counts = tf.zeros([0], tf.int64) if occurrences is None else occurrences
        ends = update.trained if ends is True else update.trained & ends
        rows, held, began_evicting = library.kernels.tf_sparse_admit_keys(
            target.variable.handle, gradient.indices, counts, ends
        )
        picked = Picked.behind(gradient, ANY_KEY)
        picked = picked.take(held) if picked else Picked([gradient.values], held)
        kept = None if occurrences is None or not keeps_occurrences else tf.gather(counts, held)
        _warn_of_eviction(_array_of(update), began_evicting, transport)
        return Update(target, picked.slices(rows, target.variable.shape), kept)


def _warn_of_eviction(array: Storage, tables: tf.Tensor, transport: Transport) -> None:
    spans = [span for span in spans_of(array) if isinstance(span, KeyedSpan)]
    messages, warned = [span.eviction_warning for span in spans], spans[0].index.has_evicted

    def warn(numbers: np.ndarray) -> None:
        for table in numbers.tolist():
            warn_of_first_eviction(messages[table], table, warned)

    def in_graph() -> None:
        if transport.steps_run_here:
            tf.numpy_function(warn, [tables], [])
        else:
            tf.print(tf.strings.reduce_join(tf.gather(messages, tables), separator="\n"))

    if tf.executing_eagerly():
        warn(tables.numpy())
    else:
        tf.cond(tf.size(tables) > 0, in_graph, lambda: None)
