"""The export of a dense table whose rows arrive in no order."""

import os

import numpy as np
import pytest
from safetensors.numpy import load_file

import pserver
from pserver.cli import main
from pserver_proto.tables.spec import TableSpec
from pserver_trainer.checkpoint.weights import ordering
from tests.reference import same_bits
from tests.support import plain_table


@pytest.mark.parametrize("region_rows", [700, 10**6])
def test_it_takes_few_writes_from_shards_and_from_a_checkpoint(client, tmp_path, monkeypatch, region_rows):
    table = plain_table(client, height=5000, dim=8, placement="hash", init=pserver.Normal(1, 0))
    expected, writes, pwrite = table.pull(range(5000)), [], os.pwrite
    client.save(tmp_path / "saved")
    monkeypatch.setattr(ordering, "REGION_BYTES", region_rows * 64)
    monkeypatch.setattr(os, "pwrite", lambda *arguments: writes.append(1) or pwrite(*arguments))
    regions = -(-5000 // region_rows)
    for name in ("live.npy", "live.safetensors", "saved.npy", "saved.safetensors"):
        path = tmp_path / name
        writes.clear()
        if path.stem == "live":
            assert client.export(table, path) == 5000
        else:
            assert main(["export", "t", str(path), f"--checkpoint={tmp_path / 'saved'}"]) == 0
        # The header; rows and ids for each region from each full buffer; and each region again, in order.
        assert regions < len(writes) <= 1 + 2 * regions**2 + regions
        assert same_bits(np.load(path) if path.suffix == ".npy" else load_file(path)["weights"], expected)
    assert (tmp_path / "live.npy").stat().st_size == 128 + expected.nbytes


@pytest.mark.parametrize("ids", [[0, 0, 2, 3], [0, 1, 1, 3]], ids=["within a region", "overfilling one"])
def test_a_repeated_id_is_refused(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(ordering, "REGION_BYTES", 80)
    spec = TableSpec(
        name="t", height=4, dim=1, dtype="float32", optimizer=pserver.SGD(1), init=pserver.Zeros()
    )
    with open(tmp_path / "out", "w+b") as file, pytest.raises(pserver.CheckpointError, match="an id twice"):
        sorter = ordering.RowSorter(file.fileno(), 0, spec, 4)
        sorter.add(np.array(ids), np.ones((4, 1), "float32"))
        sorter.finish()
