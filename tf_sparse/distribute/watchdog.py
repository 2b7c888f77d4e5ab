"""A time limit for collectives.

TensorFlow's own `timeout_seconds` starts a thread for every collective, which sleeps out the whole
limit. A training loop with a limit of minutes runs the process out of threads. Here the graph
raises a counter before and after each collective, and one thread watches it.
"""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_sparse.keras_private import abort_collectives


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._stop = threading.Event()
        with ThreadPoolExecutor(1) as outside_any_scope:
            self._ticks = outside_any_scope.submit(self._create_counter).result()
        self._thread = threading.Thread(target=self._watch, name="tf_sparse watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    @staticmethod
    def _create_counter() -> tf.Variable:
        with tf.device("CPU:0"):
            return tf.Variable(0, dtype=tf.int64, trainable=False, name="collective_ticks")

    def _tick(self, amount: int) -> Any:
        return tf.raw_ops.AssignAddVariableOp(
            resource=self._ticks.handle, value=tf.constant(amount, tf.int64)
        )

    def run(self, collective: Callable[[], Any], limited: bool = True) -> Any:
        """Returns what `collective` does. All that pass through here run in program order."""
        amount = 1 if limited else 0  # an odd count means waiting
        with tf.control_dependencies([self._tick(amount)]):
            try:
                result = collective()
            except Exception:
                self._tick(amount)
                raise
        tensors = tf.nest.flatten(result, expand_composites=True)
        with tf.control_dependencies([t for t in tensors if isinstance(t, tf.Tensor)]):
            self._tick(amount)
        return result

    def _watch(self) -> None:
        seen, since = 0, time.monotonic()
        while not self._stop.wait(min(self.seconds / 10, 1.0)):
            ticks = int(self._ticks.numpy())
            if ticks != seen or ticks % 2 == 0:
                seen, since = ticks, time.monotonic()
            elif time.monotonic() - since > self.seconds:
                abort_collectives(
                    f"Waited more than {self.seconds:g} s for the other workers. One has stopped, "
                    "or did not make a call that every worker must make. If one is only slow, "
                    "raise the `timeout` of tf_sparse.distribute.MultiWorkerMirroredStrategy."
                )
                return

    def _close(self) -> None:
        self._stop.set()
        self._thread.join()
