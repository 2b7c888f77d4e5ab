"""Clusters whose tasks are forked, in the private network of forks.py."""

import contextlib
import inspect
import os
import pickle
import tempfile
import time
from pathlib import Path

import forks
import local_cluster
import private_network
import pytest

WORKER = Path(__file__).parents[1] / "programs/worker.py"
LIMIT = 900  # against hangs
# `python -c WITH_FORKED_TASKS EXAMPLE ARGUMENTS` runs an example with its tasks forked.
WITH_FORKED_TASKS = """
import runpy, sys, forks, local_cluster
local_cluster.Cluster.launch = lambda _, command, env: forks.Process(command[1:], env=env)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def require_a_network():
    """Skips the test where no cluster may be started. In CI it fails instead."""
    if message := private_network.refusal():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


class Cluster(local_cluster.Cluster):
    """Its commands are the arguments of `python`."""

    def check_network(self):
        require_a_network()

    def launch(self, command, **options):
        return forks.Process(command, **options)


@contextlib.contextmanager
def workers(folder, count, *arguments, chief=False, fresh=False):
    """Yields processes of programs/worker.py, which write to `folder / "log"`.

    With `fresh`, the last is a new interpreter, and so hashes strings unlike the others.
    """
    command = [WORKER, folder, *arguments]
    with (folder / "log").open("w") as log, Cluster(chief=chief, worker=count - chief) as cluster:
        yield [
            cluster.start(*task, command, stdout=log, fresh=fresh and task == cluster.tasks[-1])
            for task in cluster.tasks
        ]


def results(folder, count, *arguments, **options):
    """Returns, for each worker, what each of the scenarios of programs/worker.py gave."""
    with workers(folder, count, *arguments, **options) as processes:
        deadline = time.monotonic() + LIMIT
        while True:
            statuses = [process.poll(0.05) for process in processes]
            if any(statuses) or None not in statuses or time.monotonic() > deadline:
                break
    assert statuses == [0] * count, (folder / "log").read_text()[-8000:]
    found = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.pickle"))]
    assert len(found) == count
    return found


def on_workers(*functions, count=2, setup="plain", arguments=()):
    """Calls each `function(strategy, *arguments)` in turn on every worker of one new cluster.

    The functions are top-level ones of any test file. Returns a dict from each function to the list
    of what it returned on each worker, of which the first is the chief.
    """
    with tempfile.TemporaryDirectory() as name:
        calls = [(inspect.getfile(function), function.__name__) for function in functions]
        (Path(name) / "calls").write_bytes(pickle.dumps((calls, arguments)))
        found = [worker["calls:"] for worker in results(Path(name), count, setup, "calls:")]
    return dict(zip(functions, map(list, zip(*found, strict=True)), strict=True))
