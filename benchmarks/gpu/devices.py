"""Starts TensorFlow on the card, or on the stand-in devices of tests/support/stand_in.py."""

import keras
import stand_in
import tensorflow as tf

from benchmarks.gpu.part import Checks, NotRunError, Settings
from tf_sparse.ops import library

LOGICAL_MIB = 1024


def start(settings: Settings, logical_gpus: int = 1) -> None:
    """Call it before TensorFlow's runtime starts. The stand-in always has two devices."""
    if settings.stand_in:
        stand_in.load(str(stand_in.build()))
    if not (cards := tf.config.list_physical_devices("GPU")):
        raise NotRunError(
            f"TensorFlow {tf.__version__} sees no GPU. `pip install 'tensorflow[and-cuda]'` brings "
            "the libraries that it needs."
        )
    if logical_gpus > 1 and not settings.stand_in:
        parts = [tf.config.LogicalDeviceConfiguration(memory_limit=LOGICAL_MIB)] * logical_gpus
        tf.config.set_logical_device_configuration(cards[0], parts)


def start_for_checks(settings: Settings, logical_gpus: int = 1) -> None:
    start(settings, logical_gpus)
    tf.config.experimental.enable_tensor_float_32_execution(False)  # The CPU has no TF32.
    keras.utils.set_random_seed(0)


def default_jit(settings: Settings) -> str | bool:
    """Returns Keras's default for `jit_compile`, unless the stand-in would have to run XLA."""
    return False if settings.stand_in else "auto"


def facts(settings: Settings) -> Checks:
    start(settings)
    versions = f"TensorFlow {tf.__version__} and Keras {keras.__version__}"
    theirs = tf.sysconfig.get_build_info().get("cuda_version", "unknown")
    text = f"{versions}. TensorFlow's CUDA is {theirs}, and tf_sparse's is {library.BUILD['cuda']}."
    return {"it sees a GPU": lambda: text}
