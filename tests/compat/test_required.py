"""Importing must fail, and say why, under a Keras or TensorFlow that has moved a private name."""

import ast
import re
from pathlib import Path

import keras
import pytest
from helpers import run_python

from tf_sparse.compat import required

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


CHECKED = {
    word
    for listing in (required.ATTRIBUTES, required.USES)
    for place, names in listing.items()
    for word in (*names, *re.split("[.:]", place))
}
SOURCES = [ast.parse(path.read_text()) for path in Path(required.__file__).parent.rglob("*.py")]


def is_private(name):
    return isinstance(name, str) and re.fullmatch("_[A-Za-z][A-Za-z0-9_]*", name)


def of_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"


def test_every_private_name_that_we_use_is_checked():
    """It may be an attribute, a string for `getattr` or the call stack, or a method we override."""
    nodes = [node for source in SOURCES for node in ast.walk(source)]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    methods = [m.name for c in classes if c.bases for m in c.body if isinstance(m, ast.FunctionDef)]
    plain = {id(node) for c in classes if not c.bases for node in ast.walk(c) if of_self(node)}
    used = {
        *methods,
        *(n.attr for n in nodes if isinstance(n, ast.Attribute) and id(n) not in plain),
        *(n.value for n in nodes if isinstance(n, ast.Constant)),
    }
    ours = {"_begin_forward_pass", "_complete_losses", "_original", "_refuse", "_current_frames"}
    ours |= {"_shared_name", "_width"}
    ours |= {"_v2"}  # the suffix of some public functions' names
    assert {"_initial_epoch", "_parent_trackable", "_copy_trackable_to_cpu"} <= used
    assert set(filter(is_private, used)) - ours - CHECKED == set()


def test_all_that_we_take_from_a_private_module_is_checked():
    for source in SOURCES:
        nodes = list(ast.walk(source))
        imported = {
            alias.name
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            and node.module.startswith(("keras.src", "tensorflow.python"))
            for alias in node.names
        }
        taken = {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported
        }
        assert {name for name in imported | taken if not name.startswith("__")} <= CHECKED
