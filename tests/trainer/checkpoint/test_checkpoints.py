"""Save, load and export, on real shards."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import pserver
from pserver.cli import main
from tests.direct import make_tables, train
from tests.reference import random_values, same_bits

IDS = np.arange(18)


def weights(tables):
    return [table.pull(IDS[: table.height]).tobytes() for table in tables]


def run(capsys, *arguments):
    return main([str(argument) for argument in arguments]), "".join(capsys.readouterr())


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_ten_steps_a_save_new_processes_and_ten_more_give_the_bits_of_twenty(shared_cluster, tmp_path, mode):
    with pserver.connect(shared_cluster(2), mode=mode) as client:
        tables = make_tables(client)
        train(client, tables, range(10))
        client.save(tmp_path, extra=b"\x00dense")
        train(client, tables, range(10, 20))
        expected = weights(tables)
    with pserver.connect(shared_cluster(3), mode=mode) as client:
        assert client.load(tmp_path) == b"\x00dense" and client.step == 10
        tables = make_tables(client)
        train(client, tables, range(client.step, 20))
        assert weights(tables) == expected


@pytest.mark.parametrize("shards", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_a_load_on_other_shards_keeps_every_row_and_takes_new_ones(shared_cluster, tmp_path, shards):
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 1010)
    with pserver.connect(shared_cluster(3)) as client:
        table = client.table("t", height=None, dim=1, dtype="float64", optimizer=pserver.SGD(lr=1))
        table.push(ids[:1000], -np.arange(1000.0)[:, None])
        client.save(tmp_path)
    with pserver.connect(shared_cluster(shards)) as client:
        client.load(tmp_path)
        table = client.table("t")
        table.push(ids[1000:], -np.arange(1000.0, 1010)[:, None])
        part = sorted(tmp_path.glob("parts-*/*"))[-1]
        for spoil in (lambda: part.write_bytes(part.read_bytes()[:-1]), part.unlink):
            spoil()
            with pytest.raises(pserver.CheckpointError, match=part.name):
                client.load(tmp_path)
            assert table.count() == 1010 and table.pull(ids)[:, 0].tolist() == list(range(1010))


def test_a_checkpoint_can_be_read_with_json_and_safetensors_alone(client, tmp_path):
    table = client.table(
        "t", height=None, dim=2, dtype="complex64", optimizer=pserver.Adagrad(lr=1, eps=1e-30)
    )
    table.push([-5, 2**62, 9], np.full((3, 2), 3 - 4j))
    client.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (entry,) = manifest["tables"]
    parts = [load_file(tmp_path / part["file"]) for part in entry["parts"]]
    ids, values, state = (np.concatenate([part[key] for part in parts]) for key in ("ids", "values", "state"))
    assert (manifest["format"], manifest["step"], entry["spec"]["optimizer"]["kind"]) == (1, 1, "Adagrad")
    assert sorted(ids) == [-5, 9, 2**62]
    assert (values.view(entry["spec"]["dtype"]) == -1 + 1j).all() and (state == [9, 16, 9, 16]).all()


def test_the_commands_save_and_load_chosen_tables_with_or_without_state(shared_cluster, tmp_path, capsys):
    addresses = "--addresses=" + ",".join(listed := shared_cluster(2))
    with pserver.connect(listed) as client:
        tables = make_tables(client)
        other = client.table("other", height=1, dim=1, optimizer=pserver.Adagrad(lr=1))
        train(client, tables, range(3))
        other.push([0], [[3.0]])
        saved, (status, output) = weights(tables), run(capsys, "save", tmp_path, addresses)
        assert status == 0 and "saved 3 tables" in output
        train(client, tables, range(3, 6))
        later = weights(tables)
        assert run(capsys, "load", tmp_path, addresses, "--tables", "dense")[0] == 0
        assert weights(tables) == [saved[0], later[1]]
        for flags, expected in (([], -1.8), (["--no-optimizer-state"], -2)):
            assert run(capsys, "load", tmp_path, addresses, *flags)[0] == 0
            other.push([0], [[4.0]])
            assert weights(tables) == saved and other.pull([0]) == pytest.approx(expected)
        status, output = run(capsys, "load", tmp_path, addresses, "--tables", "nothing")
        assert status == 1 and "no table 'nothing'" in output


def test_the_load_command_ends_an_unfinished_job_only_when_told_to(shared_cluster, tmp_path, capsys):
    addresses = "--addresses=" + ",".join(listed := shared_cluster(2))
    with pserver.connect(listed, mode="sync", job="old") as client:
        tables = make_tables(client)
        train(client, tables, range(3))
        assert "at step 3" in run(capsys, "save", tmp_path, addresses)[1]
        train(client, tables, [3])
        status, output = run(capsys, "load", tmp_path, addresses)
        assert status == 1 and "job 'old'" in output and "--takeover" in output
        train(client, tables, [4])
        assert run(capsys, "load", tmp_path, addresses, "--takeover")[0] == 0
        with pytest.raises(pserver.JobConflict):
            train(client, tables, [5])
    with pserver.connect(listed, mode="sync", job="new") as client:
        assert client.step == 3


KINDS = {
    "dense": {"height": 50},
    "hashed": {"height": 50, "placement": "hash", "dtype": "float64"},
    "complex": {"height": 50, "sections": [0, 50], "dtype": "complex128"},
    "unbounded": {"height": None, "dtype": "complex64"},
    "admitted": {"height": 2**62, "admit_after": 2, "expire_after": 9},
    "empty": {"height": None},
}


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_export_gives_the_weights_of_every_kind_of_table(shared_cluster, tmp_path, capsys, suffix):
    listed, rng, expected = shared_cluster(2), np.random.default_rng(0), {}
    with pserver.connect(listed) as client:
        for name, spec in KINDS.items():
            table = client.table(name, dim=3, optimizer=pserver.Adam(), init=pserver.Normal(1, 0), **spec)
            ids = IDS[: 0 if name == "empty" else None] * (1 if table.height == 50 else 2**57)
            for chosen in (ids, ids[::2]):
                table.push(chosen, random_values(rng, (len(chosen), 3), table.dtype))
            stored = np.arange(50) if table.height == 50 else ids[:: 2 if name == "admitted" else 1]
            expected[name] = stored, table.pull(stored)
        client.save(tmp_path / "saved")
    path = tmp_path / f"weights{suffix}"
    for source in (f"--checkpoint={tmp_path / 'saved'}", "--addresses=" + ",".join(listed)):
        for name, (ids, rows) in expected.items():
            assert run(capsys, "export", name, path, source)[0] == 0
            found = np.load(path) if suffix == ".npy" else load_file(path)
            if KINDS[name]["height"] != 50:
                order = np.argsort(found["ids"])
                assert same_bits(found["ids"][order], ids)
                found = found["weights"][order]
            elif suffix != ".npy":
                found = found["weights"]
            if suffix != ".npy" and rows.dtype.kind == "c":
                with safe_open(path, "numpy") as file:
                    found = found.view(file.metadata()["dtype"])[..., 0]
            assert same_bits(found, rows), name


def test_an_export_that_fails_leaves_the_old_file_and_no_other(client, tmp_path, capsys):
    train(client, make_tables(client), range(2))
    client.save(tmp_path / "saved")
    (tmp_path / "out.npy").write_bytes(b"old")
    (part,) = tmp_path.glob("saved/parts-*/000001.safetensors")
    part.unlink()
    for table, name, problem in (
        ("dense", "out.npy", part.name),
        ("nothing", "out.npy", "no table 'nothing'"),
        ("sparse", "out.csv", "ends in .npy or .safetensors"),
        ("sparse", "missing/out.npy", "No such file"),
    ):
        status, output = run(capsys, "export", table, tmp_path / name, f"--checkpoint={tmp_path / 'saved'}")
        assert status == 1 and problem in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npy", "saved"]
    assert (tmp_path / "out.npy").read_bytes() == b"old"
