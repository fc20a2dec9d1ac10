"""Arrays from other libraries: a missing element is named, and a failed conversion reaches every rank."""

import numpy as np
import pyarrow as pa
import pytest

import pserver
from pserver import autograd
from tests.support import column, plain_table, run_ranks


class PandasColumn:
    """What NumPy sees of `pandas.Series([1, 2, None], dtype="Int64")`."""

    dtype = "Int64"

    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2, np.nan], dtype)


class NeedsGrad:
    """What NumPy sees of a torch tensor that requires grad."""

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad")


@pytest.mark.parametrize(
    "ids",
    [
        PandasColumn(),
        pa.array([1, 2, None]),
        pa.chunked_array([[1], [2, None]]),
        np.ma.array([1, 2, 3], mask=[0, 0, 1]),
    ],
    ids=["pandas", "arrow", "chunked", "masked"],
)
def test_a_missing_id_is_named(client, ids):
    table = plain_table(client)
    for call in (
        lambda: table.pull(ids),
        lambda: table.push(ids, np.ones((3, 1))),
        lambda: pserver.Bags(ids, [0]),
    ):
        with pytest.raises((TypeError, ValueError), match=r"ids\[2\] is missing"):
            call()
    assert not any(column(table))


def test_a_missing_value_is_named_and_an_empty_mask_changes_nothing(client):
    table, masked = plain_table(client), np.ma.array([[1.0], [2.0]], mask=[[0], [1]])
    for write in (table.push, table.assign):
        for values, message in (
            (masked, r"\[1, 0\] is missing"),
            (list(masked), r"\[1\]\[0\] is missing"),
            ([[1.0], [None]], r"element \[1, 0\] is None"),
        ):
            with pytest.raises(pserver.StepRefused, match=message):
                write([0, 1], values)
    table.push(np.ma.array([0, 1]), np.ma.array([[1.0], [2.0]], mask=False))
    assert column(table)[:3] == [-1, -2, 0]


def test_strings_and_tensors_name_a_masked_element():
    with pytest.raises(ValueError, match=r"strings\[1\] is missing"):
        pserver.hash_ids(np.ma.array(["a", "b"], mask=[0, 1]))
    with pytest.raises(ValueError, match=r"value\[1\] is missing"):
        autograd.Tensor(np.ma.array([1.0, 2.0], mask=[0, 1]))


def test_every_rank_hears_of_an_object_that_cannot_be_converted(shared_cluster):
    def work(client):
        table = plain_table(client)
        with pytest.raises(pserver.StepRefused, match=r"cannot be read as an array: .* requires grad"):
            table.push([0], NeedsGrad() if client.rank else [[1.0]])
        table.push([0], [[1.0]])
        return column(table)[0]

    assert run_ranks(shared_cluster(1), 2, work, step_timeout=10) == [-1, -1]
