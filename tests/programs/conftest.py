import pytest
import server_cluster
import stand_in

from tf_sparse.ops import library


@pytest.fixture(scope="session")
def cluster():
    """For the chief_*.py files. A process that has joined a cluster cannot leave it."""
    with server_cluster.connected() as running:
        yield running


@pytest.fixture
def no_faults():
    """The counters name each input in the wrong memory, and each stock op that could overflow."""
    with stand_in.counting():
        yield


@pytest.fixture(params=["kernels", "portable"])
def form(request, monkeypatch):
    monkeypatch.setattr(library, "cuda_works", lambda: request.param == "kernels")
    return request.param
