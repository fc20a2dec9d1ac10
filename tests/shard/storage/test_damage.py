"""A torn tail is dropped. Any other damage is named, and nothing is changed."""

import json
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pserver
from pserver.shard.storage import data_dir, log_format
from pserver.shard.storage.log_format import RecordReader, StorageError
from pserver_proto.formats.row_files import read_row_file, write_row_file
from pserver_trainer.checkpoint.manifest import read_manifest
from pserver_trainer.connection import connection_of
from tests.direct import (
    connect,
    contents,
    make_tables,
    new_cores,
    open_storage,
    read_tree,
    recovered,
    stored_rows,
    take_snapshot,
    train,
    write_tree,
)

pytestmark = pytest.mark.usefixtures("quick_storage")
seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
NO_DATA = ("reserve", "lock")
CLOSED, LAST = "log-00000001", "log-00000002"


@pytest.fixture
def data(tmp_path, quick_storage):
    """A snapshot that holds a part, a closed segment and an open one."""
    storage = open_storage(tmp_path / "data")
    client = connect([storage.core], "job")
    tables = make_tables(client)
    train(client, tables, range(3))
    take_snapshot(storage)
    train(client, tables, [3])
    storage.begin_snapshot().view.close()
    train(client, tables, [4])
    storage.close()
    return tmp_path / "data"


def refuses(folder, name, problem=""):
    before = read_tree(folder)
    with pytest.raises(StorageError, match=f"{re.escape(name)}.*{problem}"):
        open_storage(folder)
    assert read_tree(folder) == before


@pytest.mark.parametrize("padding", [0, 700], ids=["cut", "zeros after a power cut"])
def test_a_log_cut_at_any_byte_keeps_its_whole_records_and_goes_on(tmp_path, padding):
    storage = open_storage(tmp_path / "data")
    client = connect([storage.core])
    table = client.table("t", height=4, dim=1, optimizer=pserver.Adam())
    states = {storage.log.size: contents(storage.core)}
    connection_of(client).transport.before = lambda *_: states.update(
        {storage.log.size: contents(storage.core)}
    )
    train(client, [table], range(3), count=2)
    client.close()
    states[storage.log.size] = contents(storage.core)
    storage.close()
    path = tmp_path / "data" / "log-00000000"
    whole = path.read_bytes()
    assert len(states) == 6
    for size in range(min(states), len(whole) + 1):
        path.write_bytes(whole[:size] + bytes(padding))
        end = max(end for end in states if end <= size)
        assert recovered(tmp_path / "data") == states[end]
        assert path.read_bytes() == whole[:end]


@pytest.mark.slow
def test_a_changed_byte_in_any_file_stops_the_shard_and_names_the_file(data):
    paths = [path for path in data.rglob("*") if path.is_file() and path.name not in NO_DATA]
    assert len(paths) == 6
    for path in paths:
        whole = path.read_bytes()
        for at in {*range(0, len(whole), 1 if path.name == LAST else 11), len(whole) - 1}:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            refuses(data, path.name)
        path.write_bytes(whole)
    assert recovered(data)[0].job.step == 4


def test_any_file_but_the_open_log_must_be_there_and_whole(data):
    for path in [path for path in data.rglob("*") if path.is_file() and path.name not in (*NO_DATA, LAST)]:
        whole = path.read_bytes()
        ends = [reader.end for reader in [RecordReader(path)] for _ in reader] if not path.suffix else []
        for size in {0, 5, len(whole) // 2, len(whole) - 1, *ends}:
            path.write_bytes(whole[:size])
            refuses(data, path.name)
        path.unlink()
        refuses(data, path.name)
        path.write_bytes(whole)


@pytest.mark.parametrize("name", [CLOSED, LAST, "snapshot-00000001/state"])
def test_a_newer_format_asks_for_an_upgrade(data, name):
    whole = (data / name).read_bytes()
    (data / name).write_bytes(
        whole[:8] + struct.pack("<I", log_format.FORMAT + 1) + b"what a later release writes"
    )
    refuses(data, name, "has format 3, newer than 2; upgrade pserver")


def test_files_of_another_shard_are_refused(data, tmp_path):
    with pytest.raises(StorageError, match="holds shard 0 of 1, not 1 of 2"):
        open_storage(data, 1, 2)
    other = open_storage(tmp_path / "other")
    take_snapshot(other)
    other.close()
    shutil.rmtree(data / "snapshot-00000001")
    shutil.move(tmp_path / "other" / "snapshot-00000001", data)
    refuses(data, "snapshot-00000001", "another shard")


def test_a_folder_serves_one_shard_at_a_time(data, monkeypatch):
    monkeypatch.setattr(data_dir, "_LOCK_SECONDS", 0)
    first = open_storage(data)
    refuses(data, data.name, "in use by another shard")
    first.close()
    assert recovered(data) == contents(first.core)


@st.composite
def damage(draw):
    """A function that replaces some span of a file by other bytes."""
    place, length, filler = (
        draw(st.floats(0, 1)),
        draw(st.integers(0, 40) | st.just(10**6)),
        draw(st.binary(max_size=40)),
    )
    return lambda whole: whole[: int(place * len(whole))] + filler + whole[int(place * len(whole)) + length :]


@seeded
@given(
    st.lists(st.tuples(st.binary(max_size=30), st.binary(max_size=30)), max_size=5), damage(), st.booleans()
)
def test_the_log_parser_gives_only_records_that_were_written_in_order(tmp_path, written, spoil, may_be_torn):
    pieces = [log_format.encode(message, np.frombuffer(payload, np.uint8))[0] for message, payload in written]
    whole, path, found = log_format.PREAMBLE + b"".join(pieces), tmp_path / "log", []
    path.write_bytes(spoil(whole))
    reader = RecordReader(path, may_be_torn=may_be_torn)
    try:
        found.extend((message, payload.tobytes()) for message, payload in reader)
    except StorageError as error:
        assert str(path) in str(error) and spoil(whole) != whole
    else:
        assert may_be_torn or reader.end == len(spoil(whole))
        assert spoil(whole) != whole or found == written
    assert found == written[: len(found)]


@seeded
@given(damage())
def test_the_part_parser_refuses_damage_and_survives_it_under_a_matching_checksum(tmp_path, spoil):
    path, part = tmp_path / "part", {"ids": np.arange(3), "values": np.ones((3, 2), np.float32)}
    checksum = write_row_file(path, part)
    whole = path.read_bytes()
    path.write_bytes(spoil(whole))
    for expected in (checksum, xxhash.xxh3_64_hexdigest(spoil(whole))):
        try:
            found = read_row_file(path, expected)
        except ValueError as error:
            assert str(path) in str(error) and spoil(whole) != whole
        else:
            assert expected != checksum or found["values"].tobytes() == part["values"].tobytes()


@pytest.fixture
def saved(tmp_path, quick_storage):
    client = connect(new_cores(2))
    train(client, make_tables(client), range(4))
    client.save(tmp_path / "saved", extra=b"dense weights")
    return read_tree(tmp_path / "saved")


@seeded
@given(damage())
def test_the_manifest_parser_gives_what_was_saved_or_names_the_file(tmp_path, saved, spoil):
    (tmp_path / "manifest.json").write_bytes(spoil(saved[Path("manifest.json")]))
    try:
        assert read_manifest(tmp_path) == read_manifest(tmp_path / "saved")
    except pserver.CheckpointError as error:
        assert "manifest.json" in str(error)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@seeded
@given(st.data(), st.sampled_from([None, -1, 2**70, 1.5, True, "", "../x", [], [1], [["x"]], {}, {"a": 1}]))
def test_a_manifest_from_another_writer_is_loaded_or_refused_before_any_change(tmp_path, saved, data, value):
    body = json.loads(saved[Path("manifest.json")])
    del body["checksum"]
    options = list(places(body))
    node, key = options[data.draw(st.integers(0, len(options) - 1))]
    node[key] = value
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    (tmp_path / "saved" / "manifest.json").write_text(json.dumps(body | {"checksum": checksum}))
    cores = new_cores(1)
    try:
        connect(cores).load(tmp_path / "saved")
    except pserver.CheckpointError:
        assert not list(cores[0].catalog)


@pytest.mark.parametrize("job", [None, "job"])
def test_a_load_names_any_file_that_is_missing_or_cut_and_changes_nothing(tmp_path, saved, job):
    cores = new_cores(1)
    client = connect(cores, job)
    tables = make_tables(client)
    train(client, tables, range(10, 13))
    tables[0].pull([0])
    before = stored_rows(cores[0])
    for name in [name for name, data in saved.items() if data]:
        for spoiled in ({**saved, name: saved[name][:-2]}, {k: v for k, v in saved.items() if k != name}):
            with pytest.raises(pserver.CheckpointError, match=name.name):
                client.load(write_tree(tmp_path / "spoiled", spoiled))
            shutil.rmtree(tmp_path / "spoiled")
            assert (stored_rows(cores[0]), client.step) == (before, 3)
    assert (client.load(tmp_path / "saved"), client.step) == (b"dense weights", 4)


def test_a_checkpoint_of_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"kind": "pserver checkpoint", "format": 3}')
    with pytest.raises(pserver.CheckpointError, match=r"manifest\.json' has format 3, newer than 2; upgrade"):
        connect(new_cores(1)).load(tmp_path)
