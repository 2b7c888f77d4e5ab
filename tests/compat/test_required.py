"""Importing must fail, and say why, under a Keras or TensorFlow that has moved a private name."""

import ast
import contextlib
import contextvars
import re
import types
import weakref
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from helpers import run_python

from tf_sparse.compat import call_stack, required

probes = pytest.mark.probes

# As in a Keras whose `fit` no longer reads the attribute by which a job resumes.
MOVED = """
import keras
keras.Model.fit = lambda self, callbacks, epoch_iterator: self._maybe_symbolic_build()
import tf_sparse
"""


@probes("check")
def test_import_fails_and_names_what_has_moved():
    output = run_python("-c", MOVED, status=1)
    assert "ImportError: tf_sparse does not work with Keras" in output
    assert "relies on: _initial_epoch in keras:Model.fit. Upgrade" in output


@probes("check", "missing")
def test_a_missing_attribute_or_module_is_named(monkeypatch):
    monkeypatch.setitem(required.ATTRIBUTES, "keras.src.gone:thing", [])
    monkeypatch.delattr(keras.Layer, "_get_own_losses")
    with pytest.raises(ImportError, match=r"keras:Layer._get_own_losses, keras.src.gone:thing\."):
        required.check()


@probes("missing")
@pytest.mark.parametrize("change", ["renamed", "moved"])
def test_a_function_that_is_found_but_has_another_frame_is_named(monkeypatch, change):
    assert required.missing() == []
    method = keras.callbacks.TensorBoard._log_weight_as_image
    if change == "renamed":
        monkeypatch.setattr(method, "__code__", method.__code__.replace(co_name="_draw"))
    else:
        moved = types.FunctionType(method.__code__, {"__name__": "keras.src.elsewhere"})
        monkeypatch.setattr(keras.callbacks.TensorBoard, method.__name__, moved)
    assert required.missing() == [
        "the frame of keras.src.callbacks.tensorboard:TensorBoard._log_weight_as_image"
    ]


# TensorFlow refuses this setting once its runtime has started.
UNSTARTED = """
import tensorflow as tf
import tf_sparse
tf.config.threading.set_inter_op_parallelism_threads(3)
tf.constant(0)
try:
    tf.config.threading.set_inter_op_parallelism_threads(4)
except RuntimeError:
    print("started only now")
"""


def test_importing_does_not_start_the_runtime():
    assert "started only now" in run_python("-c", UNSTARTED)


CHECKED = {
    word
    for listing in (required.ATTRIBUTES, required.USES, dict.fromkeys(required.FRAMES, ()))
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
    ours |= {"_shared_name", "_shape", "_dtype"}
    ours |= {"_v2", "_function", "_step"}  # the suffixes of some public functions' names
    assert {"_initial_epoch", "_parent_trackable", "_copy_trackable_to_cpu"} <= used
    assert set(filter(is_private, used)) - ours - CHECKED == set()


def imports_of(source):
    """Maps each name that a module imports to its full name."""
    return {
        alias.asname or alias.name: ".".join(
            [*filter(None, [getattr(node, "module", 0)]), alias.name]
        )
        for node in ast.walk(source)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


def test_all_that_we_take_from_a_private_module_is_checked():
    """It must be listed under that very module, and not merely share its name with an entry."""
    listed = [
        f"{place.replace(':', '.')}.{name}."
        for place, names in required.ATTRIBUTES.items()
        for name in names
    ]
    listed += [f"{place.replace(':', '.')}." for place in required.USES]  # which must exist too
    taken = set()
    for source in SOURCES:
        imported = imports_of(source)
        for node in ast.walk(source):
            if isinstance(node, ast.Name | ast.Attribute):
                first, *rest = ast.unparse(node).split(".")
                if first in imported and rest[-1:] not in (["__name__"], ["__module__"]):
                    taken.add(".".join([imported[first], *rest]))
    private = re.compile(r"(keras\.src|tensorflow\.(python|__internal__))[\w.]*")
    taken = set(filter(private.fullmatch, taken))
    assert "tensorflow.python.eager.context.context" in taken
    assert {name for name in taken if not any(e.startswith(f"{name}.") for e in listed)} == {
        "tensorflow.python.framework.ops.gradient_registry._registry.pop"  # a method of a dict
    }


# An attribute that none of these has is private, with or without an underscore.
PUBLIC = [
    *(dict, list, set, str, type, re.Match, types.CodeType, types.FrameType, types.FunctionType),
    *(types.MethodType, contextlib.ExitStack, contextvars.ContextVar, weakref.finalize),
    *(keras.Model, keras.Variable, keras.callbacks.Callback, tf.DType, tf.Operation, tf.Graph),
    *(tf.RaggedTensor, tf.Tensor, tf.TensorShape, tf.Variable, tf.data.Dataset),
    *(tf.distribute.Strategy, tf.distribute.StrategyExtended, tf.lookup.StaticHashTable),
    *(tf.distribute.cluster_resolver.ClusterResolver, tf.types.experimental.PolymorphicFunction),
    tf.distribute.coordinator.ClusterCoordinator,
]


def test_every_attribute_of_a_private_object_is_checked():
    """Examples are a graph's `outer_graph` and a node's `operation`."""
    used, defined = set(), set()
    for source in SOURCES:
        imported = imports_of(source)
        for node in ast.walk(source):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.ClassDef):
                used |= {m.targets[0].id for m in node.body if isinstance(m, ast.Assign)}
            elif of_self(node) and isinstance(node.ctx, ast.Store):
                defined.add(node.attr)
            elif isinstance(node, ast.Attribute):
                if ast.unparse(node.value).split(".")[0] not in imported or "(" in ast.unparse(
                    node
                ):
                    used.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
                used |= {name.value for name in node.args[1:2] if isinstance(name, ast.Constant)}
    public = {name for kind in PUBLIC for name in dir(kind)}
    # Documented arguments:
    public |= {"embeddings_freq", "go_backwards", "return_sequences", "weight_decay"}
    public |= {"attrs", "fget", "hex", "parameters"}  # of h5py and Python
    public |= {"meta_graphs", "SerializeToString"}  # of protobuf messages
    public |= {"graph_options", "rewrite_options", "python_function"}  # and of a tf.function
    ours = {*call_stack.Mapping.__members__, "tf_sparse_alias_of"}
    assert {"outer_graph", "operation", "is_control_flow_graph"} <= used
    assert used - defined - public - ours - CHECKED == set()


def test_every_name_that_the_call_stack_is_searched_for_is_checked():
    nodes = list(ast.walk(ast.parse(Path(call_stack.__file__).read_text())))
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    constants = (n.value for n in nodes if isinstance(n, ast.Constant) and id(n) not in docstrings)
    texts = {text for text in constants if isinstance(text, str)} - call_stack._PICKING_WORDS
    texts -= {"", "T", "_", "_v2", "__name__", "self", "tf_sparse.", "optree."}
    modules, paths = zip(*(place.split(":") for place in required.FRAMES), strict=True)
    names = {path.split(".")[-1] for path in paths}
    overwrite = "keras:Optimizer._overwrite_variables_directly_with_gradients"
    for function in ("keras:Layer.set_weights", "keras:Model.fit", overwrite):
        names |= {*required.USES[function]}  # its local variables
    names |= {*required.USES["keras.src.trainers.trainer:model_supports_jit"]}
    names |= {*required.USES["tensorflow.python.eager.backprop:_gradient_function"]}
    names |= {*required.USES["tensorflow.python.ops.custom_gradient:recompute_grad"]}
    assert {"_pfor_impl", "keras.src.export."} <= texts
    parts_of_modules = {text for text in texts if "." in text and any(text in m for m in modules)}
    assert texts - names - parts_of_modules == set()
