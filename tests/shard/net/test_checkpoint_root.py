"""Shards that write and read their own rows below `--checkpoint-root`, and what keeps a client from going elsewhere."""

import json
import os
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import pserver
from pserver.shard.storage.checkpoint_root import CheckpointRoot
from pserver_proto import shard_pb2 as pb
from pserver_proto.formats.row_files import write_row_file
from pserver_proto.limits import MAX_ROOT_FILE_BYTES
from pserver_trainer.checkpoint import roots, saving
from pserver_trainer.checkpoint.load.verifying import Verifier
from pserver_trainer.checkpoint.manifest import NAME, File, read_manifest
from pserver_trainer.checkpoint.source import Source
from pserver_trainer.protocol.shards import Shards
from tests.direct import connect, make_tables, new_cores, read_tree, train
from tests.reference import same_bits
from tests.support import command, plain_table, run_ranks, stub

WRITE, READ = "write-secret", "read-secret"
PARTS = "parts-0123456789abcdef"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def cluster(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    flags = [f"--checkpoint-root={root}", f"--disk-dir={folder / 'disk'}"]
    for flag, token in (("token-file", WRITE), ("read-token-file", READ)):
        (folder / flag).write_text(token)
        flags.append(f"--{flag}={folder / flag}")
    with pserver.LocalCluster(2, data_dir=folder, serve_args=flags) as started:
        yield started


@pytest.fixture
def client(cluster):
    with pserver.connect(cluster.addresses, token=WRITE, timeout=20) as connected:
        for name in connected.tables():
            connected.drop_table(name)
        yield connected


@pytest.fixture
def folder(root, tmp_path):
    return root / tmp_path.name


@pytest.fixture
def routes(monkeypatch):
    """The operations by which rows have passed through a client, and "file" if one has read a row file."""
    seen, ask, read = set(), Shards.ask, Source._read_rows

    def watched(shards, messages, **options):
        seen.update(
            {each.request.WhichOneof("operation") for each in messages.values()}
            & {"read_view", "scan", "restore"}
        )
        return ask(shards, messages, **options)

    monkeypatch.setattr(Shards, "ask", watched)
    monkeypatch.setattr(Source, "_read_rows", lambda *arguments: seen.add("file") or read(*arguments))
    return seen


def call(cluster, token=WRITE, **operation):
    return stub(cluster.addresses[0]).Call(
        pb.Request(**operation), metadata=[("authorization", f"Bearer {token}")]
    )


def assert_alike(client, other):
    """Training goes on for two steps, which shows up optimizer state, ages and waiting counts too."""
    for each in (client, other):
        train(each, make_tables(each), [100, 101], count=12)
    for mine, theirs in zip(make_tables(client), make_tables(other), strict=True):
        ids = np.arange(mine.height or 90)
        assert same_bits(mine.pull(ids), theirs.pull(ids))


def trained_elsewhere(shards, steps=4):
    client = connect(new_cores(shards))
    train(client, make_tables(client), range(steps), count=30)
    return client


@pytest.mark.parametrize("wait", [True, False])
def test_shards_write_an_ordinary_checkpoint_and_load_it(client, folder, routes, wait):
    tables = make_tables(client)
    train(client, tables, range(4), count=30)
    future = client.save(folder, extra=b"more", wait=wait)
    train(client, tables, [4])
    assert wait or future.result() is None
    assert client.load(folder) == b"more" and client.step == 4
    assert not routes
    assert_alike(client, trained_elsewhere(1))

    manifest, plain = read_manifest(folder), connect(new_cores(3))
    assert json.loads((folder / NAME).read_text())["format"] == 1
    assert {folder / file.file for file in manifest.files()} == set((folder / manifest.rows_folder).iterdir())
    assert sum(len(load_file(folder / file.file)["ids"]) for file in manifest.table("dense").row_files) == 12
    plain.load(folder)
    assert_alike(plain, trained_elsewhere(1))


def test_more_files_than_one_request_takes(client, folder, routes):
    table = plain_table(client, height=10_000, dim=4096, init=pserver.Normal())
    ids = np.arange(0, 10_000, 97)
    before = table.pull(ids)
    client.save(folder)
    table.push(ids, np.ones_like(before))
    client.load(folder)
    assert len(read_manifest(folder).table("t").row_files) > 16 and not routes
    assert same_bits(table.pull(ids), before)
    shutil.rmtree(folder)


def test_a_restart_keeps_a_load_from_another_shard_count_and_makes_a_save_start_again(
    cluster, client, folder, routes, monkeypatch
):
    saver, restarts, write = trained_elsewhere(3), [1], saving._let_shards_write

    def restart_and_write(*arguments):
        if restarts:
            cluster.restart(restarts.pop())
        return write(*arguments)

    saver.save(folder)
    routes.clear()
    client.load(folder)
    shutil.rmtree(folder)  # The log must hold the rows themselves.
    monkeypatch.setattr(saving, "_let_shards_write", restart_and_write)
    client.save(folder)
    client.load(folder)
    assert not restarts and not routes and len(list(folder.glob("parts-*"))) == 1
    assert_alike(client, saver)


def test_a_chain_hides_changed_and_removed_rows(client, folder, routes):
    series, twin = pserver.Checkpoints(folder), connect(new_cores(1))
    for each in (client, twin):
        tables = make_tables(each)
        plain_table(each, height=1000)  # It keeps the increments small beside the full checkpoint.
        for step in range(0, 9, 3):
            train(each, tables, range(step, step + 3), count=30 - 3 * step)
            tables[1].delete([step, 40 + step])
            if each is client:
                series.save(client)
    assert read_manifest(folder / "000003-step-9").base
    train(client, make_tables(client), [9])
    series.load(client)
    assert not routes
    assert_alike(client, twin)


@pytest.mark.parametrize("optimizer_state", [True, False])
@pytest.mark.parametrize(
    ("saved", "target"),
    [
        ({}, {"height": 30, "placement": "hash"}),
        ({"expire_after": 9}, {}),
        ({}, {"height": None, "expire_after": 9}),
    ],
)
def test_a_load_into_another_name_and_spec_is_as_through_the_client(
    client, folder, routes, saved, target, optimizer_state
):
    spec, plain = {"optimizer": pserver.Adagrad(), "init": pserver.Normal(seed=1)}, connect(new_cores(1))
    plain_table(client, **spec | saved).push([0, 5, 11], np.ones((3, 1)))
    client.save(folder)
    found, ids = [], np.arange(target.get("height") or 12)
    for each in (client, plain):
        table = plain_table(each, "u", **spec | target)
        table.push(ids, np.ones((len(ids), 1)))
        each.load(folder, tables={"t": "u"}, optimizer_state=optimizer_state)
        assert ("file" in routes) == (each is plain)
        table.push(ids, np.ones((len(ids), 1)))
        found.append(table.pull(ids))
    assert same_bits(*found)


@pytest.mark.parametrize(("storage", "tier"), [("bfloat16", "disk"), (None, "disk"), ("float16", "memory")])
def test_shards_keep_the_stored_bits_and_convert_them_for_another_table(
    client, folder, routes, storage, tier
):
    saved = plain_table(client, init=pserver.Zeros(), storage_dtype="bfloat16", tier="disk")
    saved.assign(np.arange(12), np.arange(12)[:, None] / 3)
    client.save(folder)
    expected = saved.to_dense()
    table = client.table("u", height=12, dim=1, optimizer=saved.optimizer, storage_dtype=storage, tier=tier)
    client.load(folder, tables={"t": "u"})
    assert not routes and same_bits(table.to_dense(), expected)


def test_a_value_that_the_table_cannot_store_changes_nothing_and_may_be_hidden_later(client, folder, caplog):
    series, saved = pserver.Checkpoints(folder), plain_table(client, dim=64)
    for value in (1e5, 2):
        saved.push([0], np.zeros((1, 64)))
        saved.assign([11], np.full((1, 64), value))
        series.save(client)
    table = client.table("u", height=12, dim=64, optimizer=saved.optimizer, storage_dtype="float16")
    table.assign([0], np.ones((1, 64)))
    with pytest.raises(pserver.CheckpointError, match="id 11 is given 100000, past 65504"):
        client.load(series.path(1), tables={"t": "u"})
    assert table.pull([0, 11])[:, 0].tolist() == [1, 0]
    client.load(series.path(2), tables={"t": "u"})
    assert table.pull([0, 11])[:, 0].tolist() == [0, 2] and "pass through" not in caplog.text


def test_the_ranks_of_a_job_load_together(cluster, client, folder, routes):
    plain_table(client).push([3], [[1]])
    client.save(folder)
    client.drop_table("t")

    def rank(member):
        member.load(folder)
        return member.table("t").pull([3]).item()

    assert run_ranks(cluster.addresses, 2, rank, token=WRITE) == [-1, -1] and not routes


def test_more_savers_than_a_shard_serves_at_once_take_turns(cluster, client, folder, routes):
    plain_table(client)

    def save(number):
        with pserver.connect(cluster.addresses, token=WRITE, mode="read") as saver:
            saver.save(folder / str(number))
        return read_manifest(folder / str(number)).table("t").rows

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(save, range(6))) == [12] * 6 and not routes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("bytes", "checksum does not match"),
        ("gone", "cannot be read"),
        ("repeat", "id 0 twice"),
        ("nan", "not finite"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(client, folder, caplog, damage, message):
    table = plain_table(client)
    client.save(folder)
    manifest = read_manifest(folder)
    files = manifest.table("t").row_files
    path, records = folder / files[1].file, load_file(folder / files[1].file)
    records["ids"][0] *= damage != "repeat"
    records["values"][0] = np.nan if damage == "nan" else 5
    checksum = write_row_file(path, records)
    if damage == "gone":
        path.unlink()
    elif damage != "bytes":
        files[1] = File(files[1].file, checksum, files[1].rows)
        (folder / NAME).write_bytes(manifest.to_bytes())
    table.push([0, 11], [[1], [1]])
    with pytest.raises(pserver.CheckpointError, match=message):
        client.load(folder)
    assert table.pull([0, 11]).tolist() == [[-1], [-1]] and not caplog.text


def test_a_number_that_is_not_finite_is_saved_with_a_warning_and_may_be_hidden_later(client, folder, caplog):
    series, table = pserver.Checkpoints(folder), plain_table(client, height=100)
    table.assign([7], [[-np.finfo("f4").max]])
    table.push([7], [[1e19]], lr=1e14)
    series.save(client)
    assert "id 7 has a value that is not finite" in caplog.text
    client.load(series.path(1), allow_non_finite=True)
    assert table.pull([7]).item() == -np.inf
    series.save(client)
    table.assign([7], [[1]])
    series.save(client)
    assert read_manifest(folder / "000003-step-1").base
    series.load(client)
    assert table.pull([7]).item() == 1


def test_a_shards_failed_write_is_named_and_leaves_the_last_checkpoint(cluster, client, folder):
    plain_table(client, height=100_000)
    client.save(folder)
    before, limits = read_tree(folder), resource.prlimit(cluster.pids[1], resource.RLIMIT_FSIZE)
    resource.prlimit(cluster.pids[1], resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(pserver.CheckpointError, match=r"cannot save to .*shard 1 \(.*File too large"):
            client.save(folder)
    finally:
        resource.prlimit(cluster.pids[1], resource.RLIMIT_FSIZE, limits)
    assert read_tree(folder) == before


def test_other_places_and_read_only_tokens_go_through_the_client(
    cluster, client, root, folder, tmp_path, routes, caplog
):
    plain_table(client)
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path)
    with pserver.connect(cluster.addresses, token=READ, mode="read") as reader:
        places = [tmp_path / "a", folder / "link/b", f"{root}-beside", folder / "100%"]
        for saver, place in [(reader, folder / "c"), *[(client, place) for place in places]]:
            routes.clear()
            saver.save(place)
            assert routes == {"read_view"}
    assert not caplog.text


def test_a_root_that_is_another_disk_is_told_once(client, tmp_path, routes, caplog, monkeypatch):
    """The client takes `tmp_path` for the root, as if it had that under the name that the shards give."""
    below = roots._below
    monkeypatch.setattr(roots, "_below", lambda _, place: below(str(tmp_path), place))
    table = plain_table(client)
    client.save(tmp_path / "run")
    table.push([0], [[1]])
    client.load(tmp_path / "run")
    assert table.pull([0]).item() == 0 and routes == {"read_view", "file", "restore"}
    assert caplog.text.count("rows pass through this client") == 1 and not list(tmp_path.rglob("marker"))


def test_the_client_sends_a_file_that_a_shard_loses_after_the_check(
    client, folder, tmp_path, routes, caplog, monkeypatch
):
    table, verify = plain_table(client), Verifier.verify
    table.push([0, 11], [[1], [2]])
    client.save(folder)
    table.push([0, 11], [[1], [2]])
    path = folder / read_manifest(folder).table("t").row_files[1].file

    def verify_and_move(*arguments):
        plans = yield from verify(*arguments)
        path.symlink_to(shutil.move(path, tmp_path))
        return plans

    monkeypatch.setattr(Verifier, "verify", verify_and_move)
    client.load(folder)
    assert table.pull([0, 11]).tolist() == [[-1], [-2]] and routes == {"file", "restore"}
    assert "shard 1" in caplog.text


@pytest.fixture
def outside(folder, tmp_path):
    """The checksum of a row file that lies outside the root. Links in `folder` lead to it."""
    for parent in (tmp_path, folder):
        (parent / PARTS).mkdir(parents=True)
    (folder / "link").symlink_to(tmp_path)
    (folder / "parts-ffffffffffffffff").symlink_to(tmp_path / PARTS)
    (folder / PARTS / "rows").symlink_to(tmp_path / PARTS / "rows")
    return write_row_file(tmp_path / PARTS / "rows", {"ids": np.arange(3)})


def save_view(cluster, path, token=WRITE):
    key = call(cluster, freeze=pb.Freeze(reader=1)).view.key
    try:
        request = pb.SaveView(key=key, piece=1, folder=path)
        return [call(cluster, token, save_view=request) for _ in range(2)]
    finally:
        call(cluster, close_view=pb.CloseView(reader=1))


def read_in_each_way(cluster, path, checksum, token=WRITE):
    file = pb.ListedFile(path=path, checksum=checksum, rows=3, removed=True)
    info = call(cluster, describe=pb.Describe()).info
    return [
        call(cluster, token, find_file=pb.FindFile(file=file)),
        call(cluster, token, check_files=pb.CheckFiles(table=info.tables[0], files=[file])),
        call(
            cluster,
            token,
            restore_files=pb.RestoreFiles(load=info.load, spec=info.tables[0].spec, files=[file]),
        ),
    ]


@pytest.fixture
def loaded(client, folder):
    """A shard looks at the files of a RestoreFiles only if that names its newest load."""
    plain_table(client)
    client.save(folder / "loaded")
    client.load(folder / "loaded")


def test_no_path_leads_out_of_the_root(cluster, loaded, outside, root, folder, tmp_path):
    before, up = read_tree(tmp_path), os.path.relpath(tmp_path / PARTS, root)
    for path in (
        up,
        f"{folder.name}/../{up}",
        str(tmp_path / PARTS),
        f"%2e%2e/{PARTS}",
        f"a\0/{PARTS}",
        folder.name,
        "",
        "a/" * 600 + PARTS,
    ):
        replies = [*save_view(cluster, path), *read_in_each_way(cluster, f"{path}/rows", outside)]
        assert {reply.failure.code for reply in replies} == {pb.Failure.DENIED}, path
    links = [f"{folder.name}/link/{PARTS}", f"{folder.name}/parts-ffffffffffffffff"]
    for path in links:
        assert save_view(cluster, path)[0].failure.code == pb.Failure.CHECKPOINT
    for path in (*links, f"{folder.name}/{PARTS}"):
        for reply in read_in_each_way(cluster, f"{path}/rows", outside):
            assert "cannot be read" in reply.reports[0].problem and not reply.payload
    assert read_tree(tmp_path) == before


def test_a_read_only_token_is_not_told_the_root_and_cannot_use_it(cluster, loaded, root, folder):
    (folder / PARTS).mkdir()
    path, checksum = f"{folder.name}/{PARTS}", write_row_file(folder / PARTS / "rows", {"ids": np.arange(3)})
    for operation in ({"describe": pb.Describe()}, {"freeze": pb.Freeze(reader=1)}):
        assert call(cluster, **operation).info.checkpoint_root == str(root)
        assert not call(cluster, READ, **operation).info.checkpoint_root
    replies = [*save_view(cluster, path, READ), *read_in_each_way(cluster, f"{path}/rows", checksum, READ)]
    assert {reply.failure.code for reply in replies} == {pb.Failure.DENIED}
    assert not read_in_each_way(cluster, f"{path}/rows", checksum)[1].reports[0].problem
    first, repeat = save_view(cluster, path)
    assert first.saved == repeat.saved and len(os.listdir(folder / PARTS)) == 1 + len(first.saved) == 2


def test_pipes_huge_files_and_long_lists_are_refused(cluster, loaded, folder):
    (folder / PARTS).mkdir()
    os.mkfifo(folder / PARTS / "pipe")
    with open(folder / PARTS / "huge", "wb") as huge:
        huge.truncate(MAX_ROOT_FILE_BYTES + 1)
    for name, problem in (("pipe", "not a regular file"), ("huge", "limit of 64 MiB")):
        for reply in read_in_each_way(cluster, f"{folder.name}/{PARTS}/{name}", "0" * 16):
            assert problem in reply.reports[0].problem
    for files in ([pb.ListedFile()] * 9, [pb.ListedFile(rows=2**40)]):
        assert "over the limit" in call(cluster, check_files=pb.CheckFiles(files=files)).failure.message


def test_a_bad_root_or_a_missing_driver_is_named_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    result = command("serve", "--listen=127.0.0.1:0", f"--checkpoint-root={tmp_path / 'file'}")
    assert result.returncode and "is not a folder" in result.stderr and "Traceback" not in result.stderr
    with pytest.raises(ValueError, match="--checkpoint-root: cannot open 'nothing://a'"):
        CheckpointRoot("nothing://a")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ValueError, match=r"--checkpoint-root: .* its extra 's3'"):
        CheckpointRoot("s3://bucket/runs")
