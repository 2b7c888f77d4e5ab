"""Lets a lookup tell the other workers what the rest of its graph will do with its route.

A gradient that takes its lookup's route again travels without ids, and without a header. That is
sound only if all workers send the gradients of the same lookups together. They cannot ask each
other while they trace, because one may trace when the others do not. But a graph is complete before
it runs, so the lookup's own header can say what is to come, and the workers compare that.
"""

import zlib
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly


def digest(value: object) -> int:
    """Returns a number for a header, which is the same in every process."""
    return zlib.crc32(repr(value).encode()) >> 1


class Announcement:
    """A number that a graph reads early, and that later parts of its trace may still change.

    It is 0 if nothing is added, as in eager execution, where no gradient takes a route again.
    """

    def __init__(self, host: str) -> None:
        self._host, self._number, self._handle = host, 0, None
        if not tf.executing_eagerly():
            # In this thread, `tf.function` would take the variable for one of the user's.
            with ThreadPoolExecutor(1) as thread:
                made = thread.submit(create_plainly, lambda: tf.Variable(0, trainable=False), host)
            # A graph keeps a handle alive, but would hold the variable itself only weakly.
            self._handle = made.result().handle

    def read(self) -> int | tf.Tensor:
        if self._handle is None:
            return 0
        return tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.int32)

    def add(self, use: object) -> None:
        self._number = digest((self._number, use))
        create_plainly(
            lambda: tf.raw_ops.AssignVariableOp(resource=self._handle, value=self._number),
            self._host,
        )
