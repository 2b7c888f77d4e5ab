"""Takes a worker's gradients to the parameter servers, and applies them there.

The worker merges and sends them by the stages of step/update.py. Only when all have arrived is the
push judged and counted, under a lock on the server that has the step counter. So pushes travel side
by side, and the lock waits for no worker.

Mostly each server then applies its part by itself. Where pushes must take turns, they are instead
kept or applied while the lock is held, which costs a round trip between the servers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly
from tf_sparse.ops import library, rows
from tf_sparse.optimizers.base import SparseOptimizer, plan_of
from tf_sparse.optimizers.rules.ftrl import SparseFtrl
from tf_sparse.optimizers.state import state_of
from tf_sparse.parameter_server.push_rules import Answer, PushRules
from tf_sparse.parameter_server.waiting import Sum, waiting_room
from tf_sparse.step import update
from tf_sparse.step.clock import Clock
from tf_sparse.step.plan import Target, WeightGradient
from tf_sparse.transport.messages import Outgoing, Update


class Pushes:
    """The lock, the rules and the waiting gradients of one built optimizer's pushes."""

    def __init__(self, optimizer: SparseOptimizer, rules: PushRules) -> None:
        if rules.staleness_modulation and isinstance(optimizer, SparseFtrl):
            raise ValueError(
                "`staleness_modulation` does not work with SparseFtrl, whose learning rate scales "
                "the whole weight and not only the step. Use `max_staleness` instead."
            )
        self._optimizer, self.rules = optimizer, rules
        self._device = optimizer.step_counter().device
        unique = f"tf_sparse_pushes_{id(self)}"
        self._mutex = create_plainly(partial(tf.raw_ops.MutexV2, shared_name=unique), self._device)
        self.waiting = create_plainly(partial(tf.Variable, 0, trainable=False), self._device)
        self._rooms = {
            target: create_plainly(
                partial(waiting_room, target, rules.grads_to_wait, optimizer.duplicates),
                target.device,
            )
            for target in (state_of(optimizer).all_targets() if rules.synchronous else [])
        }
        self._takes_turns = rules.limit is not None or not all(
            map(_is_atomic, state_of(optimizer).all_targets())
        )
        state_of(optimizer).pending.add(self)

    def version(self) -> tf.Tensor:
        """Returns how many updates have been applied."""
        with tf.device(self._device):
            return tf.cast(tf.convert_to_tensor(self._optimizer.iterations), tf.int64)

    def forget(self) -> None:
        """Drops the pushes that wait. Later ones overwrite the slices."""
        self.waiting.assign(0)
        for target, room in self._rooms.items():
            if isinstance(room, Sum):
                with tf.device(target.device):
                    room.take(None)

    def push(self, weights: Sequence[WeightGradient], version: tf.Tensor) -> Answer:
        """Traces one push of gradients that were computed from the weights at `version`."""
        plan = plan_of(self._optimizer)
        outgoing = map(self._share_of, update.merge_gradients(plan, weights))
        arrived = update.send(plan, [[part] for part in outgoing]).updates
        with tf.device(self._device):
            version = tf.identity(version)
        parts = [
            (rows.ids_of(u.gradient), rows.values_of(u.gradient), u.occurrences) for u in arrived
        ]
        tensors = [tensor for part in parts for tensor in part if tensor is not None]
        with tf.control_dependencies([version, *tensors]):
            return (self._in_turn if self._takes_turns else self._freely)(arrived, version)

    def _share_of(self, part: Outgoing[Target]) -> Outgoing[Target]:
        """Divides a gradient by the number of pushes that are averaged with it."""
        is_sparse = isinstance(part.gradient, tf.IndexedSlices)
        if not self.rules.synchronous or (is_sparse and self.rules.sparse_reduction == "sum"):
            return part
        share = rows.values_of(part.gradient) / self.rules.grads_to_wait
        return dataclasses.replace(part, gradient=rows.with_values(part.gradient, share))

    def _locked(self, section: Callable[[], Answer]) -> Answer:
        """Runs a section under the lock, which TensorFlow frees if the step or its worker fails."""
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

    def _judge(self, version: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """Returns whether a push is accepted, its staleness, and what divides its learning rate."""
        staleness = self.version() - version
        accepted = staleness >= 0
        if self.rules.limit is not None:
            accepted &= staleness <= self.rules.limit
        slowdown = tf.maximum(staleness, 1) if self.rules.staleness_modulation else None
        return accepted, staleness, slowdown

    def _in_turn(self, updates: list[Update[Target]], version: tf.Tensor) -> Answer:
        """Judges the push, and keeps or applies it, all under the lock."""

        def section() -> Answer:
            accepted, staleness, slowdown = self._judge(version)
            apply = partial(self._write, updates, slowdown)
            tf.cond(accepted, partial(self._keep, updates) if self._rooms else apply, lambda: None)
            return Answer(accepted, self.version(), staleness)

        return self._locked(section)

    def _freely(self, updates: list[Update[Target]], version: tf.Tensor) -> Answer:
        """Judges and counts the push under the lock, and lets each server write outside it."""
        plan = plan_of(self._optimizer)
        counter, turns = plan.step_counter, []

        def section() -> Answer:
            accepted, staleness, slowdown = self._judge(version)
            turns.append((accepted, Clock.read(plan, slowdown)))
            counter.assign_add(tf.cast(accepted, counter.dtype), read_value=False)
            return Answer(accepted, self.version(), staleness)

        answer = self._locked(section)
        ((accepted, clock),) = turns

        def apply() -> None:
            update.write(plan, updates, clock)

        with tf.device(self._device):
            tf.cond(accepted, apply, lambda: None)
        return answer

    def _keep(self, updates: list[Update[Target]]) -> None:
        """Adds the push to those that wait, and applies them all if it is the last."""
        given = {part.target: part for part in updates}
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
            # If a table refuses them, all these pushes are dropped, and none is half kept.
            taken = tf.compat.v1.get_default_graph().get_operations()
            with tf.control_dependencies([op for op in taken if op.op_def.is_stateful]):
                self._write(merged)

        with tf.control_dependencies(kept):
            following = (place + 1) % self.rules.grads_to_wait
            counted = self.waiting.assign(following, read_value=False)
        with tf.control_dependencies([counted]):
            tf.cond(tf.equal(following, 0), apply_all, lambda: None)

    def _write(self, updates: list[Update[Target]], slowdown: tf.Tensor | None = None) -> None:
        update.check_and_write(plan_of(self._optimizer), updates, slowdown=slowdown)


def _is_atomic(target: Target) -> bool:
    """Whether one op of ours does all the writing, and so under the variable's lock."""
    has_stable_rows = target.storage is None or target.storage.has_stable_rows
    variable = target.variable
    in_kernel = library.has_kernel(rows.compute_dtype(variable.dtype), variable.device)
    return in_kernel and has_stable_rows and not (target.average or target.constraint)
