"""Chooses the device of ops, and keeps a step's small work on the host where there is a GPU.

The host must see a predicate before a branch, a size before an allocation, and the scalars of our
kernels. Each that is computed on a GPU stalls the step until it has been copied back. So ids are
checked and sorted out on the host, where they mostly come from, and only rows stay on the GPU.
"""

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import library

HOST = "/device:CPU:0"


def _is_apart() -> bool:
    """Whether ops run somewhere other than the host by default, and can be moved there."""
    return library.sees_gpu() and not compiling_with_xla()


def on_host(wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    """Places the ops of the block on the host, if that is `wanted` and there is a GPU."""
    return tf.device(HOST) if wanted and _is_apart() else contextlib.nullcontext()


def fetched(scalars: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns scalars of one dtype on the host, after one copy for them all."""
    if not _is_apart():
        return list(scalars)
    stacked = tf.stack(scalars)
    with on_host():
        return tf.unstack(stacked, len(scalars))


def placed(device: str | None) -> contextlib.AbstractContextManager[None]:
    """Places the ops of the block on a device. None leaves the caller's choice in force."""
    return tf.device(device) if device else contextlib.nullcontext()
