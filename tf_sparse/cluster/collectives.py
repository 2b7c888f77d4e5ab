"""TensorFlow's collective ops among the workers, made safe for sizes that change at every step."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse.ops.texts import from_bytes

# Far from the group keys that TensorFlow counts up from 1.
_GROUP_KEY = 0x7F5A0000
_DTYPES = (tf.int64, tf.float32, tf.float64, tf.float16, tf.bfloat16)
# Sizes are rounded up to one of this many in each octave, which wastes 3% on average.
_SIZES_PER_OCTAVE = 16
_SIZES = np.unique(np.round(2 ** np.arange(0, 31, 1 / _SIZES_PER_OCTAVE)).astype(np.int32))
_MAX_WIDTH = tf.int32.max // (len(_DTYPES) * len(_SIZES)) - 1
_MAX_TEXT = 2048
_BYTES = np.array([bytes([code]).strip(b"\0") for code in range(256)], object)


def padded_size(size: int | tf.Tensor) -> tf.Tensor:
    """Rounds a size up to one that `all_to_all` takes. That is never 0, which would crash it."""
    return tf.gather(_SIZES, _size_number(size))


def _size_number(size: int | tf.Tensor) -> tf.Tensor:
    """Returns the padded size's place in `_SIZES`, with far fewer ops than `tf.searchsorted`."""
    wanted = tf.reshape(tf.cast(size, tf.int32), [1, 1])
    return tf.reshape(tf.raw_ops.LowerBound(sorted_inputs=_SIZES[None], values=wanted), [])


class Collectives:
    """The ops by which `count` workers exchange tensors.

    Two calls of one shape must not overlap, so `Workers.exchange` lends this out in turn.
    """

    def __init__(self, count: int, host: str, ordering_token: tf.Tensor) -> None:
        self.count, self._host = count, host
        self._ordering_token = ordering_token  # a handle: a graph keeps its ops in program order

    def all_to_all(self, blocks: tf.Tensor) -> tf.Tensor:
        """Sends block i of [count, padded size, width] to worker i, and returns what each sent."""
        width = blocks.shape[2]
        if width > _MAX_WIDTH:
            raise ValueError(
                f"Rows between workers may be {_MAX_WIDTH} wide, but these are {width}."
            )
        received = self._run(tf.raw_ops.CollectiveAllToAllV2, blocks, width)
        return tf.ensure_shape(received, [self.count, None, width])

    def all_sum(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the sum over the workers, with the same bits on each. The shape must be fixed."""
        size = values.shape.num_elements()
        padded = tf.pad(tf.reshape(values, [1, size]), [[0, 0], [0, padded_size(size) - size]])
        add = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op="Add", final_op="Id")
        return tf.reshape(self._run(add, padded, 0)[0, :size], values.shape)

    def all_gather(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns every worker's vector, of one fixed length, as the rows of a matrix."""
        return self.all_to_all(tf.tile(vector[None, None], [self.count, 1, 1]))[:, 0]

    def all_texts(self, text: tf.Tensor) -> tf.Tensor:
        """Returns every worker's string, cut off at a few thousand bytes."""
        packed = tf.io.decode_raw(text, tf.int64, fixed_length=_MAX_TEXT)
        codes = tf.cast(tf.bitcast(self.all_gather(packed), tf.uint8), tf.int32)
        return tf.strings.reduce_join(tf.gather(_BYTES, tf.reshape(codes, [self.count, -1])), 1)

    def swap_texts(self, texts: Sequence[tf.Tensor | str]) -> list[tf.Tensor]:
        """Sends string i, of any length, to worker i, and returns what each sent."""
        with tf.device(self._host):
            stacked = tf.stack(texts)
            lengths = tf.strings.length(stacked)
            header = tf.stack([lengths, tf.zeros_like(lengths) + tf.reduce_max(lengths)], 1)
            header = tf.cast(self.all_to_all(tf.cast(header, tf.int64)[:, None])[:, 0], tf.int32)
            size = padded_size(tf.reduce_max(header[:, 1]) // tf.int64.size + 1) * tf.int64.size
            words = tf.raw_ops.DecodePaddedRaw(
                input_bytes=stacked, fixed_length=size, out_type=tf.int64
            )
            received = self.all_to_all(tf.reshape(words, [self.count, -1, 1]))
            codes = tf.reshape(tf.bitcast(received, tf.uint8), [self.count, -1])
            return [from_bytes(codes[i, : header[i, 0]]) for i in range(self.count)]

    def _run(self, op: Callable[..., tf.Tensor], tensor: tf.Tensor, width: int) -> tf.Tensor:
        """Runs a collective op on the host, under a key that stands for its shape and dtype."""
        with tf.device(self._host):
            # TensorFlow ties a key to its first shape. A key made of the shape needs no counter,
            # which would fall out of step when one worker traces more often than another.
            kind = width * len(_DTYPES) + _DTYPES.index(tensor.dtype)
            return op(
                input=tensor,
                group_size=self.count,
                group_key=_GROUP_KEY,
                instance_key=kind * len(_SIZES) + _size_number(tf.shape(tensor)[1]),
                ordering_token=[self._ordering_token],
            )
