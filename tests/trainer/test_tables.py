"""Listing, tagging and exporting tables."""

import numpy as np
import pytest

import pserver
import pserver.aio
from tests.direct import connect, new_cores, open_storage, take_snapshot
from tests.support import plain_table


def test_tables_gives_the_sorted_names_of_whole_tables():
    cores = new_cores(2)
    client = connect(cores)
    assert client.tables() == []
    for name in ("b", "é", "a", "half"):
        plain_table(client, name)
    cores[1].catalog.drop("half")
    client.drop_table("b")
    assert connect(cores).tables() == ["a", "é"]


def test_steps_counts_the_steps_that_name_a_table_up_to_the_last_decided():
    cores = new_cores(2)
    client = connect(cores, "job")
    one, other = plain_table(client, "one"), plain_table(client, "other")
    one.assign([0], [[1]])
    client.push({one: ([0], [[1]]), other: ([], [])})
    client.push({one: ([0], [[1]])})
    reader = connect(cores)
    assert (reader.table("one").steps(), reader.table("other").steps()) == (2, 1)


def test_a_table_keeps_the_first_tag_that_it_is_given(client, shared_cluster):
    addresses = shared_cluster(1)
    with pserver.connect(addresses) as writer, pserver.connect(addresses, mode="read") as reader:
        assert plain_table(writer).tag is None
        assert plain_table(reader, tag="not mine to give").tag is None
        assert plain_table(writer, tag="first").tag == "first"
        assert plain_table(writer).tag == reader.table("t").tag == "first"
        with pytest.raises(pserver.TableConflict, match="tag is 'first', not 'second'"):
            writer.table("t", tag="second")
    with pytest.raises(ValueError, match="tag is '', expected 1 to 200"):
        plain_table(client, tag="")


@pytest.mark.parametrize("recovery", ["log", "snapshot"])
def test_tags_survive_a_restart(tmp_path, quick_storage, recovery):
    storage = open_storage(tmp_path)
    client = connect([storage.core])
    plain_table(client, "at once", tag="one")
    plain_table(client, "later").push([0], [[1]])
    plain_table(client, "later", tag="two")
    if recovery == "snapshot":
        take_snapshot(storage)
    storage.close()
    storage = open_storage(tmp_path)
    client = connect([storage.core])
    assert [client.table(name).tag for name in ("at once", "later")] == ["one", "two"]
    assert client.table("later").pull([0]) == -1
    storage.close()


def test_a_load_brings_a_tag_along_with_the_optimizer_state(tmp_path):
    saver = connect(new_cores(2))
    plain_table(saver, tag="first")
    saver.save(tmp_path)
    whole, weights, other = (connect(new_cores(1)) for _ in range(3))
    whole.load(tmp_path)
    weights.load(tmp_path, optimizer_state=False)
    plain_table(other, tag="second")
    other.load(tmp_path, optimizer_state=False)
    assert [client.table("t").tag for client in (whole, weights, other)] == ["first", None, "second"]
    for client in (weights, other):
        client.load(tmp_path)
        assert client.table("t").tag == "first"


def test_export_takes_a_table_or_its_name_and_shows_the_last_step(shared_cluster, tmp_path):
    with pserver.connect(shared_cluster(2), mode="sync") as client:
        table = plain_table(client, dim=2, init=pserver.Normal())
        table.push([3, 9], np.ones((2, 2)))
        assert client.export(table, tmp_path / "a.npy") == client.export("t", str(tmp_path / "b.npy")) == 12
        for name in ("a.npy", "b.npy"):
            np.testing.assert_array_equal(np.load(tmp_path / name), table.to_dense(), strict=True)
        with pytest.raises(pserver.TableNotFound):
            client.export("missing", tmp_path / "c.npy")
        with pytest.raises(ValueError, match=r"\.npy or \.safetensors"):
            client.export(table, tmp_path / "c.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npy", "b.npy"]


async def test_aio_has_the_same_calls(shared_cluster, tmp_path):
    async with await pserver.aio.connect(shared_cluster(2)) as client:
        table = await client.table("t", height=3, dim=1, tag="mine")
        await table.push([0], [[1]])
        await client.skip_step("no batch")
        assert (await client.tables(), table.tag, await table.steps(), client.step) == (["t"], "mine", 1, 2)
        assert await client.export(table, tmp_path / "t.npy") == 3
        np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), await table.to_dense())
