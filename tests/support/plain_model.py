"""A whole model in float64 NumPy: tables of either kind, their bags, a gain, and the optimizer.

Every table has `ROWS` ids, which a dynamic one knows by other numbers. A feature's output is the
gain times its rows, and the loss is half the squared distance of the outputs from their targets.
"""

from typing import NamedTuple

import numpy as np
from reference import Reference, pool

ROWS = 12
MAX_NORM = 0.7
# The distance between neighbouring numbers is at most this much of their size.
SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_GIVEN = 2  # the array of state that FTRL does not need, which here marks rows that were given


class TableSpec(NamedTuple):
    name: str
    dynamic: bool
    width: int
    start: float  # every entry of an initial row
    given: np.ndarray | None  # its `weights`
    combiner: str | None
    mask_zero: bool
    constraint: str | None  # "non_neg", "rows" or "columns"
    dtype: str
    min_count: int
    ttl: int | None


class Batch(NamedTuple):
    """One feature's part of a step."""

    ids: np.ndarray  # a matrix
    weights: np.ndarray  # for bags
    targets: np.ndarray


class PlainModel(Reference):
    def __init__(self, specs, kind, rate, options):
        tables = [np.full((ROWS, spec.width), spec.start) for spec in specs]
        super().__init__(kind, [*tables, np.ones(1)], rate, **options)
        self.specs, self.window = specs, options.get("gradient_accumulation_steps", 1)
        self.fresh = [[array.copy() for array in state] for state in self.state]
        self.held = [np.full(ROWS, not spec.dynamic) for spec in specs]
        self.seen, self.dates = np.zeros((2, len(specs), ROWS), int)
        self.clocks, self.trained = [0] * len(specs), set()
        self.observed = {}
        for table, spec in enumerate(specs):
            if spec.given is not None:
                self.set_rows(table, np.arange(ROWS), spec.given)

    def mixing(self, table, ids, weights):
        """Returns the matrix that turns the table into a feature's rows, and the ids that count."""
        spec = self.specs[table]
        if spec.combiner is None:
            return np.eye(ROWS)[ids.ravel()], ids.ravel()
        bags = [[None if spec.mask_zero and i == 0 else i for i in bag] for bag in ids]
        present = np.array([i for bag in bags for i in bag if i is not None], int)
        return pool(np.eye(ROWS), bags, weights, spec.combiner), present

    def rows(self, table):
        return self.weights[table] * self.held[table][:, None]

    def predict(self, table, ids):
        return self.weights[-1] * self.mixing(table, ids, np.ones(ids.shape))[0] @ self.rows(table)

    def step(self, batches, observed=None):
        """Takes a `Batch` for each table that the loss uses, and half-precision tables' results."""
        gain, self.observed = self.weights[-1], observed or {}
        gradients = [*[None] * len(self.specs), np.zeros(1)]
        for table, (ids, weights, targets) in batches.items():
            spec = self.specs[table]
            learns = self.held[table] | (spec.min_count == 1)
            mixing, present = self.mixing(table, ids, weights)
            found = mixing @ (self.weights[table] * learns[:, None])
            errors = gain * found - targets.reshape(found.shape)
            gradients[-1] += np.sum(errors * found)
            occurrences = np.bincount(present, minlength=ROWS)
            each = gain * mixing.T @ errors / np.maximum(occurrences, 1)[:, None]
            gradients[table] = present[learns[present]], each[present[learns[present]]]
            self.seen[table] += occurrences
            self.held[table] |= self.seen[table] >= spec.min_count
            self.dates[table, present] = self.clocks[table] + 1
            self.trained |= {table} if len(present) else set()
        self.apply(gradients)

    def update(self, step, divisor):
        super().update(step, divisor)
        for table in sorted(self.trained):
            spec, rows, touched = self.specs[table], self.weights[table], self.counts[table] > 0
            if spec.constraint == "non_neg":
                rows[touched] = np.maximum(rows[touched], 0)
            elif spec.constraint:
                part, axis = (touched, 1) if spec.constraint == "rows" else (slice(None), 0)
                norms = np.linalg.norm(rows[part], axis=axis, keepdims=True)
                rows[part] *= np.minimum(norms, MAX_NORM) / (norms + 1e-7)
            self.clocks[table] += 1
            if spec.ttl:
                self.reset_rows(table, self.dates[table] <= self.clocks[table] - spec.ttl)
        for table, rows in self.observed.items():
            self.round_to(table, rows)
        self.trained = set()

    def round_to(self, table, rows):
        """Half precision rounds at random, so this takes the product's rows if they are near.

        A norm constraint reads the rounded row and rounds it again, which makes three spacings.
        """
        spec = self.specs[table]
        roundings = 3 if spec.constraint in ("rows", "columns") else 1
        np.testing.assert_allclose(rows, self.rows(table), roundings * SPACING[spec.dtype], 1e-5)
        self.weights[table][self.held[table]] = rows[self.held[table]]

    def set_rows(self, table, ids, rows):
        self.weights[table][ids] = rows
        begins = ids[~self.held[table][ids] | (self.calls < self.window)]
        self.averages[table][begins] = self.weights[table][begins]
        self.held[table][ids], self.dates[table, ids] = True, self.clocks[table]
        if self.kind == "ftrl":
            self.state[table][_GIVEN][ids] = 1

    def ftrl(self, g, w, state, rate):
        """Until it is 0, a given weight has the linear term with which a zero gradient keeps it."""
        l1, l2 = (self.option(f"{name}_regularization_strength", 0) for name in ("l1", "l2"))
        keeping = -w * (np.sqrt(state[0]) / rate + 2 * l2) - np.sign(w) * l1
        state[1] = np.where(state[_GIVEN], keeping, state[1])
        moved = super().ftrl(g, w, state, rate)
        state[_GIVEN] = state[_GIVEN] * (moved != 0)
        return moved

    def reset_rows(self, table, ids):
        spec = self.specs[table]
        self.weights[table][ids] = self.averages[table][ids] = spec.start
        for array, fresh in zip(self.state[table], self.fresh[table], strict=True):
            array[ids] = fresh[ids]
        for array in (self.row_steps, self.sums, self.counts, self.seen):
            array[table][ids] = 0
        self.held[table][ids] = not spec.dynamic

    def end_on_averages(self):
        self.weights = [average.copy() for average in self.averages]
