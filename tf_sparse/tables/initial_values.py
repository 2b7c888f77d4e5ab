"""Fills a table from a Keras initializer, with the same values under any sharding."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf
from keras import initializers

from tf_sparse.ops import library
from tf_sparse.ops.host import on_host
from tf_sparse.ops.rows import compute_dtype
from tf_sparse.tables.pieces import part_of
from tf_sparse.tables.span import TableSpan

# Changing this changes the table that a seed gives.
_BLOCK_ELEMENTS = 1 << 18
_LARGE_BYTES = 1 << 28
# The standard deviation of a unit normal distribution that is cut off at two.
_TRUNCATED_STDDEV = 0.87962566103423978

_VARIANCE_SCALING = (
    initializers.VarianceScaling,
    initializers.GlorotNormal,
    initializers.GlorotUniform,
    initializers.HeNormal,
    initializers.HeUniform,
    initializers.LecunNormal,
    initializers.LecunUniform,
)

_SAMPLERS = (
    tf.random.stateless_uniform,
    tf.random.stateless_normal,
    tf.random.stateless_truncated_normal,
)
# A stateless sampler, and its two parameters.
_Distribution = tuple[Callable[..., tf.Tensor], float, float]


class Agreement(Protocol):
    """How the processes that share a table come to the same random numbers."""

    @property
    def is_chief(self) -> bool: ...

    def from_chief(self, text: str) -> str: ...

    def tensor_from_chief(self, tensor: tf.Tensor) -> tf.Tensor: ...

    def together(self) -> AbstractContextManager[None]: ...


def _distribution(
    initializer: initializers.Initializer, rows: int, width: int
) -> _Distribution | None:
    """Only for Keras's own classes: a subclass may draw in any way."""
    kind = type(initializer)
    if kind is initializers.RandomUniform:
        return tf.random.stateless_uniform, initializer.minval, initializer.maxval
    if kind is initializers.RandomNormal:
        return tf.random.stateless_normal, initializer.mean, initializer.stddev
    if kind is initializers.TruncatedNormal:
        return tf.random.stateless_truncated_normal, initializer.mean, initializer.stddev
    own_axes = any(getattr(initializer, axes, None) for axes in ("input_axes", "output_axes"))
    if kind not in _VARIANCE_SCALING or own_axes:
        return None
    fan = {"fan_in": rows, "fan_out": width, "fan_avg": (rows + width) / 2}[initializer.mode]
    stddev = math.sqrt(initializer.scale / fan)
    if initializer.distribution == "truncated_normal":
        return tf.random.stateless_truncated_normal, 0.0, stddev / _TRUNCATED_STDDEV
    if initializer.distribution == "untruncated_normal":
        return tf.random.stateless_normal, 0.0, stddev
    return tf.random.stateless_uniform, -math.sqrt(3) * stddev, math.sqrt(3) * stddev


def _constant(initializer: initializers.Initializer) -> float | None:
    kind = type(initializer)
    if kind is initializers.Constant and np.ndim(initializer.value) == 0:
        return float(initializer.value)
    return {initializers.Zeros: 0.0, initializers.Ones: 1.0}.get(kind)


def method_of(initializer: initializers.Initializer) -> str:
    """Names the way in which a table would be filled. All processes must take the same."""
    if (constant := _constant(initializer)) is not None:
        return f"the constant {constant}"
    return "random blocks" if _distribution(initializer, 1, 1) else "one call of its initializer"


def key_distribution(
    initializer: initializers.Initializer, rows: int, width: int
) -> tuple[int, float, float]:
    """Describes the initializer as cc/cpu/initial_rows.h does, which draws a row for each key."""
    if (constant := _constant(initializer)) is not None:
        return 0, constant, 0.0
    if (distribution := _distribution(initializer, rows, width)) is None:
        raise ValueError(
            "A dynamic table draws each key's row by itself, so its `embeddings_initializer` must "
            "be a scalar constant, or one of the element-wise random classes in keras.initializers "
            "and no subclass of it, such as keras.initializers.RandomNormal. To give keys other "
            f"rows, use `set_rows`. Received: {_described(initializer)}"
        )
    sample, first, second = distribution
    return 1 + _SAMPLERS.index(sample), float(first), float(second)


def _described(initializer: initializers.Initializer) -> str:
    """Names it with its package, because TensorFlow's classes have the same names as Keras's."""
    if type(initializer) is initializers.Constant:
        return f"a Constant of shape {np.shape(initializer.value)}"
    named = initializer if inspect.isroutine(initializer) else type(initializer)
    package = str(named.__module__).partition(".")[0]
    return f"{named.__name__} from {package}"


def fixed_seed(initializer: initializers.Initializer) -> int | None:
    """Returns the seed if it is a number that the user gave."""
    seed = initializer.get_config().get("seed")
    return seed if isinstance(seed, int) else None


def agreed_seed(initializer: initializers.Initializer, processes: Agreement) -> int:
    seed = getattr(initializer, "seed", 0)
    if isinstance(seed, keras.random.SeedGenerator):
        seed = keras.random.randint((), 0, tf.int32.max, seed=seed)
    return int(processes.from_chief(str(int(seed))))


class TableInitializer:
    """Gives one table its initial values, and later gives some of its rows the same ones again."""

    def __init__(
        self, table: TableSpan, initializer: initializers.Initializer, processes: Agreement
    ) -> None:
        self._table, self._initializer, self._processes = table, initializer, processes
        self._dtype = compute_dtype(table.storage.dtype)
        self._block_rows = max(_BLOCK_ELEMENTS // table.shape[1], 1)
        self._is_on_host = not any(map(library.is_on_gpu, table.storage.variables.values()))

    def fill(self) -> None:
        if (constant := _constant(self._initializer)) is not None:
            self._table.fill(constant)
            return
        blocks = range(math.ceil(self._table.shape[0] / self._block_rows))
        with on_host(self._is_on_host):
            for ids, values in self._draw(blocks):
                self._table.write_rows(ids, values)

    def reset(self, ids: np.ndarray) -> None:
        """Takes distinct ids in ascending order."""
        if (constant := _constant(self._initializer)) is not None:
            self._table.write_ids(ids, np.broadcast_to(constant, (len(ids), self._table.shape[1])))
            return
        with on_host(self._is_on_host):
            for drawn, values in self._draw(np.unique(ids // self._block_rows).tolist()):
                wanted = ids[slice(*np.searchsorted(ids, [drawn.start, drawn.stop]))]
                rows = tf.cast(tf.gather(values, wanted - drawn.start), self._table.storage.dtype)
                self._table.write_ids(wanted, rows.numpy())

    @functools.cached_property
    def _seed(self) -> int:
        return agreed_seed(self._initializer, self._processes)

    def _draw(self, blocks: Sequence[int]) -> Iterator[tuple[range, tf.Tensor]]:
        """Yields the ids and values of at least those of the blocks that this process needs."""
        rows, width = self._table.shape
        length = self._block_rows
        ranges = {block: range(block * length, min((block + 1) * length, rows)) for block in blocks}
        if (distribution := _distribution(self._initializer, rows, width)) is None:
            yield from self._draw_at_once(ranges.values())
            return
        (sample, *parameters), seed = distribution, self._seed
        for block, ids in ranges.items():
            if self._table.holds_any(ids):
                key = tf.constant([seed, block], tf.int64)
                yield ids, sample((len(ids), width), key, *parameters, dtype=self._dtype)

    def _draw_at_once(self, ranges: Iterable[range]) -> Iterator[tuple[range, tf.Tensor]]:
        """Only the chief calls the initializer, whose randomness we cannot repeat elsewhere."""
        table, dtype, processes = self._table, self._dtype, self._processes
        size = math.prod(table.shape) * dtype.size
        if size >= _LARGE_BYTES:
            warnings.warn(
                f"The initializer of '{table.path}' is called once on the whole table, which takes "
                f"at least {size / 2**30:.1f} GiB more. Keras's element-wise initializers do not.",
                stacklevel=2,
            )
        whole = None
        with processes.together():
            if processes.is_chief:
                with on_host():
                    drawn = self._initializer(table.shape, dtype=dtype.name)
                    whole = tf.cast(tf.convert_to_tensor(drawn), dtype)
                table.check_shape(whole.shape)
        for ids in ranges:
            shape = (len(ids), table.shape[1])
            values = tf.zeros(shape, dtype) if whole is None else part_of(whole, ids)
            yield ids, processes.tensor_from_chief(values)
