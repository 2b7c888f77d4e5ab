"""The processes of a multi-worker strategy."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import tensorflow as tf

from tf_sparse.cluster.allocator import keep_freed_memory
from tf_sparse.cluster.collectives import Collectives, padded_size
from tf_sparse.cluster.processes import Processes, digest
from tf_sparse.cluster.route import agree
from tf_sparse.cluster.watchdog import Watchdog
from tf_sparse.ops import checks, texts

DEFAULT_TIMEOUT = 600.0

T = TypeVar("T")


class Workers(Processes):
    """Implements `Processes` by collectives, for several workers. Get one with `of(strategy)`."""

    _known: ClassVar[weakref.WeakKeyDictionary[object, "Workers"]] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy) -> "Workers":
        if strategy not in cls._known:
            cls._known[strategy] = cls(strategy)
        return cls._known[strategy]

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        resolver, devices = strategy.cluster_resolver, strategy.extended.worker_devices
        chiefs = len(resolver.cluster_spec().as_dict().get("chief", []))
        self.count = strategy.num_replicas_in_sync // len(devices)
        self.index = resolver.task_id + (chiefs if resolver.task_type == "worker" else 0)
        first_device = tf.DeviceSpec.from_string(devices[0])
        self.host = first_device.replace(device_type="CPU", device_index=0).to_string()
        self.watchdog = Watchdog(getattr(strategy, "timeout", DEFAULT_TIMEOUT))
        self._collectives = Collectives(self.count, self.host, self.watchdog.ordering_token)
        self._stack_numbers = itertools.count()
        with tf.init_scope():
            keep_freed_memory()  # here, because a job that only predicts builds no optimizer
            order = [numbers[0] for numbers in self.integers([self.index])]
        if order != list(range(self.count)):
            raise RuntimeError(f"TensorFlow ranks the workers in the unexpected order {order}.")

    def exchange(self, conversation: Callable[[Collectives], T], limited: bool = True) -> T:
        """Runs some collectives with no others between them, under the timeout if `limited`."""
        return self.watchdog.run_exchange(lambda: conversation(self._collectives), limited)

    def integers(self, numbers: Sequence[int]) -> list[list[int]]:
        vector = tf.constant(numbers, tf.int64)
        return self.exchange(lambda collectives: collectives.all_gather(vector)).numpy().tolist()

    def texts(self, text: str, limited: bool = True) -> list[str]:
        with tf.init_scope():
            encoded = tf.constant(text.encode(errors="replace"))
            found = self.exchange(lambda collectives: collectives.all_texts(encoded), limited)
            return [one.decode(errors="replace") for one in found.numpy()]

    def add_up(self, values: tf.Tensor) -> tf.Tensor:
        return self.exchange(lambda collectives: collectives.all_sum(values))

    def gather_matrices(self, matrices: Sequence[tf.Tensor], same_size: bool) -> list[tf.Tensor]:
        def gather(collectives: Collectives) -> list[tf.Tensor]:
            gathered = []
            for matrix in matrices:
                size = longest = tf.shape(matrix, tf.int64)[0]
                if not same_size:
                    longest = tf.reduce_max(collectives.all_gather(size[None]))
                padding = tf.cast(padded_size(longest), tf.int64) - size
                blocks = tf.tile(tf.pad(matrix, [[0, padding], [0, 0]])[None], [self.count, 1, 1])
                gathered += tf.unstack(collectives.all_to_all(blocks))
            return gathered

        return self.exchange(gather)

    def ask(
        self,
        subject: object,
        question: Sequence[tf.Tensor],
        answer: Callable[..., Sequence[tf.Tensor]],
        conditions: Sequence[checks.Check] = (),
    ) -> list[list[tf.Tensor]]:
        others = [worker for worker in range(self.count) if worker != self.index]

        def swap(collectives: Collectives, sent: dict[int, tf.Tensor], like: Any) -> dict[int, Any]:
            received = collectives.swap_texts([sent.get(w, "") for w in range(self.count)])
            with tf.device(self.host):
                return {worker: texts.parsed(received[worker], like) for worker in others}

        def conversation(collectives: Collectives) -> list[list[tf.Tensor]]:
            nothing = [tf.zeros([0], tf.int32)]
            (route,), _ = agree(collectives, self.index, nothing, conditions, digest(subject))
            with tf.control_dependencies([route.overflow]):  # which exists once all have agreed
                mine = [tf.identity(part) for part in question]
            asked = swap(collectives, dict.fromkeys(others, texts.serialized(mine)), mine)
            local = list(answer(*mine))
            replies = {worker: texts.serialized(answer(*asked[worker])) for worker in others}
            answers = {**swap(collectives, replies, local), self.index: local}
            return [answers[worker] for worker in range(self.count)]

        return self.exchange(conversation)

    def run_stock_collective(self, collective: Callable[[], T]) -> T:
        return self.watchdog.run_stock_collective(collective)

    def number_for_stack(self) -> int:
        return next(self._stack_numbers)
