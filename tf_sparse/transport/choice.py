"""Picks the transport for a strategy."""

import tensorflow as tf

from tf_sparse.compat.tf.strategies import is_default
from tf_sparse.transport.base import Transport
from tf_sparse.transport.local import LocalTransport
from tf_sparse.transport.mirrored import MirroredTransport
from tf_sparse.transport.multi_worker import MultiWorkerTransport, has_several_workers
from tf_sparse.transport.servers import ServerTransport


def transport_for(strategy: tf.distribute.Strategy | None) -> Transport:
    if strategy is None or is_default(strategy):
        return LocalTransport()
    if isinstance(strategy, tf.distribute.TPUStrategy):
        raise ValueError("tf_sparse does not work under TPUStrategy.")
    if ServerTransport.serves(strategy):
        return ServerTransport(strategy)
    if has_several_workers(strategy):
        return MultiWorkerTransport(strategy)
    if strategy.num_replicas_in_sync > 1:
        return MirroredTransport(strategy)
    return LocalTransport(strategy)


def current_transport() -> Transport:
    """Returns the transport of the strategy in whose scope the caller is."""
    return transport_for(tf.distribute.get_strategy())
