"""How an export stores a table's rows, and the stock ops that read them back."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import tensorflow as tf


class Encoding:
    """Stores a row as it is, in the dtype `name`. A subclass may store it in several parts."""

    def __init__(self, name: str, width: int) -> None:
        self.name, self.width = name, width

    @property
    def parts(self) -> list[tf.TensorSpec]:
        """Describes one row of each array that is stored."""
        return [tf.TensorSpec([self.width], self.name)]

    @property
    def row_bytes(self) -> int:
        return sum(part.shape[0] * part.dtype.size for part in self.parts)

    def encode(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows.astype(self.name, copy=False)]

    def decode(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return parts[0]


class Half(Encoding):
    """Stores 16-bit floats as int16, because LiteRT cannot gather half-precision floats."""

    @property
    def parts(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([self.width], tf.int16)]

    def encode(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows.astype(tf.as_dtype(self.name).as_numpy_dtype).view(np.int16)]

    def decode(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.cast(tf.bitcast(parts[0], self.name), tf.float32)


class Int8(Encoding):
    """Stores a byte for each value, which is `code * scale + minimum` with its row's range."""

    _STEPS: ClassVar = 255
    _RANGE: ClassVar = Encoding("float32", 2)  # of the scale and the minimum

    @property
    def parts(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([self.width], tf.uint8), *self._RANGE.parts]

    def encode(self, rows: np.ndarray) -> list[np.ndarray]:
        # Both are rounded outwards, so that the codes still span the row.
        minimum = self._rounded(rows.min(1).astype(np.float64), -1)
        scale = self._rounded((rows.max(1).astype(np.float64) - minimum) / self._STEPS, 1)
        steps = rows - minimum[:, None]
        steps /= np.where(scale > 0, scale, 1)[:, None]
        codes = np.rint(steps, out=steps).clip(0, self._STEPS, out=steps).astype(np.uint8)
        return [self._pack(codes), *self._RANGE.encode(np.stack([scale, minimum], 1))]

    def decode(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        scale, minimum = tf.split(self._RANGE.decode(parts[1:]), 2, 1)
        return self._unpack(tf.cast(parts[0], tf.float32)) * scale + minimum

    def _rounded(self, values: np.ndarray, direction: int) -> np.ndarray:
        """Rounds to the dtype of the range: up if `direction` is 1, and down if it is -1."""
        near = values.astype(tf.as_dtype(self._RANGE.name).as_numpy_dtype)
        further = np.nextafter(near, np.full_like(near, direction * np.inf))
        falls_short = direction * near.astype(np.float64) < direction * values
        return np.where(falls_short, further, near).astype(np.float32)

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def _unpack(self, stored: tf.Tensor) -> tf.Tensor:
        return stored


class Int4(Int8):
    """Stores a row's first half in the low four bits of the bytes, and the rest in the high ones.

    The scale and the minimum are bfloat16, which has the range of float32.
    """

    _STEPS = 15
    _RANGE = Half("bfloat16", 2)

    @property
    def parts(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([(self.width + 1) // 2], tf.uint8), *self._RANGE.parts]

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        low, high = np.split(np.pad(codes, [(0, 0), (0, self.width % 2)]), 2, 1)
        return low | high << 4

    def _unpack(self, stored: tf.Tensor) -> tf.Tensor:
        high = tf.floor(stored * (1 / 16))
        codes = tf.concat([stored - 16 * high, high], 1)
        return codes[:, :-1] if self.width % 2 else codes


class Fused(Encoding):
    """Stores another encoding's parts side by side, so that one op reads or writes a whole row."""

    def __init__(self, inner: Encoding) -> None:
        super().__init__(inner.name, inner.width)
        self._inner = inner

    @property
    def parts(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([self._inner.row_bytes], tf.uint8)]

    def encode(self, rows: np.ndarray) -> list[np.ndarray]:
        return [np.concatenate([part.view(np.uint8) for part in self._inner.encode(rows)], 1)]

    def decode(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        codes, ranges = self._inner.parts
        first, rest = tf.split(parts[0], [codes.shape[0], ranges.shape[0] * ranges.dtype.size], 1)
        rest = tf.reshape(rest, [-1, ranges.shape[0], ranges.dtype.size])
        return self._inner.decode([first, tf.bitcast(rest, ranges.dtype)])


_KINDS = {"float16": Half, "bfloat16": Half, "int8": Int8, "int4": Int4}


def named(name: str, width: int, updatable: bool) -> Encoding:
    """Returns the encoding for a dtype's name. That of an updatable export has only one part."""
    encoding = _KINDS.get(name, Encoding)(name, width)
    return Fused(encoding) if updatable and len(encoding.parts) > 1 else encoding


def encode_checked(
    encoding: Encoding, rows: np.ndarray, ids: Sequence[int] | np.ndarray, table: str
) -> tuple[list[np.ndarray], float]:
    """Returns the parts and the largest error. Rows that the encoding cannot hold are refused."""
    if encoding.name == rows.dtype.name or not rows.size:
        return encoding.encode(rows), 0.0
    with np.errstate(all="ignore"):
        wide = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
        parts = encoding.encode(wide)
        errors = np.asarray(encoding.decode(parts)) - wide
        np.abs(errors, out=errors)
    if np.isfinite(error := errors.max()):
        return parts, float(error)
    bad = int(np.argmin(np.isfinite(errors).all(1)))
    if np.isfinite(wide[bad]).all():
        wider = "bfloat16" if encoding.name == "float16" else "float32"
        cause = f'values too large for {encoding.name}. Use the `table_dtype` "{wider}"'
    else:
        cause = f"NaN or inf, so it is not stored as {encoding.name}. Mend it with `reset_rows`"
    raise ValueError(f"In table '{table}', the row of id {ids[bad]} holds {cause}.")
