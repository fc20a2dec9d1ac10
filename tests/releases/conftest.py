"""The releases to test, today's shards, and the bits that today's code gives when it works alone."""

import pytest

import pserver

from .installs import RELEASES
from .jobs import STEPS, as_rank, train_together
from .trainer import Trainer


@pytest.fixture(scope="session", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def shards():
    """The addresses of two new shards of today's."""
    with pserver.LocalCluster(2) as cluster:
        yield cluster.addresses


@pytest.fixture(scope="session")
def async_bits():
    with pserver.LocalCluster(2) as cluster, Trainer(cluster.addresses, mode="async") as trainer:
        trainer.train(STEPS)
        return trainer.bits()


@pytest.fixture(scope="session")
def sync_bits():
    with (
        pserver.LocalCluster(2) as cluster,
        Trainer(cluster.addresses, **as_rank(0)) as first,
        Trainer(cluster.addresses, **as_rank(1)) as second,
    ):
        train_together([first, second], STEPS)
        return first.bits()
