"""Files of weights, as pserver and other programs write them."""

import json
import secrets

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from safetensors.numpy import save_file

import pserver
import pserver.aio
from pserver.cli import main
from pserver_trainer.connection import connection_of
from tests.reference import random_values, same_bits
from tests.support import plain_table, run_ranks

ROWS = np.arange(1, 16, dtype="f4").reshape(5, 3) / 4
IDS = np.array([9, 0, 4, 11, 2])


@pytest.fixture(autouse=True)
def _in_small_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr("pserver_trainer.checkpoint.weights.importing.ROW_FILE_BYTES", 40)
    monkeypatch.chdir(tmp_path)


def npy(array):
    np.save("t.npy", array)
    return "t.npy"


def tensors(name="t.safetensors", **arrays):
    save_file(arrays, name)
    return name


def parquet(**columns):
    options = {
        "row_group_size": 3,
        "write_page_checksum": True,
        "compression": "none",
        "write_statistics": False,
    }
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet", **options)
    return "t.parquet"


def raw(name, data):
    with open(name, "wb") as file:
        file.write(data)
    return name


def bfloat16():
    header = json.dumps({"w": {"dtype": "BF16", "shape": [5, 3], "data_offsets": [0, 30]}}).encode()
    return raw(
        "t.safetensors", len(header).to_bytes(8, "little") + header + ROWS.view("<u2")[:, 1::2].tobytes()
    )


def sharded():
    files = {"head": tensors("1.safetensors", head=-ROWS), "words": tensors("2.safetensors", words=ROWS)}
    return raw("model.safetensors.index.json", json.dumps({"weight_map": files}).encode())


def damaged(name, old, new):
    with open(name, "rb") as file:
        return raw(name, file.read().replace(old, new, 1))


def cut_short(name):
    with open(name, "rb") as file:
        return raw(name, file.read()[:-9])


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("height", [12, None])
@pytest.mark.parametrize("folder", [".", f"memory://{secrets.token_hex(4)}"], ids=["local", "url"])
def test_an_import_undoes_an_export(client, suffix, dtype, height, folder):
    source, target = (plain_table(client, name, height=height, dim=3, dtype=dtype) for name in "ab")
    ids = IDS if height else IDS * -(2**59)
    source.assign(ids, random_values(np.random.default_rng(0), (5, 3), dtype))
    path = f"{folder}/t.{suffix}"
    assert client.export(source, path) == client.import_rows(target, path) == target.count() == (height or 5)
    assert same_bits(target.pull(ids), source.pull(ids))


@pytest.mark.parametrize(
    ("write", "key", "ids"),
    [
        (lambda: npy(np.asfortranarray(ROWS)), None, range(5)),
        (lambda: npy(ROWS.astype(">f8")), None, range(5)),
        (lambda: tensors(weight=ROWS.astype("f2")), None, range(5)),
        (lambda: tensors(ids=IDS.astype("u1"), a=-ROWS, b=ROWS), "b", IDS),
        (bfloat16, None, range(5)),
        (sharded, "words", range(5)),
        (lambda: parquet(year=[2000] * 5, movieId=IDS, v=ROWS.tolist()), None, IDS),
        (lambda: parquet(user_id=IDS.astype("i4"), name=list("abcde"), vector=ROWS.tolist()), None, IDS),
        (
            lambda: parquet(n=[0] * 5, ids=IDS, v=pa.FixedSizeListArray.from_arrays(ROWS.ravel(), 3)),
            None,
            IDS,
        ),
    ],
)
def test_the_files_of_other_programs_set_their_rows_and_no_other(client, write, key, ids):
    table, expected = plain_table(client, dim=3), np.full((12, 3), 7, "f4")
    table.assign(range(12), expected)
    assert client.import_rows("t", write(), key=key) == 5
    expected[ids] = ROWS
    assert same_bits(table.to_dense(), expected)


def with_last(value):
    return np.vstack([ROWS[:4], [[0, value, 0]]])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: "absent.npy", "No such file"),
        (lambda: "absent.parquet", "No such file"),
        (lambda: raw("t.csv", b"1,2,3"), "ends in .npy"),
        (lambda: raw("t.npy", b"1,2,3,4,5,6"), "magic string"),
        (lambda: raw("t.index.json", b"[]"), "no weight_map"),
        (lambda: raw("t.index.json", b""), "not valid JSON"),
        (lambda: cut_short(npy(ROWS)), "file size"),
        (lambda: cut_short(tensors(w=ROWS)), "not a whole safetensors file"),
        (lambda: cut_short(parquet(ids=IDS, w=ROWS.tolist())), "Parquet"),
        (lambda: damaged(npy(ROWS), b"}", b" "), "(EOF|Cannot parse header)"),
        (lambda: damaged(parquet(ids=IDS, w=ROWS.tolist()), np.float64(1.25).tobytes(), bytes(8)), "CRC"),
        (lambda: npy(np.array([None])), "Python objects"),
        (lambda: npy(ROWS.T), r"a row has shape \(5,\), expected \(3,\)"),
        (lambda: npy(np.ones((13, 3))), "13 rows, more than the table's height, 12"),
        (lambda: npy(ROWS.astype("i1")), "dtype int8"),
        (lambda: npy(ROWS + 1j), "dtype complex64"),
        (lambda: npy(with_last(np.nan)), "id 4 has a value that is not finite"),
        (lambda: npy(with_last(1e300)), "id 4 has a value that is not finite"),
        (lambda: tensors(keys=IDS, values=ROWS), r"\['keys', 'values'\]; say which are the weights"),
        (lambda: tensors(ids=IDS[:4], w=ROWS), "one row for each id"),
        (lambda: tensors(ids=IDS + 1, w=ROWS), r"id 12 is outside \[0, 12\)"),
        (lambda: tensors(ids=IDS % 7, w=ROWS), "id 2 twice"),
        (lambda: parquet(a=IDS, b=IDS, w=ROWS.tolist()), "expected one named 'ids'"),
        (lambda: parquet(ids=list("abcde"), w=ROWS.tolist()), "hash_ids"),
        (lambda: parquet(item_id=list("abcde"), w=ROWS.tolist(), __index_level_0__=IDS), "hash_ids"),
        (lambda: parquet(item=list("abcde"), clicks=IDS, w=ROWS.tolist()), "expected one named 'ids'"),
        (lambda: parquet(ids=IDS, x=ROWS[:, 0]), "each row as a list"),
        (lambda: parquet(ids=[0, 1, 2, 3, None], w=ROWS.tolist()), "missing value"),
        (lambda: parquet(ids=[0, 1], w=[[1.0, 2], [3.0, 4, 5, 6]]), "from 2 to 4 numbers"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(client, write, message):
    table, path = plain_table(client, dim=3), write()
    with pytest.raises(ValueError, match=f"cannot import '{path}' into table 't': .*{message}"):
        client.import_rows(table, path)
    assert not table.to_dense().any()


def test_ids_under_another_name_are_not_taken_for_row_numbers(client):
    table = plain_table(client, dim=3)
    with pytest.raises(ValueError, match=r"'keys' has an integer for each row.*name it 'ids'"):
        client.import_rows(table, tensors(keys=IDS, values=ROWS), key="values")
    assert client.import_rows(table, tensors(positions=IDS[None], bias=ROWS[:, 0], w=ROWS), key="w") == 5


def test_ranks_import_together_without_one_that_has_left_and_all_hear_of_a_missing_file(shared_cluster):
    path = npy(ROWS)

    def rank(client):
        table = plain_table(client, dim=3)
        with pytest.raises(pserver.StepRefused, match="No such file"):
            client.import_rows(table, "absent.npy" if client.rank == 1 else path)
        if client.rank:
            client.import_rows(table, path)
            return table.pull(range(5)).tolist()

    assert run_ranks(shared_cluster(2), 3, rank)[1:] == [ROWS.tolist()] * 2


def test_a_sender_that_leaves_in_the_middle_is_noticed(shared_cluster):
    path = npy(ROWS)

    def rank(client):
        table = plain_table(client, dim=3)
        if client.rank == 0:
            table.assign([], ROWS[:0])
            return table.assign([0, 1], ROWS[:2])
        with pytest.raises(pserver.CheckpointError, match="rank 0 left the job in the middle"):
            client.import_rows(table, path)

    run_ranks(shared_cluster(2), 2, rank)


def test_an_import_that_fills_the_shards_says_how_far_it_has_come(monkeypatch):
    monkeypatch.setattr("pserver_trainer.checkpoint.weights.importing.ROW_FILE_BYTES", 100_000)
    with (
        pserver.LocalCluster(1, serve_args=["--max-memory=2M"]) as cluster,
        pserver.connect(cluster.addresses) as client,
    ):
        table = plain_table(client, height=None, dim=64)
        with pytest.raises(pserver.CheckpointError, match=r"of 20000 rows; repeat it.*no memory") as caught:
            client.import_rows(table, npy(np.ones((20_000, 64))))
        assert table.count() and f"after {table.count()} of" in str(caught.value)


async def test_the_command_and_the_asyncio_client_import(client, capsys):
    table, addresses = plain_table(client, dim=3), connection_of(client).shards.addresses
    assert main(["import", sharded(), "t", "--key", "head", "--addresses", ",".join(addresses)]) == 0
    assert "imported 5 rows" in capsys.readouterr().out and same_bits(table.pull(range(5)), -ROWS)
    async with await pserver.aio.connect(addresses) as other:
        assert await other.import_rows(await other.table("t"), npy(ROWS)) == 5
    assert same_bits(table.pull(range(5)), ROWS)
