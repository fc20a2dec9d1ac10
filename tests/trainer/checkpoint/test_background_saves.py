"""Saves and exports beside writes: they hold nobody up, and still hold one step."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver.shard.tables.table import Table
from pserver_proto.formats import atomic_files
from pserver_trainer.background import in_background
from pserver_trainer.backlog import _Outcome
from pserver_trainer.checkpoint.folders.local import LocalFolder
from pserver_trainer.checkpoint.weights import exporting
from pserver_trainer.connection import connection_of
from pserver_trainer.copies import FROZEN_TRIES
from tests.direct import connect, new_cores, without_views

BOTH, ONES = [0, 11], np.ones((2, 1))


def table_of(client):
    return client.table("t", height=12, dim=1, optimizer=pserver.SGD(lr=1))


def saved(folder):
    with pserver.open_checkpoint(folder) as checkpoint:
        return checkpoint.step, checkpoint.table("t").pull(BOTH).ravel().tolist()


@contextlib.contextmanager
def stalled(monkeypatch, owner=LocalFolder, method="begin"):
    """A block in which a copy stops just before its first read. Gives an event that says when one has."""
    reached, release, real = threading.Event(), threading.Event(), getattr(owner, method)

    def wait_first(*arguments):
        reached.set()
        assert release.wait(60)
        return real(*arguments)

    monkeypatch.setattr(owner, method, wait_first)
    try:
        yield reached
        assert reached.wait(60)
    finally:
        release.set()


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_save_that_is_not_waited_for_holds_the_step_of_its_call(
    shared_cluster, mode, tmp_path, monkeypatch
):
    with pserver.connect(
        shared_cluster(2), mode=mode, **({"rank": 0, "world_size": 1} if mode == "sync" else {})
    ) as client:
        table, extra = table_of(client), bytearray(b"then")
        table.push(BOTH, ONES, wait=False)
        first = client.step
        with stalled(monkeypatch):
            future = client.save(tmp_path, extra=extra, wait=False)
            extra[:] = b"late"
            table.push(BOTH, ONES)
            table.delete([0])
            assert not future.done()
        assert client.load(tmp_path) == b"then" and future.done()
    assert saved(tmp_path) == (first, [-1, -1])


@pytest.mark.parametrize("kind", ["save", "export"])
def test_a_plain_copy_holds_up_neither_other_clients_nor_other_threads(
    shared_cluster, kind, tmp_path, monkeypatch
):
    addresses = shared_cluster(2)
    with (
        pserver.connect(addresses) as client,
        pserver.connect(addresses) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        table_of(client).push(BOTH, ONES)
        with stalled(monkeypatch, *((exporting._Output, "taking") if kind == "export" else ())) as reached:
            if kind == "save":
                copy = pool.submit(client.save, tmp_path)
            else:
                copy = pool.submit(client.export, "t", tmp_path / "t.npy")
            assert reached.wait(60)
            for writer in (client, other):
                table_of(writer).push(BOTH, ONES)
        copy.result()
    assert (saved(tmp_path)[1] if kind == "save" else np.load(tmp_path / "t.npy")[BOTH, 0].tolist()) == [
        -1,
        -1,
    ]


@pytest.mark.parametrize("next_call", ["save", "close", "result"])
def test_the_failure_of_a_background_save_is_raised_once(next_call, tmp_path, monkeypatch):
    cores = new_cores(2)
    client = connect(cores)
    table_of(client).push(BOTH, ONES)
    client.save(tmp_path)
    with stalled(monkeypatch):
        future = client.save(tmp_path, wait=False)
        connect(cores).drop_table("t")
    calls = {"save": lambda: client.save(tmp_path), "close": client.close, "result": future.result}
    with pytest.raises(pserver.CheckpointError, match="dropped or loaded"):
        calls[next_call]()
    client.close()
    assert saved(tmp_path) == (1, [-1, -1])


def test_a_plain_save_that_keeps_losing_its_view_gets_through_by_making_writers_wait(
    tmp_path, monkeypatch, caplog
):
    cores = new_cores(2)
    client, table, real = connect(cores), table_of(connect(cores)), Table.records

    def only_for_readers(*arguments):
        if is_writing:
            raise MemoryError
        return real(*arguments)

    def push_meanwhile(shard, request):
        nonlocal is_writing
        if shard == 0 and request.HasField("read_view"):
            is_writing = True
            table.push(BOTH, ONES)
            is_writing = False

    is_writing = False
    monkeypatch.setattr(Table, "records", only_for_readers)
    connection_of(client).transport.before = push_meanwhile
    client.save(tmp_path)
    assert saved(tmp_path)[1] == [-FROZEN_TRIES] * 2 and "while writers wait" in caplog.text
    assert not any(core.views or core.leases.in_force(core.now) for core in cores)


def test_with_old_shards_the_rows_are_read_before_the_call_returns(tmp_path):
    client = without_views(connect(new_cores(2)))
    table = table_of(client)
    table.push(BOTH, ONES)
    future = client.save(tmp_path, wait=False)
    table.push(BOTH, ONES)
    future.result()
    assert saved(tmp_path) == (1, [-1, -1])


def test_a_view_waits_for_an_asynchronous_push_that_has_reached_only_some_shards(tmp_path):
    cores = new_cores(2)
    client, table, freezes = connect(cores), table_of(connect(cores)), []

    def push_between_the_shards(shard, request):
        if shard == 1 and request.HasField("freeze"):
            freezes.append(request)
            len(freezes) == 1 and table.push(BOTH, ONES)

    connection_of(client).transport.before = push_between_the_shards
    client.save(tmp_path)
    assert len(freezes) == 2 and saved(tmp_path)[1] == [-1, -1]


def test_ctrl_c_in_a_save_closes_its_views_and_leaves_the_client_usable(tmp_path, monkeypatch):
    cores = new_cores(2)
    client = connect(cores)
    table_of(client)

    def interrupt(*_):
        assert all(core.views for core in cores)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalFolder, "begin", interrupt)
        client.save(tmp_path)
    assert not any(core.views for core in cores)
    client.save(tmp_path)


ENDS_DURING_A_SAVE = """
import multiprocessing, sys, time
import pserver
from pserver_trainer.checkpoint.folders.local import LocalFolder

def save(name):
    connect(sys.argv[2:]).save(f"{sys.argv[1]}/{name}", wait=False)

begin, connect = LocalFolder.begin, pserver.connect  # Importing it here saves the child from doing so.
LocalFolder.begin = lambda *arguments: time.sleep(0.2) or begin(*arguments)
child = multiprocessing.get_context("fork").Process(target=save, args=["child"])
child.start()
child.join()
save("parent")
"""


def test_a_process_that_ends_finishes_its_save_even_if_multiprocessing_forked_it(client, tmp_path):
    table_of(client).push(BOTH, ONES)
    done = subprocess.run(
        [sys.executable, "-c", ENDS_DURING_A_SAVE, tmp_path, *connection_of(client).shards.addresses],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[3],
        timeout=200,
    )
    assert (done.returncode, "wait=False" in done.stderr) == (0, False), done.stderr
    assert saved(tmp_path / "parent")[1] == saved(tmp_path / "child")[1] == [-1, -1]


def test_a_child_that_is_forked_during_a_save_does_not_keep_the_folder_locked(tmp_path, monkeypatch):
    client, real, inherited = connect(new_cores(1)), atomic_files.try_lock, []
    table_of(client).push(BOTH, ONES)

    def lock_and_share(descriptor, *arguments, **options):
        inherited.append(os.dup(descriptor))  # A fork shares a descriptor in the same way.
        return real(descriptor, *arguments, **options)

    monkeypatch.setattr(atomic_files, "try_lock", lock_and_share)
    try:
        client.save(tmp_path, wait=False).result()
        client.load(tmp_path)
        client.save(tmp_path)
    finally:
        for descriptor in inherited:
            os.close(descriptor)


@pytest.mark.parametrize("earlier", ["save", "push"])
def test_a_futures_callback_can_export_while_another_save_waits_for_it(earlier, tmp_path, monkeypatch):
    client, is_waiting, real = connect(new_cores(1)), threading.Event(), _Outcome.set_result
    table, rows = table_of(client), []

    def end_late(*arguments):
        assert is_waiting.wait(60)
        time.sleep(0.05)
        real(*arguments)

    def save():
        is_waiting.set()
        client.save(tmp_path / "second")

    monkeypatch.setattr(_Outcome, "set_result", end_late)
    future = client.save(tmp_path, wait=False) if earlier == "save" else table.push(BOTH, ONES, wait=False)
    future.add_done_callback(lambda _: rows.append(client.export("t", tmp_path / "t.npy")))
    try:
        in_background(save, "saver").result(20)
    finally:
        connection_of(client).disconnect()
    assert rows == [12]


@pytest.mark.parametrize("in_series", [False, True])
def test_a_background_save_keeps_to_its_folder_when_the_working_one_changes(in_series, tmp_path, monkeypatch):
    client, series = connect(new_cores(1)), pserver.Checkpoints("run")
    table_of(client).push(BOTH, ONES)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with stalled(monkeypatch):
        future = series.save(client, wait=False) if in_series else client.save("run", wait=False)
        os.chdir("elsewhere")
    future.result()
    assert saved(tmp_path / "run" / ("000001-step-1" if in_series else "")) == (1, [-1, -1])
