"""Two stand-in GPUs, which cc/tests/stand_in/device.cc describes."""

import collections
import contextlib
import ctypes
import gc
import os
import tempfile
from pathlib import Path

import tensorflow as tf
from gpu_core import HOST_RUNTIME, ROOT, SOURCES, compile_all, digest, link

from tf_sparse.ops import library

_loaded = []


def build():
    """Returns the path of the library, which is compiled again only when its inputs change."""
    flags = ["-O1", "-w", "-DTF_SPARSE_GPU_PRIORITY=1", *tf.sysconfig.get_compile_flags()]
    flags = [flag for flag in flags if "std=" not in flag]
    sources = ["cc/tests/stand_in/device.cc", *SOURCES["GPU_OP_SOURCES"], *SOURCES["GPU_SOURCES"]]
    sources.append(HOST_RUNTIME)
    ops = Path(library.__file__).with_name("libtf_sparse_ops.so")  # see cc/kernels/gpu_work.h
    path = ROOT / f"build/stand_in/{digest(sources, tf.__git_version__, ops, flags)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            objects = compile_all(sources, Path(folder), flags)
            parts = ["-shared", *objects, ops, *tf.sysconfig.get_link_flags()]
            link(parts, Path(folder, "library")).replace(path)
    return path


def load(path):
    """Call it before TensorFlow's runtime starts."""
    # The stand-in has no XLA. With this, ops that are marked for it run as any others do.
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_clustering_fuel=0"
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
