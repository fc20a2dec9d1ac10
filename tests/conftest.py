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
    """`shared_cluster(n, *flags)` gives the addresses of n real shards with no tables and no job. Do not kill them."""

    def get(shards, *flags):
        if (shards, flags) not in _clusters:
            _clusters[shards, flags] = pserver.LocalCluster(shards, serve_args=flags)
        addresses = _clusters[shards, flags].addresses
        with pserver.connect(
            addresses, mode="sync", job=f"clean-{os.urandom(8).hex()}", takeover=True
        ) as client:
            for name in client.tables():
                client.drop_table(name)
        return addresses

    return get


@pytest.fixture
def client(shared_cluster):
    """An asynchronous client of two clean shards."""
    with pserver.connect(shared_cluster(2), timeout=20) as connected:
        yield connected


@pytest.fixture(params=["shared-memory", "direct", "grpc"])
def path(request):
    """Runs a test on each path to a shard. Start the shards with `tests.paths.SERVE`, and use `path.connect`."""
    from tests.paths import Path  # The GPU check runs without the libraries that a shard needs.

    return Path(request.param)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Watches `tmp_path / "disk"`."""
    from tests.disks import Disk  # The GPU check runs without the libraries that storage needs.

    (tmp_path / "disk").mkdir()
    watched = Disk(tmp_path / "disk", monkeypatch)
    yield watched
    watched.watch = lambda name: None
    watched.close()


@pytest.fixture
def quick_storage(monkeypatch):
    """For tests that open thousands of data directories: a small reserve, and no waiting for the disk."""
    monkeypatch.setattr("pserver.shard.storage.log.RESERVE_BYTES", 16)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
