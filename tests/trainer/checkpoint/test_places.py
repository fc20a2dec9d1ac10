"""Paths and URLs. fsspec's store in memory stands for an object store here, and tests/s3 has a real one."""

import io
import itertools
import secrets
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest

import pserver
from pserver.cli import main
from pserver_trainer.connection import connection_of
from tests.direct import connect, new_cores
from tests.support import column, plain_table

STORE = fsspec.filesystem("memory")


class Killed(BaseException):
    pass


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = f"memory://{secrets.token_hex(4)}"
    yield f"{root}/run [1] é"
    assert not list(tmp_path.glob("memory*"))


def saver_of(number):
    """A client whose table holds this number."""
    client = connect(new_cores(2))
    plain_table(client).assign(range(12), np.full((12, 1), number))
    return client


def number_in(path):
    client = connect(new_cores(1))
    client.load(path)
    (number,) = set(column(client.table("t")))
    return number


def folders_in(url):
    return [path for path in STORE.ls(url, detail=False) if "parts-" in path]


def before_write(monkeypatch, count, action):
    """Run `action` once, just before the store's write number `count`. Returns a list that it then adds to."""
    write, writes, fired = type(STORE).pipe_file, itertools.count(), []

    def watched(store, path, data):
        if next(writes) == count:
            fired.append(path)
            action()
        write(store, path, data)

    monkeypatch.setattr(type(STORE), "pipe_file", watched)
    return fired


WRITES = range(5)
"""Two row files, `extra`, the manifest's copy, and the manifest."""


@pytest.mark.parametrize("kind", [str, Path, lambda url: url + "/"])
def test_every_call_and_command_takes_a_url(client, url, kind):
    table = plain_table(client)
    table.push([3], [[-7]])
    client.save(kind(url), extra=b"dense")
    table.push([3], [[-1]])
    assert client.load(kind(url)) == b"dense" and column(table)[3] == 7
    with pserver.open_checkpoint(kind(url)) as checkpoint:
        assert checkpoint.table("t").pull([3]) == 7
    client.export(table, kind(f"{url}/live.npy"))
    shards = ["--addresses", ",".join(connection_of(client).shards.addresses)]
    assert main(["save", url, "--tables", "t", *shards]) == main(["load", url, *shards]) == 0
    assert main(["export", "t", f"{url}/saved.npy", "--checkpoint", url]) == 0
    for name in ("live", "saved"):
        assert np.load(io.BytesIO(STORE.cat_file(f"{url}/{name}.npy")))[:, 0].tolist() == column(table)
    assert len(folders_in(url)) == 1


@pytest.mark.parametrize("count", WRITES)
@pytest.mark.parametrize("fault", [Killed, ConnectionError, RuntimeError])
def test_a_save_that_ends_at_any_write_leaves_the_last_checkpoint(url, monkeypatch, count, fault):
    def fail():
        raise fault("the store is away")

    saver_of(1).save(url)
    fired = before_write(monkeypatch, count, fail)
    with pytest.raises(Killed if fault is Killed else pserver.CheckpointError, match="the store is away"):
        saver_of(2).save(url, extra=b"")
    assert fired and number_in(url) == 1
    saver_of(3).save(url)
    assert number_in(url) == 3 and len(folders_in(url)) == 1


@pytest.mark.parametrize("count", WRITES)
def test_a_whole_save_in_the_middle_of_another_leaves_a_finished_checkpoint(url, monkeypatch, count):
    monkeypatch.setattr("pserver_trainer.checkpoint.saving._WRITERS", 1)
    saver_of(1).save(url)
    fired = before_write(monkeypatch, count, lambda: saver_of(3).save(url))
    try:
        saver_of(2).save(url, extra=b"")
    except pserver.CheckpointError as error:
        assert "a later save to the same place" in str(error) and count in (1, 2)
    # Only before its first write has the slow save nothing that the other could remove.
    assert fired and number_in(url) == (3 if count else 2)
    saver_of(4).save(url)
    assert number_in(url) == 4 and len(folders_in(url)) == 1


def test_a_checkpoint_is_copied_into_a_store_and_out_of_it(url):
    saver_of(1).save(url)
    saver_of(2).save("local")
    for file in filter(Path.is_file, Path("local").rglob("*")):
        STORE.pipe_file(f"{url}/{file.relative_to('local')}", file.read_bytes())
    assert number_in(url) == 2
    saver_of(3).save(url)
    for file in STORE.find(url):
        (copied := Path("back", file.partition("é/")[2])).parent.mkdir(parents=True, exist_ok=True)
        copied.write_bytes(STORE.cat_file(file))
    assert number_in("back") == 3 and len(folders_in(url)) == 1


def test_a_manifest_that_is_out_of_reach_or_too_new_is_not_passed_over_for_an_old_copy(url, monkeypatch):
    saver_of(1).save(url)
    manifest, read = f"{url}/manifest.json", type(STORE).cat_file
    whole = STORE.cat_file(manifest)
    STORE.pipe_file(manifest, whole[:9])  # As a killed saver leaves it where writes are not atomic.
    assert number_in(url) == 1
    STORE.pipe_file(manifest, whole.replace(b'"format": 1', b'"format": 3'))
    with pytest.raises(pserver.CheckpointError, match="upgrade pserver"):
        number_in(url)

    def flaky(store, path):
        if path.endswith("é/manifest.json"):
            raise ConnectionError("the store is away")
        return read(store, path)

    monkeypatch.setattr(type(STORE), "cat_file", flaky)
    with pytest.raises(pserver.CheckpointError, match="the store is away"):
        number_in(url)


def test_a_save_of_no_tables_does_not_replace_a_checkpoint(url):
    saver_of(1).save(url)
    with pytest.raises(ValueError, match="tables is empty"):
        saver_of(2).save(url, tables=[])
    assert number_in(url) == 1


def test_damage_and_another_programs_manifest_in_a_store_are_named(url):
    with pytest.raises(pserver.CheckpointError, match="there is no checkpoint in 'memory://"):
        number_in(url)
    saver_of(1).save(url)
    STORE.rm_file(f"{folders_in(url)[0]}/000001.safetensors")
    with pytest.raises(pserver.CheckpointError, match=r"000001\.safetensors' cannot be read"):
        number_in(url)
    STORE.pipe_file(f"{url}-site/manifest.json", b"{}")
    with pytest.raises(pserver.CheckpointError, match="not a pserver manifest"):
        saver_of(1).save(f"{url}-site")


@pytest.mark.parametrize(
    ("path", "hidden", "message"),
    [
        ("s3://bucket/run", "fsspec", "driver that is missing.*extra 's3'"),
        ("gs://bucket/run", "gcsfs", "driver that is missing.*gcsfs.*extra 'gcs'"),
        ("s4://bucket/run", "gcsfs", "cannot open 's4://bucket/run.*not known: s4"),
        ("", "gcsfs", "the path is empty"),
    ],
)
def test_a_path_that_leads_nowhere_is_named_and_nothing_is_written(
    tmp_path, monkeypatch, path, hidden, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, hidden, None)
    client = saver_of(1)
    for call in (
        client.save,
        client.load,
        pserver.open_checkpoint,
        lambda p: client.export("t", p and f"{p}.npy"),
    ):
        with pytest.raises(pserver.CheckpointError, match=message):
            call(path)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder_and_a_file_url_a_local_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    saver_of(1).save("~/run")
    saver_of(1).export("t", "~/t.npy")
    saver_of(2).save(f"file://{tmp_path}/home/other")
    assert [path.name for path in tmp_path.iterdir()] == ["home"] and (tmp_path / "home/t.npy").exists()
    assert (number_in(tmp_path / "home/run"), number_in("~/other")) == (1, 2)
    assert number_in(f"file://localhost{tmp_path}/home/other") == number_in("file://home/other") == 2


@pytest.mark.parametrize("path", ["~/run", f"memory://{secrets.token_hex(4)}/run"], ids=["home", "url"])
def test_what_release_1_saved_under_such_a_name_opens_until_there_is_a_newer_save(
    tmp_path, monkeypatch, caplog, path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    saver_of(1).save(tmp_path / path)
    assert number_in(path) == 1 and str(tmp_path / path) in caplog.text
    saver_of(2).save(path)
    assert (number_in(path), number_in(tmp_path / path)) == (2, 1)


def test_without_a_driver_the_error_names_the_folder_that_release_1_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saver_of(1).save(tmp_path / "memory:/run")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(pserver.CheckpointError, match=f"driver that is missing.*{tmp_path}/memory:/run"):
        number_in("memory://run")
