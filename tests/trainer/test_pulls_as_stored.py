"""Pulls of 16-bit tables travel as they are stored, and lose nothing by it."""

import numpy as np
import pytest

import pserver
from tests.direct import connect, new_cores

IDS = np.array([[5, 90, 5], [61, 0, 99]])


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
def test_they_take_half_the_bytes_and_have_the_same_bits(storage, dtype):
    cores = new_cores(2)
    options = {"height": 100, "dim": 11, "dtype": dtype, "init": pserver.Normal(), "expire_after": 9}
    table = connect(cores).table("t", storage_dtype=storage, **options)
    table.push([5, 61], np.ones((2, 11)))
    rows = table.pull(IDS)
    sent = sum(core.catalog.get("t").traffic["pull"].bytes_sent for core in cores)
    assert sent == 5 * 2 * cores[0].catalog.get("t").form.width

    def ask_for_wide_rows(shard, request):
        for asked in request.pull.rows if shard else ():
            asked.as_stored = False

    for mixed in (connect(cores, before=ask_for_wide_rows), connect(cores)):
        assert mixed.table("t").pull(IDS[:, 1:]).tobytes() == rows[:, 1:].tobytes()
        assert mixed.table("t", wire_dtype=storage).pull(IDS).tobytes() == rows.tobytes()


def test_a_handle_does_not_round_a_table_that_has_been_made_again_without_storage():
    client = connect(new_cores(1))
    old = client.table("t", height=1, dim=1, storage_dtype="bfloat16")
    client.drop_table("t")
    client.table("t", height=1, dim=1).assign([0], [[1 / 3]])
    assert old.pull([0]) == np.float32(1 / 3)


def test_a_storage_type_may_be_given_as_a_dtype():
    client = connect(new_cores(1))
    given = [np.float16, np.dtype("float16"), "torch.bfloat16", "float32", np.float32]
    tables = [client.table(str(k), height=1, dim=1, storage_dtype=each) for k, each in enumerate(given)]
    assert [table.storage_dtype for table in tables] == ["float16", "float16", "bfloat16", None, None]
    with pytest.raises(ValueError, match="for values in 16 bits, use storage_dtype"):
        client.table("t", height=1, dim=1, dtype="bfloat16")
