"""`jit_compile` compiles the dense layers, and leaves lookups and updates to our kernels."""

import os
import warnings
from pathlib import Path

import gpu_models
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_weights, examples, fit, mirrored, run_python, small_model
from xla_programs import executed, products

import tf_sparse
from tf_sparse import DistEmbedding, SparseAdam, SparseSGD

IDS, LABELS = examples()


def compiled(model=None, optimizer=None, **options):
    model = small_model() if model is None else model
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.compile(optimizer or SparseAdam(0.05), "mse", jit_compile=True, **options)
    return model


def test_dense_layers_are_compiled_and_our_kernels_are_not():
    twin, model = small_model(SparseAdam(0.05)), compiled(metrics=["mae"])
    plain, ran = (executed(lambda m=m: fit(m)) for m in (twin, model))
    assert model.jit_compile and not twin.jit_compile
    assert products(plain.ops) and not plain.programs
    assert ran.programs and not products(ran.ops)
    ours = [{op: n for op, n in one.ops.items() if "TfSparse" in op} for one in (plain, ran)]
    assert ours[0] == ours[1] and {"TfSparsePoolVariable", "TfSparseApplySpread"} <= ours[1].keys()
    assert all(node.attr["Nresources"].i == 0 for node in ran.nodes if node.op == "_XlaCompile")
    assert_same_weights(model, twin, 1e-6)
    assert model.history.history["mae"][1] < model.history.history["mae"][0]

    before, bad = model.get_weights(), IDS + 24 * np.eye(*IDS.shape, dtype=int)
    with pytest.raises(tf.errors.InvalidArgumentError, match="table"):
        fit(model, data=(bad, LABELS))
    np.testing.assert_equal(model.get_weights(), before)


def test_predict_and_evaluate_follow_the_setting():
    model = compiled(keras.Sequential([small_model(), keras.layers.Dense(1)]))
    batch = IDS[:8], LABELS[:8]
    calls = [lambda: model.predict(IDS, 8, verbose=0), lambda: model.test_on_batch(*batch)]
    for call in calls:
        ran = executed(call)
        assert ran.programs and not products(ran.ops)
    np.testing.assert_allclose(calls[0](), model(IDS), atol=1e-6)
    model.jit_compile = False
    model.make_test_function(force=True)
    assert not executed(calls[1]).programs


def test_distinct_ids_cause_no_new_compilation(tmp_path):
    program = Path(__file__).parents[1] / "programs/count_compilations.py"
    environment = {**os.environ, "XLA_FLAGS": f"--xla_dump_to={tmp_path}"}
    output = run_python(program, tmp_path, env=environment, fresh=False)
    first, after_all, after_another_batch_size = map(int, output.split("counts:")[1].split()[:3])
    assert 0 < first == after_all < after_another_batch_size


@pytest.mark.parametrize(
    ("kinds", "option", "steps"),
    [
        (["host_bags", "scored", "joined", "dynamic"], "global_clipnorm", 1),
        (["sharded", "half"], "loss_scale", 3),
    ],
)
def test_tables_and_options_train_as_without(kinds, option, steps):
    make = gpu_models.OPTIONS[option]
    twin, model = (gpu_models.build(kinds, make()) for _ in range(2))
    compiled(model, make(), steps_per_execution=steps)
    gpu_models.fit(twin)
    ran = executed(lambda: gpu_models.fit(model))
    assert ran.programs and not products(ran.ops)
    for ours, theirs in zip(*map(gpu_models.contents, (model, twin)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Checked(keras.Model):
    """Has an assertion, and an op that XLA lacks, between two dense layers."""

    def __init__(self):
        super().__init__()
        self.inner, self.last = small_model(), keras.layers.Dense(1)

    def call(self, ids):
        hidden = self.inner(ids)
        tf.debugging.assert_less(tf.abs(hidden), 1e3, "too large")
        digits = tf.strings.length(tf.strings.as_string(hidden))
        return self.last(hidden * tf.cast(digits, tf.float32))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def test_a_custom_step_keeps_its_assertions_and_its_strings():
    model = compiled(Checked())
    ran = executed(lambda: fit(model, 1))
    assert ran.programs and ran.ops["AsString"]
    model.inner.get_layer("head").bias.assign([1e4])
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        fit(model, 1)


def test_keras_still_decides_where_there_is_no_xla():
    table, ids = DistEmbedding(9, 2), keras.Input((1,), dtype="int64")
    hashed = keras.Model(ids, table(keras.layers.Hashing(9)(ids)))
    with pytest.warns(UserWarning, match="doesn't support `jit_compile"):
        hashed.compile(SparseSGD(), "mse", jit_compile=True)
    with mirrored(2).scope(), pytest.warns(UserWarning, match="multi-replica"):
        (spread := small_model()).compile(SparseSGD(), "mse", jit_compile=True)
    table.supports_jit = False
    with pytest.warns(UserWarning, match="doesn't support `jit_compile"):
        (declined := keras.Model(ids, table(ids))).compile(SparseSGD(), "mse", jit_compile=True)
    assert not (hashed.jit_compile or spread.jit_compile or declined.jit_compile)


def test_files_keep_the_setting_and_exports_have_no_marks(tmp_path):
    model = small_model()
    tf_sparse.export(model, tmp_path / "before", updatable=True)
    fit(compiled(model), 1)
    tf_sparse.export_changes(model, tmp_path / "changes")
    tf_sparse.export(model, tmp_path / "after")
    assert b"_XlaCompile" not in (tmp_path / "after/saved_model.pb").read_bytes()
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    ran = executed(lambda: fit(loaded, 1))
    assert loaded.jit_compile and ran.programs and ran.ops["TfSparseApplySpread"]


def test_a_layer_that_compile_did_not_see_warns():
    class Late(keras.Model):
        def build(self, shape):
            self.table = tf_sparse.DistEmbedding(9, 1, name="late")

        def call(self, ids):
            return self.table(ids)

    model = Late()
    model.compile(jit_compile=True)
    with pytest.warns(UserWarning, match="'late' with XLA.*was not part of the model at `compile`"):
        assert np.isnan(model.predict_on_batch(np.array([9]))).all()
    model.compile(jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="id 9"):
        model.predict_on_batch(np.array([9]))
