"""The checks on the contents of a row file."""

import itertools

import numpy as np
import pytest

import pserver
from pserver_proto.formats.row_files import check_contents
from pserver_proto.tables.spec import TableSpec


@pytest.mark.parametrize(
    ("optimizer", "squares"),
    [
        (pserver.SGD(momentum=0.5), []),
        (pserver.Adagrad(), [0, 1]),
        (pserver.RowwiseAdagrad(), [0]),
        (pserver.Adam(), [2, 3]),
        (pserver.FTRL(), [0, 1]),
    ],
    ids=str,
)
def test_only_sums_of_squares_may_be_infinite_and_only_other_state_negative(optimizer, squares):
    spec = TableSpec("t", None, 2, "float32", optimizer, pserver.Zeros())
    width = spec.row_format.state_width
    for column, number in itertools.product(range(width), [-0.0, -1, np.inf, -np.inf, np.nan]):
        records = {"ids": np.arange(3), "values": np.ones((3, 2), "f4"), "state": np.ones((3, width), "f4")}
        records["state"][1, column] = number
        if number >= 0 if column in squares else np.isfinite(number):
            check_contents(spec, records)
        else:
            with pytest.raises(ValueError, match="id 1 has optimizer state"):
                check_contents(spec, records)
    check_contents(spec, {name: array[:0] for name, array in records.items()})
