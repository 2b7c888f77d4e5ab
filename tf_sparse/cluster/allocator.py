"""Makes glibc keep the memory that the next step's messages will need.

TensorFlow has every block of 128 KiB or more unmapped when it is freed, from the moment that a
process makes a generator dataset, as each distributed dataset does. gRPC copies a message through
several such blocks, and faulting them in again can take as long as the rest of the step.
"""

import ctypes
import functools
import os
import platform

import tensorflow as tf

# From malloc.h. The first value is the most that glibc takes. A pad of one whole heap keeps a
# thread's empty heaps mapped; it is only address space until it is used.
_SETTINGS = {
    "M_MMAP_THRESHOLD": (-3, 32 << 20),
    "M_TRIM_THRESHOLD": (-1, 256 << 20),
    "M_TOP_PAD": (-2, 64 << 20),
}


def _user_has_chosen() -> bool:
    named = any(f"MALLOC{name[1:]}_" in os.environ for name in _SETTINGS)
    return named or "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "")


@functools.cache
def keep_freed_memory() -> None:
    if platform.libc_ver()[0] != "glibc" or _user_has_chosen():
        return
    # TensorFlow makes its change once in a process, so let that happen first.
    iter(tf.data.Dataset.from_generator(tuple, output_signature=tf.TensorSpec([])))
    for parameter, value in _SETTINGS.values():
        ctypes.CDLL(None).mallopt(parameter, value)
