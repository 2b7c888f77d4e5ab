"""Which ops are marked for XLA beside the stand-in GPUs. gpu/test_stand_in.py runs this."""

import gpu_models as models
import keras
import numpy as np
import pytest
import tensorflow as tf
from counted_steps import counted_fit
from gpu_models import (
    OPTIONS,
    ROWS,
    WIDTH,
)
from twins import assert_alike
from xla_programs import executed

import tf_sparse

pytestmark = pytest.mark.usefixtures("no_faults")


def test_by_default_the_dense_ops_are_marked_for_xla_and_ours_are_not(form):
    twin, model = (models.build(["plain", "host_bags"], OPTIONS["adam"]()) for _ in range(2))
    model.compile(OPTIONS["adam"](), "mse")
    nodes = executed(lambda: models.fit(model)).nodes
    marked = [node for node in nodes if node.attr["_XlaCompile"].b]
    assert {"MatMul", "BiasAdd", "BiasAddGrad"} <= {node.op for node in marked}
    assert all("GPU" in node.device for node in marked)
    assert not [node.name for node in marked if "/plain" in node.name or "/host_bags" in node.name]
    assert counted_fit(model).most("copies to host") == counted_fit(twin).most("copies to host")


def test_what_a_user_places_on_the_host_is_not_marked_for_xla():
    class OnHost(keras.Layer):
        def call(self, rows):
            with tf.device("CPU:0"):
                return tf.sin(tf.cos(rows) * 2 + 1)

    table, dense = tf_sparse.DistEmbedding(ROWS, WIDTH), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,), dtype="int64"), table, OnHost(), dense])
    model.compile(OPTIONS["adam"](), "mse")
    nodes = executed(lambda: model.train_on_batch(models.data()[0][:1], np.ones([1, 3, 1]))).nodes
    assert {node.device[-5:] for node in nodes if node.attr["_XlaCompile"].b} == {"GPU:0"}
    assert "CPU:0" in {node.device[-5:] for node in nodes if node.op == "Sin"}


def test_a_model_that_was_never_compiled_keeps_its_lookups_out_of_xla():
    whole = models.build(["plain", "host", "dynamic_on_gpu"], OPTIONS["adam"]())
    model, (ids, _) = keras.Model(whole.input, whole.output), models.data()
    assert_alike([model.predict(ids, verbose=0)], [whole(ids)])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"id {ROWS}"):
        model.predict(np.full_like(ids, ROWS), verbose=0)
