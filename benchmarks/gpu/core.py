"""Arrays on the card and the kernels that work on them, through core.cc and card.cu."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.gpu import build
from benchmarks.gpu.part import FailedError, Settings

SCRATCH_BYTES = 1 << 28
NO_BAD_ID = 2**32 - 1  # Report::kNone
# Each rule's number of state arrays, and the hyperparameters at step t that match PyTorch's.
RULES: dict[str, tuple[int, Callable[[int], list[float]]]] = {
    "adam": (2, lambda t: [0.9, 0.999, 1e-8, t]),
    "adagrad": (1, lambda t: [0, 1e-10]),
}

# The structs of cc/core/key_rows.h and cc/core/initializer.h.
NEW_ROW = np.dtype([("hash", "u8"), ("row", "i4"), ("table", "i4")])
FRESH_STATE = np.dtype([("array", "u8"), ("row_words", "i8"), ("word", "f4")], align=True)
INITIALIZER = np.dtype([("distribution", "i4"), ("first", "f4"), ("second", "f4")])
UNIFORM = 1  # Distribution::kUniform


class _Workspace(ctypes.Structure):
    _fields_ = ("scratch", ctypes.c_void_p), ("bytes", ctypes.c_int64), ("report", ctypes.c_void_p)


class _Table(ctypes.Structure):
    _fields_ = ("arrays", ctypes.c_void_p * 4), ("rows", ctypes.c_int64), ("width", ctypes.c_int64)


class Array:
    """Memory on the card, which holds rubbish at first."""

    def __init__(self, core: "Core", shape: tuple[int, ...], dtype: DTypeLike = "float32") -> None:
        self.core, self.shape, self.dtype = core, shape, np.dtype(dtype)
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.bytes = len(self) * self.row_bytes
        core.call("card_allocate", ctypes.byref(memory := ctypes.c_void_p()), self.bytes)
        self.address = memory.value or 0
        weakref.finalize(self, core.library.card_free, memory, ctypes.c_int64(self.bytes))

    def __len__(self) -> int:
        return self.shape[0]

    def _row(self, row: int) -> int:
        return self.address + int(row) * self.row_bytes

    def write(self, start: int, rows: np.ndarray) -> None:
        rows = np.ascontiguousarray(rows, self.dtype)
        assert rows.shape[1:] == self.shape[1:] and start + len(rows) <= len(self)
        self.core.enqueue("copy", self._row(start), rows.ctypes.data, rows.nbytes)
        self.core.wait()

    def read(self, start: int = 0, count: int | None = None) -> np.ndarray:
        length = min(count or len(self), len(self) - start)
        rows = np.empty((length, *self.shape[1:]), self.dtype)
        self.core.enqueue("copy", rows.ctypes.data, self._row(start), rows.nbytes)
        self.core.wait()
        return rows

    def tile(self, block: np.ndarray) -> "Array":
        """Sets row i to `block[i % len(block)]`, and sends only the block over the bus."""
        self.write(0, block[: len(self)])
        filled = len(block)
        while filled < len(self):
            count = min(filled, len(self) - filled)
            self.core.enqueue("copy", self._row(filled), self.address, count * self.row_bytes)
            filled += count
        return self


class Table:
    """Weights and state. Its methods enqueue a kernel's work, and do not wait for it."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays, self.core, self.steps = arrays, arrays[0].core, 0
        addresses = (ctypes.c_void_p * 4)(*(array.address for array in arrays))
        self._table = ctypes.pointer(_Table(addresses, *arrays[0].shape))

    def update(self, rule: str, rate: float, ids: Array | None, values: Array) -> None:
        """Without ids, the gradient is dense."""
        self.steps += 1
        numbers = (ctypes.c_double * 4)(*RULES[rule][1](self.steps))
        arguments = rule.encode(), ctypes.c_double(rate), numbers, ids, len(values), values
        self.core.enqueue("update", self._table, *arguments)

    def look_up(self, ids: Array, bags: Array | None, sums: Array) -> None:
        self.core.enqueue("look_up", self._table, ids, len(ids), bags, sums, len(sums))

    def score(self, ids: Array, queries: Array, picks: Array, scores: Array) -> None:
        self.core.enqueue("score", self._table, ids, len(ids), queries, len(queries), picks, scores)

    def write(self, ids: Array, values: Array) -> None:
        self.core.enqueue("write", self._table, ids, len(ids), values)

    def merge(self, ids: Array, values: Array, distinct: Array, counts: Array, sums: Array) -> None:
        self.core.enqueue("merge", self._table, ids, len(ids), values, distinct, counts, sums)

    def unique(self, ids: Array, distinct: Array, places: Array) -> None:
        self.core.enqueue("unique", self._table, ids, len(ids), distinct, places)

    def read_keys(self, rows: Array, found: Array) -> None:
        self.core.enqueue("read_keys", self._table, rows, len(rows), found)

    def starter(self, rows: np.ndarray, low: float, high: float) -> Callable[[], None]:
        """Returns a call that draws these rows between the limits, and sets their state to 1."""
        new = np.zeros(len(rows), NEW_ROW)
        new["hash"] = new["row"] = rows
        states = [(array.address, array.shape[1], 1) for array in self.arrays[1:]]
        initializer = np.array([(UNIFORM, low, high)], INITIALIZER)
        arrays = map(self.core.send, (new, initializer, np.array(states, FRESH_STATE)))
        arguments = self._table, next(arrays), len(rows), *arrays, len(states)
        return lambda: self.core.enqueue("start_keys", *arguments)


def _as_argument(value: Any) -> Any:
    """Sizes and addresses have 64 bits, where ctypes would pass an `int` in 32."""
    if isinstance(value, Array):
        return ctypes.c_void_p(value.address)
    return ctypes.c_int64(value) if isinstance(value, int) else value


class Core:
    def __init__(self, settings: Settings) -> None:
        self.library = ctypes.CDLL(str(build.library_path(settings)))
        self._scratch = Array(self, (SCRATCH_BYTES,), "uint8")
        self.call("card_pin", ctypes.byref(report := ctypes.c_void_p()), 256)
        self._bad_places = (ctypes.c_uint32 * 2).from_address(report.value or 0)
        self._bad_places[:] = [NO_BAD_ID] * 2
        self._space = ctypes.pointer(_Workspace(self._scratch.address, SCRATCH_BYTES, report))

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self.library, name)
        function.restype = ctypes.c_char_p
        if problem := function(*map(_as_argument, arguments)):
            raise FailedError(f"{name} failed: {problem.decode()}")

    def enqueue(self, name: str, *arguments: Any) -> None:
        self.call(f"core_{name}", self._space, *arguments)

    def wait(self) -> None:
        """A kernel that refused its input did no work, and must not be timed as if it had."""
        self.call("card_wait")
        if min(self._bad_places) != NO_BAD_ID:
            raise FailedError(f"A kernel refused good input, at place {min(self._bad_places)}.")

    def send(self, values: np.ndarray) -> Array:
        array = Array(self, values.shape, values.dtype)
        array.write(0, values)
        return array
