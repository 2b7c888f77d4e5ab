"""Two stand-in GPUs, which cc/tests/stand_in/device.cc describes."""

import collections
import contextlib
import ctypes
import gc

import tensorflow as tf
from gpu_core import HOST_RUNTIME, SOURCES, compile_all, link

from tf_sparse.ops import library

_loaded = []


def build(folder):
    flags = ["-O1", "-w", "-DTF_SPARSE_GPU_PRIORITY=1", *tf.sysconfig.get_compile_flags()]
    sources = ["cc/tests/stand_in/device.cc", *SOURCES["GPU_OP_SOURCES"], *SOURCES["GPU_SOURCES"]]
    objects = compile_all([*sources, HOST_RUNTIME], folder, [f for f in flags if "std=" not in f])
    return link(["-shared", *objects, *tf.sysconfig.get_link_flags()], folder / "stand_in.so")


def load(path):
    """Call it before TensorFlow's runtime starts."""
    tf.load_op_library(path)
    _loaded.append(ctypes.CDLL(path))
    _loaded[0].stand_in_take_counters.restype = ctypes.c_char_p
    library.BUILD["cuda"] = "the stand-in"


def take_counters():
    """Returns what has happened since the last call, which must include no fault."""
    lines = _loaded[0].stand_in_take_counters().decode().splitlines()
    pairs = (line.split(" ", 1) for line in lines)
    counters = collections.Counter({name: int(value) for value, name in pairs})
    faults = [name for name in counters if name.startswith("fault")]
    assert not faults, faults
    return counters


@contextlib.contextmanager
def counting():
    """Yields a Counter, which has what the block did once that has ended."""
    take_counters()
    counters = collections.Counter()
    yield counters
    counters.update(take_counters())


@contextlib.contextmanager
def memory_limit(size):
    """Each device has only this many bytes to spare."""
    gc.collect()
    _loaded[0].stand_in_limit_memory(ctypes.c_int64(size))
    try:
        yield
    finally:
        _loaded[0].stand_in_limit_memory(ctypes.c_int64(1 << 33))


def mirrored():
    """There is no NCCL."""
    return tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"], tf.distribute.ReductionToOneDevice())
