"""Checkpoints, exports and imports of tables with 16-bit values, RowwiseAdam or the disk tier."""

import itertools
import json
import struct

import numpy as np
import pytest
import safetensors

import pserver
from pserver.cli import main
from pserver_trainer.checkpoint.weights.exporting import export_checkpoint
from tests.direct import connect, new_cores, stored_rows, without_storage_options, without_views

pytestmark = pytest.mark.usefixtures("quick_storage")

HEIGHT = 40
IDS = np.arange(HEIGHT)
WRITTEN = [1, 7, 8, 30]
STORAGES = [None, "float16", "bfloat16"]
TIERS = ["memory", "disk"]
BILLION = 10**9


@pytest.fixture
def shards(tmp_path):
    """Makes the cores of a new cluster that has a disk tier."""
    folders = (tmp_path / f"disk-{number}" for number in itertools.count())
    return lambda count=2: new_cores(count, next(folders))


def make(client, name="t", **spec):
    defaults = {"height": HEIGHT, "dim": 3, "init": pserver.Normal(seed=1)}
    return client.table(name, **defaults | {"optimizer": pserver.RowwiseAdam(lr=0.1)} | spec)


def step(table, ids=WRITTEN):
    table.push(ids, np.random.default_rng(ids).standard_normal((len(ids), table.dim)))
    return table


def nearest(values, storage):
    if storage == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return values.astype(storage or np.float32).astype(np.float32)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def rows_on_disk(cores, name="t"):
    return sum(core.catalog.get(name).rows.stored for core in cores)


def everything(cores):
    return {key: row for core in cores for key, row in stored_rows(core).items()}


@pytest.mark.parametrize("through_scans", [False, True])
@pytest.mark.parametrize(
    "spec",
    [
        {"storage_dtype": "bfloat16"},
        {"storage_dtype": "float16", "tier": "disk", "placement": "hash"},
        {"storage_dtype": "bfloat16", "tier": "disk", "dtype": "complex128"},
        {"storage_dtype": "float16", "tier": "disk", "height": None, "admit_after": 2, "expire_after": 9},
    ],
    ids=str,
)
def test_training_goes_on_with_the_same_bits_on_other_shards(shards, tmp_path, spec, through_scans):
    first, second = shards(2), shards(3)
    client, other = connect(first), connect(second)
    table = step(step(make(client, **spec)), [1, 2, 30])
    (without_views(client) if through_scans else client).save(tmp_path / "c")
    other.load(tmp_path / "c")
    step(table, [1, 2, 3])
    step(other.table("t"), [1, 2, 3])
    assert everything(first) == everything(second)
    assert (other.table("t").storage_dtype, other.table("t").tier) == (table.storage_dtype, table.tier)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("tier", [pytest.param("memory", marks=pytest.mark.slow), "disk"])
def test_every_storage_and_tier_loads_into_every_other(shards, tmp_path, storage, tier):
    client = connect(shards())
    saved = step(make(client, storage_dtype=storage, tier=tier))
    client.save(tmp_path / "c")
    for new_storage, new_tier in itertools.product(STORAGES, TIERS):
        other = connect(cores := shards(3))
        table = step(make(other, storage_dtype=new_storage, tier=new_tier), [5])
        other.load(tmp_path / "c")
        assert table.pull(IDS).tobytes() == nearest(saved.pull(IDS), new_storage).tobytes()
        assert table.state(IDS)["v"].tobytes() == saved.state(IDS)["v"].tobytes()
        stays_small = tier == new_tier == "disk" and storage in (None, new_storage)
        assert rows_on_disk(cores) == (len(WRITTEN) if stays_small else HEIGHT)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    "change",
    [{"name": "u"}, {"init": pserver.Uniform()}, {"height": 50, "init": pserver.Zeros()}, {"height": None}],
    ids=str,
)
def test_unwritten_rows_load_as_they_read_at_the_save(shards, tmp_path, tier, change):
    def note_rows(shard, request):
        for table in request.begin_load.tables:
            announced[shard] = table.rows

    announced, cores = {}, shards(3)
    client, other = connect(shards()), connect(cores, before=note_rows)
    saved = step(make(client, storage_dtype="bfloat16", tier="disk"))
    client.save(tmp_path / "c")
    table = make(other, storage_dtype="bfloat16", tier=tier, **change)
    beyond = table.pull([45]) if table.height != HEIGHT else None
    other.load(tmp_path / "c", tables={"t": table.name})
    assert table.pull(IDS).tobytes() == saved.pull(IDS).tobytes()
    assert table.count() == (table.height or HEIGHT)
    assert beyond is None or (table.pull([45]) == beyond).all()
    assert sum(announced.values()) == rows_on_disk(cores, table.name)


@pytest.mark.parametrize("through_scans", [False, True])
def test_a_billion_rows_of_which_few_are_written_save_and_load_at_once(shards, tmp_path, through_scans):
    client, cores, ids = connect(shards()), shards(3), [3, BILLION - 1, 12345]
    saved = step(make(client, height=BILLION, storage_dtype="bfloat16", tier="disk"), ids[:2])
    (without_views(client) if through_scans else client).save(tmp_path / "c")
    (other := connect(cores)).load(tmp_path / "c")
    assert rows_on_disk(cores) == 2 and other.table("t").count() == BILLION
    with pserver.open_checkpoint(tmp_path / "c") as checkpoint:
        for table in (other.table("t"), checkpoint.table("t")):
            assert table.pull(ids).tobytes() == saved.pull(ids).tobytes() and table.contains(ids).all()


def test_a_load_says_when_it_must_store_many_unwritten_rows(shards, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pserver_trainer.checkpoint.first_rows._MANY_ROWS", HEIGHT)
    client = connect(shards())
    step(make(client, tier="disk"))
    client.save(tmp_path / "c")
    client.load(tmp_path / "c")
    assert not caplog.text
    client.load(tmp_path / "c", tables={"t": "u"})
    assert f"table 'u': the load must make and store all {HEIGHT} rows" in caplog.text


def test_an_export_that_cannot_fit_is_refused_before_it_fills_the_disk(shards, tmp_path):
    client = connect(shards())
    table = step(make(client, height=2**55, tier="disk"))
    client.save(tmp_path / "c")
    refusal = f"cannot export .* the {2**55} rows of table 't' take .* is free"
    with pytest.raises(pserver.CheckpointError, match=refusal):
        client.export(table, tmp_path / "t.npy")
    with pytest.raises(pserver.CheckpointError, match=refusal):
        export_checkpoint(str(tmp_path / "c"), "t", str(tmp_path / "t.npy"), 1)


def test_a_sparse_checkpoint_takes_no_more_rows_in_a_dense_table_on_disk(shards, tmp_path):
    client, other = connect(shards()), connect(cores := shards())
    saved = step(make(client, expire_after=5))
    client.save(tmp_path / "c")
    table = make(other, height=BILLION, tier="disk")
    other.load(tmp_path / "c")
    assert rows_on_disk(cores) == len(WRITTEN) and (table.pull(IDS) == saved.pull(IDS)).all()


@pytest.mark.parametrize("placement", ["range", "hash"])
def test_a_series_is_read_loaded_and_exported(shards, tmp_path, capsys, placement):
    client, series = connect(shards()), pserver.Checkpoints(tmp_path / "s")
    table = step(make(client, storage_dtype="bfloat16", tier="disk", placement=placement, dim=64))
    series.save(client)
    table.delete([7, 9])
    step(table, [2])
    series.save(client)
    expected, path = table.pull(IDS), series.path(2)
    (entry,) = manifest_of(tmp_path / path)["tables"]
    assert entry["changes_only"] and entry["written_only"] and sum(p["rows"] for p in entry["parts"]) == 2
    for tier in TIERS:
        loaded = make(other := connect(shards(3)), tier=tier, dim=64)
        series.load(other)
        assert (loaded.to_dense() == expected).all()
    with pserver.open_checkpoint(path) as checkpoint:
        assert (checkpoint.table("t").to_dense() == expected).all()
    assert main(["export", "t", str(tmp_path / "a.npy"), "--checkpoint", path]) == 0
    assert (
        client.export("t", tmp_path / "b.npy")
        == without_views(client).export("t", tmp_path / "c.npy")
        == HEIGHT
    )
    for name in ("a.npy", "b.npy", "c.npy"):
        assert np.load(tmp_path / name).tobytes() == expected.tobytes()
    capsys.readouterr()
    assert main(["checkpoints", path, "--verify"]) == 0
    assert "float32 as bfloat16 on disk" in capsys.readouterr().out


@pytest.mark.parametrize(("storage", "name"), [("bfloat16", "BF16"), ("float16", "F16")])
@pytest.mark.parametrize("through_scans", [False, True])
def test_the_safetensors_library_finds_the_stored_bits(tmp_path, storage, name, through_scans):
    client = connect(new_cores(1))
    table = step(make(client, storage_dtype=storage, optimizer=pserver.SGD()))
    (without_views(client) if through_scans else client).save(tmp_path)
    (part,) = manifest_of(tmp_path)["tables"][0]["parts"]
    arrays = dict(safetensors.deserialize((tmp_path / part["file"]).read_bytes()))
    assert (arrays["values"]["dtype"], arrays["values"]["shape"]) == (name, [HEIGHT, 3])
    pairs = [pair for (pair,) in struct.iter_unpack("2s", arrays["values"]["data"])]
    values = [struct.unpack("<e", p) if name == "F16" else struct.unpack("<f", b"\0\0" + p) for p in pairs]
    assert (np.reshape(values, (-1, 3)) == table.pull(np.frombuffer(arrays["ids"]["data"], "<i8"))).all()
    assert main(["checkpoints", str(tmp_path), "--verify"]) == 0


@pytest.mark.parametrize(
    "spec",
    [{}, {"storage_dtype": "float16"}, {"tier": "disk"}, {"optimizer": pserver.RowwiseAdam()}],
    ids=str,
)
def test_only_a_checkpoint_without_storage_options_has_format_1(shards, tmp_path, spec):
    client = connect(shards())
    client.table("t", height=None, dim=2, **spec)
    client.save(tmp_path / "c")
    manifest = manifest_of(tmp_path / "c")
    assert manifest["format"] == (2 if spec else 1)
    assert manifest["tables"][0]["spec"].keys() & {"storage_dtype", "tier"} == spec.keys() - {"optimizer"}


@pytest.mark.parametrize(
    "spec", [{}, {"storage_dtype": "bfloat16"}, {"tier": "disk", "init": pserver.Normal(std=1e6)}], ids=str
)
def test_a_load_that_would_overflow_changes_nothing(shards, tmp_path, spec):
    client, other = connect(shards()), connect(cores := shards())
    make(client, **spec).assign([39], [[1, 2, 3 if "init" in spec else -7e4]])
    client.save(tmp_path / "c")
    step(make(other, storage_dtype="float16"))
    before = everything(cores)
    with pytest.raises(pserver.CheckpointError, match="past 65504, the largest float16"):
        other.load(tmp_path / "c", allow_non_finite=True)
    assert everything(cores) == before


def test_shards_without_a_disk_tier_load_into_a_table_in_memory(shards, tmp_path):
    client, other = connect(shards()), connect(new_cores(2))
    saved = step(make(client, tier="disk"))
    client.save(tmp_path / "c")
    with pytest.raises(
        pserver.CheckpointError, match=r"shard 0 .* no disk tier.*first create .*tier='memory'"
    ):
        other.load(tmp_path / "c")
    table = make(other)
    other.load(tmp_path / "c")
    assert (table.to_dense() == saved.to_dense()).all()


def test_shards_that_cannot_create_a_table_are_not_told_to(shards, tmp_path):
    client, cores = connect(shards()), new_cores(2)
    make(client, tier="disk")
    client.save(tmp_path / "c")
    make(connect(cores))
    cores[1] = new_cores(2)[1]
    with pytest.raises(pserver.CheckpointError, match="restart every shard empty, then create"):
        connect(cores).load(tmp_path / "c")


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ({"storage_dtype": "bfloat16"}, "storage_dtype='bfloat16'"),
        ({"tier": "disk"}, "tier='disk'"),
        ({"optimizer": pserver.RowwiseAdam()}, "RowwiseAdam"),
    ],
)
def test_shards_that_would_ignore_an_option_are_refused_by_name(shards, tmp_path, spec, name):
    client, cores = connect(shards()), shards()
    saved = step(make(client, **{"optimizer": pserver.SGD()} | spec))
    client.save(tmp_path / "c")
    other = connect(cores, before=without_storage_options(cores, 1))
    with pytest.raises(pserver.PServerError, match=f"shard 1 .* is too old for {name}; upgrade it"):
        other.table("t", height=4, dim=2, **spec)
    advice = "load into it with optimizer_state=False" if "optimizer" in spec else "load into it$"
    with pytest.raises(pserver.CheckpointError, match=f"shard 1 .* is too old for {name}; .*{advice}"):
        other.load(tmp_path / "c")
    assert not any(list(core.catalog) for core in cores)
    table = make(other, optimizer=pserver.SGD())
    other.load(tmp_path / "c", optimizer_state=False)
    assert (table.to_dense() == saved.to_dense()).all()


@pytest.mark.parametrize("job", [None, "job"])
@pytest.mark.parametrize(("storage", "large"), [("float16", 65505), ("bfloat16", 3.4e38)])
def test_an_assign_or_an_import_that_would_overflow_changes_no_shard(tmp_path, job, storage, large):
    client = connect(cores := new_cores(2), job)
    table = make(client, storage_dtype=storage, dtype="complex64")
    before, rows = everything(cores), np.ones((HEIGHT, 3), np.complex64)
    rows[-1, 2] = large * 1j
    np.save(tmp_path / "rows.npy", rows)
    for write in (lambda: table.assign(IDS, rows), lambda: client.import_rows("t", tmp_path / "rows.npy")):
        with pytest.raises(ValueError, match=f"id 39 is given .* the largest {storage}"):
            write()
        assert everything(cores) == before
    np.save(tmp_path / "rows.npy", rows[:-1] / 3)
    client.import_rows("t", tmp_path / "rows.npy")
    assert (table.pull(IDS[:-1]) == nearest(np.float32([1 / 3]), storage)).all()


def test_changes_give_every_row_of_a_dense_table_on_disk_and_then_those_written(shards):
    table = step(make(connect(shards()), storage_dtype="bfloat16", tier="disk"))
    cursor, copy = None, np.zeros((HEIGHT, 3), np.float32)
    for expected in (IDS.tolist(), [2, 7]):
        changes, seen = table.changes(cursor), []
        for ids, values, removed in changes:
            copy[ids] = values
            seen += [*ids, *removed]
        assert sorted(seen) == expected and (copy == table.to_dense()).all()
        cursor = changes.cursor
        step(table, [2]).delete([7, 9])
