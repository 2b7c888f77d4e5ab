"""Takes a worker's gradients to the parameter servers, and applies them there.

The worker merges and sends them by the stages of step/update.py. Only when all have arrived is the
push judged and counted, under a lock on the server that has the step counter. So pushes travel side
by side, and the lock waits for no worker.

Mostly each server then applies its part by itself. Where pushes must take turns, they are instead
kept or applied while the lock is held, which costs a round trip between the servers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.devices import create_plainly
from tf_sparse.ops import library, rows
from tf_sparse.optimizers.base import SparseOptimizer, plan_of
from tf_sparse.optimizers.rules.ftrl import SparseFtrl
from tf_sparse.optimizers.state import state_of, with_owners
from tf_sparse.parameter_server.waiting import Slices, Sum
from tf_sparse.step import update
from tf_sparse.step.clock import Clock
from tf_sparse.step.plan import Target, Work
from tf_sparse.transport.messages import Outgoing


@dataclass(frozen=True)
class PushRules:
    """When a push is accepted, and when it waits: the arguments of `ParameterServerTrainer`."""

    grads_to_wait: int
    max_staleness: int | None
    staleness_modulation: bool
    sparse_reduction: str

    def __post_init__(self) -> None:
        arguments.positive_integer("grads_to_wait", self.grads_to_wait)
        arguments.one_of("sparse_reduction", self.sparse_reduction, ("mean", "sum"))
        limit = self.max_staleness
        if limit is not None and not (arguments.is_integer(limit) and limit >= 0):
            raise ValueError(
                "`max_staleness` must be None or an integer from 0 up. "
                f"Received: max_staleness={limit!r}"
            )
        if self.staleness_modulation and self.synchronous:
            raise ValueError(
                "`staleness_modulation` needs grads_to_wait=1: pushes that are applied together "
                "share one learning rate."
            )

    @property
    def synchronous(self) -> bool:
        """Whether pushes wait to be applied together."""
        return self.grads_to_wait > 1

    @property
    def limit(self) -> int | None:
        """The most staleness that is accepted."""
        return 0 if self.max_staleness is None and self.synchronous else self.max_staleness

    @property
    def in_rounds(self) -> bool:
        """Whether any push beyond those that an update still waits for would be rejected."""
        return self.synchronous and self.limit == 0


def version_of(optimizer: SparseOptimizer) -> tf.Tensor:
    """Returns how many updates the optimizer has applied, on the server that counts them."""
    with tf.device(optimizer.step_counter().device):
        return tf.cast(tf.convert_to_tensor(optimizer.iterations), tf.int64)


class Pushes:
    """The lock, the rules and the waiting gradients of one built optimizer's pushes.

    The optimizers that tables have of their own take their steps with it, at its version.
    """

    def __init__(self, optimizer: SparseOptimizer, rules: PushRules) -> None:
        self._all = with_owners(optimizer)
        if rules.staleness_modulation and any(isinstance(one, SparseFtrl) for one in self._all):
            raise ValueError(
                "`staleness_modulation` does not work with SparseFtrl, whose learning rate scales "
                "the whole weight and not only the step. Use `max_staleness` instead."
            )
        self._optimizer, self.rules = optimizer, rules
        self._device = optimizer.step_counter().device
        unique = f"tf_sparse_pushes_{id(self)}"
        self._mutex = create_plainly(partial(tf.raw_ops.MutexV2, shared_name=unique), self._device)
        self.waiting = create_plainly(partial(tf.Variable, 0, trainable=False), self._device)
        targets = {t: one.duplicates for one in self._all for t in state_of(one).all_targets()}
        self._rooms = {
            target: create_plainly(
                partial(self._waiting_room, target, targets[target]), target.device
            )
            for target in (targets if rules.synchronous else [])
        }
        self._takes_turns = rules.limit is not None or not all(map(_is_atomic, targets))
        state_of(optimizer).pending.add(self)

    def _waiting_room(self, target: Target, duplicates: str) -> Slices | Sum:
        if target.shard is None:
            return Sum(target, duplicates)
        return Slices(target, self.rules.grads_to_wait, duplicates)

    def forget(self) -> None:
        """Drops the pushes that wait. Later ones overwrite the slices."""
        self.waiting.assign(0)
        for target, room in self._rooms.items():
            if isinstance(room, Sum):
                with tf.device(target.device):
                    room.take(None)

    def push(self, works: Sequence[Work], version: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Traces one push of gradients that were computed from the weights at `version`.

        Returns whether it was accepted, the version after it, and its staleness.
        """
        outgoing = [[[self._share_of(part)] for part in update.merge_gradients(*w)] for w in works]
        arrived, _, is_sound = update.send([work.plan for work in works], outgoing)
        with tf.device(self._device):
            version = tf.identity(version)
            is_sound = None if is_sound is None else tf.identity(is_sound)
        parts = [
            (rows.ids_of(u.gradient), rows.values_of(u.gradient), u.occurrences)
            for _, updates in arrived
            for u in updates
        ]
        tensors = [tensor for part in (*parts, [is_sound]) for tensor in part if tensor is not None]
        with tf.control_dependencies([version, *tensors]):
            with tf.device(self._device):
                answer = self._receive(arrived, version, is_sound)
            accepted, version, staleness = (tf.gather(answer, i) for i in range(3))
            return accepted > 0, version, staleness

    def _share_of(self, part: Outgoing[Target]) -> Outgoing[Target]:
        """Divides a gradient by the number of pushes that are averaged with it."""
        is_sparse = isinstance(part.gradient, tf.IndexedSlices)
        if not self.rules.synchronous or (is_sparse and self.rules.sparse_reduction == "sum"):
            return part
        share = rows.values_of(part.gradient) / self.rules.grads_to_wait
        return dataclasses.replace(part, gradient=rows.with_values(part.gradient, share))

    def _receive(
        self, arrived: Sequence[update.Part], version: tf.Tensor, is_sound: tf.Tensor | None
    ) -> tf.Tensor:
        """Judges a push that has arrived, and keeps or applies it. Returns the answer as a vector.

        TensorFlow frees the lock if the step fails, or if its worker is lost.
        """
        lock = tf.raw_ops.MutexLock(mutex=self._mutex)
        first = len(lock.graph.get_operations())
        with tf.control_dependencies([lock]):
            staleness = version_of(self._optimizer) - version
            accepted = staleness >= 0
            if self.rules.limit is not None:
                accepted &= staleness <= self.rules.limit
            slowdown = tf.maximum(staleness, 1) if self.rules.staleness_modulation else None
            used = accepted
            # A skipped push is accepted, or its batch would be tried for ever.
            if skipping := state_of(self._optimizer).skipping:
                used &= is_sound
                _run_if(accepted & ~used, skipping.note)
            if self._rooms:
                _run_if(used, lambda: self._keep(arrived))
            elif self._takes_turns:
                _run_if(used, lambda: update.check_and_write(arrived, slowdown=slowdown))
            else:
                writes = [(plan, updates, Clock.read(plan, slowdown)) for plan, updates in arrived]
                for counter in (plan.step_counter for plan, _ in arrived):
                    counter.assign_add(tf.cast(used, counter.dtype), read_value=False)
            parts = accepted, version_of(self._optimizer), staleness
        with tf.control_dependencies(_stateful_ops(first)):
            freed = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([freed]):  # one tensor is one message to the worker
            answer = tf.identity(tf.stack([tf.cast(part, tf.int64) for part in parts]))
        if not self._takes_turns:  # each server writes without the lock
            _run_if(used, lambda: [update.write(*each) for each in writes])
        return answer

    def _keep(self, arrived: Sequence[update.Part]) -> None:
        """Adds the push to those that wait, and applies them all if it is the last."""
        given = {part.target: part for _, updates in arrived for part in updates}
        place = self.waiting.read_value()
        kept = []
        for target, room in self._rooms.items():
            with tf.device(target.device):
                kept.append(room.put(place, given.get(target)))

        def apply_all() -> None:
            merged = {}
            for target, room in self._rooms.items():
                with tf.device(target.device):
                    merged[target] = room.take(given.get(target))
            plans = [plan_of(one, self._optimizer) for one in self._all]
            parts = [(plan, [merged[target] for target in plan.targets]) for plan in plans]
            # If a table refuses them, all these pushes are dropped, and none is half kept.
            with tf.control_dependencies(_stateful_ops()):
                update.check_and_write(parts)

        with tf.control_dependencies(kept):
            following = (place + 1) % self.rules.grads_to_wait
            counted = self.waiting.assign(following, read_value=False)
        with tf.control_dependencies([counted]):
            _run_if(tf.equal(following, 0), apply_all)


def _run_if(condition: tf.Tensor, action: Callable[[], object]) -> None:
    def branch() -> None:
        action()

    tf.cond(condition, branch, lambda: None)


def _stateful_ops(first: int = 0) -> list[tf.Operation]:
    ops = tf.compat.v1.get_default_graph().get_operations()
    return [op for op in ops[first:] if op.op_def.is_stateful]


def _is_atomic(target: Target) -> bool:
    """Whether one op of ours does all the writing, and so under the variable's lock."""
    has_stable_rows = target.storage is None or target.storage.has_stable_rows
    variable = target.variable
    in_kernel = library.has_kernel(rows.compute_dtype(variable.dtype), variable.device)
    return in_kernel and has_stable_rows and not (target.average or target.constraint)
