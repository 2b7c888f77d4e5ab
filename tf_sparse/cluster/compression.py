"""What an optimizer's `compression` may be, and what it keeps. dense.py does the sending."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import keras
import tensorflow as tf

from tf_sparse import arguments


@dataclass(frozen=True)
class Compression:
    """A way to make dense gradients smaller while they travel between replicas."""

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


@keras.saving.register_keras_serializable("tf_sparse")
@dataclass(frozen=True)
class Float16(Compression):
    """Dense gradients travel between replicas in half precision, and come back in their dtype.

    Each weight's gradient is first scaled by a power of two, so that neither it nor its sum over
    the replicas can leave float16's range.

    This is a value for an optimizer's `compression`. :doc:`/docs/sending-less` says when it pays.

    Example:
        >>> import tf_sparse
        >>> tf_sparse.SparseAdam(compression=tf_sparse.distribute.Float16()).compression
        Float16()
    """


class Sparsifier(Compression):
    """Sends some of a gradient's entries, each with its index."""

    error_feedback: bool

    def choose(self, magnitudes: tf.Tensor, loss_scale: float) -> tf.Tensor:
        """Returns the int32 places of the entries to send. NaN is the largest magnitude."""
        raise NotImplementedError


@keras.saving.register_keras_serializable("tf_sparse")
@dataclass(frozen=True)
class TopK(Sparsifier):
    """Each replica sends only the largest entries of each dense gradient.

    This is a value for an optimizer's `compression`. :doc:`/docs/sending-less` says when it pays.

    Args:
        fraction: Of a weight's n entries, `ceil(fraction * n)` are sent. Among equal magnitudes the
            earlier go first.
        error_feedback: Whether a replica keeps what it did not send, and adds it to its next
            gradient. Otherwise that is lost.

    Raises:
        ValueError: `fraction` is not above 0 and at most 1.

    Example:
        >>> import tf_sparse
        >>> tf_sparse.SparseAdam(compression=tf_sparse.distribute.TopK(0.01)).compression
        TopK(fraction=0.01, error_feedback=True)
    """

    fraction: float
    error_feedback: bool = True

    def __post_init__(self) -> None:
        if not (arguments.is_real(self.fraction) and 0 < self.fraction <= 1):
            raise ValueError(
                f"`fraction` must be a number in (0, 1]. Received: fraction={self.fraction!r}"
            )

    def choose(self, magnitudes: tf.Tensor, loss_scale: float) -> tf.Tensor:
        count = math.ceil(Fraction(str(self.fraction)) * magnitudes.shape[0])  # 0.07 * 100 > 7
        # As integers, magnitudes keep their order, and NaN has a place in it.
        ranks = tf.bitcast(magnitudes, tf.int32 if magnitudes.dtype.size == 4 else tf.int64)
        return tf.math.top_k(ranks, count, sorted=False).indices


@keras.saving.register_keras_serializable("tf_sparse")
@dataclass(frozen=True)
class Threshold(Sparsifier):
    """Each replica sends only those entries of its dense gradients that are large enough.

    This is a value for an optimizer's `compression`. :doc:`/docs/sending-less` says when it pays.

    Args:
        magnitude: The least that is sent. Keras has divided a replica's gradient by the number of
            replicas before it is judged.
        error_feedback: As in `TopK`.

    Raises:
        ValueError: `magnitude` is not a finite number from 0 up.

    Example:
        >>> import tf_sparse
        >>> tf_sparse.SparseAdam(compression=tf_sparse.distribute.Threshold(0.001)).compression
        Threshold(magnitude=0.001, error_feedback=True)
    """

    magnitude: float
    error_feedback: bool = True

    def __post_init__(self) -> None:
        arguments.number("magnitude", self.magnitude)

    def choose(self, magnitudes: tf.Tensor, loss_scale: float) -> tf.Tensor:
        large = magnitudes >= float(self.magnitude) * loss_scale
        return tf.cast(tf.where(large | tf.math.is_nan(magnitudes))[:, 0], tf.int32)


def get(compression: object) -> Compression | None:
    """Returns the compression that an argument or a saved config stands for, or raises."""
    if isinstance(compression, dict):
        compression = keras.saving.deserialize_keras_object(compression)
    if not isinstance(compression, Float16 | TopK | Threshold | None):
        raise TypeError(
            "`compression` must be tf_sparse.distribute.Float16(), TopK(fraction), "
            f"Threshold(magnitude) or None. Received: compression={compression!r}"
        )
    return compression


def keeps_residuals(compression: Compression | None) -> bool:
    return isinstance(compression, Sparsifier) and bool(compression.error_feedback)


class Residual(keras.Variable):
    """What each replica has not yet sent of a gradient. Reading sums, and assigning divides."""

    def __init__(
        self, shape: Sequence[int], dtype: tf.DType, name: str, part_count: int, process: int
    ) -> None:
        """`part_count` is over all processes, and `process` is this one's number."""
        self.part_count = part_count
        self._process = process
        apart = {"aggregation": "sum", "synchronization": "on_read"} if part_count > 1 else {}
        super().__init__("zeros", tuple(shape), dtype.name, trainable=False, name=name, **apart)

    def parts(self) -> dict[int, tf.Variable]:
        """Returns this process's parts, by the number of their replica."""
        local = self.value.values if self.part_count > 1 else [self.value]
        return dict(enumerate(local, self._process * len(local)))
