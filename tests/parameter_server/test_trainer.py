"""Real processes on 127.0.0.1. A chief cannot leave its cluster, so each gets its own."""

import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import clusters
import forks
import pytest
from helpers import small_model, write_ratings

import tf_sparse
from tf_sparse.distribute import ParameterServerTrainer
from tf_sparse.parameter_server.coordination import as_they_end

HERE = Path(__file__).parent
CHIEF_FILES = sorted(
    HERE.parent.glob("programs/chief_*.py"), key=lambda path: path.name == "chief_fit.py"
)  # which ends by killing a server


def as_chief(folder, *arguments, check=True):
    """Whatever it has started ends with it, even if it hangs."""
    clusters.require_a_network()
    with (folder / "log").open("w") as log:
        chief = forks.Process(arguments, log, {**os.environ, "FOLDER": str(folder)})
    chief.poll(clusters.LIMIT)
    chief.kill()
    output = (folder / "log").read_text()
    assert chief.wait() == 0 or not check, output[-12000:]
    return output


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Runs all the chief's cases on one cluster."""
    folder = tmp_path_factory.mktemp("chief")
    run = "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={folder}/files", *CHIEF_FILES
    for number, cases in enumerate(["not restarted_job", "restarted_job"]):
        as_chief(folder, *run, "-k", cases, f"--junitxml={folder}/{number}.xml", check=False)
    return [
        case for path in folder.glob("*.xml") for case in ElementTree.parse(path).iter("testcase")
    ]


@pytest.mark.parametrize(
    "name",
    [name for path in CHIEF_FILES for name in re.findall(r"def test_(\w+)", path.read_text())],
)
def test_on_a_cluster(reports, name):
    cases = [case for case in reports if case.get("name").split("[")[0] == f"test_{name}"]
    assert cases, "It did not run: the chief crashed, or ran out of time."
    problems = [f"{case.get('name')}: {problem.text}" for case in cases for problem in case]
    assert not problems, "\n".join(problems)


def test_tasks_without_the_plugin_are_named(tmp_path):
    script = """
import pytest, server_cluster, tf_sparse
with server_cluster.connected(2, 1, [("ps", 1), ("worker", 0)]) as cluster:
    with cluster.strategy.scope(), pytest.raises(RuntimeError) as error:
        tf_sparse.DistEmbedding(4, 2)
    print(error.value)
"""
    output = as_chief(tmp_path, "-c", script)
    assert "in /job:ps/replica:0/task:1, /job:worker/replica:0/task:0. Every server" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grads_to_wait": 0}, "`grads_to_wait` must be a positive integer"),
        ({"max_staleness": -1}, "`max_staleness` must be None or an integer"),
        ({"max_staleness": 1.5}, "`max_staleness` must be None or an integer"),
        ({"sparse_reduction": "max"}, "`sparse_reduction` must be one of"),
        ({"grads_to_wait": 2, "staleness_modulation": True}, "needs grads_to_wait=1"),
        ({}, "must be a tf.distribute.ParameterServerStrategy. Received: NoneType"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ParameterServerTrainer(small_model(tf_sparse.SparseSGD()), None, **options)


def test_a_slow_step_holds_no_later_one_back():
    last_is_scheduled = threading.Event()

    def schedule(size):
        def result():
            assert size > 1 or last_is_scheduled.wait(60)
            return size

        if size == 20:
            last_is_scheduled.set()
        return SimpleNamespace(get=result, fetch=result)

    sizes = list(range(1, 21))
    ended = list(as_they_end(None, map(schedule, sizes), lambda busy: 2 - busy))
    assert ended[:18] == sizes[1:19] and sorted(ended) == sizes


@pytest.mark.only_in_ci
def test_example(tmp_path):
    script = HERE.parents[1] / "examples/parameter_server.py"
    arguments = script, write_ratings(tmp_path), "--output", tmp_path
    output = as_chief(tmp_path, "-c", clusters.WITH_FORKED_TASKS, *arguments)
    assert "2 servers and 2 workers; 60 updates" in output
    assert float(re.search(r"Test RMSE: (\S+)", output)[1]) < 0.5
    assert (tmp_path / "serving/saved_model.pb").exists()
