"""Holds the API reference to the package's public names, and runs every docstring's examples."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import api
import clusters
import keras
import pytest
from server_cluster import ServerCluster

import tf_sparse
from tf_sparse.cluster.compression import Compression
from tf_sparse.compat.keras.hooks import OptimizerHooks
from tf_sparse.tables.table import TableOptions

PACKAGE = Path(tf_sparse.__file__).parent
# What these classes define is for the package's own use, though it has no underscore.
INTERNAL = (TableOptions, Compression, OptimizerHooks)
FOR_THE_PACKAGE = {"choose", "distribution", "ttl_in_updates"}
FOR_KERAS = {"enable_lora", "supports_jit"}
# Of the methods that replace a framework's, these need a description of their own.
REDEFINED = {"call", "apply"}
NEVER_RAISE = {"tf_sparse.ShardValues", "tf_sparse.tables.planner.Plan.loads"}
ON_WORKERS = "tf_sparse.distribute.MultiWorkerMirroredStrategy"
ON_SERVERS = "tf_sparse.distribute.ParameterServerTrainer"


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("tf_sparse")


def exported_by(module):
    for name in module.__all__:
        thing = getattr(module, name)
        yield from exported_by(thing) if inspect.ismodule(thing) else [f"{module.__name__}.{name}"]


def members_of(kind):
    """Returns the public methods and properties that we have added to a class."""
    others = [base for base in kind.__mro__ if not is_ours(base) or base in INTERNAL]
    taken = {name for base in others for name in vars(base)} - REDEFINED
    return {
        name
        for base in filter(is_ours, kind.__mro__)
        for name, member in vars(base).items()
        if not name.startswith("_") and name not in taken | FOR_THE_PACKAGE | FOR_KERAS
        if inspect.isroutine(member) or isinstance(member, property)
    }


def test_every_public_name_is_listed():
    wanted = set(exported_by(tf_sparse))
    classes = {name: kind for name, kind in api.LISTED.items() if inspect.isclass(kind)}
    for name, kind in classes.items():
        listed_bases = set(kind.__mro__[1:]) & set(classes.values())
        members = members_of(kind).difference(*map(members_of, listed_bases))
        wanted |= {f"{name}.{member}" for member in members}
    assert "tf_sparse.DynamicEmbedding.top_k" in wanted
    assert wanted - api.LISTED.keys() == set(), "Add these to docs/reference."
    assert api.LISTED.keys() - wanted == api.HANDED_OUT


def test_the_class_of_every_result_is_listed():
    functions = filter(inspect.isroutine, map(api.function_of, api.LISTED))
    results = {inspect.get_annotations(f, eval_str=True).get("return") for f in functions}
    ours = {kind for kind in results if inspect.isclass(kind) and is_ours(kind)}
    assert ours and ours <= set(api.LISTED.values())


def section(docstring, title):
    found = re.search(rf"^{title}:\n((?: .*\n|\n)+)", docstring + "\n", re.MULTILINE)
    return found[1] if found else ""


def described_in(docstring, title):
    entries = re.findall(r"^    (\S[\w*, ]*): \S", section(docstring, title), re.MULTILINE)
    return sorted(name.strip("* ") for entry in entries for name in entry.split(","))


@pytest.mark.parametrize("name", api.LISTED)
def test_the_docstring_is_complete(name):
    docstring, function = api.docstring_of(name), api.function_of(name)
    assert ">>> " in section(docstring, "Example")
    if name in api.HANDED_OUT:
        is_record = dataclasses.is_dataclass(function) or issubclass(function, tuple)
        if is_record:
            assert described_in(docstring, "Attributes") == sorted(function.__annotations__)
        return
    signature = inspect.signature(function)
    arguments = sorted(signature.parameters.keys() - {"self"})
    assert described_in(docstring, "Args") == arguments
    assert section(docstring, "Raises") or not arguments or name in NEVER_RAISE
    is_called = inspect.isroutine(function) and function == api.LISTED[name]
    if is_called and signature.return_annotation is not None:
        assert section(docstring, "Returns") or re.search("[Rr]eturns|Yields", docstring)


def test_the_options_shared_with_keras_have_their_defaults():
    (page,) = (page for page in api.PAGES if page.stem == "optimizers")
    listed = dict(re.findall(r"\* - `(\w+)`\n +- (.*)", page.read_text()))
    (base,) = (kind for kind in keras.Optimizer.__mro__ if kind.__name__ == "BaseOptimizer")
    taken = inspect.signature(base).parameters.values()
    assert listed == {p.name: str(p.default) for p in taken if p.default is not p.empty}


def starting_examples():
    """Yields a name for each example that needs neither a cluster nor another example."""
    by_docstring = {api.docstring_of(name): name for name in api.LISTED if not api.goes_on(name)}
    for docstring, name in by_docstring.items():
        traces = re.search(r"model\.fit\(|tf_sparse\.export\(", docstring)
        if name not in (ON_WORKERS, ON_SERVERS):
            yield pytest.param(name, marks=[pytest.mark.only_in_ci] if traces else [])


@pytest.mark.parametrize("name", list(starting_examples()))
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.run_examples(name)


def run_on(cluster, tasks, name, folder):
    command = ["-c", f"import api; api.run_examples({name!r})"]
    with (folder / "log").open("w") as log:
        processes = [cluster.start(*task, command, stdout=log, cwd=folder) for task in tasks]
        statuses = [process.poll(clusters.LIMIT) for process in processes]
    assert statuses == [0] * len(tasks), (folder / "log").read_text()[-8000:]


@pytest.mark.only_in_ci
def test_example_on_workers(tmp_path):
    with clusters.Cluster(worker=2) as cluster:
        run_on(cluster, cluster.tasks, ON_WORKERS, tmp_path)


@pytest.mark.only_in_ci
def test_examples_on_parameter_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("GRPC_FAIL_FAST", "use_caller")
    with ServerCluster(ps=1, worker=1) as cluster:
        for task in cluster.tasks[1:]:
            cluster.serve(*task)
        run_on(cluster, cluster.tasks[:1], ON_SERVERS, tmp_path)


def private_examples():
    """Finds them in the source, because doctest passes over a class whose module is renamed."""
    public = set(map(api.docstring_of, api.LISTED))
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    for path in sorted(PACKAGE.rglob("*.py")):
        text = path.read_text()
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(text)) if ">>> " in text else []:
            docstring = isinstance(node, kinds) and ast.get_docstring(node)
            if docstring and ">>> " in docstring and docstring not in public:
                yield pytest.param(module, docstring, id=f"{module}:{getattr(node, 'name', '')}")


@pytest.mark.parametrize(("module", "docstring"), list(private_examples()))
def test_private_example(module, docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.run(docstring, module, vars(importlib.import_module(module)))
