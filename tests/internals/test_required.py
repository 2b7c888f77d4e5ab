"""Importing must fail, and say why, under a Keras or TensorFlow that has moved a private name."""

import ast
from pathlib import Path

import keras
import pytest
from helpers import run_python

from tf_sparse.internals import required

# As in a Keras whose `fit` no longer reads the attribute by which a job resumes.
MOVED = """
import keras
keras.Model.fit = lambda self, callbacks, epoch_iterator: self._maybe_symbolic_build()
import tf_sparse
"""


def test_import_fails_and_names_what_has_moved():
    output = run_python("-c", MOVED, status=1)
    assert "ImportError: tf_sparse does not work with Keras" in output
    assert "relies on: _initial_epoch in keras:Model.fit. Upgrade" in output


def test_a_missing_attribute_or_module_is_named(monkeypatch):
    monkeypatch.setitem(required.ATTRIBUTES, "keras.src.gone:thing", [])
    monkeypatch.delattr(keras.Layer, "_flatten_layers")
    with pytest.raises(ImportError, match=r"keras:Layer._flatten_layers, keras.src.gone:thing\."):
        required.check()


def test_every_private_attribute_that_we_use_is_checked():
    checked = {
        n for names in (*required.ATTRIBUTES.values(), *required.USES.values()) for n in names
    }
    used = {
        node.attr
        for path in Path(required.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
    }
    ours = {
        "_begin_forward_pass",
        "_complete_losses",
        "_store",
        "_kind",
        "_folder",
        "_number",
        "_path",
    }
    assert "_initial_epoch" in used
    assert used - ours - checked == set()
