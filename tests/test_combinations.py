"""Draws combinations of features, and holds a history of each to support/plain_model.py.

`COMBINATIONS=500 pytest tests/test_combinations.py` hunts for longer. A draw depends on its number
alone, and a failure prints the combination and what had been done to it.
"""

import copy
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import exported
import numpy as np
import pytest
import tensorflow as tf
from drawn_models import KEYS, SHAPE, Product, draw, draw_batch, exact_rows, pick
from plain_model import ROWS, PlainModel
from sampling import EVERY_CASE
from session import Session

import tf_sparse

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*whole table")
DRAWS = int(os.environ.get("COMBINATIONS", "12" if EVERY_CASE else "6"))
EVERY_ID = np.arange(ROWS).reshape(SHAPE)
# Steps that run beside a change of rows use only the ids below this, and the change the others.
APART = ROWS - 3


def assert_close(found, expected, subject):
    np.testing.assert_allclose(found, expected, 1e-4, 2e-5, err_msg=subject)


class History:
    """Does the same to the product and to the plain model."""

    def __init__(self, number, folder):
        self.random = np.random.default_rng(number)
        self.combination = combination = draw(self.random, traced=number % 3 == 0)
        print(combination)
        self.specs, self.tables = combination.specs, range(len(combination.specs))
        self.halves = [table for table in self.tables if self.specs[table].dtype != "float32"]
        self.plain = PlainModel(self.specs, combination.kind, combination.rate, combination.options)
        self.paths = (str(folder / str(index)) for index in itertools.count())
        self.resting = pick(self.random, *self.tables), pick(self.random, "left out", "unused")
        self.server, self.product = None, self.build()

    def build(self):
        """Returns the model under a new sharding, or None if that is rightly refused."""
        try:
            return Product(self.combination, self.random)
        except ValueError as error:
            assert "embeddings_constraint" in str(error)
            assert any(spec.constraint == "columns" for spec in self.specs)
            return None

    def check(self, plain, product=None):
        product = product or self.product
        for table, spec in enumerate(self.specs):
            assert_close(product.rows(table), plain.rows(table), spec.name)
            if spec.dynamic:
                assert product.call("keys", table).tolist() == sorted(KEYS[plain.held[table]])
        assert_close(product.gain.gain.numpy(), plain.weights[-1], "gain")

    def check_server(self, plain):
        ids = {spec.name: self.product.ids(i, EVERY_ID) for i, spec in enumerate(self.specs)}
        served = exported.predict(self.server, ids)
        for table, spec in enumerate(self.specs):
            found = served[spec.name].reshape(-1, spec.width)
            assert_close(found, plain.predict(table, EVERY_ID), f"served {spec.name}")

    def draw_step(self, limit=ROWS):
        """Returns the batches that are looked up, and those that the loss uses."""
        batches = {i: draw_batch(self.random, spec, limit) for i, spec in enumerate(self.specs)}
        table, manner = self.resting
        rests = self.random.random() < 0.4
        used = {i: batch for i, batch in batches.items() if i != table or not rests}
        return used if manner == "left out" else batches, used

    def draw_change(self, method, first=0):
        """Returns what makes one change of rows to the product, and to a plain model."""
        table = pick(self.random, *self.tables)
        ids = self.random.choice(np.arange(max(first, 1), ROWS), 3, replace=False)
        rows = [exact_rows(self.random, 3, self.specs[table].width)] * (method == "set_rows")
        return (
            lambda: self.product.call(method, table, self.product.ids(table, ids), *rows),
            lambda plain: getattr(plain, method)(table, ids, *rows),
        )

    # What a history is made of.

    def step(self):
        batches, used = self.draw_step()
        self.product.step(batches, used)
        self.plain.step(used, {table: self.product.rows(table) for table in self.halves})

    def set_rows(self, method="set_rows"):
        while self.plain.calls % self.plain.window:
            self.step()
        on_product, on_plain = self.draw_change(method)
        on_product()
        on_plain(self.plain)

    def reset_rows(self):
        self.set_rows("reset_rows")

    def bad_id(self):
        batches, used = self.draw_step()
        if fixed := [table for table in used if not self.specs[table].dynamic]:
            batches[fixed[-1]].ids[-1, -1] = 99
            with pytest.raises(tf.errors.InvalidArgumentError, match=self.specs[fixed[-1]].name):
                self.product.step(batches, used)

    def save(self):
        tf_sparse.save_checkpoint(self.product.model, path := next(self.paths), verbose=False)
        return path

    def load(self, path):
        self.product = self.build() or self.product
        tf_sparse.load_checkpoint(self.product.model, path, verbose=False)

    def move(self):
        self.load(self.save())

    def ship(self):
        """Exports the model the first time, and from then on sends the server its changes."""
        path, model = next(self.paths), self.product.model
        if self.server is None:
            tf_sparse.export(model, path, updatable=True)
            self.server = Session(path)
        else:
            number = tf_sparse.export_changes(model, f"{path}.npz")
            assert exported.update(self.server, f"{path}.npz") == (True, number)

    def serve(self):
        self.ship()
        self.check_server(self.plain)

    def in_a_second_thread(self):
        """Something happens beside four steps. It must look as if between two of them."""
        if self.halves:  # whose rounding the plain model follows by looking after each step
            return
        actions = ["save", "ship", "reset_rows", *["set_rows"] * (self.plain.window == 1)]
        action = pick(self.random, *actions)
        print("  beside steps:", action)
        on_product, on_plain = getattr(self, action), None
        if action.endswith("rows"):
            on_product, on_plain = self.draw_change(action, APART)
        steps = [self.draw_step(APART) for _ in range(4)]
        with ThreadPoolExecutor(1) as thread:
            self.product.step(*steps[0])
            beside = thread.submit(on_product)
            for step in steps[1:]:
                self.product.step(*step)
            result = beside.result()

        courses = []  # for each moment, the plain model then and at the end
        for moment in range(1, len(steps) + 1):
            plain = copy.deepcopy(self.plain)
            for _, used in steps[:moment]:
                plain.step(used)
            then = copy.deepcopy(plain)
            if on_plain:
                on_plain(plain)
            for _, used in steps[moment:]:
                plain.step(used)
            courses.append((then, plain))
        if on_plain:
            # The rows may not show the moment yet, which decides their dates and averages.
            self.plain = one_that_passes(self.check, [end for _, end in courses])
            self.forget_apart()
            return
        self.check(courses[0][1])
        if action == "ship":
            one_that_passes(self.check_server, [then for then, _ in courses])
            self.plain = courses[0][1]
        else:
            self.load(result)
            calls = int(self.product.optimizer.step_counter().numpy())
            (self.plain,) = [then for then, _ in courses if then.calls == calls]

    def forget_apart(self):
        for table in self.tables:
            ids = np.arange(APART, ROWS)
            self.product.call("reset_rows", table, self.product.ids(table, ids))
            self.plain.reset_rows(table, ids)

    def end_on_averages(self):
        if self.combination.options.get("use_ema"):
            self.product.optimizer.finalize_variable_values(self.product.model.trainable_weights)
            self.plain.end_on_averages()
            for table in self.halves:
                self.plain.round_to(table, self.product.rows(table))


def one_that_passes(check, candidates):
    for candidate in candidates[:-1]:
        try:
            check(candidate)
        except AssertionError:
            continue
        return candidate
    check(candidates[-1])
    return candidates[-1]


@pytest.mark.parametrize("number", range(DRAWS))
def test_a_history_ends_as_the_plain_model_does(tmp_path, number):
    history = History(number, tmp_path)
    if history.product is None:
        return
    between = ["set_rows", "reset_rows", "bad_id", "move", "serve", "in_a_second_thread"]
    events = [*history.random.permutation([*["step"] * 6, *between]), "step", "step"]
    for event in ["step", *events, "end_on_averages", "serve"]:
        print(event)
        getattr(history, event)()
        history.check(history.plain)
