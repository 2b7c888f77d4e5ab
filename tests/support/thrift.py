"""Ways to spend less time in TensorFlow's tracing, which is most of what the tests cost."""

import atexit
import contextlib
import functools
import gc
import sys
import threading
import typing
from unittest import mock

import tensorflow as tf
from keras.src.trainers.epoch_iterator import EpochIterator
from sampling import EVERY_CASE
from tensorflow.python.framework import ops


def apply():
    """Makes the settings for a whole process. They change no result."""
    # Tracing makes millions of objects. Searching them for cycles would take a third of the time.
    gc.set_threshold(100_000, 20, 20)
    gc.freeze()
    atexit.register(gc.freeze)  # or the exit would free every graph, which is slow

    reserve_stack(threading.Thread._bootstrap_inner)  # each replica traces in a thread

    tf.data.Options = _options_without_autotuning

    # TensorFlow often asks whether a value fits a protocol, whose members 3.11 lists every time.
    if sys.version_info < (3, 12):
        typing._get_protocol_attrs = functools.cache(typing._get_protocol_attrs)

    if not EVERY_CASE:
        # Each op would keep the Python stack that made it, for TensorFlow's error messages.
        ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
        EpochIterator._enumerate_iterator = _steps_without_a_spare_iterator


def reserve_stack(function):
    """Makes Python keep all the frames below a call of `function` in one block of memory.

    Its own blocks have 16 KiB, and it maps and unmaps one whenever the stack crosses a boundary,
    which tracing does all the time. A frame too large for them gets a block with room to spare.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**16)


def _options_without_autotuning(make=tf.data.Options):
    """Keras gives these to a dataset of arrays. Autotuning can hold an epoch's end for seconds."""
    options = make()
    options.autotune.enabled = False
    return options


def _steps_without_a_spare_iterator(epochs, steps=EpochIterator._enumerate_iterator):
    """Keras ends an epoch by making an iterator, which it uses only with `steps_per_epoch`.

    Under a strategy an iterator costs more than a small epoch's steps.
    """
    vars(epochs).pop("_get_iterator", None)
    for step in steps(epochs):
        if epochs.steps_per_epoch is None:
            epochs._get_iterator = tuple
        yield step


@contextlib.contextmanager
def one_trace():
    """Makes `fit`, `evaluate` and `predict` trace their step only for batches of any size.

    Keras would trace it for a full batch first, and again for a short one. Tests whose batches
    are all full do without this, and so cover the trace in which the size is known.
    """

    def function(step=None, *arguments, make=tf.function, **options):
        traced = make(step, *arguments, **options)
        if not getattr(step, "__name__", "").startswith("one_step_on_data"):
            return traced

        def call(batch):
            if tf.executing_eagerly() and not traced.experimental_get_tracing_count():
                traced.get_concrete_function(tf.nest.map_structure(_spec_of_any_size, batch))
            return traced(batch)

        return call

    with mock.patch.object(tf, "function", function):
        yield


def _spec_of_any_size(value):
    empty = tf.nest.map_structure(lambda part: part[:0], value, expand_composites=True)
    full_spec, empty_spec = map(tf.type_spec_from_value, (value, empty))
    return full_spec.most_specific_common_supertype([empty_spec])
