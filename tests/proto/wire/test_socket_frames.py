import random
from collections import Counter

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from pserver_kernels.arrays import aligned_bytes
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.wire import socket_frames
from pserver_proto.wire.socket_frames import Receiver, drop_sent, pieces

LIMIT = 1 << 16
counts = pytest.mark.parametrize("count", [1500, pytest.param(300_000, marks=pytest.mark.soak)])


def any_operation(rng):
    """Sizes crowd around that of the receiver's own buffer."""
    length, size = (rng.choice([0, 1, rng.randrange(99), rng.randrange(4070, 4100), 9000]) for _ in range(2))
    request = pb.Request(
        in_lane=rng.random() < 0.2, **({"describe": {"count": "x" * length}} if length else {})
    )
    return request, np.frombuffer(rng.randbytes(size), np.uint8)


def on_the_wire(operations):
    return b"".join(piece for operation in operations for piece in pieces(*operation))


def admit(size):
    if size > LIMIT:
        raise OutOfSpace("too large")


def received(data, rng):
    """The operations that a receiver finds in reads of any size, and how it ends: a refusal, or `None`."""
    receiver, found, rest = Receiver(pb.Request, admit), [], memoryview(data)
    try:
        while rest:
            space = receiver.space()
            assert len(space), "an empty read would look like the end of the connection"
            count = min(len(space), len(rest), rng.choice([1, 3, rng.randint(1, 5000), LIMIT]))
            space[:count], rest = rest[:count], rest[count:]
            whole = receiver.feed(count)
            while whole:
                found.append(whole)
                whole = receiver.pending and receiver.feed(0)
            assert receiver.pending <= len(data) - len(rest)
        end = None
    except (BadValue, OutOfSpace) as error:
        end = type(error)
    # Payloads are read last, since later bytes must not change them.
    return [(message, payload.tobytes()) for message, payload in found], end


def as_documented(data):
    """The same, read in the plainest way."""
    found = []
    while len(data) >= 4:
        end = 4 + int.from_bytes(data[:4], "little")
        if end > LIMIT:
            return found, BadValue if end - 4 > MAX_MESSAGE_BYTES else OutOfSpace
        if end > len(data):
            break
        try:
            message = pb.Request.FromString(data[4:end])
        except DecodeError:
            return found, BadValue
        size = 0 if message.in_lane else message.payload_size
        if size > LIMIT:
            return found, OutOfSpace
        if end + size > len(data):
            break
        found.append((message, data[end : end + size]))
        data = data[end + size :]
    return found, None


@counts
def test_any_split_of_valid_bytes_gives_the_same_operations(count):
    rng = random.Random(0)
    for _ in range(count):
        sent = [any_operation(rng) for _ in range(rng.randint(1, 4))]
        expected = [(request, b"" if request.in_lane else payload.tobytes()) for request, payload in sent]
        assert received(on_the_wire(sent), rng) == (expected, None)


def damaged(rng):
    data = bytearray(on_the_wire([any_operation(rng)]))
    if rng.random() < 0.1:
        header = pb.Request(payload_size=rng.choice([LIMIT, LIMIT + 1, 2**63, 2**64 - 1])).SerializeToString()
        data = bytearray(len(header).to_bytes(4, "little") + header)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(min(len(data), rng.choice([4, 12, LIMIT])) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.randbytes(rng.choice([0, 1, 1, 1, 5]))
    return data


@counts
def test_damaged_bytes_are_read_as_documented_or_refused_before_much_is_allocated(count, monkeypatch):
    def allocate(size):
        assert size <= LIMIT
        return aligned_bytes(size)

    monkeypatch.setattr(socket_frames, "aligned_bytes", allocate)
    rng, ends = random.Random(0), Counter()
    for _ in range(count):
        data = b"".join(damaged(rng) for _ in range(rng.randint(1, 3)))
        found, end = received(data, rng)
        assert (found, end) == as_documented(data)
        ends[end] += 1
    assert min(ends[end] for end in (None, BadValue, OutOfSpace)) > count // 20


def test_an_operation_that_is_sent_in_any_parts_goes_out_whole():
    rng = random.Random(0)
    for _ in range(300):
        operation = any_operation(rng)
        unsent, sent = pieces(*operation), b""
        while unsent:
            part = b"".join(unsent)[: rng.choice([0, 1, len(unsent[0]), rng.randrange(5000)])]
            drop_sent(unsent, len(part))
            sent += part
        assert sent == on_the_wire([operation])
