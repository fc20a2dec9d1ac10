import numpy as np
import pytest

import pserver
from pserver.shard.storage import log
from pserver_trainer.connection import connection_of
from tests.direct import connect, contents, open_storage, recovered

IDS, ONES = np.arange(64), np.ones((64, 100))


@pytest.fixture
def storages(disk, tmp_path):
    """Only the second shard's disk can fill up."""
    opened = [open_storage(tmp_path / "roomy", 0, 2), open_storage(disk.root / "data", 1, 2)]
    disk.capacity = 2 << 20
    pwrite = disk._pwrite
    disk._pwrite = lambda file, *rest: (pwrite if disk._paths(file) else disk._real["pwrite"])(file, *rest)
    yield opened
    for storage in opened:
        storage.close()


def start(storages, job):
    client = connect([storage.core for storage in storages], job)
    table = client.table("t", height=64, dim=100, optimizer=pserver.SGD(lr=1))
    table.push(IDS, ONES)
    return client, table


def fill(table, ids=IDS):
    with pytest.raises(pserver.OutOfSpace, match="shard 1"):
        for _ in range(200):
            table.push(ids, ONES[: len(ids)])


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
def test_a_full_disk_refuses_the_push_serves_reads_and_goes_on_with_space(disk, storages, job):
    client, table = start(storages, job)
    fill(table)
    steps = client.step
    assert steps > 50
    for _ in range(3):
        with pytest.raises(pserver.OutOfSpace):
            table.push(IDS, ONES)
        assert (table.pull(IDS) == -steps).all() and client.step == steps
    storages[1].close()
    assert recovered(disk.root / "data", 1, 2) == contents(storages[1].core)
    storages[1] = open_storage(disk.root / "data", 1, 2)
    connection_of(client).transport.cores[1] = storages[1].core
    assert (table.pull(IDS) == -steps).all()
    disk.capacity *= 2
    table.push(IDS, ONES)
    assert (table.pull(IDS) == -steps - 1).all()
    assert (disk.root / "data" / "reserve").stat().st_size == log.RESERVE_BYTES


def test_an_asynchronous_push_with_no_rows_for_the_full_shard_is_refused_everywhere(disk, storages):
    client, table = start(storages, None)
    disk.capacity = disk.used()
    table.pull(IDS)
    fill(table, IDS[:1])
    assert (table.pull(IDS[:1]) == -client.step).all()


def test_a_disk_that_fills_between_two_replies_delays_an_asynchronous_push_but_never_splits_it(
    disk, storages
):
    disk.capacity = 1 << 40
    client, table = start(storages, None)
    disk.capacity = disk.used()
    with pytest.raises(pserver.OutcomeUnknown, match=r"shards \[0\] have applied the write"):
        table.push(IDS, ONES)
    disk.capacity = 1 << 40
    table.push(IDS, ONES)
    assert (table.pull(IDS) == -3).all() and client.step == 3


def test_refusals_use_up_no_reserve_so_the_job_can_still_read_and_save(disk, storages, tmp_path):
    client, table = start(storages, "job")
    disk.capacity, sizes = disk.used(), []
    for _ in range(100):
        with pytest.raises(pserver.OutOfSpace):
            table.push(IDS, ONES)
        sizes.append(storages[1].log.size)
    assert len(set(sizes[50:])) == 1
    assert (table.pull(IDS) == -1).all()
    client.save(tmp_path / "elsewhere")
    disk.capacity = 1 << 40
    table.push(IDS, ONES)
    assert (table.pull(IDS) == -2).all() and client.step == 2
