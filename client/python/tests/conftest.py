import pytest

from cluster import running_cluster


@pytest.fixture(scope="session")
def cluster():
    with running_cluster() as running:
        yield running
