"""The log's parser gives the first few records of a damaged file exactly, or names the damage."""

import random
import struct
import zlib

import numpy as np
import pytest

from pserver.shard.storage import log_format
from pserver.shard.storage.log_format import RecordReader, StorageError

SIZES = [0, 1, 2**31, 2**32 - 1]


def damaged(rng, data):
    at = rng.randrange(len(data) + 1)
    sizes = struct.pack("<IQ", rng.choice(SIZES), rng.choice([*SIZES, 2**63, 2**64 - 1]))
    honest_head = sizes + struct.pack("<I", zlib.crc32(sizes))
    inserted = rng.choice([b"", bytes(rng.randrange(40)), rng.randbytes(rng.randrange(1, 9)), honest_head])
    return data[:at] + inserted + data[at + rng.choice([0, 1, len(inserted), len(data)]) :]


@pytest.mark.parametrize("count", [1500, pytest.param(200_000, marks=pytest.mark.soak)])
def test_a_damaged_log_never_gives_a_record_that_was_not_written(tmp_path, count):
    rng, path, outcomes = random.Random(0), tmp_path / "log", set()
    for _ in range(count):
        written = [(rng.randbytes(rng.randrange(1, 4)), rng.randbytes(rng.randrange(4))) for _ in range(3)]
        records = [b"".join(log_format.encode(text, np.frombuffer(data, np.uint8))) for text, data in written]
        position = rng.randrange(3)
        records[position] = damaged(rng, records[position])
        path.write_bytes(log_format.PREAMBLE + b"".join(records[: rng.randint(position + 1, 3)]))
        try:
            found = [(text, payload.tobytes()) for text, payload in RecordReader(path, may_be_torn=True)]
        except StorageError:
            outcomes.add("named")
        else:
            assert found[:position] == written[:position] and all(record in written for record in found)
            outcomes.add("read")
    assert outcomes == {"named", "read"}
