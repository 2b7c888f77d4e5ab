"""Saves and loads that are interrupted, or that overlap with another thread's work."""

import functools
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse
from tf_sparse import load_checkpoint, save_checkpoint
from tf_sparse.saving import files, folder, manifest
from tf_sparse.tables.fixed.span import FixedSpan


def step(model, keys):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(np.array(keys), training=True))
    model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)


def trained(steps, kind=tf_sparse.DynamicEmbedding, optimizer=tf_sparse.SparseAdagrad):
    ids = keras.Input((), dtype="int64")
    rows = kind(9, 1, "ones", name="table")(ids)
    model = keras.Model(ids, keras.layers.Dense(1, None, False, "ones", name="head")(rows))
    model.compile(optimizer(0.1))
    for count in range(1, steps + 1):
        step(model, range(count))
    return model


def state_of(model):
    return model(np.arange(9)).numpy().tolist(), int(model.optimizer.iterations)


def state_in(path, **options):
    load_checkpoint(model := trained(0, **options), path)
    return state_of(model)


def before_call(monkeypatch, owner, name, number, action):
    """Runs `action` just before the function's `number`th call, counted from 0."""
    real, calls = getattr(owner, name), itertools.count()

    def function(*arguments, **options):
        if next(calls) == number:
            action()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, function)


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("kind", [tf_sparse.DynamicEmbedding, keras.layers.Embedding])
def test_an_interrupted_load_changes_nothing_or_forbids_a_save(tmp_path, monkeypatch, ctrl_c, kind):
    save_checkpoint(old := trained(1, kind), tmp_path / "old")
    save_checkpoint(trained(2, kind), tmp_path / "new")
    model, outcomes = trained(0, kind), set()
    for number in itertools.count():
        load_checkpoint(model, tmp_path / "old")
        with monkeypatch.context() as patch:
            before_call(patch, tf.raw_ops, "RestoreV2", number, interrupt)
            try:
                load_checkpoint(model, tmp_path / "new")
                break
            except KeyboardInterrupt:
                pass
        try:
            save_checkpoint(model, tmp_path / "next")
            assert state_of(model) == state_of(old)
            outcomes.add("as it was")
        except ValueError as error:
            assert "was interrupted" in str(error)
            outcomes.add("refused")
    assert len(outcomes) == 2


@pytest.mark.parametrize(
    ("owner", "name", "number", "commits"),
    [
        (files, "write", 0, False),
        (files, "write", 2, False),
        (tf.io.gfile, "rename", 0, True),
        (tf.io.gfile, "remove", 1, True),
    ],
)
def test_an_interrupted_save_leaves_the_old_or_the_new(
    tmp_path, monkeypatch, ctrl_c, owner, name, number, commits
):
    old, new = trained(1), trained(2)
    save_checkpoint(old, tmp_path)
    before_call(monkeypatch, owner, name, number, interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(new, tmp_path)
    assert state_in(tmp_path) == state_of(new if commits else old)
    save_checkpoint(new, tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_stack_is_whole_once_each_half_loaded_table_is_loaded(tmp_path, monkeypatch):
    def holding(names):
        tables = {name: tf_sparse.Table(3, 2) for name in names}
        ids = {name: keras.Input((), dtype="int64") for name in names}
        return keras.Model(ids, tf_sparse.DistEmbeddingCollection(tables, name="many")(ids))

    for names in ("ab", "a"):
        save_checkpoint(holding(names), tmp_path / names)
    model = holding("abc")
    model.save_weights(tmp_path / "all.weights.h5")
    for mend in (
        lambda: load_checkpoint(model, tmp_path / "ab", skip_mismatch=True),
        lambda: model.load_weights(tmp_path / "all.weights.h5"),
    ):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            before_call(patch, FixedSpan, "write_rows", 1, lambda: 1 / 0)
            load_checkpoint(model, tmp_path / "ab", skip_mismatch=True)
        load_checkpoint(model, tmp_path / "a", skip_mismatch=True)
        with pytest.raises(ValueError, match="half written"):
            save_checkpoint(model, tmp_path / "next")
        mend()
        save_checkpoint(model, tmp_path / "next")


def test_nan_replaces_no_checkpoint_and_may_go_to_a_new_folder(tmp_path):
    save_checkpoint(model := trained(1), tmp_path / "good")
    good = state_of(model)
    model.get_layer("table").set_rows([2], [[np.nan]])
    with pytest.raises(ValueError, match=r"holds NaN for the id 2.*new folder"):
        save_checkpoint(model, tmp_path / "good")
    assert state_in(tmp_path / "good") == good
    save_checkpoint(model, tmp_path / "bad")
    assert np.isnan(state_in(tmp_path / "bad")[0][2])


def overlap(monkeypatch, owner, name, first, second):
    """Starts `second` in another thread in the middle of `first`, and gives it time to finish."""
    with ThreadPoolExecutor(1) as pool:
        futures, done = [], threading.Event()

        def start():
            futures.append(pool.submit(second))
            futures[0].add_done_callback(lambda _: done.set())
            done.wait(0.3)

        before_call(monkeypatch, owner, name, 1, start)
        first()
        return futures[0].result()


def step_of_the_table(model):
    """Its gradient is the same before and after a load, since lookups do not wait."""
    table = model.get_layer("table")
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(table(np.array([0, 6, 7]), training=True))
    model.optimizer.apply(tape.gradient(loss, table.weights), table.weights)


@pytest.mark.parametrize(
    "change",
    [
        step_of_the_table,
        lambda model: model.get_layer("table").reset_rows([0]),
        lambda model: model.get_layer("table").set_rows([8], [[3]]),
    ],
    ids=["step", "reset_rows", "set_rows"],
)
def test_a_change_waits_for_a_save_and_for_a_load(tmp_path, monkeypatch, change):
    model, twin = trained(2), trained(2)
    before = state_of(model)
    change(twin)
    for owner, name, action in (
        (files, "write", save_checkpoint),
        (files.Bundle, "read", load_checkpoint),
    ):
        first = functools.partial(action, model, tmp_path)
        overlap(monkeypatch, owner, name, first, lambda: change(model))
        assert state_of(model) == state_of(twin)
    assert state_in(tmp_path) == before


def test_a_save_waits_for_another_save_and_for_a_load(tmp_path, monkeypatch):
    first, second, loaded = trained(1), trained(2), trained(0)
    save_first, save_second = (
        functools.partial(save_checkpoint, model, path)
        for model, path in ((first, tmp_path), (second, f"{tmp_path}/./"))
    )
    overlap(monkeypatch, files, "write", save_first, save_second)
    load = functools.partial(load_checkpoint, loaded, tmp_path)
    overlap(monkeypatch, files.Bundle, "read", load, save_first)
    assert (state_of(loaded), state_in(tmp_path)) == (state_of(second), state_of(first))


def test_a_signal_handler_cannot_save_into_a_save(tmp_path, monkeypatch):
    save_checkpoint(model := trained(1), tmp_path)
    generation = folder.generation_in(str(tmp_path))
    before_call(monkeypatch, files, "write", 1, lambda: save_checkpoint(model, tmp_path))
    with pytest.raises(RuntimeError, match="in the middle of saving"):
        save_checkpoint(model, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {generation, manifest.FILE_NAME}


def test_steps_that_do_not_wait_are_noticed(tmp_path, monkeypatch):
    stock = {"kind": keras.layers.Embedding, "optimizer": keras.optimizers.Adagrad}
    save_checkpoint(model := trained(1, **stock), tmp_path)
    saved = state_of(model)
    before_call(monkeypatch, files, "write", 0, lambda: step(model, [3]))
    with pytest.raises(RuntimeError, match="while it was being saved"):
        save_checkpoint(model, tmp_path)
    assert state_in(tmp_path, **stock) == saved
    for number, outcome in ((0, "Nothing was loaded"), (7, "now a mixture")):
        before_call(monkeypatch, files.Bundle, "read", number, lambda: step(model, [3]))
        with pytest.raises(RuntimeError, match=outcome):
            load_checkpoint(model, tmp_path)
