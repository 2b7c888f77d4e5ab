"""Turns the keys of a dynamic table's update into rows, at the moment that it is written."""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from tf_sparse.ops import checks, library
from tf_sparse.ops.keys import ANY_KEY
from tf_sparse.ops.picked import Picked
from tf_sparse.optimizers.target import Target
from tf_sparse.storage.devices import placed
from tf_sparse.storage.keyed_span import spans_of
from tf_sparse.storage.sharded_array import ShardedArray
from tf_sparse.transport.base import Transport
from tf_sparse.transport.update import Update

_FIRST_EVICTION = (
    "'{}' is full, so new keys now take the rows of old ones. `stats()` counts them. If that is "
    "not what you want, raise its `capacity` or `min_count`."
)


def _array_of(update: Update[Target]) -> ShardedArray:
    assert update.target.shard is not None
    return update.target.shard.array


def room_conditions(updates: Sequence[Update[Target]], transport: Transport) -> list[checks.Check]:
    """Each shard must hold all its keys of one update at once. Every process gets one answer."""
    paths, excesses = [], []
    for array in dict.fromkeys(_array_of(update) for update in updates if update.by_key):
        by_shard = []
        for target, gradient, *_ in (u for u in updates if u.by_key and _array_of(u) is array):
            with placed(target.device):
                handle = target.variable.handle
                by_shard.append(library.kernels.tf_sparse_excess_keys(handle, gradient.indices))
        paths += [span.path for span in spans_of(array)]
        excesses.append(by_shard[0] if len(by_shard) == 1 else tf.reduce_max(by_shard, 0))
    if not paths:
        return []
    excess = transport.processes.add_up(tf.ensure_shape(tf.concat(excesses, 0), [len(paths)]))

    def complaint() -> list[checks.Part]:
        path = tf.gather([checks.prefix(path) for path in paths], tf.argmax(excess))
        remedy = "Raise its `capacity`, or put fewer examples into an update."
        cause = " distinct keys for shards that cannot hold so many at once. "
        return [path, "one update has ", tf.reduce_max(excess), cause, remedy]

    return [checks.Check(tf.equal(tf.reduce_max(excess), 0), complaint)]


def admit(
    update: Update[Target], ends: bool | tf.Tensor, keeps_occurrences: bool, transport: Transport
) -> Update[Target]:
    """Counts the keys, and returns the update of the rows of those that are then held.

    Unless it `ends`, the next call belongs to the same update, and evicts none of these keys.
    """
    if not update.by_key:
        return update
    target, gradient, occurrences = update.target, update.gradient, update.occurrences
    with placed(target.device):
        counts = tf.zeros([0], tf.int64) if occurrences is None else occurrences
        rows, held, began_evicting = library.kernels.tf_sparse_admit_keys(
            target.variable.handle, gradient.indices, counts, ends
        )
        picked = Picked.behind(gradient, ANY_KEY)
        picked = picked.take(held) if picked else Picked([gradient.values], held)
        kept = None if occurrences is None or not keeps_occurrences else tf.gather(counts, held)
        _warn_of_eviction(_array_of(update), began_evicting, transport)
        return Update(target, picked.slices(rows, target.variable.shape), kept)


def _warn_of_eviction(array: ShardedArray, tables: tf.Tensor, transport: Transport) -> None:
    assert array.keys is not None
    messages = [_FIRST_EVICTION.format(span.path) for span in spans_of(array)]
    warn = partial(_warn, messages, array.keys.has_evicted)

    def in_graph() -> None:
        if transport.steps_run_here:
            tf.numpy_function(warn, [tables], [])
        else:
            tf.print(tf.strings.reduce_join(tf.gather(messages, tables), separator="\n"))

    if tf.executing_eagerly():
        warn(tables.numpy())
    else:
        tf.cond(tf.size(tables) > 0, in_graph, lambda: None)


def _warn(messages: Sequence[str], warned: set[int], tables: np.ndarray) -> None:
    """Each shard reports its own first eviction."""
    for table in sorted(set(tables.tolist()) - warned):
        warned.add(table)
        warnings.warn(messages[table], stacklevel=1)
