"""Holds the package to the layers that docs/architecture.md draws."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import tf_sparse

PACKAGE = Path(tf_sparse.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# A module may import from its own part, and from any that comes later.
PARTS = [
    *(
        "__main__",
        "__init__",
        "pickles",
        "distribute",
        "parameter_server",
        "callbacks",
        "serving",
        "saving",
    ),
    *(
        "layers",
        "optimizers",
        "step",
        "transport",
        "tables",
        "cluster",
        "ops",
        "compat",
        "arguments",
    ),
]


def part_of(module):
    part = module.split(".")[0]
    return "layers" if part in ("optimizers", "step", "transport", "tables", "cluster") else part


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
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
    assert [e for e in edges if PARTS.index(part_of(e[0])) > PARTS.index(part_of(e[1]))] == []


def test_no_import_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in FILES})
    assert set(order.static_order()) >= set(FILES)


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (
            r"isinstance\(\s*[\w.]*strategy|has_several_workers|is_mirroring",
            ("transport", "distribute", "compat"),
        ),
        (r"keras\.src|tensorflow\.python|__internal__", ("compat",)),
        (r"currentframe|_getframe|inspect\.stack|f_back", ("compat",)),
    ],
    ids=["which strategy is in force", "private names of the frameworks", "the call stack"],
)
def test_only_one_place_knows(pattern, allowed):
    users = {module for module, path in FILES.items() if re.search(pattern, path.read_text())}
    assert users
    assert {module for module in users if not module.startswith(allowed)} == set()
