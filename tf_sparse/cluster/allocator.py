"""Makes glibc keep the memory that the next step will need.

glibc hands freed blocks of a few MB back to the kernel. TensorFlow lowers that to 128 KiB once a
process makes a generator dataset, as each distributed dataset does. Faulting a step's tensors and
messages in again can take as long as the rest of the step.
"""

import ctypes
import functools
import os
import platform

import tensorflow as tf

from tf_sparse.cluster.devices import create_plainly

# From malloc.h. The first value is the most that glibc takes. A pad of one whole heap keeps a
# thread's empty heaps mapped; it is only address space until it is used.
_SETTINGS = {
    "M_MMAP_THRESHOLD": (-3, 32 << 20),
    "M_TRIM_THRESHOLD": (-1, 256 << 20),
    "M_TOP_PAD": (-2, 64 << 20),
}


@functools.cache
def keep_freed_memory() -> None:
    """Changes glibc's settings once, unless the environment has set them or forbids it."""
    named = any(f"MALLOC{name[1:]}_" in os.environ for name in _SETTINGS)
    tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")
    declined = os.environ.get("TF_SPARSE_KEEP_MEMORY") == "0"
    if platform.libc_ver()[0] != "glibc" or named or tuned or declined:
        return
    # TensorFlow makes its change once in a process, so let that happen first.
    empty = functools.partial(
        tf.data.Dataset.from_generator, tuple, output_signature=tf.TensorSpec([])
    )
    create_plainly(lambda: iter(empty()), None)
    for parameter, value in _SETTINGS.values():
        ctypes.CDLL(None).mallopt(parameter, value)
