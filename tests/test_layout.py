"""Holds the package to the layers that docs/architecture.md draws."""

import ast
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

import tf_sparse

PACKAGE = Path(tf_sparse.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}
OUTSIDE_COMPAT = [module for module in FILES if not module.startswith("compat")]
# A module may import from its part, and from any that comes later.
PARTS = [
    *("__main__", "__init__", "command", "distribute", "parameter_server", "callbacks", "serving"),
    *("saving", "layers", "optimizers", "step", "transport", "tables", "cluster", "ops", "compat"),
    "arguments",
]


def rank_of(module):
    return PARTS.index(module.split(".")[0])


def imports_of(module, only_at_run_time=False):
    nodes, found = set(ast.walk(TREES[module])), set()
    for node in list(nodes) if only_at_run_time else []:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            nodes -= set(node.body)
    for node in nodes:
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                found.add(name if name.removeprefix("tf_sparse.") in FILES else node.module)
    return {name.removeprefix("tf_sparse.") for name in found if name.startswith("tf_sparse.")}


def test_imports_point_down():
    edges = [(module, other) for module in FILES for other in imports_of(module)]
    assert ("step.lookup", "transport.base") in edges
    assert [(module, other) for module, other in edges if rank_of(module) > rank_of(other)] == []


def test_no_import_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module, True) for module in FILES})
    assert set(order.static_order()) >= set(FILES)


def test_the_kinds_do_not_import_each_other():
    for kind, other in [("tables.fixed", "tables.keyed"), ("tables.keyed", "tables.fixed")]:
        imported = {name for m in FILES if m.startswith(kind) for name in imports_of(m)}
        assert imported and not any(name.startswith(other) for name in imported)


def modules_that_match(pattern):
    """A docstring's example is a user's code, and so does not count."""
    example = re.compile(r"^ *(>>>|\.\.\.) .*", re.MULTILINE)
    return {m for m, path in FILES.items() if re.search(pattern, example.sub("", path.read_text()))}


def test_only_the_public_layers_mention_a_kind_of_table():
    """In code or in prose. The package's front exports the public classes."""
    kinds = (
        r"(?i:dynamic\s?(table|embedding)|dynamic\s+(stack|shard|one)|fixed\s+(table|stack|shard)"
        r"|keyed|census|by[\s_]key\b|(has|are|takes)_keys|tables\.fixed)|Fixed[A-Z]|\bTable\("
    )
    outside = {module for module in modules_that_match(kinds) if not module.startswith("tables")}
    names = ("collection", "dynamic", "embedding", "from_keras_rs", "named_tables", "single")
    layers = {f"layers.{name}" for name in names}
    assert outside == {"__init__", *layers}


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (
            r"isinstance\(\s*[\w.]*strategy|has_several_workers|is_mirroring",
            ("transport", "distribute", "parameter_server", "compat"),
        ),
        (r"keras\.src|tensorflow\.(python|core)|__internal__", ("compat",)),
        (r"currentframe|_getframe|_current_frames|inspect\.stack|f_back", ("compat.call_stack",)),
    ],
    ids=["which strategy is in force", "private modules of the frameworks", "the call stack"],
)
def test_only_one_place_knows(pattern, allowed):
    users = modules_that_match(pattern)
    assert users
    assert {module for module in users if not module.startswith(allowed)} == set()


def is_private(name):
    return isinstance(name, str) and re.fullmatch("_[A-Za-z][A-Za-z0-9_]*", name)


def private_names_in(modules):
    """Returns those that the modules define, and those that they ask any object for."""
    defined, used = set(), set()
    for node in (node for module in modules for node in ast.walk(TREES[module])):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            of_self = ast.unparse(node.value).split(".")[0] == "self"
            (defined if of_self and isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|has|set)attr", ast.unparse(node.func)
        ):
            used.add(getattr(node.args[1], "value", None))
    return set(filter(is_private, defined)), set(filter(is_private, used))


def test_private_attributes_of_the_frameworks_are_read_only_in_compat():
    defined, used = private_names_in(OUTSIDE_COMPAT)
    assert used - defined <= {"_asdict", "_replace"}  # of named tuples
    defined_anywhere, used_anywhere = private_names_in(FILES)
    assert "_flatten_layers" in used_anywhere - defined_anywhere


def overridden_in(module):
    """Returns the private methods of Keras's and TensorFlow's that the module's classes replace."""
    members = vars(importlib.import_module(f"tf_sparse.{module}")).values()
    classes = [c for c in members if inspect.isclass(c) and c.__module__ == f"tf_sparse.{module}"]
    return {
        name
        for kind in classes
        for base in kind.__mro__
        if base.__module__.startswith(("keras.", "tensorflow."))
        for name in filter(is_private, vars(kind).keys() & vars(base).keys())
        if inspect.isfunction(vars(kind)[name])
    }


def test_private_methods_of_the_frameworks_are_overridden_only_in_compat():
    assert "_direct_assign" in overridden_in("compat.keras.hooks")
    modules = [module for module in OUTSIDE_COMPAT if module != "__init__"]
    assert {name for module in modules for name in overridden_in(module)} == set()
