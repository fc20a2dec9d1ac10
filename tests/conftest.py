import os

import pytest

import pserver

TEST_SETTINGS = ("PSERVER_DATA", "PSERVER_TEST_DEVICE")


@pytest.fixture(autouse=True)
def _no_ambient_cluster(monkeypatch):
    for name in list(os.environ):
        if name in ("RANK", "WORLD_SIZE") or (name.startswith("PSERVER_") and name not in TEST_SETTINGS):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def _clusters():
    started = {}
    yield started
    for cluster in started.values():
        cluster.close()


@pytest.fixture
def shared_cluster(_clusters):
    """`shared_cluster(n)` gives the addresses of n real shards with no tables and no job. Do not kill them."""

    def get(shards):
        if shards not in _clusters:
            _clusters[shards] = pserver.LocalCluster(shards)
        addresses = _clusters[shards].addresses
        with pserver.connect(
            addresses, mode="sync", job=f"clean-{os.urandom(8).hex()}", takeover=True
        ) as client:
            for table in client._describe()[0].tables:
                client.drop_table(table.spec.name)
        return addresses

    return get


@pytest.fixture
def client(shared_cluster):
    """An asynchronous client of two clean shards."""
    with pserver.connect(shared_cluster(2), timeout=20) as connected:
        yield connected
