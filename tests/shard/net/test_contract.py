"""A shard as any gRPC client meets it, through the generated stubs alone."""

import itertools

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_proto.shard_pb2_grpc import ShardStub
from pserver_proto.wire.grpc_options import CLIENT_OPTIONS
from pserver_trainer.connection import connection_of
from tests.support import column, plain_table, raw_rows, stub

_writers = itertools.count(1)


@pytest.fixture
def shard(client):
    """Shard 0, which holds ids 0 to 5 of table "t", with a registered writer."""
    calls = stub(connection_of(client).shards.addresses[0])
    calls.table, calls.writer = plain_table(client), next(_writers)
    calls.Call(pb.Request(register=pb.Register(writer=calls.writer)))
    return calls


def write(shard, rows, payload, number=1, **fields):
    return pb.Request(
        write=pb.Write(writer=shard.writer, number=number, rows=[rows], **fields), payload=payload
    )


def test_the_shard_merges_casts_and_projects(shard):
    reply = shard.Call(write(shard, *raw_rows([3, 1, 3], [[1 + 5j], [2 - 1j], [4 + 0j]])))
    assert not reply.HasField("failure")
    assert column(shard.table)[:4] == [0, -2, 0, -5]
    assert [list(row.values) for row in shard.Lookup(pb.LookupRequest(table="t", ids=[3, 0])).rows] == [
        [-5],
        [0],
    ]


def test_a_repeated_write_is_answered_and_not_applied(shard):
    for number in (1, 1, 2, 1, 2):
        assert not shard.Call(write(shard, *raw_rows([0], [[1.0]]), number)).HasField("failure")
    assert column(shard.table)[0] == -2


def test_a_writer_that_is_forgotten_is_refused(shard):
    request = write(shard, *raw_rows([0], [[1.0]]))
    shard.Call(request)
    shard.Call(pb.Request(forget=pb.Forget(writers=[shard.writer])))
    assert shard.Call(request).failure.code == pb.Failure.WRITER_EXPIRED
    assert column(shard.table)[0] == -1


@pytest.mark.parametrize(
    ("ids", "values", "fields", "message"),
    [
        ([0, 12], [[1.0], [1.0]], {}, "ids[1] is 12, outside [0, 12)"),
        ([0, -1], [[1.0], [1.0]], {}, "ids[1] is -1"),
        ([0, 7], [[1.0], [1.0]], {}, "ids[1] is 7, which shard 1 holds"),
        ([0], [[1.0, 2.0]], {}, "2 wide, expected 1"),
        ([0, 1], [[1.0], [np.nan]], {}, "id 1 is not finite"),
        ([0], [[complex(1, np.inf)]], {}, "not finite"),
        ([0], [[1e300]], {}, "not finite"),
        ([0, 0], [[1.5e19], [1.5e19]], {}, "square overflows"),
        ([0], [[1.0]], {"lr": -1.0}, "lr is -1"),
        ([0], [[1.0]], {"count": 2**20}, "does not lie"),
        ([0], [[1.0]], {"count": 2**63}, "over the limit"),
        ([0], [[1.0]], {"values_at": 2**64 - 8}, "does not lie"),
        ([0], [[1.0]], {"values_at": 1}, "aligned"),
        ([0], [[1.0]], {"number": 77}, "unknown"),
        ([0], [[1.0]], {"table": "other"}, "no table 'other'"),
    ],
)
def test_a_bad_write_changes_nothing(shard, ids, values, fields, message):
    assert message in shard.Call(write(shard, *raw_rows(ids, values, **fields))).failure.message
    assert not shard.Call(write(shard, *raw_rows([5], [[1.0]]), 2)).HasField("failure")
    assert column(shard.table) == [0] * 5 + [-1] + [0] * 6


def test_a_write_of_two_tables_is_refused_whole(shard, client):
    other = plain_table(client, "u")
    request = write(shard, *raw_rows([0], [[1.0]]))
    request.write.rows.add(table="u", count=1, values_at=8, dim=2, number=pb.FLOAT32)
    assert "table 'u'" in shard.Call(request).failure.message
    assert not shard.table.to_dense().any() and not other.to_dense().any()


def test_damaged_requests_never_break_the_shard(shard, client):
    rows, payload = raw_rows([0, 1], [[1.0], [2.0]], "fuzz")
    plain_table(client, "fuzz", height=None, admit_after=2)
    seeds = [
        write(shard, rows, payload),
        pb.Request(pull=pb.Pull(rows=[rows]), payload=payload),
        pb.Request(scan=pb.Scan(table="fuzz", content=pb.Scan.WAITING, cursor=1)),
        pb.Request(part=pb.Part(run=1, rank=1, rows=[rows]), payload=payload),
        pb.Request(
            restore=pb.Restore(table="fuzz", records=pb.Records(columns=[{"name": "ids", "shape": [2]}]))
        ),
    ]
    call = grpc.insecure_channel(connection_of(client).shards.addresses[0], CLIENT_OPTIONS).unary_unary(
        "/pserver.v1.Shard/Call"
    )

    @settings(max_examples=300, derandomize=True, deadline=None)
    @given(
        st.sampled_from(range(len(seeds))),
        st.lists(st.tuples(st.integers(0, 99), st.integers(0, 255)), max_size=3),
    )
    def send(which, damage):
        data = bytearray(seeds[which].SerializeToString())
        for position, byte in damage:
            data[position % len(data)] = byte
        reply = pb.Reply.FromString(call(bytes(data)))
        assert not (reply.HasField("failure") and reply.failure.code == pb.Failure.INTERNAL), reply.failure

    send()
    assert not shard.table.to_dense().any()


async def test_chunks_make_one_operation_and_half_of_one_does_nothing(shard, client):
    request = write(shard, *raw_rows([1, 2], [[1.0], [2.0]]))
    payload, request.payload_size = request.payload, len(request.payload)
    request.payload = payload[:5]
    async with grpc.aio.insecure_channel(
        connection_of(client).shards.addresses[0], CLIENT_OPTIONS
    ) as channel:
        exchange = ShardStub(channel).Exchange
        assert [reply async for reply in exchange(iter([request]))] == []
        assert not shard.table.to_dense().any()
        replies = [reply async for reply in exchange(iter([request, pb.Request(payload=payload[5:])]))]
    assert [reply.HasField("failure") for reply in replies] == [False]
    assert column(shard.table)[:3] == [0, -1, -2]


async def test_a_stalled_client_blocks_nobody(shard, client):
    async with grpc.aio.insecure_channel(
        connection_of(client).shards.addresses[0], CLIENT_OPTIONS
    ) as channel:
        stalled = [ShardStub(channel).Exchange() for _ in range(50)]
        for call in stalled:
            await call.write(pb.Request(payload=b"x", payload_size=1 << 30))
        shard.table.push([0], [[1]])
        assert column(shard.table)[0] == -1
        assert not any(call.done() for call in stalled)


def test_an_operation_over_the_limit_is_refused_at_its_first_message(shard):
    (reply,) = shard.Exchange(iter([pb.Request(payload=b"x", payload_size=1 << 60)]))
    assert (reply.failure.code, "over the limit" in reply.failure.message) == (pb.Failure.OUT_OF_SPACE, True)


def test_shared_memory_that_was_never_given_is_refused(shard):
    (reply,) = shard.Exchange(iter([pb.Request(in_lane=True, payload_size=8)]))
    assert "this stream has none" in reply.failure.message


def test_lookup_fails_with_a_status(shard):
    with pytest.raises(grpc.RpcError) as caught:
        shard.Lookup(pb.LookupRequest(table="missing", ids=[0]))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection_lists_the_service(client):
    channel = grpc.insecure_channel(connection_of(client).shards.addresses[0], CLIENT_OPTIONS)
    ask = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    (reply,) = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))
    assert {"pserver.v1.Shard", "grpc.health.v1.Health"} <= {
        s.name for s in reply.list_services_response.service
    }


def test_the_shard_checks_a_spec_itself(shard, client):
    spec = pb.TableSpec(
        name="v", height=4, dim=1, optimizer={"kind": "SGD", "numbers": {"lr": -1}}, init={"kind": "Zeros"}
    )
    assert "lr is -1" in shard.Call(pb.Request(create_table=pb.CreateTable(spec=spec))).failure.message
    with pytest.raises(pserver.TableNotFound):
        client.table("v")


@pytest.mark.parametrize("large_messages", [False, True])
def test_replies_suit_grpcs_default_limit_unless_the_client_takes_more(client, large_messages):
    plain_table(client, height=2, dim=1024)
    ids = np.zeros(1500, "<i8")
    pull = pb.Pull(rows=[pb.Rows(table="t", count=len(ids))])
    request = pb.Request(pull=pull, payload=ids.tobytes(), large_messages=large_messages)
    replies = list(stub(connection_of(client).shards.addresses[0]).Exchange(iter([request])))
    assert b"".join(reply.payload for reply in replies) == bytes(1500 * 4096)
    assert (max(reply.ByteSize() for reply in replies) > 4 << 20) == large_messages
