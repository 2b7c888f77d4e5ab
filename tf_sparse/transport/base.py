"""The interface of a transport: how rows and gradients travel, and the job's topology."""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.topology import Topology
from tf_sparse.cluster.wire import Wire
from tf_sparse.ops import checks
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.mode import BackEnd, Mode
from tf_sparse.ops.picked import Picked
from tf_sparse.tables import turns
from tf_sparse.tables.span import Span
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.messages import ByReplica, D, Delivery, Request, SendOptions


class Transport(abc.ABC):
    """Fetches rows from their owners, and sends gradients to them, under one kind of strategy.

    Every process must make the same calls. The defaults suit shards that this process can address.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology = topology

    def fetch(self, requests: Sequence[Request]) -> list[Picked]:
        """Returns the encoded rows of each request, or raises if one of the conditions fails."""
        answers = []
        for stack, ids, conditions, training, wire, mode in requests:
            with placed(mode.device):
                ids = checks.once_held(conditions, ids, mode.is_ordinary)
                with on_host():
                    positions = stack.split_by_shard(ids)[:-1]
                    asked = [tf.gather(ids, places) for places in positions]
                    picks = tf.math.invert_permutation(tf.concat(positions, 0))
            found = []
            for shard, shard_ids in zip(stack.shards, asked, strict=True):
                with placed(shard.device):
                    found.append(wire.encode(stack.read(shard, shard_ids, training, mode)))
            answers.append(Picked(found, picks))
        return answers

    @abc.abstractmethod
    def send(self, outgoing: Sequence[ByReplica[D]], options: SendOptions) -> Delivery[D]:
        """Takes each gradient from each local replica, and returns what arrives in this process.

        Tables' rows go to their owners, and other gradients are summed over all the replicas.
        """

    @contextlib.contextmanager
    def between_steps(self, storages: Iterable[Storage]) -> Iterator[None]:
        """Runs the block once every process has come here, while no step uses these tables."""
        with turns.between_steps(storages):
            self.topology.processes.wait_for_all()
            yield

    def read_rows(self, stack: Stack, span: Span, ids: range | np.ndarray) -> np.ndarray:
        """Returns the rows of one table's valid ids, between steps. Each process has its ids."""
        if isinstance(ids, range) and not stack.storage.devices.spans_processes:
            return span.read(ids)
        return self.fetch_exactly(stack, span.stack_ids(ids), [], Mode(BackEnd.PORTABLE)).numpy()

    def fetch_exactly(
        self, stack: Stack, ids: tf.Tensor, conditions: Sequence[checks.Check], mode: Mode
    ) -> tf.Tensor:
        """Returns the rows of stack ids as they are stored, with no gradient and no marks."""
        (found,) = self.fetch([Request(stack, ids, conditions, False, Wire(), mode)])
        rows = found._replace(matrices=list(map(tf.stop_gradient, found.matrices))).values()
        return rows[:, :-1] if stack.storage.needs_marks(False) else rows
