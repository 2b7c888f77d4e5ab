"""How the chief hands work to the workers, collects the results, and reports a lost server."""

import contextlib
import itertools
import queue
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.compat.tf.strategies import schedule_within
from tf_sparse.tables import turns
from tf_sparse.tables.storage import Storage

Coordinator: TypeAlias = tf.distribute.coordinator.ClusterCoordinator
RemoteValue: TypeAlias = tf.distribute.coordinator.RemoteValue

_trained = weakref.WeakKeyDictionary[Coordinator, weakref.WeakSet[Storage]]()


def take_turns_at(coordinator: Coordinator, storages: Iterable[Storage]) -> None:
    """Makes the coordinator schedule nothing while another thread saves or changes these tables.

    That thread takes its turn at the tables, and waits for the steps that are scheduled already.
    Those run elsewhere and take no turn, so scheduling one must, in a user's loop too.
    """
    trained = _trained.setdefault(coordinator, weakref.WeakSet())
    trained.update(storages)
    schedule_within(coordinator, lambda: turns.between_steps(list(trained)))


def result_of(coordinator: Coordinator, value: RemoteValue) -> np.ndarray:
    """Waits for a scheduled call, and returns its result even if its first worker was lost."""
    try:
        return value.fetch()
    except tf.errors.OpError:
        # Either a step failed, and this raises its error; or the worker was lost with the result,
        # and this waits until another has done the step again.
        coordinator.join()
        return value.fetch()


def as_they_end(
    coordinator: Coordinator, calls: Iterator[RemoteValue], room: Callable[[int], int]
) -> Iterator[np.ndarray]:
    """Yields the calls' results as they end, so that a slow worker holds no other back.

    Drawing from `calls` schedules one. `room` takes how many are under way, and says how many more
    may be.
    """
    ended: queue.SimpleQueue[RemoteValue] = queue.SimpleQueue()

    def watch(value: RemoteValue) -> None:
        with contextlib.suppress(Exception):  # `result_of` meets it again
            value.get()
        ended.put(value)

    under_way = 0
    while True:
        for value in itertools.islice(calls, room(under_way)):
            threading.Thread(target=watch, args=[value], daemon=True).start()
            under_way += 1
        if not under_way:
            return
        yield result_of(coordinator, ended.get())
        under_way -= 1


@contextlib.contextmanager
def naming_lost_servers() -> Iterator[None]:
    """Replaces TensorFlow's errors for a lost parameter server by one that gives the remedy."""
    try:
        yield
    except tf.errors.OpError as error:
        server = re.search(r"from remote target (/job:ps/replica:0/task:\d+)", error.message)
        gone = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError)
        if server and (gone or "context_id" in error.message):
            raise tf.errors.UnavailableError(
                None,
                None,
                f"Lost the parameter server {server[1]}, and with it a part of the model. Start "
                "the server and this program again. With tf_sparse.callbacks.BackupAndRestore, "
                "`fit` then resumes from its last backup.",
            ) from error
        raise
