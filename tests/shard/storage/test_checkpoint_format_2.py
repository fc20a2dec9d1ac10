"""Every release must open this series. Never write it again; a new format gets a new folder.

It has a full checkpoint and two increments, from two shards. `bits.json` is what their scans showed at each save.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from tests.direct import connect, new_cores, stored_rows

FIXTURE = Path(__file__).parents[2] / "fixtures" / "checkpoint-2"
STEPS = [3, 4, 6]


def bits_of(cores):
    return {
        f"{table} {pb.Scan.Content.Name(content)} {key}": " ".join(
            f"{name}={row[name].hex()}" for name in sorted(row.keys() - {"ids"})
        )
        for core in cores
        for (table, content, key), row in stored_rows(core).items()
    }


def saved_bits(step):
    return json.loads((FIXTURE / "bits.json").read_text())[str(step)]


@pytest.fixture
def series(tmp_path):
    return pserver.Checkpoints(shutil.copytree(FIXTURE / "series", tmp_path / "series"))


def test_the_fixture_has_all_that_the_format_adds():
    manifests = [json.loads(path.read_text()) for path in sorted(FIXTURE.glob("series/*/manifest.json"))]
    assert [manifest["format"] for manifest in manifests] == [1, 2, 2]
    for manifest in manifests[1:]:
        filled = {key for table in manifest["tables"] if table["changes_only"] for key in table if table[key]}
        assert filled >= {"parts", "waiting", "removed", "removed_waiting", "cursor", "tag"}
    assert {table["changes_only"] for table in manifests[2]["tables"]} == {False, True}


@pytest.mark.parametrize("shards", [1, 3])
def test_each_step_of_a_series_of_format_2_loads_whole(series, shards):
    assert series.steps() == STEPS
    for step in STEPS:
        client = connect(cores := new_cores(shards), "later")
        assert (series.load(client, step), client.step) == (b"step %d" % step, step)
        assert bits_of(cores) == saved_bits(step)
        assert {core.catalog.get("dense").steps for core in cores} == {step}


def test_it_opens_without_shards_and_goes_on(series):
    client = connect(new_cores(2))
    assert series.load(client) == b"step 6"
    with pserver.open_checkpoint(series.path(6)) as checkpoint:
        assert checkpoint.tables() == client.tables() == ["dense", "late", "sparse"]
        for name in checkpoint.tables():
            saved, loaded, ids = checkpoint.table(name), client.table(name), np.arange(16)
            assert np.array_equal(saved.pull(ids), loaded.pull(ids))
            assert np.array_equal(saved.contains(ids), loaded.contains(ids))
    client.table("dense").push([0], np.ones((1, 2)))
    series.save(client)
    assert series.steps() == [4, 6, 7]
    series.load(connect(cores := new_cores(1)), 6)
    assert bits_of(cores) == saved_bits(6)
