import os
import subprocess
import sys

import clusters
import local_cluster
import private_network
import pytest

NAMESPACE = "/proc/self/ns/net"
# Starts a cluster of one task, which prints its namespace and whether loopback works there.
LAUNCHER = f"""
import sys, local_cluster, private_network
private_network.enter()
task = '''
import os, socket
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname())
print(os.readlink("{NAMESPACE}"))
'''
sys.exit(local_cluster.run([[sys.executable, "-c", task]]))
"""
FORBIDDEN = "import private_network; private_network._obstacle = lambda: 'not permitted'"


def launch(script, **variables):
    environment = {**os.environ, private_network.OVERRIDE: "", **variables}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.fixture
def namespaces():
    clusters.require_a_network()
    if private_network.wrapped([]) == []:
        pytest.skip("there are no namespaces here, or the tests run in one")


def test_a_launcher_takes_its_tasks_to_another_network(namespaces):
    result = launch(LAUNCHER)
    assert result.stdout.startswith("net:"), result.stderr
    assert result.stdout.strip() != os.readlink(NAMESPACE)


def test_without_namespaces_a_launcher_stops_unless_told_to_go_on(namespaces):
    result = launch(FORBIDDEN + LAUNCHER)
    assert (result.returncode, result.stdout) == (1, "")
    assert "not permitted" in result.stderr and "set TF_SPARSE_OPEN_PORTS=1" in result.stderr
    result = launch(FORBIDDEN + LAUNCHER, TF_SPARSE_OPEN_PORTS="1")
    assert result.stdout.strip() == os.readlink(NAMESPACE)


def test_a_launcher_cannot_forget_to_enter(namespaces, monkeypatch):
    monkeypatch.delenv(private_network.OVERRIDE, raising=False)
    with pytest.raises(RuntimeError, match=r"private_network\.enter"):
        local_cluster.Cluster(worker=1)


def where(strategy):
    return strategy.cluster_resolver.task_id, os.readlink(NAMESPACE)


def test_the_clusters_of_tests_are_in_another_network(namespaces):
    tasks, networks = zip(*clusters.on_workers(where)[where], strict=True)
    assert tasks == (0, 1) and networks[0] == networks[1] != os.readlink(NAMESPACE)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_without_namespaces_they_are_skipped_but_never_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setattr(private_network, "refusal", lambda: "no namespaces")
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="no namespaces") as raised:
        clusters.Cluster(worker=2)
    assert raised.type is outcome.Exception
