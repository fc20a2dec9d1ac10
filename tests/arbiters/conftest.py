import os

import pytest

from pserver.shard.arbiters import open_arbiter

from .services import ApiServer, Etcd


@pytest.fixture(scope="session")
def etcd():
    with Etcd() as service:
        yield service


@pytest.fixture(scope="session")
def secure_etcd():
    with Etcd(tls=True) as service:
        yield service


@pytest.fixture(scope="session")
def api_server():
    # Its etcd is its own, since tests stop the other.
    with Etcd() as store, ApiServer(store) as service:
        yield service


@pytest.fixture(scope="session")
def creator(api_server):
    """The variables of an account that may also create Leases."""
    return api_server.account("creator", ["get", "update", "create"])


@pytest.fixture
def name():
    """A name that no key, Lease or account has yet."""
    return f"shard-{os.urandom(4).hex()}"


@pytest.fixture
def open_with(monkeypatch):
    """`open_with(url, variables)` opens an arbiter as a process with those variables would."""

    def open_(url, variables):
        with monkeypatch.context() as patch:
            for variable, value in variables.items():
                patch.setenv(variable, value)
            return open_arbiter(url)

    return open_
