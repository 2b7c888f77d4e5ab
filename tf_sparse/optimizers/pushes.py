"""Takes a worker's gradients to the parameter servers, and applies them there in turn.

The worker checks and merges them, and sends each to its server. Only when all have arrived does the
push take the cluster's one lock, under which it is judged, kept or applied, and counted. So pushes
travel side by side, every server sees them in one order, and the lock waits for no worker.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tf_sparse.distribute.push_rules import Answer, PushRules
from tf_sparse.distribute.replicas import Replicas
from tf_sparse.distribute.wire import Wire
from tf_sparse.ops import checks, rows
from tf_sparse.optimizers.state import StatefulOptimizer, Target
from tf_sparse.optimizers.update import Update
from tf_sparse.optimizers.waiting import Sum, waiting_room


class Pushes:
    def __init__(
        self,
        optimizer: StatefulOptimizer,
        replicas: Replicas,
        targets: Sequence[Target],
        rules: PushRules,
        write: Callable[[list[Update], Any], None],
    ) -> None:
        """`write` applies checked updates with the learning rate divided, and counts the step."""
        self._optimizer, self.rules, self._write = optimizer, rules, write
        self._device = optimizer.step_counter().device
        unique = f"tf_sparse_pushes_{id(self)}"
        self._mutex = replicas.create(partial(tf.raw_ops.MutexV2, shared_name=unique), self._device)
        self.waiting = replicas.create(partial(tf.Variable, 0, trainable=False), self._device)
        self._rooms = {
            target: replicas.create(
                partial(waiting_room, target, rules.grads_to_wait, optimizer.duplicates),
                target.device,
            )
            for target in (targets if rules.synchronous else [])
        }

    def version(self) -> tf.Tensor:
        with tf.device(self._device):
            return tf.cast(tf.convert_to_tensor(self._optimizer.iterations), tf.int64)

    def forget(self) -> None:
        """Drops the pushes that wait. Later ones overwrite the slices."""
        self.waiting.assign(0)
        for target, room in self._rooms.items():
            if isinstance(room, Sum):
                with tf.device(target.device):
                    room.take(None)

    def push(self, updates: Sequence[Update], version: tf.Tensor) -> Answer:
        """In a graph. The gradients are standardized. A version yet to come is not accepted."""
        conditions = [
            condition
            for target, gradient, _ in updates
            for condition in checks.check_gradient(gradient, target.variable.shape, target.name)
        ]
        with tf.control_dependencies(checks.enforce(conditions)):
            arrived = [self._send(update) for update in updates]
        with tf.device(self._device):
            version = tf.identity(version)
        parts = [(rows.ids_of(g), rows.values_of(g), counts) for _, g, counts in arrived]
        tensors = [tensor for part in parts for tensor in part if tensor is not None]
        with tf.control_dependencies([version, *tensors]):
            return self._locked(lambda: self._judge(arrived, version))

    def _send(self, update: Update) -> Update:
        target, gradient, _ = update
        counts = None
        if update.is_sparse or target.shard is not None:
            ids, values, occurrences = update.merged(here=True)
            gradient = tf.IndexedSlices(values, tf.cast(ids, tf.int64))
            counts = occurrences if self._optimizer.duplicates == "mean" else None
        summed = self.rules.sparse_reduction == "sum" and isinstance(gradient, tf.IndexedSlices)
        if self.rules.synchronous and not summed:
            share = rows.values_of(gradient) / self.rules.grads_to_wait
            gradient = rows.with_values(gradient, share)
        wire = Wire() if target.shard is None else target.shard.array.wire
        encoded = wire.encode(rows.values_of(gradient))
        with tf.device(target.device):
            gradient = rows.with_values(gradient, wire.decode(encoded, gradient.dtype))
            gradient = tf.nest.map_structure(tf.identity, gradient, expand_composites=True)
            return Update(target, gradient, None if counts is None else tf.identity(counts))

    def _locked(self, section: Callable[[], Answer]) -> Answer:
        """If the step fails or its worker is lost, TensorFlow frees the lock with its tensors."""
        with tf.device(self._device):
            lock = tf.raw_ops.MutexLock(mutex=self._mutex)
            first = len(lock.graph.get_operations())
            with tf.control_dependencies([lock]):
                answer = section()
            inside = [op for op in lock.graph.get_operations()[first:] if op.op_def.is_stateful]
            with tf.control_dependencies(inside):
                freed = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
            with tf.control_dependencies([freed]):
                packed = tf.identity(tf.stack([tf.cast(part, tf.int64) for part in answer]))
        accepted, version, staleness = (tf.gather(packed, i) for i in range(3))  # of one message
        return Answer(accepted > 0, version, staleness)

    def _judge(self, updates: list[Update], version: tf.Tensor) -> Answer:
        staleness = self.version() - version
        accepted = staleness >= 0
        if self.rules.limit is not None:
            accepted &= staleness <= self.rules.limit
        slowdown = tf.maximum(staleness, 1) if self.rules.staleness_modulation else 1
        apply = partial(self._write, updates, slowdown)
        tf.cond(accepted, partial(self._keep, updates) if self._rooms else apply, lambda: None)
        return Answer(accepted, self.version(), staleness)

    def _keep(self, updates: list[Update]) -> None:
        given = {update.target: update for update in updates}
        place = self.waiting.read_value()
        kept = []
        for target, room in self._rooms.items():
            with tf.device(target.device):
                kept.append(room.put(place, given.get(target)))

        def apply_all() -> None:
            merged = []
            for target, room in self._rooms.items():
                with tf.device(target.device):
                    merged.append(room.take(given.get(target)))
            self._write(merged, 1)

        with tf.control_dependencies(kept):
            following = (place + 1) % self.rules.grads_to_wait
            tf.cond(tf.equal(following, 0), apply_all, lambda: None)
            self.waiting.assign(following, read_value=False)
