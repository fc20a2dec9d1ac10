"""The commands that list, save, load and export a series, and the views in `pserver status`."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver.cli import main
from tests.background_saves import steered
from tests.support import plain_table


@pytest.fixture
def shards(shared_cluster, monkeypatch):
    monkeypatch.setenv("PSERVER_ADDRESSES", ",".join(shared_cluster(2)))


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return call


@pytest.fixture
def grow(shards, command):
    """Saves steps 1 to 3 to a series, with the command. The table's row 0 is minus the step."""

    def call(root, keep=3):
        with pserver.connect(mode="sync") as client:
            table = plain_table(client, height=1000)
            for step in (1, 2, 3):
                table.push([0], [[1]])
                assert f"at step {step} to " in command("save", root, "--keep", keep)

    return call


def listed(command, root, *flags, status=0):
    return json.loads(command("checkpoints", root, "--json", *flags, status=status))["checkpoints"]


def row_0():
    with pserver.connect(mode="read") as client:
        return client.table("t").pull(0).item()


def row_file(root, step):
    return next(root.glob(f"*-step-{step}/parts-*/*.safetensors"))


@pytest.mark.parametrize("in_store", [False, True])
def test_a_series_is_listed_loaded_and_exported(in_store, grow, command, tmp_path):
    grow(root := f"memory://{uuid.uuid4().hex}" if in_store else tmp_path / "series")
    found = listed(command, root, "--verify")
    assert [(x["step"], x["kind"], x["base"], x["rows"], x["state"]) for x in found] == [
        (1, "full", None, 1000, "whole"),
        (2, "increment", "000001-step-1", 1, "whole"),
        (3, "increment", "000002-step-2", 1, "whole"),
    ]
    assert found[0]["bytes"] > found[0]["tables"][0]["bytes"] > 12_000
    if not in_store:
        assert sum(x["bytes"] for x in found) == sum(f.stat().st_size for f in root.rglob("*") if f.is_file())
    assert len(command("checkpoints", root).splitlines()) == 4
    assert command("checkpoints", found[1]["path"]).splitlines()[-1].split()[:3] == ["'t'", "1000", "1"]
    for flags, expected in [(["--step", 2], -2), ([], -3)]:
        assert "1 new or changed rows" in command("load", root, *flags)
        command("export", "t", tmp_path / "t.npy", "--checkpoint", root, *flags)
        assert row_0() == np.load(tmp_path / "t.npy")[0] == expected
    assert "no checkpoint of step 7; it has [1, 2, 3]" in command("load", root, "--step", 7, status=1)


def test_damage_is_marked_and_passed_over(grow, command, tmp_path):
    grow(root := tmp_path / "series")
    shutil.copytree(root / "000003-step-3", root / "000004-step-4", ignore=shutil.ignore_patterns("*.json"))
    assert [x["state"] for x in listed(command, root)] == ["whole", "whole", "whole", "unfinished"]
    file = row_file(root, 2)
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    found = listed(command, root, "--verify", status=1)
    assert [x["state"] for x in found] == ["whole", "damaged", "damaged", "unfinished"]
    assert "checksum" in found[1]["problem"] and "builds on '000002-step-2'" in found[2]["problem"]
    assert "at step 1 from" in command("load", root) and row_0() == -1
    assert "000001-step-1" in command("export", "t", tmp_path / "t.npy", "--checkpoint", root)
    command("load", root, "--step", 3, status=1)
    file.unlink()
    assert "safetensors is missing" in command("checkpoints", root, status=1)
    row_file(root, 1).write_bytes(b"")
    assert "too short" in listed(command, root, status=1)[0]["problem"]
    assert "no whole checkpoint" in command("load", root, status=1)


def test_a_series_and_a_single_checkpoint_are_kept_apart(grow, command, tmp_path):
    grow(series := tmp_path / "series")
    command("save", single := tmp_path / "single")
    before = set(tmp_path.rglob("*"))
    assert "add to it with --keep" in command("save", series, status=1)
    assert "holds a single checkpoint" in command("save", single, "--keep", 2, status=1)
    assert "of step 3, but --step is 2" in command("load", single, "--step", 2, status=1)
    assert "with --checkpoint" in command("export", "t", tmp_path / "t.npy", "--step", 2, status=1)
    assert "no checkpoint and no series" in command("checkpoints", tmp_path, status=1)
    assert set(tmp_path.rglob("*")) == before
    shutil.copytree(single, series, dirs_exist_ok=True)
    assert "also a series" in command("load", series)
    assert listed(command, series)[-1]["name"] == "."


def test_stored_text_forges_no_line_and_no_escape(client, command, tmp_path):
    from pserver_trainer.checkpoint.manifest import _checksum

    plain_table(client, "a  b")
    client.save(tmp_path)
    assert "\n'a  b'  12 " in command("checkpoints", tmp_path)
    original = (path := Path(tmp_path, "manifest.json")).read_text()
    for key in ("name", "\x1b[2J\nwhole"):
        body = json.loads(original)
        del body["checksum"]
        body["tables"][0]["spec"][key] = "\x1b[2J\nwhole"
        path.write_text(json.dumps(body | {"checksum": _checksum(body)}))
        out = command("checkpoints", tmp_path, status=1)
        assert out.count("\n") == 2 and "\x1b" not in out and r"\x1b[2J\nwhole" in out


def test_status_shows_the_view_of_a_save(shards, command, tmp_path):
    with pserver.connect() as client, steered(paused=True):
        plain_table(client)
        client.save(tmp_path, wait=False)
        assert command("status").count("ok, 1 view open\n") == 2
        assert [(x["views"], x["leases"]) for x in json.loads(command("status", "--json"))["shards"]] == [
            (1, 0)
        ] * 2
        assert listed(command, tmp_path)[0]["state"] == "unfinished"
    assert "view" not in command("status")
