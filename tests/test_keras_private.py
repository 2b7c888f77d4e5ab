"""Fails by name when Keras or TensorFlow moves something that keras_private.py relies on."""

import ast
import importlib
import inspect
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from tf_sparse import keras_private


def private_names(hooks):
    tree = ast.parse(inspect.getsource(hooks))
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    names |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    return sorted(name for name in names if name.startswith("_") and not name.endswith("__"))


@pytest.mark.parametrize("name", private_names(keras_private.VariableHooks))
def test_variable_has(name):
    assert hasattr(keras.Variable, name)


@pytest.mark.parametrize("name", private_names(keras_private.OptimizerHooks))
def test_optimizer_has(name):
    optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
    optimizer.build([keras.Variable(1.0)])
    assert hasattr(optimizer, name)


def test_no_other_file_reaches_into_the_frameworks():
    own = Path(keras_private.__file__)
    for path in set(own.parent.rglob("*.py")) - {own}:
        text = path.read_text()
        assert not [m for m in ("keras.src", "tensorflow.python", "__internal__") if m in text], (
            path
        )


def test_names_that_are_looked_for_on_the_call_stack():
    trainer = importlib.import_module("keras.src.backend.tensorflow.trainer")
    assert hasattr(trainer, keras_private.AVERAGING_FUNCTION)
    peeking = inspect.getsource(getattr(keras.Model, keras_private.PEEKING_METHOD))
    assert "distribute_strategy.reduce(" in peeking
    assert keras.export.ExportArchive.__module__.startswith(keras_private.KERAS_EXPORT)
    assert tf.saved_model.save.__module__.startswith(keras_private.TENSORFLOW_EXPORT)


def test_other_private_names():
    assert hasattr(keras.Model, "_flatten_layers")
    inputs = keras.Input((1,))
    assert (
        keras_private.symbolic_inputs(keras.Sequential([inputs, keras.layers.Dense(1)])) is inputs
    )
    assert "self._initial_epoch" in inspect.getsource(keras.Model.fit)
    assert "data_batch" in inspect.signature(keras.Model._symbolic_build).parameters
    assert "self._direct_assign(" in inspect.getsource(keras.Variable.assign)
    servers = inspect.getsource(inspect.getmodule(tf.distribute.ParameterServerStrategy))
    assert "self._cluster_resolver =" in servers and "self._variable_partitioner =" in servers
    assert hasattr(keras_private.context.Context, "abort_collective_ops")
