"""Picks the transport for a strategy."""

import tensorflow as tf

from tf_sparse.compat.keras import keras_loops
from tf_sparse.compat.tf.strategies import has_several_workers, is_default
from tf_sparse.transport.base import Transport
from tf_sparse.transport.local import LocalTransport
from tf_sparse.transport.mirrored import MirroredTransport
from tf_sparse.transport.multi_worker import MultiWorkerTransport
from tf_sparse.transport.servers import USE_THE_TRAINER, ServerTransport


def transport_for(strategy: tf.distribute.Strategy | None) -> Transport:
    """Returns the strategy's transport, and has compat/ prepare the strategy for Keras's loops."""
    if strategy is None or is_default(strategy):
        return LocalTransport()
    if isinstance(strategy, tf.distribute.TPUStrategy):
        raise ValueError("tf_sparse does not work under TPUStrategy.")
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        keras_loops.refuse_under(strategy, USE_THE_TRAINER)
        return ServerTransport(strategy)
    if strategy.num_replicas_in_sync == 1:
        return LocalTransport(strategy)
    keras_loops.prepare(strategy)
    return (MultiWorkerTransport if has_several_workers(strategy) else MirroredTransport)(strategy)


def current_transport() -> Transport:
    return transport_for(tf.distribute.get_strategy())
