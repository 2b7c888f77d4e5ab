import pytest
import server_cluster


@pytest.fixture(scope="session")
def cluster():
    """For the chief_*.py files. A process that has joined a cluster cannot leave it."""
    with server_cluster.connected() as running:
        yield running
