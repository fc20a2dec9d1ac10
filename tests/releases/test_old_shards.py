"""A release's shards refuse the calls that they do not know, and never misread them. Saves do without those calls."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_trainer.connection import connection_of
from tests.direct import connect, new_cores
from tests.support import column, free_address, plain_table, stub

from .installs import RELEASES, TODAY, killed_afterwards
from .jobs import HALF_WAY, STEPS
from .trainer import Trainer


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_release_1_refuses_delete_contains_and_state(mode, tmp_path):
    addresses = [free_address()]
    with RELEASES[0].shards(addresses, tmp_path), pserver.connect(addresses, mode=mode) as client:
        table = plain_table(client, height=2)
        table.assign([0, 1], np.ones((2, 1)))
        for call in (table.delete, table.contains, table.state):
            with pytest.raises(pserver.PServerError, match=f"too old for {call.__name__}"):
                call([0])
        connection_of(client).shards._take_deletes = True  # So that the request itself arrives.
        with pytest.raises(pserver.StepRefused, match="rows are 0 wide"):
            table.delete([0])
        table.push([1], [[1]])
        assert column(table) == [1, 0]


def test_release_1_refuses_a_resize_and_keeps_its_job(tmp_path):
    addresses = [free_address()]
    seat = {"mode": "sync", "job": "j", "rank": 0, "resize": True}
    with RELEASES[0].shards(addresses, tmp_path), pserver.connect(addresses, world_size=1, **seat) as client:
        table = plain_table(client, height=2)
        table.push([0], [[1]])
        with pytest.raises(pserver.PServerError, match=r"shard 0 .* too old for resize=True"):
            pserver.connect(addresses, world_size=2, **seat)
        table.push([1], [[2]])
        assert (client.step, column(table)) == (2, [-1, -2])


def test_release_1_is_given_no_storage_option_and_refuses_a_checkpoint_with_one(tmp_path):
    addresses = [free_address()]
    options = {"storage_dtype": "bfloat16", "tier": "disk", "optimizer": pserver.RowwiseAdam()}
    saver = connect(new_cores(2, tmp_path / "disk"))
    saved = saver.table("t", height=9, dim=1, init=pserver.Normal(), **options)
    saved.push([1], [[1]])
    saver.save(tmp_path / "c")
    with RELEASES[0].shards(addresses, tmp_path / "data"), pserver.connect(addresses) as client:
        for key, value in options.items():
            with pytest.raises(pserver.PServerError, match=f"too old for ({key}|RowwiseAdam)"):
                client.table("t", height=9, dim=1, **{key: value})
        with pytest.raises(pserver.CheckpointError, match="too old for storage_dtype"):
            client.load(tmp_path / "c")
        done = RELEASES[0].attempt("-m", "pserver", "load", tmp_path / "c", "--addresses", *addresses)
        assert done.returncode == 1 and "has format 2, newer than 1" in done.stderr
        assert client.tables() == []
        table = plain_table(client, height=9)
        client.load(tmp_path / "c", optimizer_state=False)
        assert column(table) == column(saved)


def test_saves_exports_and_a_series_work_on_release_1(shards, async_bits, tmp_path):
    addresses, series = [free_address(), free_address()], pserver.Checkpoints(tmp_path / "series")
    with RELEASES[0].shards(addresses, tmp_path / "data"), Trainer(addresses) as trainer:
        client, saved = trainer.client, {}
        for step, wait in ((HALF_WAY - 1, True), (HALF_WAY, False)):
            trainer.train(step)
            saved[step] = trainer.bits()
            futures = [client.save(tmp_path / str(step), wait=wait), series.save(client, wait=wait)]
        trainer.train(HALF_WAY + 1)
        assert [future.result() for future in futures] == [None, None]
        for name in ("adagrad", "adam"):
            table, file = client.table(name), tmp_path / f"{name}.npy"
            assert client.export(table, file) == table.count()
            rows = np.load(file)
            ids, weights = (np.arange(table.height), rows) if table.height else (rows["ids"], rows["weights"])
            assert np.array_equal(weights, table.pull(ids))
        with pytest.raises(pserver.PServerError, match="too old for changes"):
            table.changes()
        with pytest.raises(pserver.PServerError, match=r"shard 0 .* too old for top_k"):
            table.top_k(np.ones(table.dim), 1)

    assert series.steps() == list(saved)
    with Trainer(shards) as new:
        for step, bits in saved.items():
            assert json.loads(Path(series.path(step), "manifest.json").read_text())["format"] == 1
            for path in (tmp_path / str(step), series.path(step)):
                new.client.load(path)
                assert (new.step(), new.bits()) == (step, bits)
        new.train(STEPS)
        assert new.bits() == async_bits


def test_a_series_is_saved_from_shards_of_which_only_one_is_upgraded(tmp_path):
    series = pserver.Checkpoints(tmp_path / "series")
    with contextlib.ExitStack() as stack:
        addresses = []
        for shard, install in enumerate((RELEASES[0], TODAY)):
            addresses.append(address := free_address())
            place = [f"--shard={shard}", "--shards=2", f"--listen={address}"]
            process = stack.enter_context(killed_afterwards(install.start("-m", "pserver", "serve", *place)))
            assert process.stdout.readline()
        client = stack.enter_context(pserver.connect(addresses))
        table = plain_table(client, height=2)
        for _ in range(2):
            table.push([0, 1], [[1], [2]])
            series.save(client)
        assert stub(addresses[1]).Call(pb.Request(describe={}), timeout=60).info.views == 0
        series.load(client, 1)
        assert column(table) == [-1, -2]
