"""Optimizer state for a large matrix that is in none of our layers, such as a stock table."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.tables.fixed.storage import FixedStorage
from tf_sparse.tables.layout import Layout, Section
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.storage import Storage


def state_for_variable(
    name: str, shape: Sequence[int], dtype: tf.DType, value: float, device: str
) -> Storage:
    """Returns a storage of one shard that is filled with `value`, in pieces and on huge pages."""
    layout = Layout([Section(Partition(shape[0]))])
    return FixedStorage(name, (), layout, shape[1:], dtype, DeviceMap((device,))).filled(value)
