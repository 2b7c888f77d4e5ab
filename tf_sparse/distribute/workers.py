"""The processes of a multi-worker strategy, and the collectives that we use among them."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_sparse.distribute.allocator import keep_freed_memory
from tf_sparse.distribute.watchdog import Watchdog

DEFAULT_TIMEOUT = 600.0

# Far from the group keys that TensorFlow counts up from 1.
_GROUP_KEY = 0x7F5A0000
_DTYPES = (tf.int64, tf.float32, tf.float64, tf.float16, tf.bfloat16)
# Sizes are rounded up to one of this many in each octave, which wastes 3% on average.
_SIZES_PER_OCTAVE = 16
_SIZES = np.unique(np.round(2 ** np.arange(0, 31, 1 / _SIZES_PER_OCTAVE)).astype(np.int32))
_MAX_WIDTH = tf.int32.max // (len(_DTYPES) * len(_SIZES)) - 1
_MAX_TEXT = 2048
_BYTES = np.array([bytes([code]).strip(b"\0") for code in range(256)], object)


def padded_size(size: Any) -> tf.Tensor:
    """The least size that `all_to_all` takes. It is never 0: an empty tensor would crash it."""
    return tf.gather(_SIZES, _size_number(size))


def _size_number(size: Any) -> tf.Tensor:
    return tf.searchsorted(_SIZES, [tf.cast(size, tf.int32)])[0]


class Workers:
    """Every worker must make the same calls in the same order."""

    _known: ClassVar[Any] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, strategy: tf.distribute.Strategy) -> "Workers | None":
        """None unless the strategy has several processes."""
        replicas = strategy.num_replicas_in_sync
        if replicas == 1 or replicas == len(strategy.extended.worker_devices):
            return None
        if strategy not in cls._known:
            cls._known[strategy] = cls(strategy)
        return cls._known[strategy]

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        resolver, devices = strategy.cluster_resolver, strategy.extended.worker_devices
        chiefs = len(resolver.cluster_spec().as_dict().get("chief", []))
        self.count: int = strategy.num_replicas_in_sync // len(devices)
        self.index: int = resolver.task_id + (chiefs if resolver.task_type == "worker" else 0)
        self.host = (
            tf.DeviceSpec.from_string(devices[0])
            .replace(device_type="CPU", device_index=0)
            .to_string()
        )
        self.watchdog = Watchdog(getattr(strategy, "timeout", DEFAULT_TIMEOUT))
        with tf.init_scope():
            keep_freed_memory()
            order = self.all_gather(tf.constant([self.index], tf.int64))[:, 0].numpy().tolist()
        if order != list(range(self.count)):
            raise RuntimeError(f"TensorFlow ranks the workers in the unexpected order {order}.")

    def all_to_all(self, blocks: tf.Tensor, limited: bool = True) -> tf.Tensor:
        """Sends block i of [count, padded size, width] to worker i, and returns what each sent."""
        width = blocks.shape[2]
        if width > _MAX_WIDTH:
            raise ValueError(
                f"Rows between workers may be {_MAX_WIDTH} wide, but these are {width}."
            )
        received = self._run(tf.raw_ops.CollectiveAllToAllV2, blocks, width, limited)
        return tf.ensure_shape(received, [self.count, None, width])

    def all_sum(self, values: tf.Tensor) -> tf.Tensor:
        """The same bits on every worker. `values` must have one fixed shape."""
        size = values.shape.num_elements()
        padded = tf.pad(tf.reshape(values, [1, size]), [[0, 0], [0, padded_size(size) - size]])
        add = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op="Add", final_op="Id")
        return tf.reshape(self._run(add, padded, 0, True)[0, :size], values.shape)

    def _run(self, op: Any, tensor: tf.Tensor, width: int, limited: bool) -> tf.Tensor:
        with tf.device(self.host):
            # TensorFlow ties a key to its first shape. A key made of the shape needs no counter,
            # which would fall out of step when one worker traces more often than another.
            kind = width * len(_DTYPES) + _DTYPES.index(tensor.dtype)
            key = kind * len(_SIZES) + _size_number(tf.shape(tensor)[1])
            group = {"group_size": self.count, "group_key": _GROUP_KEY, "ordering_token": []}
            return self.watchdog.run(lambda: op(input=tensor, instance_key=key, **group), limited)

    def all_gather(self, vector: tf.Tensor, limited: bool = True) -> tf.Tensor:
        """Every worker's vector, of one fixed length, as the rows of a matrix."""
        return self.all_to_all(tf.tile(vector[None, None], [self.count, 1, 1]), limited)[:, 0]

    def all_texts(self, text: Any, limited: bool = True) -> tf.Tensor:
        """Every worker's string, cut off at a few thousand bytes."""
        packed = tf.io.decode_raw(text, tf.int64, fixed_length=_MAX_TEXT)
        codes = tf.cast(tf.bitcast(self.all_gather(packed, limited), tf.uint8), tf.int32)
        return tf.strings.reduce_join(tf.gather(_BYTES, tf.reshape(codes, [self.count, -1])), 1)


def is_chief(workers: Workers | None) -> bool:
    """A lone process is its own chief."""
    return workers is None or workers.index == 0


def wait_for_all(workers: Workers | None) -> None:
    """Unlike `together`, has a time limit for a worker that never comes."""
    if workers:
        workers.all_texts("")


def from_chief(workers: Workers | None, text: str) -> str:
    return workers.all_texts(text)[0].numpy().decode() if workers else text


@contextlib.contextmanager
def together(workers: Workers | None) -> Iterator[None]:
    """Waits until every worker has done the block, and raises on all if it raised on any.

    The wait has no time limit, because the block may be long work such as writing files.
    """
    try:
        yield
    except Exception as error:
        if workers:
            workers.all_texts(f"{type(error).__name__}: {error}", limited=False)
        raise
    for index, text in enumerate(workers.all_texts("", limited=False).numpy() if workers else []):
        if text:
            raise RuntimeError(f"Worker {index} failed with {text.decode(errors='replace')}")
