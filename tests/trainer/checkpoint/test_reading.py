"""`open_checkpoint`, against the shards that the checkpoint came from."""

import numpy as np
import pytest

import pserver
from tests.support import plain_table


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("trained", [[], [-5, 2**62, 3]])
def test_a_checkpoints_table_answers_as_the_shards_do(trained, dtype, client, tmp_path):
    table = plain_table(client, height=None, dim=2, dtype=dtype, init=pserver.Normal(1, 3))
    table.push(np.array(trained, np.int64), np.ones((len(trained), 2), dtype))
    client.save(tmp_path)
    with pserver.open_checkpoint(tmp_path) as checkpoint:
        saved = checkpoint.table("t")
    ids = [[3, 4], [2**63 - 1, -5], [2**62, -6]]
    np.testing.assert_array_equal(saved.pull(ids), table.pull(ids), strict=True)
    np.testing.assert_array_equal(saved.contains(ids), np.isin(ids, trained))
    assert (saved.height, saved.dim, saved.dtype, saved.init) == (None, 2, dtype, table.init)
    with pytest.raises(ValueError, match="no height"):
        saved.to_dense()


@pytest.mark.parametrize("spec", [{}, {"placement": "hash"}, {"expire_after": 5}], ids=str)
def test_a_table_with_a_height_has_a_dense_form_and_refuses_other_ids(spec, client, tmp_path):
    table = plain_table(client, init=pserver.Uniform(), **spec)
    table.push([1, 7], [[1], [2]])
    client.save(tmp_path)
    with pserver.open_checkpoint(tmp_path) as checkpoint:
        saved = checkpoint.table("t")
    saved.to_dense()[:] = 0
    np.testing.assert_array_equal(saved.to_dense(), table.to_dense(), strict=True)
    with pytest.raises(ValueError, match=r"ids\[1\] is 12, outside"):
        saved.pull([0, 12])


def test_a_checkpoint_tells_what_it_holds(client, tmp_path):
    plain_table(client, "b", tag="mine").push([0], [[1]])
    plain_table(client, "a")
    client.save(tmp_path / "saved", extra=b"x")
    with pserver.open_checkpoint(str(tmp_path / "saved")) as checkpoint:
        assert (checkpoint.step, checkpoint.extra, checkpoint.tables()) == (1, b"x", ["a", "b"])
        assert (checkpoint.tag("a"), checkpoint.tag("b")) == (None, "mine")
        with pytest.raises(pserver.CheckpointError, match="no table 'c'"):
            checkpoint.table("c")
    with pytest.raises(ValueError, match="has been closed"):
        checkpoint.table("a")
    with pytest.raises(pserver.CheckpointError, match="no checkpoint"):
        pserver.open_checkpoint(tmp_path)
    with pytest.raises(TypeError, match="timeout is None"):
        pserver.open_checkpoint(tmp_path / "saved", timeout=None)
