import os

import pytest
from helpers import run_python

# Prints how many blocks glibc maps by themselves for one of 20 MiB, which it would unmap again.
SCRIPT = """
import ctypes
import tensorflow as tf
import tf_sparse

class Counts(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]

tf_sparse.SparseSGD().build([tf.Variable(0.0)])
list(tf.data.Dataset.from_generator(lambda: [1.0], output_signature=tf.TensorSpec([])))
libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Counts
before = libc.mallinfo2().values[3]
for _ in range(20):
    libc.malloc(20 << 20)
print("mapped:", libc.mallinfo2().values[3] > before)
"""


@pytest.mark.parametrize(
    "setting", [{}, {"MALLOC_MMAP_THRESHOLD_": "131072"}, {"TF_SPARSE_KEEP_MEMORY": "0"}], ids=str
)
def test_large_blocks_stay_in_the_heap_unless_the_user_has_chosen(setting):
    read_at_the_start = "MALLOC_MMAP_THRESHOLD_" in setting
    output = run_python("-c", SCRIPT, env={**os.environ, **setting}, fresh=read_at_the_start)
    assert f"mapped: {bool(setting)}" in output
