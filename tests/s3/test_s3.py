"""Checkpoints and exports on a real S3 server. Run it with `make test-s3`."""

import contextlib
import io
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import s3fs

import pserver
from pserver_trainer.connection import connection_of
from tests.support import command, plain_table, wait_until

from .servers import KEY, PORT, SECRET, proxy, seaweedfs

HEIGHT, DIM = 100_000, 64
"""Each shard's rows fill two files."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, seaweedfs(tmp_path_factory.mktemp("weed")), proxy() as front:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        for name, value in {
            "ENDPOINT_URL": f"http://127.0.0.1:{front.server_port}",
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        wait_until(is_listening, 120)
        s3fs.S3FileSystem.clear_instance_cache()  # Those of an earlier module have its endpoint.
        store = s3fs.S3FileSystem(use_listings_cache=False)
        store.mkdir("bucket")
        yield store, front


def is_listening():
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
        return True


@pytest.fixture
def store(servers):
    return servers[0]


@pytest.fixture
def front(servers):
    yield servers[1]
    servers[1].on_upload = lambda path: None


@pytest.fixture
def url(servers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"s3://bucket/{secrets.token_hex(4)}/run [1] é"
    assert not list(tmp_path.iterdir())


@pytest.fixture
def table(client):
    return plain_table(client, height=HEIGHT, dim=DIM, init=pserver.Normal())


def save_step(client, table, url):
    """Change the table and save it. Returns its rows."""
    table.push([0, HEIGHT - 1], np.ones((2, DIM)))
    client.save(url, extra=b"dense")
    return table.to_dense()


def assert_holds(client, table, url, rows):
    table.push([1], np.ones((1, DIM)))
    assert client.load(url) == b"dense"
    assert np.array_equal(table.to_dense(), rows)


def folders_in(store, url):
    return [path for path in store.ls(url) if "parts-" in path]


def addresses(client):
    return ",".join(connection_of(client).shards.addresses)


@contextlib.contextmanager
def holding(front, file, at_most=1):
    """The first uploads of such a file wait until the block ends, and have arrived after it. Gives their paths."""
    held, released = [], threading.Event()

    def hold(path):
        if path.endswith(file) and len(held) < at_most and not released.is_set():
            held.append(path)
            released.wait(120)

    front.on_upload = hold
    try:
        yield held
    finally:
        front.answered.clear()
        released.set()
    wait_until(lambda: all(("PUT", path) in front.answered for path in held))


def kill_once_held(script, client, url, held):
    with subprocess.Popen([sys.executable, "-c", script, addresses(client), url]) as saver:
        try:
            wait_until(lambda: held)
        finally:
            saver.kill()


def test_a_checkpoint_is_replaced_loaded_opened_and_exported(client, table, store, url):
    for _ in range(2):
        rows = save_step(client, table, url)
    assert_holds(client, table, url, rows)
    assert len(folders_in(store, url)) == 1
    with pserver.open_checkpoint(url) as checkpoint:
        assert np.array_equal(checkpoint.table("t").to_dense(), rows)
    assert command("export", "t", f"{url}.npy", "--checkpoint", url).returncode == 0
    assert np.array_equal(np.load(io.BytesIO(store.cat_file(f"{url}.npy"))), rows)


@pytest.mark.parametrize("file", ["000002.safetensors", "extra.bin", "manifest.json"])
def test_an_upload_that_is_refused_leaves_the_last_checkpoint(client, table, store, front, url, file):
    rows = save_step(client, table, url)
    front.on_upload = lambda path: 403 if path.endswith(file) else None
    with pytest.raises(pserver.CheckpointError, match=r"cannot save to 's3://bucket/.*PermissionError"):
        save_step(client, table, url)
    assert_holds(client, table, url, rows)
    front.on_upload = lambda path: None
    assert_holds(client, table, url, save_step(client, table, url))
    assert len(folders_in(store, url)) == 1


def test_an_upload_that_fails_once_is_made_again(client, table, front, url):
    faults = [503, 500]
    front.on_upload = lambda path: faults.pop() if faults and path.endswith("000001.safetensors") else None
    assert_holds(client, table, url, save_step(client, table, url))
    assert not faults


@pytest.mark.parametrize("file", ["extra.bin", "/manifest.json", "%C3%A9/manifest.json"])
def test_a_saver_is_killed_in_a_slow_upload_that_arrives_after_the_next_save(
    client, table, store, front, url, file
):
    rows = save_step(client, table, url)
    table.push([2], np.ones((1, DIM)))
    script = (
        "import sys, pserver; pserver.connect(sys.argv[1], mode='read').save(sys.argv[2], extra=b'dense')"
    )
    with holding(front, file) as held:
        kill_once_held(script, client, url, held)
        assert_holds(client, table, url, rows)
        rows = save_step(client, table, url)
    assert_holds(client, table, url, rows)
    save_step(client, table, url)
    assert len(folders_in(store, url)) == 1


def add_step(client, table, series):
    """Change the table and save it to the series. Returns its rows."""
    table.push([client.step, HEIGHT - 1], np.ones((2, DIM)))
    series.save(client, extra=b"dense")
    return table.to_dense()


def assert_keeps(series, rows_by_step):
    """It reads without shards, since a load would make the next save a full one."""
    assert series.steps() == list(rows_by_step)
    for step, rows in rows_by_step.items():
        with pserver.open_checkpoint(series.path(step)) as checkpoint:
            assert np.array_equal(checkpoint.table("t").to_dense(), rows)


def formats_in(store, url):
    """Of each save that has left any file, or None if it has no manifest."""
    store.invalidate_cache()
    files = store.find(url)
    folders = sorted({file[: re.search(r"/\d+-step-\d+/", file).end()] for file in files})
    manifests = [f"{folder}manifest.json" for folder in folders]
    return [json.loads(store.cat_file(file))["format"] if file in files else None for file in manifests]


def test_a_series_uploads_increments_and_removes_what_it_no_longer_needs(client, table, store, url):
    series = pserver.Checkpoints(url, keep=2)
    rows = {step: add_step(client, table, series) for step in (1, 2, 3)}
    assert formats_in(store, url) == [1, 2, 2] and store.du(series.path(3)) < 10_000
    assert_keeps(series, {step: rows[step] for step in (2, 3)})
    table.push([1], np.ones((1, DIM)))
    assert series.load(client) == b"dense" and np.array_equal(table.to_dense(), rows[3])
    assert_keeps(series, {step: add_step(client, table, series) for step in (4, 5)})
    assert formats_in(store, url) == [1, 2]


@pytest.mark.parametrize("file", [".safetensors", "extra.bin", "manifest.json"])
def test_the_changes_of_an_increment_that_is_refused_go_into_the_next(client, table, store, front, url, file):
    series = pserver.Checkpoints(url)
    rows = {1: add_step(client, table, series)}
    front.on_upload = lambda path: 403 if path.endswith(file) else None
    with pytest.raises(pserver.CheckpointError, match=r"cannot save to 's3://bucket/.*PermissionError"):
        add_step(client, table, series)
    assert_keeps(series, rows)
    front.on_upload = lambda path: None
    assert_keeps(series, rows | {3: add_step(client, table, series)})
    assert formats_in(store, url) == [1, 2]


@pytest.mark.parametrize("full", [True, False])
def test_pushes_go_on_beside_a_slow_upload_and_stay_out_of_it(client, table, store, front, url, full):
    series = pserver.Checkpoints(url)
    rows = {} if full else {1: add_step(client, table, series)}
    table.push(np.arange(HEIGHT - 1), np.ones((HEIGHT - 1, DIM)))
    rows[client.step] = table.to_dense()
    with holding(front, ".safetensors", at_most=HEIGHT) as held:
        future = series.save(client, wait=False)
        wait_until(lambda: held)
        with pserver.connect(addresses(client), step_timeout=5) as other:
            for writer in (table, other.table("t")):
                writer.push(np.arange(HEIGHT), np.ones((HEIGHT, DIM)))
        assert not future.done() and not np.array_equal(table.to_dense(), rows[max(rows)])
    future.result()
    assert_keeps(series, rows)
    assert formats_in(store, url) == [1, 2][: len(rows)]


@pytest.mark.parametrize("file", [".safetensors", "extra.bin", "/manifest.json", "-step-2/manifest.json"])
def test_a_saver_of_a_series_is_killed_in_an_upload_that_arrives_after_the_next_save(
    client, table, store, front, url, file
):
    """The saver has not pushed, so it takes the table's step, 2. The copy of its manifest is what finishes it."""
    series = pserver.Checkpoints(url)
    rows = {1: add_step(client, table, series)}
    table.push([2], np.ones((1, DIM)))
    if file.startswith("-step"):
        rows[2] = table.to_dense()
    script = (
        "import sys, pserver; pserver.Checkpoints(sys.argv[2]).save(pserver.connect(sys.argv[1]), extra=b'')"
    )
    with holding(front, file) as held:
        kill_once_held(script, client, url, held)
        assert_keeps(series, rows)
        rows[3] = add_step(client, table, series)
    assert_keeps(series, rows)
    rows[4] = add_step(client, table, series)
    assert None not in formats_in(store, url)
    assert_keeps(series, {step: rows[step] for step in (3, 4)} | {5: add_step(client, table, series)})


def test_a_missing_checkpoint_and_a_wrong_key_are_named_in_one_line(client, table, store, url, monkeypatch):
    done = command("load", url, "--addresses", addresses(client))
    assert done.stderr.startswith("pserver: there is no checkpoint in 's3://bucket/")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for verb in ("save", "load"):
        done = command(verb, url, "--addresses", addresses(client))
        assert done.returncode == 1 and "PermissionError" in done.stderr and done.stderr.count("\n") == 1
