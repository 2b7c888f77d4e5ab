"""The model that is exported: hardly anything but its table, which therefore decides."""

import keras

from benchmarks.common.memory import GIB
from benchmarks.common.workloads import Workload

WORKLOAD = Workload(2 * GIB // (4 * 64), 64, 65_536, 1.05)
IDS_AN_EXAMPLE = 26


def around(table: keras.Layer) -> keras.Model:
    ids = keras.Input((IDS_AN_EXAMPLE,), dtype="int64", name="ids")
    return keras.Model(ids, keras.layers.Dense(1)(keras.layers.Flatten()(table(ids))))
