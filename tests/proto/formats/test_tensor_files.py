"""Our own safetensors codec, held against the library."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from pserver_proto.formats.tensor_files import from_bytes, to_buffers


def parse(data):
    return from_bytes(np.frombuffer(bytearray(data), np.uint8))


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_bytes_are_those_of_the_library(count, dtype):
    values = np.arange(5 * count, dtype=dtype).reshape(count, 5)
    records = {"values": values, "touched": np.arange(count), "state": -values, "ids": np.arange(count) + 7}
    assert b"".join(to_buffers(records)) == save(records)
    np.testing.assert_equal(parse(save(records, {"made by": "another program"})), records)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "BF16"},
        {"shape": [3]},
        {"shape": [-1]},
        {"shape": [2.0]},
        {"shape": 2},
        {"shape": [1], "data_offsets": [0, 8]},
        {"shape": [2**70], "data_offsets": [0, 2**73]},
        {"data_offsets": [8, 24]},
        {"data_offsets": None},
    ],
    ids=str,
)
def test_a_header_that_does_not_describe_the_file_is_refused(change):
    header = json.dumps({"ids": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]} | change}).encode()
    with pytest.raises(ValueError, match=r"its (header|arrays)"):
        parse(len(header).to_bytes(8, "little") + header + bytes(16))


def test_a_file_that_is_cut_short_anywhere_is_refused():
    data = save({"ids": np.arange(2)})
    for size in range(len(data)):
        with pytest.raises(ValueError, match=r"its (header|arrays)"):
            parse(data[:size])
