"""Shards that write and read their own rows on a real S3 server. Run it with `make test-s3`."""

import threading

import numpy as np
import pytest

import pserver
from tests.shard.net.test_checkpoint_root import routes
from tests.support import plain_table

from .test_s3 import DIM, HEIGHT, front, servers, store, url

__all__ = ["front", "routes", "servers", "store", "url"]


@pytest.fixture(scope="module")
def cluster(servers):
    """The shards inherit the server's endpoint and keys."""
    with pserver.LocalCluster(2, serve_args=["--checkpoint-root=s3://bucket"]) as started:
        yield started


@pytest.fixture
def client(cluster):
    with pserver.connect(cluster.addresses) as connected:
        yield connected


def test_a_series_is_written_and_loaded_by_the_shards(client, url, routes, caplog):
    series, table = (
        pserver.Checkpoints(url),
        plain_table(client, height=HEIGHT, dim=DIM, init=pserver.Normal()),
    )
    for _ in range(2):
        table.push([0, HEIGHT - 1], np.ones((2, DIM)))
        series.save(client)
    saved = table.to_dense()
    table.push([0, 5], np.ones((2, DIM)))
    routes.clear()  # to_dense may scan.
    series.load(client)
    client.save(f"{url}/plain")
    assert not routes and "pass through" not in caplog.text
    assert np.array_equal(table.to_dense(), saved)
    with pserver.open_checkpoint(f"{url}/plain") as checkpoint:
        assert np.array_equal(checkpoint.table("t").to_dense(), saved)


def test_an_upload_that_the_store_refuses_is_named_with_its_shard(client, url, store, front):
    plain_table(client, height=HEIGHT, dim=DIM, init=pserver.Normal())
    client.save(url)
    before = store.find(url)
    front.on_upload = lambda path: 403 if "/0001-" in path else None
    with pytest.raises(pserver.CheckpointError, match=r"shard 1 \(.*cannot be written: PermissionError"):
        client.save(url)
    assert store.find(url) == before


def test_a_store_that_stalls_holds_up_no_push_and_outlasts_the_timeout(cluster, url, front, routes):
    reached, go_on = threading.Event(), threading.Event()

    def stall(path):
        if path.endswith(".safetensors"):
            reached.set()
            go_on.wait(60)

    with pserver.connect(cluster.addresses, timeout=3) as client:
        table = plain_table(client, "stalled")
        front.on_upload = stall
        saved = client.save(url, tables=[table], wait=False)
        assert reached.wait(60)
        table.push([0, 11], [[1], [1]])
        assert table.pull([0, 11]).tolist() == [[-1], [-1]]
        with pytest.raises(TimeoutError):
            saved.result(4)
        go_on.set()
        saved.result()
        client.load(url)
        assert not table.pull([0, 11]).any() and not routes
