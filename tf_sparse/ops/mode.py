"""Which ops carry out a lookup or an update."""

import enum

import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import library


class BackEnd(enum.Enum):
    """It is resolved once for a lookup or an update, while that is traced, and passed on."""

    KERNEL = enum.auto()  # our ops
    PORTABLE = enum.auto()  # stock ops, where we have no kernel for the dtype or the device
    XLA = enum.auto()  # stock ops of fixed shapes, which cannot raise
    MAPPED = enum.auto()  # stock ops of fixed shapes, which `tf.vectorized_map` can rewrite
    EXPORT = enum.auto()  # stock ops on this process's own variables, for Keras's and TF's exports

    @property
    def is_ordinary(self) -> bool:
        """Whether the ops run as they were traced, and so may raise or be pinned to a device."""
        return self in (BackEnd.KERNEL, BackEnd.PORTABLE)

    @classmethod
    def of(cls, dtype: tf.DType, device: str = "") -> "BackEnd":
        """For arithmetic in this dtype on this device, or else on the caller's."""
        if compiling_with_xla():
            return cls.XLA
        return cls.KERNEL if library.has_kernel(dtype, device) else cls.PORTABLE

    @classmethod
    def of_lookup(cls, dtype: tf.DType, device: str) -> "BackEnd":
        if not tf.executing_eagerly() and not compiling_with_xla():
            if call_stack.vectorized_mapping() is not call_stack.Mapping.OUTSIDE:
                return cls.MAPPED
            if call_stack.exporting():
                return cls.EXPORT
        return cls.of(dtype, device)
