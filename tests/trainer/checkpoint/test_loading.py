"""A load proves that the checkpoint is consistent, and fits on every shard, before it touches a table."""

import dataclasses

import numpy as np
import pytest

import pserver
from pserver.shard.core.shard import ShardCore, new_lineage
from pserver.shard.tables.budget import SPARE_BYTES
from pserver.shard.tables.catalog import Catalog
from pserver_kernels.devices import get_backend
from pserver_proto.formats.row_files import read_row_file, write_row_file
from pserver_trainer.checkpoint import repeats
from pserver_trainer.checkpoint.manifest import NAME, read_manifest
from tests.direct import connect, contents, make_tables, new_cores, open_storage, train
from tests.shard.tables.test_catalog import limited, push_new
from tests.support import plain_table


def fill(table):
    first = 0
    for batch in (1000, 50, 1):
        with pytest.raises(pserver.OutOfSpace):
            for first in range(first, 10**6, batch):  # noqa: B020
                push_new(table, first, batch)
                push_new(table, first, batch // 2)
    return first


def refused_whole(client, cores, folder, error, message):
    before = [contents(core) for core in cores]
    with pytest.raises(error, match=message):
        client.load(folder)
    assert [contents(core) for core in cores] == before


@pytest.mark.parametrize("fields", [{}, {"admit_after": 2, "expire_after": 10**6}], ids=["plain", "waiting"])
@pytest.mark.parametrize("limit", [400_000, 1_000_000, 1_300_000])
def test_what_a_shard_held_it_can_load(tmp_path, limit, fields):
    client = connect(limited(2, limit))
    table = plain_table(client, height=None, dim=16, **fields)
    ids = np.arange(fill(table))
    expected = table.pull(ids)
    client.save(tmp_path)
    table.push(ids[:10], np.ones((10, 16)))
    client.load(tmp_path)
    assert expected.any() and np.array_equal(table.pull(ids), expected)


@pytest.mark.parametrize("job", [None, "job"], ids=["async", "sync"])
@pytest.mark.parametrize(
    "spec",
    [{"height": None}, {"height": None, "admit_after": 2}, {"height": 10**9, "expire_after": 9}],
    ids=["too many rows", "too many waiting ids", "all on one shard"],
)
def test_a_checkpoint_that_cannot_fit_is_refused_before_anything_changes(tmp_path, job, spec):
    saver = connect(new_cores(1))
    push_new(plain_table(saver, dim=16, **spec), 0, 12_000 if spec["height"] else 40_000)
    saver.save(tmp_path)
    cores = limited(2, 1 << 20)
    client = connect(cores, job)
    table = plain_table(client, dim=16, **spec)
    table.assign([1], np.ones((1, 16)))
    with pytest.raises((pserver.OutOfSpace, pserver.CheckpointError), match=r"needs .* of memory"):
        client.load(tmp_path)
    assert table.pull([0, 1])[:, 0].tolist() == [0, 1]


def test_a_load_that_the_shards_disk_cannot_take_is_refused_before_anything_changes(disk, tmp_path):
    """Either shard's share would fit, but they have one disk."""
    saver = connect(new_cores(1))
    plain_table(saver, height=4000, dim=100)
    saver.save(tmp_path / "saved")
    storages = [open_storage(disk.root / str(shard), shard, 2) for shard in range(2)]
    cores = [storage.core for storage in storages]
    client = connect(cores)
    plain_table(client, height=4000, dim=100).push([0], np.ones((1, 100)))
    disk.capacity = disk.used() + 1_200_000
    for storage in storages:
        storage.log._room = 0
    refused_whole(client, cores, tmp_path / "saved", pserver.OutOfSpace, "to its disk")
    disk.capacity += 600_000
    client.load(tmp_path / "saved")
    assert not client.table("t").pull([0]).any()
    for storage in storages:
        storage.close()


def rewrite(folder, table, listing, column, value):
    """Set one number in the table's last file, and make the checksums right again."""
    manifest = read_manifest(folder)
    files = getattr(manifest.table(table), listing)
    path = folder / files[-1].file
    records = {name: array.copy() for name, array in read_row_file(path, files[-1].checksum).items()}
    if value == "an id of the first file":
        first = manifest.table(table).row_files[0]
        value = read_row_file(folder / first.file, first.checksum)["ids"][0]
    records[column].flat[-1] = value
    files[-1] = dataclasses.replace(files[-1], checksum=write_row_file(path, records))
    (folder / NAME).write_bytes(manifest.to_bytes())


@pytest.fixture
def saved(tmp_path):
    cores = new_cores(2)
    client = connect(cores)
    tables = make_tables(client)
    train(client, tables, range(4), count=30)
    client.save(tmp_path)
    train(client, tables, [4])
    return client, cores


@pytest.mark.parametrize("bucket_ids", [5, repeats.BUCKET_IDS], ids=["on disk", "in memory"])
@pytest.mark.parametrize(
    "place", [("sparse", "row_files"), ("sparse", "waiting"), ("dense", "row_files")], ids=str
)
def test_an_id_that_occurs_twice_is_refused(saved, tmp_path, monkeypatch, bucket_ids, place):
    monkeypatch.setattr(repeats, "BUCKET_IDS", bucket_ids)
    rewrite(tmp_path, *place, "ids", "an id of the first file")
    refused_whole(*saved, tmp_path, pserver.CheckpointError, r"has id \d+ twice")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("dense", "row_files", "values", np.nan), "a value that is not finite"),
        (("sparse", "row_files", "values", np.inf), "a value that is not finite"),
        (("dense", "row_files", "state", np.nan), "optimizer state"),
        (("sparse", "row_files", "state", -1), "negative sum of squares"),
        (("sparse", "waiting", "counts", 2**63 - 1), "a count that admit_after rules out"),
    ],
    ids=str,
)
def test_numbers_that_training_cannot_go_on_from_are_refused(saved, tmp_path, change, message):
    rewrite(tmp_path, *change)
    refused_whole(*saved, tmp_path, pserver.CheckpointError, message)


def test_a_sum_of_squares_that_has_overflowed_still_loads(saved, tmp_path):
    rewrite(tmp_path, "sparse", "row_files", "state", np.inf)
    saved[0].load(tmp_path)
    assert saved[0].step == 4


@pytest.mark.parametrize("count", ["step", "steps"])
def test_a_count_that_could_overflow_is_refused(saved, tmp_path, count):
    manifest = read_manifest(tmp_path)
    setattr(manifest if count == "step" else manifest.table("sparse"), count, 2**63 - 1)
    (tmp_path / NAME).write_bytes(manifest.to_bytes())
    refused_whole(*saved, tmp_path, pserver.CheckpointError, f"{count} is {2**63 - 1}, expected at most")


def test_a_save_warns_of_a_number_that_is_not_finite_and_a_load_takes_it_on_request(tmp_path, caplog):
    client = connect(new_cores(2))
    table = plain_table(client, height=2)
    table.assign([0, 1], [[np.finfo("f4").min], [7]])
    table.push([0], [[1e19]], lr=1e14)
    client.save(tmp_path)
    assert "id 0 has a value that is not finite" in caplog.text
    table.assign([0, 1], [[0], [0]])
    with pytest.raises(pserver.CheckpointError, match="allow_non_finite=True"):
        client.load(tmp_path)
    client.load(tmp_path, allow_non_finite=True)
    assert table.pull([0, 1]).tolist() == [[-np.inf], [7]]


def test_a_missing_temporary_folder_is_named(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "BUCKET_IDS", 5)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    refused_whole(*saved, tmp_path, pserver.CheckpointError, "TMPDIR")


@pytest.mark.parametrize("height", [None, 40_000])
def test_shards_that_share_a_machine_must_have_room_together(tmp_path, height):
    saver = connect(new_cores(1))
    push_new(plain_table(saver, "large", height=height, dim=16), 0, 40_000)
    plain_table(saver)
    saver.save(tmp_path)

    def cluster(*machines):
        pools = [lambda key=key: {key: SPARE_BYTES + 2_600_000} for key in machines]
        backend = get_backend("cpu")
        return [ShardCore(Catalog(i, 2, backend, pools=pools[i]), new_lineage()) for i in range(2)]

    client = connect(cores := cluster(1, 1))
    plain_table(client).push([0], [[1]])
    refused_whole(client, cores, tmp_path, pserver.OutOfSpace, "shares its memory")
    client = connect(cluster(1, 2))
    client.load(tmp_path)
    assert client.table("large").count() == 40_000


def test_a_replacement_that_is_too_small_costs_the_other_shards_nothing(tmp_path):
    cores = new_cores(2)
    client = connect(cores)
    push_new(plain_table(client, height=None, dim=16), 0, 40_000)
    client.save(tmp_path)
    cores[1] = limited(2, 200_000)[1]
    refused_whole(client, cores, tmp_path, pserver.OutOfSpace, r"needs .* of memory")
    cores[1] = new_cores(2)[1]
    cores[0].catalog.budget.limit = cores[0].catalog.budget.used
    client.load(tmp_path)
    assert client.table("t").count() == 40_000


@pytest.mark.parametrize("job", [None, "job"])
def test_a_dict_of_tables_renames_them(tmp_path, job):
    client = connect(new_cores(2), job)
    dense, sparse = tables = make_tables(client)
    train(client, tables, range(3))
    client.save(tmp_path)
    saved = dense.to_dense(), sparse.count()
    train(client, tables, range(3, 5))
    later = dense.to_dense()
    client.load(tmp_path, tables={"dense": "other", sparse: sparse})
    assert client.tables() == ["dense", "other", "sparse"] and client.table("other").steps() == 3
    assert (client.table("other").to_dense() == saved[0]).all() and sparse.count() == saved[1]
    assert (dense.to_dense() == later).all()
    for names, problem in (({"dense": "a", "sparse": "a"}, "two of"), ({"dense": 7}, "under a new name")):
        with pytest.raises(pserver.CheckpointError, match=problem):
            client.load(tmp_path, tables=names)
