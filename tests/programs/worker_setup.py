"""What the scenarios of worker.py share. Importing it joins the cluster, as the command says."""

import sys
from pathlib import Path

import tensorflow as tf
import thrift

import tf_sparse

thrift.apply()
FOLDER, SETUP, *SCENARIOS = Path(sys.argv[1]), *sys.argv[2:]
PATIENCE = 120
TIMEOUT = 10 if SETUP == "impatient" else PATIENCE


class Subclass(tf_sparse.distribute.MultiWorkerMirroredStrategy):
    def reduce(self, *arguments, **options):
        return super().reduce(*arguments, **options)


def create_strategy():
    if SETUP == "subclass":
        return Subclass(timeout=PATIENCE)
    if SETUP == "tensorflow":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if SETUP == "two_devices":
        # TensorFlow gives a worker several replicas only if they are GPUs.
        from tensorflow.python.distribute.collective_all_reduce_strategy import (
            CollectiveAllReduceExtended,
        )

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        CollectiveAllReduceExtended._initialize_local_devices = lambda self, resolver, worker: (
            (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"),
            "CPU",
        )
    return tf_sparse.distribute.MultiWorkerMirroredStrategy(timeout=TIMEOUT)


STRATEGY = create_strategy()
CHIEF = STRATEGY.extended.should_checkpoint


def failure(action, *arguments, **options):
    """Calls `action`, and returns the type and message of what it raises."""
    try:
        action(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
