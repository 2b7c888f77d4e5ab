"""Everything in tf_sparse/compat must have a probe: a test of the behaviour that we rely on.

The probes of compat/tf/graphs.py are in tf/test_graphs.py, and so on. Each is marked
`@probes("function", "Class", "Class.method")`, and uses only stock Keras and TensorFlow besides.
Beside the probe of a patch stands a test or a case that shows the fault in stock Keras or
TensorFlow. Once that one fails, the patch may no longer be needed.
"""

import ast
from pathlib import Path

import pytest

from tf_sparse import compat

SOURCE, PROBES = Path(compat.__file__).parent, Path(__file__).parent
MODULES = sorted(path.relative_to(SOURCE) for path in SOURCE.rglob("[!_]*.py"))

# What only several workers can show, with the test that starts them.
IN_A_CLUSTER = {
    "keras/idle_replicas.py": {"Averaged": "test_a_worker_that_has_run_out_spoils_nothing"},
    "tf/strategies.py": {
        "has_several_workers": "test_tensorflows_own_class",
        "schedule_within": "test_no_step_is_scheduled_or_pushed_during_another_threads_turn",
    },
}


def offered(source):
    """The public functions and classes, and their methods that are public or may be hooks."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield node.name
            for method in node.body if isinstance(node, ast.ClassDef) else []:
                skipped = "__" if node.bases else "_"
                if isinstance(method, ast.FunctionDef) and not method.name.startswith(skipped):
                    yield f"{node.name}.{method.name}"


def probed(source):
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            for mark in node.decorator_list:
                if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "probes":
                    yield from map(ast.literal_eval, mark.args)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_everything_has_a_probe(module):
    names = set(offered((SOURCE / module).read_text()))
    probes = (PROBES / module).with_name(f"test_{module.name}").read_text()
    assert names
    assert names == {*probed(probes), *IN_A_CLUSTER.get(module.as_posix(), ())}


def test_the_named_cluster_tests_exist():
    tests = "".join(path.read_text() for path in PROBES.parent.rglob("*.py"))
    named = [test for module in IN_A_CLUSTER.values() for test in module.values()]
    assert [test for test in named if f"\ndef {test}(" not in tests] == []


def test_hooks_need_a_probe_and_helpers_do_not():
    source = """
def public(): ...
def _helper(): ...
class Plain:
    def method(self): ...
    def _helper(self): ...
class Hooks(Base):
    def __init__(self): ...
    def _hook(self): ...
"""
    assert list(offered(source)) == ["public", "Plain", "Plain.method", "Hooks", "Hooks._hook"]
