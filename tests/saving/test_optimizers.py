"""A checkpoint holds every optimizer. Each resumed run must end where an unbroken one does."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from loops import IDS, build, step

from tf_sparse import (
    DistEmbedding,
    LossScaleOptimizer,
    SparseAdagrad,
    SparseAdam,
    SparseFtrl,
    load_checkpoint,
    save_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("error:.*(state|optimizer=)")
Adam = keras.optimizers.Adam


def assert_go_on_alike(*runs):
    outputs = []
    for model, optimizers in runs:
        step(model, optimizers)
        outputs.append(model(IDS).numpy())
    np.testing.assert_array_equal(*outputs)


ALL = "users items head"
LOOPS = {
    "one": lambda: [(SparseAdam(0.1, use_ema=True), "head items users")],
    "wrapped": lambda: [(LossScaleOptimizer(SparseFtrl(0.1), 1.0), ALL)],
    "stock for a table": lambda: [(SparseAdagrad(0.1), "items head"), (Adam(0.1), "users")],
    "stock for the head": lambda: [(Adam(0.1), "head"), (SparseAdagrad(0.1), "users items")],
    "two of a kind": lambda: [(SparseAdagrad(0.1), "users"), (SparseAdagrad(0.3), "items")],
    "two on one table": lambda: [(SparseAdagrad(0.1), "users"), (SparseAdagrad(0.3), "users")],
    "named": lambda: [(SparseAdagrad(0.1, name=name), name) for name in ("items", "users")],
}


@pytest.mark.parametrize("make", LOOPS.values(), ids=LOOPS)
def test_a_loop_resumes_also_after_a_load_and_a_save_with_no_step(tmp_path, make):
    model, optimizers = build(), make()
    step(model, optimizers)
    save_checkpoint(model, tmp_path)
    for _ in range(2):
        resumed, fresh = build(), make()
        report = load_checkpoint(resumed, tmp_path, optimizer=[each for each, _ in fresh])
        assert report.skipped == report.unused == []
        save_checkpoint(resumed, tmp_path)
    assert_go_on_alike((model, optimizers), (resumed, fresh))


def test_optimizers_that_the_model_holds_go_by_their_attributes(tmp_path):
    def holding(order):
        model = build()
        model.compile(Adam(0.1))
        model.by_table = {name: SparseAdagrad(0.1) for name in order}
        return model, [(model.optimizer, "head"), *((model.by_table[n], n) for n in sorted(order))]

    first, second = holding(["users", "items"]), holding(["items", "users"])
    step(*first)
    save_checkpoint(first[0], tmp_path)
    load_checkpoint(second[0], tmp_path)
    assert_go_on_alike(first, second)


def test_a_loop_that_has_returned_fills_a_compiled_model(tmp_path):
    model, twin, resumed, kept = build(), build(), build(), [(SparseAdagrad(0.1), ALL)]
    step(model, [(SparseAdagrad(0.1), ALL)])
    step(twin, kept)
    gc.collect()
    save_checkpoint(model, tmp_path)
    resumed.compile(SparseAdagrad(0.1))
    load_checkpoint(resumed, tmp_path)
    assert_go_on_alike((twin, kept), (resumed, [(resumed.optimizer, ALL)]))


def test_built_optimizers_go_by_their_weights_and_a_doubt_is_refused(tmp_path):
    model, optimizers = build(), LOOPS["two of a kind"]()
    step(model, optimizers)
    save_checkpoint(model, tmp_path)
    resumed, fresh = build(), LOOPS["two of a kind"]()
    for wrong, message in ((SparseAdagrad(), "unclear which"), (SparseAdam(), "but the model has")):
        with pytest.raises(ValueError, match=message):
            load_checkpoint(resumed, tmp_path, optimizer=wrong)
    with pytest.raises(TypeError, match="`optimizer` must be"):
        load_checkpoint(resumed, tmp_path, optimizer="adam")
    for optimizer, name in fresh:
        optimizer.build(resumed.get_layer(name).weights)
    load_checkpoint(resumed, tmp_path, optimizer=[fresh[1][0], fresh[0][0]])
    assert_go_on_alike((model, optimizers), (resumed, fresh))


def test_state_that_is_lacking_or_went_nowhere_is_named_and_not_lost(tmp_path):
    model, optimizer = build(), SparseAdagrad(name="mine")
    save_checkpoint(model, tmp_path / "bare")
    with pytest.warns(UserWarning, match="has no state for SparseAdagrad 'mine'"):
        report = load_checkpoint(model, tmp_path / "bare", optimizer=optimizer)
    assert report.skipped == ["mine/iteration", "mine/learning_rate"]

    step(model, [(optimizer, ALL)])
    save_checkpoint(model, tmp_path / "whole")
    with pytest.warns(UserWarning, match="state of SparseAdagrad 'mine' went into no optimizer"):
        report = load_checkpoint(bare := build(), tmp_path / "whole")
    assert len(report.unused) == 6 and "no optimizer took the state" in str(report)
    with pytest.raises(ValueError, match="would delete that state"):
        save_checkpoint(bare, tmp_path / "whole")
    with pytest.warns(UserWarning, match="lacks it"):
        save_checkpoint(bare, tmp_path / "bare")
    assert len(load_checkpoint(bare, tmp_path / "whole", optimizer=False).unused) == 6
    save_checkpoint(bare, tmp_path / "whole")


def test_two_models_share_an_optimizer_and_a_variable_outside_both(tmp_path):
    def job():
        models, scale, optimizer = [build(0.5), build(0.25)], tf.Variable(1.0), SparseAdam(0.1)
        weights = [*models[1].weights, scale, *models[0].weights]
        optimizer.build(weights)

        def train():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(scale * models[0](IDS) - models[1](IDS) ** 2)
            optimizer.apply(tape.gradient(loss, weights))
            return np.ravel([*models[0](IDS), *models[1](IDS), [scale]])

        return models, scale, optimizer, train

    (models, scale, _, train), (others, other_scale, optimizer, resume) = job(), job()
    train()
    other_scale.assign(scale)
    for name, model, other in zip("ab", models, others, strict=True):
        save_checkpoint(model, tmp_path / name)
        load_checkpoint(other, tmp_path / name, optimizer=optimizer)
    np.testing.assert_array_equal(resume(), train())


def test_ftrl_starts_from_rows_that_were_loaded_without_state(tmp_path):
    save_checkpoint(build(3.0), tmp_path)
    (model := build()).compile(SparseFtrl())
    model.optimizer.build(model.weights)
    load_checkpoint(model, tmp_path)
    table = model.get_layer("users")
    model.optimizer.apply([tf.IndexedSlices(tf.zeros((1, 2)), tf.constant([1]))], table.weights)
    np.testing.assert_allclose(table.get_rows([1]), 3.0, rtol=1e-6)


def table_model(rows):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, DistEmbedding(rows, 2, "ones", name="users")(ids))


@pytest.mark.parametrize("is_built_first", [False, True])
def test_ftrl_keeps_the_rows_that_a_larger_table_has_loaded(tmp_path, is_built_first):
    small, large, ftrl = table_model(6), table_model(8), SparseFtrl()
    for model in (small, large):
        model.compile(SparseAdagrad())
    small.optimizer.build(small.weights)
    save_checkpoint(small, tmp_path)
    if is_built_first:
        ftrl.build(large.weights)
    load_checkpoint(large, tmp_path)
    ftrl.apply([tf.IndexedSlices(tf.zeros((2, 2)), tf.constant([5, 6]))], large.weights)
    np.testing.assert_allclose(large.layers[1].get_rows([5, 6]), [[1, 1], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_tower_leaves_the_whole_models_optimizer_alone(tmp_path, is_compiled):
    model, optimizer = build(), SparseAdam(0.5)
    tower = keras.Model(model.input, model.get_layer("users").output)
    if is_compiled:
        model.compile(optimizer)
    step(model, [(optimizer, ALL)])
    save_checkpoint(tower, tmp_path)
    saved = tower(IDS)
    step(model, [(optimizer, ALL)])
    optimizer.learning_rate = 0.25
    report = load_checkpoint(tower, tmp_path)
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (2, 0.25)
    assert f"{optimizer.name}/iteration" in report.skipped and "outside this model" in str(report)
    np.testing.assert_array_equal(tower(IDS), saved)
    save_checkpoint(tower, tmp_path)
    if is_compiled:
        alone = table_model(6)
        assert load_checkpoint(alone, tmp_path).unused == []
        save_checkpoint(alone, tmp_path)


def test_an_optimizer_that_compile_has_replaced_is_neither_saved_nor_kept(tmp_path):
    model, resumed = build(), build()
    model.compile(old := SparseAdam(0.5))
    step(model, [(old, ALL)])
    for each in (model, resumed):
        each.compile(SparseAdam(0.25))
    save_checkpoint(model, tmp_path)
    assert load_checkpoint(resumed, tmp_path).unused == []
    assert float(resumed.optimizer.learning_rate) == 0.25
    old = weakref.ref(old)
    gc.collect()
    assert old() is None


class NeverCalled(keras.Model):
    def __init__(self, **layers):
        super().__init__()
        self.table, self.others = DistEmbedding(6, 2), layers


def test_a_model_that_is_never_called_saves_and_loads(tmp_path):
    model, resumed = NeverCalled(), NeverCalled()
    with pytest.raises(ValueError, match=r"no weights yet.*`build`"):
        save_checkpoint(model, tmp_path)
    rows = model.table(IDS)
    save_checkpoint(model, tmp_path)
    load_checkpoint(resumed, tmp_path)
    np.testing.assert_array_equal(resumed.table(IDS), rows)
    with pytest.raises(ValueError, match=r"no weights yet in its layers \['head'\]"):
        load_checkpoint(NeverCalled(head=keras.layers.Dense(1, name="head")), tmp_path)
