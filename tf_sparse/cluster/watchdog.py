"""Runs collectives one after another, and under a time limit.

TensorFlow's `timeout_seconds` starts a thread for every collective, which sleeps out the whole
limit. A training loop with a limit of minutes runs the process out of threads. Here a collective
holds a lock, and raises a counter before and after. One thread watches the counter. If that stands
still for too long while a lock is held, somebody is waiting in vain. TensorFlow frees a lock with
its step's tensors, so a step that fails leaves nothing behind that looks like waiting.
"""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.compat.tf.strategies import abort_collectives

T = TypeVar("T")

_HOST = "CPU:0"
# Far longer than it takes to get a lock that is free.
_PROBE_SECONDS = 2.0


class Watchdog:
    """Aborts this process's collectives once one has waited for more than `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._ticks = create_plainly(
            lambda: tf.Variable(0, dtype=tf.int64, trainable=False, name="collective_ticks"), _HOST
        )
        self.ordering_token = self._ticks.handle
        # The strategy's collectives have other keys, and may overlap with ours. With one
        # lock for both, a lookup in an input pipeline and a step could each hold it on one worker.
        self._exchange_mutex, self._stock_mutex = (
            create_plainly(partial(tf.raw_ops.MutexV2, shared_name=name), _HOST)
            for name in (f"tf_sparse_exchange_{id(self)}", f"tf_sparse_stock_{id(self)}")
        )
        self._inside = threading.local()
        self._patient = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tf_sparse watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def run_exchange(self, exchange: Callable[[], T], limited: bool) -> T:
        """Runs our collectives under their lock. Only an eager call can do without the limit."""
        if limited:
            return self._run(exchange, self._exchange_mutex)
        self._patient = True
        try:
            return self._run(exchange, self._exchange_mutex)
        finally:
            self._patient = False

    def run_stock_collective(self, collective: Callable[[], T]) -> T:
        """Runs one of the strategy's reductions under their lock, and under the limit."""
        if getattr(self._inside, "stock", False):  # the strategy's `reduce` calls itself
            return collective()
        self._inside.stock = True
        try:
            return self._run(collective, self._stock_mutex)
        finally:
            self._inside.stock = False

    def _run(self, collectives: Callable[[], T], mutex: tf.Tensor) -> T:
        """Runs collectives under a lock and between two ticks, which keep a graph in order."""
        with tf.control_dependencies([self._tick()]):
            lock = tf.raw_ops.MutexLock(mutex=mutex)
        try:
            with tf.control_dependencies([lock]):
                result = collectives()
            parts = tf.nest.flatten(result, expand_composites=True)
            tensors = [part for part in parts if isinstance(part, tf.Tensor)]
            with tf.control_dependencies(tensors), tf.device(mutex.device):
                freed = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
            with tf.control_dependencies([freed]):
                self._tick()
            return result
        finally:
            del lock  # an exception would keep this frame, and so the lock

    def _tick(self) -> tf.Operation | None:
        one = tf.constant(1, tf.int64)
        return tf.raw_ops.AssignAddVariableOp(resource=self._ticks.handle, value=one)

    def _a_lock_is_held(self) -> bool:
        def probe() -> None:
            for mutex in (self._exchange_mutex, self._stock_mutex):
                tf.raw_ops.MutexLock(mutex=mutex)

        thread = ThreadPoolExecutor(1)
        probed = thread.submit(probe)
        thread.shutdown(wait=False)
        return not wait([probed], _PROBE_SECONDS).done

    def _watch(self) -> None:
        """Polls the counter, and aborts if it stands still too long while a lock is held."""
        seen, since = 0, time.monotonic()
        while not self._stop.wait(min(self.seconds / 10, 1.0)):
            ticks = int(self._ticks.numpy())
            if ticks == seen and not self._patient:
                if time.monotonic() - since <= self.seconds:
                    continue
                if self._a_lock_is_held() and int(self._ticks.numpy()) == seen:
                    abort_collectives(
                        f"Waited more than {self.seconds:g} s for the other workers. One has "
                        "stopped, or did not make a call that every worker must make. If one is "
                        "only slow, raise the `timeout` of "
                        "tf_sparse.distribute.MultiWorkerMirroredStrategy."
                    )
                    return
            seen, since = ticks, time.monotonic()

    def _close(self) -> None:
        self._stop.set()
        self._thread.join()
