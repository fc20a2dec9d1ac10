import contextlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire import in_place
from pserver_proto.wire.framing import Assembler, frames, parse

quick = settings(max_examples=200, derandomize=True, deadline=None)


def request():
    return pb.Request(lineage=7, pull=pb.Pull(rows=[pb.Rows(table="t", count=3)]))


@quick
@given(st.binary(max_size=600), st.integers(1, 300))
def test_frames_are_plain_protobuf_and_join_up_again(data, chunk):
    count, messages = frames(request(), np.frombuffer(data, np.uint8), chunk)
    sent = list(messages)
    assert len(sent) == count
    plain = [pb.Request.FromString(frame) for frame in sent]
    assert b"".join(message.payload for message in plain) == data
    assert (plain[0].payload_size, plain[0].pull) == (len(data), request().pull)
    assembler = Assembler(pb.Request)
    *early, (message, payload) = [assembler.feed(frame) for frame in sent]
    assert early == [None] * len(early)
    assert (message.pull, payload.tobytes()) == (request().pull, data)


def filled(size):
    payload = in_place.outgoing(size)
    payload[:] = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    return payload


@pytest.mark.parametrize("size", [in_place.SMALLEST, in_place.SMALLEST + 3, in_place.LARGEST])
def test_a_message_built_in_place_is_plain_protobuf_and_is_copied_at_neither_end(size):
    payload = filled(size)
    for sent in (pb.Request(lease=5, describe=pb.Describe(count="x" * 8000)), request()):
        count, (frame,) = frames(sent, payload)
        assert count == 1 and np.shares_memory(np.frombuffer(frame, np.uint8), payload)
        plain = pb.Request.FromString(frame)
        assert plain.payload == payload.tobytes() and not any(plain.padding)
        message, arrived = Assembler(pb.Request).feed(frame)
        assert message == sent and np.array_equal(arrived, payload)
        assert np.shares_memory(np.frombuffer(frame, np.uint8), arrived)


@pytest.mark.parametrize("length", range(8168, 8184))
def test_fields_that_fill_or_overflow_their_room_arrive_whole(length):
    sent, payload = pb.Request(describe=pb.Describe(count="x" * length)), filled(in_place.SMALLEST)
    _, (frame,) = frames(sent, payload)
    assert frame.startswith(in_place.OPENING) == (sent.ByteSize() <= 8186)
    message, arrived = Assembler(pb.Request).feed(frame)
    assert message == sent and np.array_equal(arrived, payload)


def test_the_payload_field_may_come_last():
    message, chunk = parse(
        pb.Request, request().SerializeToString() + pb.Request(payload=b"xy").SerializeToString()
    )
    assert (message, bytes(chunk)) == (request(), b"xy")


@quick
@given(st.data())
def test_a_damaged_message_is_read_as_protobuf_reads_it_or_is_refused(data):
    frame = bytearray(next(frames(request(), np.arange(200, dtype=np.uint8))[1]))
    for _ in range(data.draw(st.integers(1, 3))):
        frame[data.draw(st.sampled_from([*range(4), *range(200, len(frame))]))] = data.draw(
            st.integers(0, 255)
        )
    damaged, expected, found = (
        bytes(frame[: data.draw(st.sampled_from([1, 2, 100, 210, len(frame)]))]),
        None,
        None,
    )
    with contextlib.suppress(Exception):
        expected = pb.Request.FromString(damaged)
    with contextlib.suppress(ValueError):
        found, chunk = parse(pb.Request, damaged)
        found.payload = bytes(chunk)
    if expected is not None:
        expected.ClearField("padding")
    assert found == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [(pb.Request(payload=b"abc"), "longer than its payload_size"), (request(), "a new operation began")],
)
def test_chunks_must_add_up(second, message):
    assembler = Assembler(pb.Request)
    assert assembler.feed(pb.Request(payload=b"ab", payload_size=4).SerializeToString()) is None
    with pytest.raises(ValueError, match=message):
        assembler.feed(second.SerializeToString())


def odd_field(rng):
    """A payload, a padding or a size, whose length may be wrong, over-long or cut short."""
    body = rng.randbytes(rng.choice([0, 1, 7, 8, 130]))
    length = rng.choice([len(body)] * 6 + [0, len(body) + 1, 2**31, 2**35 - 1, 2**64 - 1])
    digits = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    digits += [0] * rng.choice([0, 0, 0, 1, 4])
    varint = bytes(digit | 0x80 for digit in digits[:-1]) + bytes(digits[-1:])
    return rng.choice([b"\x0a" + varint + body] * 3 + [b"\x7a" + varint + body, b"\x10" + varint, body])


@pytest.mark.parametrize("count", [3000, pytest.param(1_000_000, marks=pytest.mark.soak)])
def test_any_messages_give_the_payload_that_protobuf_reads_or_are_refused(count):
    def admit(size):
        if size > 1 << 20:
            raise BadValue("too large")

    rng, whole = random.Random(0), 0
    assembler, expected = Assembler(pb.Request, admit), b""
    for _ in range(count):
        pieces = [odd_field(rng) for _ in range(rng.randrange(4))]
        data = rng.choice([b"", b"", in_place.OPENING]) + b"".join(pieces)
        try:
            operation = assembler.feed(data)
        except BadValue:
            assembler, expected = Assembler(pb.Request, admit), b""
            continue
        expected += pb.Request.FromString(data).payload
        if operation:
            assert operation[0].in_lane or operation[1].tobytes() == expected
            whole, expected = whole + bool(expected), b""
    assert whole > count // 20
