"""The kernels that take ids, on a table and a state of more than 2^31 elements each.

Only a few rows are ever touched, so on the stand-in the arrays are address space and no memory.
"""

import functools

import numpy as np

from benchmarks.gpu import machine
from benchmarks.gpu.core import Array, Core, Table
from benchmarks.gpu.part import Checks, Settings

WIDTH = 64
BOUNDARY = 2**31 // WIDTH  # the first row whose offset is no int32
ROWS = BOUNDARY + 1000
IDS = np.array([ROWS - 1, BOUNDARY + 7, 3, BOUNDARY])
# Where offsets that wrapped around would land, and the neighbours.
OTHERS = np.array([999, 7, 0, BOUNDARY - 1, BOUNDARY + 1, ROWS - 2])
WATCHED = np.concatenate([IDS, OTHERS])


class _Large:
    def __init__(self, settings: Settings) -> None:
        machine.require_memory(settings, 2 * 4 * ROWS * WIDTH)
        self.core = Core(settings)
        self.table = Table([Array(self.core, (ROWS, WIDTH)) for _ in range(2)])
        self.random = np.random.default_rng(0)

    def draw(self, count: int) -> np.ndarray:
        """Small whole numbers, whose sums and products are exact."""
        return self.random.integers(1, 50, (count, WIDTH)).astype("float32")

    def reset(self) -> np.ndarray:
        """Returns the watched rows of the weights and the state, which plain copies have set."""
        for array in self.table.arrays:
            for row in WATCHED:
                array.write(row, self.draw(1))
        return self.watched()

    def watched(self) -> np.ndarray:
        return np.array([[a.read(row, 1)[0] for row in WATCHED] for a in self.table.arrays])


def _lookup(large: _Large) -> None:
    rows, found = large.reset()[0, : len(IDS)], large.core.send(large.draw(len(IDS)))
    large.table.look_up(large.core.send(IDS), None, found)
    np.testing.assert_array_equal(found.read(), rows)


def _pooling(large: _Large) -> None:
    rows, sums = large.reset()[0], large.core.send(large.draw(2))
    large.table.look_up(
        large.core.send(IDS), large.core.send(np.array([0, 0, 0, 1], "int32")), sums
    )
    np.testing.assert_array_equal(sums.read(), [rows[:3].sum(0), rows[3]])


def _scoring(large: _Large) -> None:
    rows, queries = large.reset()[0, : len(IDS)], large.draw(2)
    picks, scores = np.array([1, 0, 0, 1], "int32"), large.core.send(np.zeros(4, "float32"))
    send = large.core.send
    large.table.score(send(IDS), send(queries), send(picks), scores)
    np.testing.assert_array_equal(scores.read(), (rows * queries[picks]).sum(1))


def _writing(large: _Large) -> None:
    expected, values = large.reset(), large.draw(len(IDS))
    large.table.write(large.core.send(IDS), large.core.send(values))
    expected[0, : len(IDS)] = values
    np.testing.assert_array_equal(large.watched(), expected)


def _update(large: _Large) -> None:
    expected, values = large.reset(), large.draw(2 * len(IDS))
    large.table.update("adagrad", 0.5, large.core.send(np.tile(IDS, 2)), large.core.send(values))
    weights, squares = expected[:, : len(IDS)]
    gradient = values[: len(IDS)] + values[len(IDS) :]
    squares += gradient**2
    weights -= 0.5 * gradient / np.sqrt(squares)
    np.testing.assert_allclose(large.watched(), expected, rtol=1e-6)


def _reading_keys(large: _Large) -> None:
    rows, found = large.reset()[0, : len(IDS)], large.core.send(large.draw(len(IDS)))
    large.table.read_keys(large.core.send(IDS.astype("int32")), found)
    np.testing.assert_array_equal(found.read(), rows)


def _starting_keys(large: _Large) -> None:
    expected = large.reset()
    large.table.starter(IDS, -3, -3)()
    expected[0, : len(IDS)], expected[1, : len(IDS)] = -3, 1
    np.testing.assert_array_equal(large.watched(), expected)


def checks(settings: Settings) -> Checks:
    large = _Large(settings)
    every = _lookup, _pooling, _scoring, _writing, _update, _reading_keys, _starting_keys
    return {
        check.__name__[1:].replace("_", " "): functools.partial(check, large) for check in every
    }
