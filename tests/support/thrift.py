"""Settings that save time in every process of the tests, and change no graph and no result."""

import gc

import tensorflow as tf
from tensorflow.python.util import tf_stack


def apply():
    # Tracing makes millions of objects. Searching them for cycles would take a third of the time.
    gc.set_threshold(100_000, 20, 20)
    gc.freeze()

    # TensorFlow walks the Python stack for each op that it traces, to quote it in errors.
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack

    tf.data.Options = _options_without_autotuning


def _options_without_autotuning(make=tf.data.Options):
    """Keras gives these to a dataset of arrays. Autotuning can hold an epoch's end for seconds."""
    options = make()
    options.autotune.enabled = False
    return options
