import pytest

import pserver
from tests.paths import SERVE


@pytest.fixture(scope="module")
def own_cluster():
    """Two shards of one file's own, whose processes a test may stop or inspect."""
    with pserver.LocalCluster(2, serve_args=SERVE) as cluster:
        yield cluster
