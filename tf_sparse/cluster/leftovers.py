"""Frees the shards that a killed chief has left on its parameter servers.

TensorFlow keeps a chief's variables until it has not heard of that chief for ten minutes, so a job
that restarts sooner would need the memory twice. Each server therefore has a list of the shards'
handles, under the chief's address. Whoever listens at that address now knows that their maker is
dead. The handles are serialised, so the list keeps no shard alive.
"""

import hashlib
import threading
from typing import ClassVar

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly


class ShardList:
    """The shards that one chief has on one server. A process has one for each: get it with `of`."""

    _known: ClassVar[dict[tuple[str, str], "ShardList"]] = {}
    _lock: ClassVar = threading.Lock()

    @classmethod
    def of(cls, chief: str, device: str) -> "ShardList":
        """Returns the list. The first call frees the shards of that address's earlier chief."""
        with cls._lock:
            if (chief, device) not in cls._known:
                cls._known[chief, device] = create_plainly(lambda: cls(chief, device), device)
            return cls._known[chief, device]

    def __init__(self, chief: str, device: str) -> None:
        self._device = device
        name = f"tf_sparse_shards_{hashlib.sha256(chief.encode()).hexdigest()}"
        self._list = tf.raw_ops.VarHandleOp(dtype=tf.string, shape=[None, 2], shared_name=name)
        if tf.raw_ops.VarIsInitializedOp(resource=self._list):
            for handle, dtype in self._entries().numpy():
                _free(tf.io.parse_tensor(handle, tf.resource), tf.as_dtype(dtype.decode()))
        tf.raw_ops.AssignVariableOp(resource=self._list, value=tf.zeros([0, 2], tf.string))

    def add(self, variable: tf.Variable) -> None:
        def append() -> None:
            entry = tf.stack([tf.io.serialize_tensor(variable.handle), variable.dtype.name])
            longer = tf.concat([self._entries(), entry[None]], 0)
            tf.raw_ops.AssignVariableOp(resource=self._list, value=longer)

        with self._lock:
            create_plainly(append, self._device)

    def _entries(self) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self._list, dtype=tf.string)


def _free(handle: tf.Tensor, dtype: tf.DType) -> None:
    """Empties a variable that still exists. Only the dead chief's handle could destroy it."""
    if tf.raw_ops.VarIsInitializedOp(resource=handle):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([0], dtype))
